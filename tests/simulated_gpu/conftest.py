"""Runs the program on the simulated GPU. Any call that a real library would refuse fails the test."""

import functools
import json
import shutil
import subprocess

import pytest
import reference
import tiny
from counts import Counts
from simulator import Simulator, library_beside

SHORT = {"trainer.epochs": 1}
BFLOAT16 = {"trainer.precision": "bfloat16"}


@pytest.fixture(scope="session")
def program(programs):
    if not library_beside(programs / "finetune").exists():
        pytest.skip("the simulated GPU needs a build with CUDA 13")
    return programs / "finetune"


@pytest.fixture
def card(program, tmp_path_factory):
    made = []

    def make(name="h100", **settings):
        made.append(Simulator(program, tmp_path_factory.mktemp("card"), name, **settings))
        return made[-1]

    yield make
    assert [violation for simulator in made for violation in simulator.violations()] == []


@pytest.fixture(scope="session")
def require_card():
    """Skips the test without a real GPU that has the precision."""

    def require(precision):
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        capabilities = shutil.which(query[0]) and subprocess.run(query, capture_output=True, text=True).stdout.split()
        if not capabilities or not capabilities[0][0].isdigit():
            pytest.skip("there is no GPU")
        if float(capabilities[0]) < {"bfloat16": 8.0, "fp8": 8.9}.get(precision, 0):
            pytest.skip(f"this GPU has no {precision}")

    return require


@pytest.fixture
def counts(program, environment, tmp_path, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return Counts(program, tmp_path)


@pytest.fixture
def train_on(train):
    """One epoch of the tiny config, with a rank for each card."""

    def run(simulator, changes=None, *args, env=None, **options):
        variables = simulator.variables() | (env or {})
        return train(SHORT | (changes or {}), *args, nproc=simulator.cards, env=variables, timeout=100, **options)

    return run


@pytest.fixture
def checked(card, train_on, tmp_path):
    """Trains with the self-check, in a cache private to the test. Returns the run and the card."""

    def run(name="h100", changes=BFLOAT16, *args, env=None, code=0, **settings):
        simulator = card(name, self_check=True, **settings)
        variables = {"FINETUNE_CACHE": str(tmp_path / "cache")} | (env or {})
        return train_on(simulator, changes, *args, env=variables, code=code), simulator

    return run


@pytest.fixture(scope="session")
def assert_as_on_cpu(train):
    """Compares losses and gradient norms with the reference implementations'. 16-bit and FP8 runs round differently."""
    tolerances = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2, "fp8": 4e-2}

    @functools.cache
    def on_cpu(changes):
        return train(SHORT | json.loads(changes) | {"trainer.kernels": "plain"}, "--device", "cpu")

    def check(run, changes=None):
        changes = changes or {}
        expected = on_cpu(json.dumps(changes, default=str, sort_keys=True))
        assert run.summary["ranks"][0]["device"].startswith("cuda")
        tiny.assert_same_training(run, expected, tolerances[changes.get("trainer.precision", "float32")])

    return check


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """The changes for a tiny model of that family."""

    @functools.cache
    def make(name, **settings):
        return {"base_model": reference.write_family(tmp_path_factory.mktemp(name), name, **settings)}

    return make
