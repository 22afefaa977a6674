"""Ordinary mishaps lose nothing, and end with the exit code that fits."""

import ctypes
import fcntl
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import tiny
from jobs import wait_until

SHORT = {"trainer.epochs": 1}


def obey_file_modes():
    """Even as root: drops CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH from the program that is about to start."""
    for capability in (1, 2):
        ctypes.CDLL(None).prctl(24, capability, 0, 0, 0)  # PR_CAPBSET_DROP


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def original(train):
    return train(SHORT)


@pytest.fixture
def finished(original, tmp_path):
    return tiny.Run(shutil.copytree(original.directory, tmp_path / "run"))


@pytest.mark.parametrize("pruned", [["model/training_checkpoints"], ["model/training_checkpoints", "summary.json"]])
def test_an_adapter_without_checkpoints_is_not_replaced(train, finished, pruned):
    subprocess.run(["rm", "-r", *pruned], cwd=finished.directory, check=True)
    before = contents(finished.directory)
    assert "no checkpoint to resume from" in train(SHORT, "--resume", directory=finished.directory, code=2).log
    assert contents(finished.directory) == before


@pytest.mark.parametrize("locked", ["model/training_checkpoints", "model/training_checkpoints/*", "description.json"])
def test_what_cannot_be_read_is_neither_damaged_nor_absent(train, finished, locked):
    before = contents(finished.directory)
    [path] = finished.directory.glob(locked)
    path.chmod(0)
    log = train({}, "--resume", directory=finished.directory, code=4, preexec_fn=obey_file_modes).log
    path.chmod(0o700)
    assert "Permission denied" in log and contents(finished.directory) == before


@pytest.mark.parametrize("flags", [[], ["--resume"]])
@pytest.mark.parametrize("name", ["config.yaml", "description.json", "samples.json"])
def test_the_users_own_files_are_not_replaced(train, tmp_path, name, flags):
    (tmp_path / name).write_text('{"mine": 1}')
    assert f"would replace {name}" in train(SHORT, *flags, directory=tmp_path, code=2).log
    assert contents(tmp_path) == {tmp_path / name: b'{"mine": 1}'}


def test_a_dead_runs_base_is_not_used_by_the_next(train, original):
    dead = train(SHORT | {"adapter.init_lora_weights": "pissa"})
    subprocess.run(
        ["rm", "-r", "summary.json", "model/model_weights", "model/training_checkpoints"], cwd=dead.directory
    )
    assert (dead.directory / "model/base").exists()
    again = train(SHORT, "--resume", directory=dead.directory)
    assert not (again.directory / "model/base").exists()
    tiny.assert_same_training(again, original)


def test_scores_last_as_long_as_their_adapter(train, finetune, finished):
    finetune("evaluate", "--model_path", finished.directory)
    train(SHORT, "--resume", directory=finished.directory)
    assert (finished.directory / "evaluation.json").exists()
    assert train({}, "--resume", directory=finished.directory).summary["adapter_update"] == 8
    assert not (finished.directory / "evaluation.json").exists()


def test_a_users_own_files_among_the_scores_stay(train, finetune, finished):
    folder = finished.directory / "evaluations"
    folder.mkdir()
    (folder / "0123456789abcdef.json").write_text("{}")
    (folder / "judge.json").write_text("[4, 5]")
    train({}, "--resume", directory=finished.directory)
    finetune("evaluate", "--model_path", finished.directory)
    assert [file.name for file in folder.iterdir()] == ["judge.json"]


def test_evaluate_notices_that_the_split_would_change(train, finetune, tmp_path):
    rows = tiny.make_rows(30)
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    run = train(SHORT | {"dataset": data, "training_set": None, "validation_set": None})
    command = ["evaluate", "--model_path", run.directory, "--json"]
    assert json.loads(finetune(*command).stdout)["loss"] == pytest.approx(run.summary["test_loss"], rel=1e-4)
    tiny.write_rows(data, rows[1:])
    assert "rows.jsonl: the data has changed" in finetune(*command, code=3).stderr
    assert json.loads(finetune(*command, "--dataset", data).stdout)["loss"] > 0


def test_a_fault_of_the_file_system_is_no_bug(train, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for directory in (tmp_path / "loop", tmp_path / ("x" * 300)):
        log = train(SHORT, directory=directory, code=4).log
        assert "Check the" in log and "bug" not in log.replace(str(tmp_path), "")


def test_an_output_is_checked_before_the_work(finetune, finished, tmp_path):
    (tmp_path / "locked").mkdir(0o555)
    command = ["evaluate", "--model_path", finished.directory, "--generate", "--output", tmp_path / "locked/a.csv"]
    log = finetune(*command, code=4, preexec_fn=obey_file_modes).stderr
    assert "cannot write" in log and "loading" not in log


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_summary_that_is_lost_is_a_failure(programs, prepare, environment, nproc):
    command = [programs / "finetune", *map(str, prepare(SHORT, nproc)[0]), "--json"]
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, env=os.environ | environment)
    assert result.returncode == 4 and result.stderr.count("cannot write to standard output") == 1


def test_the_log_never_lands_in_a_runs_files(programs, prepare, environment):
    arguments, directory = prepare(SHORT)
    command = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", programs / "finetune", *map(str, arguments), "--json"]
    subprocess.run(command, env=os.environ | environment, check=True)
    assert len(tiny.Run(directory).events("update")) == 4  # every line is JSON


def test_a_wait_for_the_data_cache_is_not_silent(original, prepare, background, environment):
    locks = [path.open() for path in Path(environment["FINETUNE_CACHE"]).glob("data/locks/*")]
    for lock in locks:
        fcntl.flock(lock, fcntl.LOCK_EX)
    job = background(*prepare(SHORT)[0])
    wait_until(lambda: "Waiting for another process that is tokenising" in job.log)
    for lock in locks:
        lock.close()
    job.expect(0)
