"""Jinja itself, set up as for chat templates, for the tests that can do without Transformers."""

import json

from jinja2.sandbox import ImmutableSandboxedEnvironment

ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
ENVIRONMENT.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)


def render(source, **variables):
    return ENVIRONMENT.from_string(source).render(**variables)
