"""The cache of features, sharing, backends, the plan and resuming, in runs with pictures."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny
from jobs import wait_until
from picture_rows import ROWS, write_rows
from PIL import Image
from vision_models import draw_picture, write_vision_model

EPOCHS = {"trainer.epochs": 2, "adapter.dropout": 0.1, "quantization": {"bits": 4}}
# A child's peak starts at its parent's, so a small process stands between.
PEAK = "import os, sys; print(os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss)"


@pytest.fixture
def cache(tmp_path):
    return {"FINETUNE_CACHE": str(tmp_path / "cache")}


def features_in(cache):
    return [entry for entry in os.scandir(cache["FINETUNE_CACHE"] + "/pictures") if entry.name.endswith(".features")]


def tower_runs(run):
    return int(re.search(r"the vision tower ran on (\d+) of", run.log)[1])


def test_the_tower_runs_once_for_each_distinct_picture(train, seeing, pictures, cache, tmp_path):
    folder = shutil.copytree(pictures, tmp_path / "data")
    shutil.copy(folder / "a.png", folder / "copy.png")
    changes = seeing(rows=write_rows(folder, [*ROWS, ROWS[0] | {"images": ["copy.png"]}])) | EPOCHS
    first, again = train(changes, env=cache), train(changes, env=cache)
    assert (tower_runs(first), tower_runs(again), len(features_in(cache))) == (4, 0, 4)
    assert again.column("loss") == first.column("loss")

    os.truncate(features_in(cache)[0], 100)
    repaired = train(changes, env=cache)
    assert tower_runs(repaired) == 1 and repaired.column("loss") == first.column("loss")

    draw_picture(99, 25, 50).save(folder / "b.png")
    changed = train(changes, env=cache)
    assert tower_runs(changed) == 1 and changed.column("loss") != first.column("loss")
    assert "cannot resume: the data has changed" in train(changes, "--resume", directory=first.directory, code=3).log


def test_a_picture_is_shared_only_with_itself(train, preview, seeing, pictures):
    def computed(rows):
        changes = seeing("gemma3", write_rows(pictures, rows, "two.jsonl"))
        run = train(changes)
        return run.summary["tokens"] - run.summary["computed_tokens"], preview(changes)[0]["input_ids"]

    saved, ids = computed([ROWS[0], ROWS[1]])
    placeholder = max(ids, key=ids.count)
    assert saved > ids.index(placeholder) + 16
    assert computed([ROWS[0], ROWS[2]])[0] == ids.index(placeholder)


@pytest.mark.parametrize(
    ("name", "backend", "changes"),
    [
        ("qwen3_vl", "pipeline", {"backend.device_map": {"0": [0, 0], "1": [1, 2]}}),
        ("gemma3", "fsdp", {"trainer.recompute": "full", "trainer.kernels": "plain"}),
        ("gemma4_two_way", "local", {"trainer.pass_tokens": 1}),
    ],
)
def test_two_ranks_learn_as_one_that_shares_nothing(train, seeing, cache, name, backend, changes):
    run = train(seeing(name) | EPOCHS | changes | {"backend.type": backend}, nproc=2, env=cache)
    assert tower_runs(run) == 4
    tiny.assert_same_training(run, train(seeing(name) | EPOCHS | {"trainer.share_prefix": False}))


def test_the_cache_keeps_to_its_size(train, seeing, cache):
    expected = train(seeing() | EPOCHS, env=cache)
    whole = sum(entry.stat().st_size for entry in features_in(cache))
    train(seeing("gemma3") | {"preprocessing.image_cache_size": f"{whole}B"}, env=cache)
    assert 4 < len(features_in(cache)) < 8 and sum(entry.stat().st_size for entry in features_in(cache)) <= whole

    shutil.rmtree(cache["FINETUNE_CACHE"])
    short = train(seeing() | EPOCHS | {"preprocessing.image_cache_size": f"{whole // 2}B"}, env=cache)
    assert "the vision tower stays in memory" in short.log and short.column("loss") == expected.column("loss")
    assert 0 < sum(entry.stat().st_size for entry in features_in(cache)) <= whole // 2


def test_a_running_job_keeps_its_features_and_outlives_their_loss(
    background, prepare, train, environment, seeing, cache, monkeypatch
):
    monkeypatch.setitem(environment, "FINETUNE_CACHE", cache["FINETUNE_CACHE"])
    arguments, directory = prepare(seeing() | {"trainer.epochs": 100_000})
    job = background(*arguments)
    wait_until(lambda: tiny.steps_logged(directory) > 0)
    own = {entry.path for entry in features_in(cache)}
    train(seeing("gemma3") | {"preprocessing.image_cache_size": "1KiB"})
    assert own == {entry.path for entry in features_in(cache)}

    for path in own:
        Path(path).unlink()
    wait_until(lambda: "features have vanished" in job.log)
    steps = tiny.steps_logged(directory)
    wait_until(lambda: tiny.steps_logged(directory) > steps + 1)


def test_a_resumed_run_is_exact(train, seeing):
    changes = seeing("idefics3") | EPOCHS | {"trainer.effective_batch_size": 4}
    stopped = train(changes | {"trainer.epochs": 1})
    resumed = train(changes, "--resume", directory=stopped.directory)
    assert resumed.column("loss") == train(changes).column("loss")


@pytest.mark.parametrize("cache_size", ["1GiB", "1KiB"])
def test_the_plan_covers_the_tower(finetune, prepare, train, seeing, cache, tmp_path, cache_size):
    wide = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    model = write_vision_model(tmp_path / "model", "gemma3", vision=wide)
    changes = seeing() | {"base_model": model, "preprocessing.image_cache_size": cache_size}
    plan = json.loads(finetune("validate", "--plan", "--json", "--device", "cpu", *prepare(changes)[0][:2]).stdout)
    stage = plan["stages"][0]
    assert stage["tower_gib"] > 0.02 and stage["tower_stays"] == (cache_size == "1KiB")
    peak = train(changes, "--device", "cpu", env=cache).summary["ranks"][0]["peak_memory_gib"]
    assert 0.5 * plan["peak_memory_gib"] < peak <= plan["peak_memory_gib"]

    refusal = train(changes | {"trainer.memory_limit": "16MiB"}, "--device", "cpu", code=4).log
    assert "the vision tower takes" in refusal
    train(changes | {"trainer.memory_limit": tiny.suggested_limit(refusal)}, "--device", "cpu")


@pytest.mark.parametrize("kind", ["kto", "reward", "grpo"])
def test_other_objectives_see_the_picture(train, seeing, pictures, kind):
    def first_gradient(image):
        prompt, answer = ROWS[0]["messages"]
        row = {"images": [image], "prompt": [prompt], "chosen": [answer], "rejected": [answer | {"content": "no"}]}
        changes = {"prompt.chat.column": "prompt", "trainer.type": kind}
        if kind == "grpo":
            row = {"images": [image], "prompt": [prompt]}
            changes |= {
                "trainer.rewards": [{"type": "length", "target": 1}, {"type": "regex", "pattern": "^.?[a-m]"}],
                "generation.max_new_tokens": 5,
            }
        rows = write_rows(pictures, [row, row | {"images": ["c.png"]}], "objective.jsonl")
        return train(seeing(rows=rows) | changes).column("grad_norm")[0]

    assert 0 < first_gradient("a.png") != first_gradient("like_a.png") > 0


@pytest.mark.parametrize("inside", [False, True], ids=["files", "parquet"])
def test_host_memory_is_flat_in_the_pictures(programs, environment, prepare, seeing, cache, tmp_path, inside):
    def peak_mib(count):
        rows = []
        for seed in range(count):
            noise = Image.fromarray(np.random.default_rng(seed).integers(0, 255, (400, 900, 3), np.uint8))
            noise.save(file := tmp_path / f"{seed}.png", compress_level=0)
            turns = [{"role": "user", "content": "<image>what"}, {"role": "assistant", "content": "noise"}]
            rows.append({"images": [{"bytes": file.read_bytes()} if inside else file.name], "messages": turns})
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet", row_group_size=10)
        arguments, directory = prepare(seeing(rows=tmp_path / "rows.parquet"))
        command = [programs / "finetune", *map(str, arguments), "--device", "cpu"]
        log = subprocess.run(
            [sys.executable, "-S", "-c", PEAK, *command],
            env=os.environ | environment | cache,
            capture_output=True,
            check=True,
        )
        assert tiny.Run(directory).summary["status"] == "finished"
        return int(log.stdout.split()[-1]) / 1024

    assert peak_mib(100) - peak_mib(10) < 25  # the further pictures have 93 MiB
