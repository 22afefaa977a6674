"""Fixtures for the tests that run the built programs."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import quick
import tiny
from fake_hub import FakeHub
from forks import Forks
from jobs import Job
from simulator import Simulator

ROOT = Path(__file__).parent.parent
PROGRAMS = Path(os.environ.get("FINETUNE_BUILD", ROOT / "build")) / "bin"
FORK_SERVER = PROGRAMS.parent.absolute() / "tests/fork_server/libfork_server.so"


def pytest_addoption(parser):
    parser.addoption("--no-forks", action="store_true", help="start every run of the program afresh")
    parser.addoption("--quick", action="store_true", help="run only the first tests of each file")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        chosen = quick.choose(item.nodeid for item in items)
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in chosen])
        items[:] = [item for item in items if item.nodeid in chosen]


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
def llama_cpp_programs():
    installed = Path(os.environ.get("FINETUNE_CACHE", "")) / "llama.cpp" / "bin"
    program = shutil.which("llama-completion", path=f"{installed}:{os.environ['PATH']}")
    if not program:
        pytest.skip("llama.cpp is not installed")
    return Path(program).parent


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """The tests' own cache, and one thread: tiny models gain nothing from more, and idle threads spin."""
    variables = {"FINETUNE_CACHE": str(tmp_path_factory.mktemp("cache")), "OMP_NUM_THREADS": "1"}
    if card := os.environ.get("FINETUNE_TESTS_ON"):  # a simulated card, for the tests that use a GPU if there is one
        variables |= Simulator(PROGRAMS / "finetune", tmp_path_factory.mktemp("card"), card).variables()
    return variables


@pytest.fixture(scope="session")
def forks(pytestconfig):
    """The archive of scripts/pack-gpu has no fork server, and LD_PRELOAD cannot name a path with a separator in it."""
    usable = FORK_SERVER.exists() and set(str(FORK_SERVER)).isdisjoint(" :")
    wanted = not pytestconfig.getoption("--no-forks")
    with contextlib.closing(Forks(FORK_SERVER if usable and wanted else None)) as servers:
        yield servers


@pytest.fixture(scope="session")
def finetune(forks, environment):
    """Runs the command and checks its exit code."""

    def run(*args, code=0, env=None, timeout=600, program="finetune", **options):
        command = [PROGRAMS / program, *map(str, args)]
        result = forks.run(command, os.environ | environment | (env or {}), timeout, **options)
        assert result.returncode == code, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory):
    """A small Llama, and 20 rows in steps of 6, so that each epoch's last step has only 2."""
    folder = tmp_path_factory.mktemp("tiny")
    config = tiny.base_config(
        tiny.write_llama(folder / "model"), tiny.write_rows(folder / "training.jsonl", tiny.make_rows(20))
    )
    return config | {"validation_set": str(tiny.write_rows(folder / "validation.jsonl", tiny.make_rows(5, seed=1)))}


@pytest.fixture(scope="session")
def prepare(tiny_config, tmp_path_factory):
    """The arguments and the run directory for the tiny config with some changes to it."""

    def make(changes=None, nproc=1, directory=None):
        folder = tmp_path_factory.mktemp("run")
        config = tiny.write_config(folder / "config.yaml", tiny.changed(tiny_config, changes or {}))
        directory = directory or folder / "run"
        return ["--config", config, "--run_directory", directory, *(["--nproc", nproc] if nproc else [])], directory

    return make


@pytest.fixture(scope="session")
def train(finetune, prepare):
    """Trains on a GPU if there is one."""

    def run(changes=None, *args, nproc=1, directory=None, **options):
        arguments, directory = prepare(changes, nproc, directory)
        return tiny.Run(directory, finetune(*arguments, *args, **options).stderr)

    return run


@pytest.fixture
def hub():
    server = FakeHub()
    yield server
    server.stop()


@pytest.fixture
def background(environment, tmp_path):
    """Starts the command, behind a `prefix` such as torchrun."""
    started = []

    def start(*args, prefix=()):
        command = list(map(str, [*prefix, PROGRAMS / "finetune", *args]))
        started.append(Job(command, Path(tempfile.mkdtemp(dir=tmp_path)), environment))
        return started[-1]

    yield start
    for job in started:
        job.close()
