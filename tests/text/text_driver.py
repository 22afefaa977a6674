"""Calls lib/text through the text_driver program."""

import itertools
import json
import subprocess


class RefusedError(Exception):
    """An InputError or a ConfigError of the library."""


class Driver:
    def __init__(self, programs, folder):
        self.process = subprocess.Popen(
            [programs / "text_driver", folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()
        assert self.process.returncode == 0

    def __call__(self, call, **arguments):
        self.process.stdin.write(json.dumps({"call": call, **arguments}).encode() + b"\n")
        self.process.stdin.flush()
        reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            raise RefusedError(reply["error"])
        return reply["result"]


def assert_same(ours, theirs, inputs):
    for our, their, given in zip(ours, theirs, inputs, strict=True):
        assert our == their, ascii(given)


def learned_runs(ids, labels):
    """The runs of learned ids."""
    assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
    return [list(run) for learned, run in itertools.groupby(labels, lambda label: label != -100) if learned]
