"""The suite's own machinery: what is collected, the quick part, and runs that are forked."""

import contextlib
import fnmatch
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import quick
from forks import Forks

ROOT = Path(__file__).parents[2]


def test_no_folder_of_tests_is_passed_over(pytestconfig):
    folders = {part for file in (ROOT / "tests").rglob("test_*.py") for part in file.parent.relative_to(ROOT).parts}
    assert [pattern for pattern in pytestconfig.getini("norecursedirs") if fnmatch.filter(folders, pattern)] == []


def test_the_quick_part_has_the_first_case_of_each_files_first_tests():
    ids = ["a.py::one[x::y]", "a.py::one[z]", "a.py::two", "a.py::three", "b.py::one", f"{min(quick.SLOW_FILES)}::one"]
    assert quick.choose(ids) == {"a.py::one[x::y]", "a.py::two", "b.py::one"}


@pytest.mark.parametrize("arguments", [["--fast"], ["--quick", "tests/hub"], [""]])
def test_other_arguments_are_refused(arguments):
    result = subprocess.run([ROOT / "scripts/test", *arguments], capture_output=True, text=True)
    assert result.returncode == 2 and "usage" in result.stderr


@pytest.fixture
def own_forks(forks):
    if not forks.library:
        pytest.skip("every run starts afresh")
    with contextlib.closing(Forks(forks.library)) as servers:
        yield servers


@pytest.mark.parametrize(
    ("program", "arguments", "code"),
    [
        ("env", [], 0),
        ("ls", ["/proc/self/fd", ".", "", "no such é"], 2),
        ("sh", ["-c", "seq 99999; seq 99999 >&2; exit 7"], 7),  # more than a pipe holds
        ("sh", ["-c", "kill -TERM $$"], -signal.SIGTERM),
    ],
)
def test_a_forked_run_is_like_a_fresh_one(own_forks, tmp_path, program, arguments, code):
    command = [shutil.which(program), *arguments]
    (tmp_path / "here").touch()
    for late in ({"FINETUNE_A": "1=2"}, {"HF_B": ""}):
        env = {"PATH": os.environ["PATH"]} | late
        forked, fresh = (way.run(command, env, 60, cwd=tmp_path) for way in (own_forks, Forks(None)))
        assert (forked.returncode, forked.stdout, forked.stderr) == (code, fresh.stdout, fresh.stderr)
    assert len(own_forks.servers) == 1


def test_a_forked_run_that_hangs_is_killed(own_forks):
    with pytest.raises(subprocess.TimeoutExpired):
        own_forks.run([shutil.which("sleep"), "1000"], {}, 0.1)
    assert own_forks.run([shutil.which("sleep"), "0"], {}, 60).returncode == 0
