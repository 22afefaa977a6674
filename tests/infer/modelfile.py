"""Reads a Modelfile by the rules of Ollama's parser."""

import ast
import re

COMMAND = re.compile(r'^(FROM|TEMPLATE|PARAMETER \w+) (?:"""(.*?)"""|"(.*?)"|(\S+))$', re.MULTILINE | re.DOTALL)


def commands(path):
    """A value loses its quotes and whatever is not printable, and has no escapes."""
    kept = "".join(letter for letter in path.read_text() if letter.isprintable() or letter in "\t\n")
    return [(name, "".join(value)) for name, *value in COMMAND.findall(kept)]


def texts(template):
    """The string constants that a Go template prints. Their escapes are Python's too."""
    return [ast.literal_eval(constant) for constant in re.findall(r'\{\{ ("(?:[^"\\]|\\.)*") }}', template)]
