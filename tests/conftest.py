"""Fixtures for the tests that run the built programs."""

import os
import subprocess
from pathlib import Path

import pytest
import tiny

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


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory):
    """A small Llama, and 20 rows in updates of 6, so that each epoch's last update has only 2."""
    folder = tmp_path_factory.mktemp("tiny")
    config = tiny.base_config(
        tiny.write_llama(folder / "model"), tiny.write_rows(folder / "training.jsonl", tiny.make_rows(20))
    )
    return config | {"validation_set": str(tiny.write_rows(folder / "validation.jsonl", tiny.make_rows(5, seed=1)))}


@pytest.fixture(scope="session")
def train(finetune, tiny_config, tmp_path_factory):
    """Trains with the tiny config and some changes to it, on a GPU if there is one."""
    cache = tmp_path_factory.mktemp("cache")

    def run(changes=None, *args, nproc=1, directory=None, **options):
        folder = tmp_path_factory.mktemp("run")
        config = tiny.write_config(folder / "config.yaml", tiny.changed(tiny_config, changes or {}))
        directory = directory or folder / "run"
        arguments = ["--config", config, "--run_directory", directory, "--nproc", nproc, *args]
        return tiny.Run(directory, finetune(*arguments, env={"FINETUNE_CACHE": str(cache)}, **options).stderr)

    return run
