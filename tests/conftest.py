"""Fixtures for the tests that run the built programs."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROGRAMS = Path(os.environ.get("FINETUNE_BUILD", ROOT / "build")) / "bin"


@pytest.fixture(scope="session")
def programs():
    return PROGRAMS


@pytest.fixture(scope="session")
def shared():
    """Outside data, which may not be shipped with the project."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    return folder


@pytest.fixture(scope="session")
def finetune():
    """Runs the command and checks its exit code."""

    def run(*args, code=0, env=None, timeout=600, **options):
        command = [PROGRAMS / "finetune", *map(str, args)]
        environment = os.environ | (env or {})
        result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout, **options)
        assert result.returncode == code, result.stderr
        return result

    return run
