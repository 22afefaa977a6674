"""No work is lost, and a resumed run equals an uninterrupted run."""

import os
import random
import resource
import shutil
import signal
import time

import pytest
import tiny
from jobs import alive, children_of, wait_until

REPEATABLE = {"trainer.deterministic": True, "trainer.learning_rate_scheduler": {"decay": "cosine", "t_0": 60}}
REPEATABLE |= {"trainer.gradient_accumulation_steps": 6}  # so that t_0 is ten steps on any number of ranks
LONG = REPEATABLE | {"trainer.epochs": 12}
ENDLESS = {"trainer.epochs": 100000}


@pytest.fixture(scope="module")
def unbroken(train):
    return train(LONG)


def await_steps(job, directory, count):
    wait_until(lambda: tiny.steps_logged(directory) >= count or job.process.poll() is not None)
    assert job.process.poll() is None, job.log


def assert_identical(run, reference):
    assert run.adapter_file.read_bytes() == reference.adapter_file.read_bytes()
    for kind in ("update", "evaluation"):
        assert run.column("update", kind) == reference.column("update", kind)
        assert run.column("loss", kind) == reference.column("loss", kind)


def test_kills_at_random_moments(train, prepare, background):
    """FINETUNE_TEST_KILLS asks for more. Every other kill waits for a file that is half written."""
    kills = int(os.environ.get("FINETUNE_TEST_KILLS", "8"))
    changes = REPEATABLE | {"trainer.epochs": 5 * kills}
    arguments, directory = prepare(changes)
    chance = random.Random(0)
    during_saves = 0
    for kill in range(kills):
        job = background(*arguments, "--resume")
        await_steps(job, directory, tiny.steps_logged(directory) + chance.randint(1, 4))
        deadline = time.monotonic() + (0.2 if kill % 2 else chance.uniform(0, 0.02))
        while time.monotonic() < deadline and not (kill % 2 and any(directory.glob("model/*/*.partial"))):
            pass
        job.close()
        during_saves += any(directory.glob("model/*/*.partial"))
    run = train(changes, "--resume", directory=directory)
    print(f"{during_saves} of {kills} kills fell during a save")
    assert run.summary["resumed_from_update"] > 0 and not any(directory.rglob("*.partial"))
    assert_identical(run, train(changes))


@pytest.mark.parametrize("name", ["update-00000008.safetensors", "adapter_model.safetensors"])
def test_a_kill_inside_a_save(train, prepare, finetune, programs, environment, name):
    """The process dies half way through writing that file, the second time that it saves."""
    arguments, directory = prepare(REPEATABLE)
    unbroken = train(REPEATABLE)
    writes = 2 if name.startswith("adapter") else 1
    fault = {
        "LD_PRELOAD": f"{programs.parent}/tests/train/libkill_in_write.so {environment.get('LD_PRELOAD', '')}",
        "KILL_IN": name,
        "KILL_AT": str(writes),
    }
    finetune(*arguments, env=fault, code=-signal.SIGKILL)
    [partial] = directory.rglob("*.partial")
    assert name in partial.name and 0 < partial.stat().st_size < unbroken.adapter_file.stat().st_size
    run = train(REPEATABLE, "--resume", directory=directory)
    assert run.summary["resumed_from_update"] == 4 * writes and not any(directory.rglob("*.partial"))
    assert_identical(run, unbroken)


@pytest.mark.parametrize(
    ("number", "nproc", "backend"),
    [(signal.SIGINT, 1, "local"), (signal.SIGTERM, 2, "pipeline"), (signal.SIGUSR1, 2, "fsdp")],
)
def test_a_signal_saves_and_any_backend_resumes(train, prepare, background, unbroken, number, nproc, backend):
    arguments, directory = prepare(REPEATABLE | ENDLESS, nproc)
    job = background(*arguments, "--backend", backend)
    await_steps(job, directory, 2)
    os.killpg(job.pid, number)
    assert "--resume" in job.expect(128 + number, within=20).log
    done = tiny.steps_logged(directory)
    run = train(REPEATABLE | {"trainer.epochs": max(12, done // 4 + 1)}, "--resume", directory=directory)
    assert run.summary["resumed_from_update"] == done
    tiny.assert_close(run.column("loss")[:48], unbroken.column("loss"), 1e-3)
    assert sum(rank["rows"] for rank in run.summary["ranks"]) == 5 * run.summary["updates"]


def test_max_time_saves(train):
    run = train(ENDLESS, "--max_time", 2)
    assert run.summary["status"] == "max_time"
    assert int(run.checkpoints[-1].stem[-8:]) == run.summary["updates"]


def test_more_epochs_on_more_ranks_after_everything_has_moved(train, tiny_config, unbroken, tmp_path):
    batches = {"trainer.effective_batch_size": None}
    first = train(REPEATABLE | batches)
    moved = {
        "base_model": shutil.copytree(tiny_config["base_model"], tmp_path / "model"),
        "training_set": shutil.copy(tiny_config["training_set"], tmp_path / "other.jsonl"),
    }
    directory = shutil.move(first.directory, tmp_path / "run")
    run = train(REPEATABLE | batches | moved | {"trainer.epochs": 3}, "--resume", nproc=2, directory=directory)
    assert run.summary["resumed_from_update"] == 8 and "12 steps of 6 rows" in run.log
    tiny.assert_close(run.column("loss"), unbroken.column("loss")[:12], 1e-4)


def test_changes_to_the_result_are_refused(train, tmp_path):
    directory = train().directory
    before = (directory / "metrics.jsonl").read_text()
    for changes, code, message in [
        ({"adapter.r": 2}, 2, "adapter.r: was 4, is now 2"),
        ({"trainer.epochs": 1}, 2, "Raise trainer.epochs"),
        ({"training_set": tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(20, seed=9))}, 3, "data has changed"),
        ({"base_model": tiny.write_llama(tmp_path / "model", seed=1)}, 3, "model has changed"),
    ]:
        assert message in train(changes, "--resume", directory=directory, code=code).log
    assert (directory / "metrics.jsonl").read_text() == before
    run = train({"trainer.epochs": 3, "trainer.precision": "float16"}, "--resume", directory=directory)
    assert run.summary["updates"] == 12


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_checkpoint_is_passed_over(train, unbroken, damage):
    first = train(REPEATABLE)
    content = bytearray(first.checkpoints[-1].read_bytes())
    content[-9] ^= 1
    first.checkpoints[-1].write_bytes(content[: 5000 if damage == "truncated" else None])
    run = train(LONG, "--resume", directory=first.directory)
    assert "damaged checkpoint" in run.log and run.summary["resumed_from_update"] == 4
    assert_identical(run, unbroken)


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, unbroken):
    first = train(REPEATABLE)
    room = first.checkpoints[-1].stat().st_size // 2

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    failed = train(LONG, "--resume", directory=first.directory, code=4, preexec_fn=limit_files)
    assert "update-00000012" in failed.log and not any(first.directory.rglob("*.partial"))
    run = train(LONG, "--resume", directory=first.directory)
    assert run.summary["resumed_from_update"] == 8
    assert_identical(run, unbroken)


def test_two_runs_cannot_write_one_directory(train, prepare, background):
    arguments, directory = prepare(ENDLESS)
    await_steps(background(*arguments), directory, 1)
    assert "another run" in train(ENDLESS, "--resume", directory=directory, code=2).log


def test_a_killed_rank_is_restarted_from_the_last_checkpoint(prepare, background, unbroken):
    arguments, directory = prepare(REPEATABLE | {"trainer.epochs": 40}, nproc=2)
    job = background(*arguments, "--max_restarts", 1)
    await_steps(job, directory, 5)
    os.kill(children_of(job.pid)[1], signal.SIGKILL)
    assert len(job.expect(0, within=120).errors) == 1
    run = tiny.Run(directory)
    assert run.summary["resumed_from_update"] >= 4 and run.column("update") == list(range(1, 161))
    tiny.assert_close(run.column("loss")[:48], unbroken.column("loss"), 1e-3)


def test_a_stopped_rank_is_named_and_a_killed_launcher_leaves_no_worker(prepare, background):
    for victim in ("rank", "launcher"):
        arguments, directory = prepare(ENDLESS, nproc=2)
        job = background(*arguments, "--stall_timeout", 3)
        await_steps(job, directory, 1)
        workers = children_of(job.pid)
        if victim == "rank":
            os.kill(workers[1], signal.SIGSTOP)
            assert "rank 1" in job.expect(4).errors[0]
        else:
            os.kill(job.pid, signal.SIGKILL)
        wait_until(lambda workers=workers: not any(map(alive, workers)), 10)
