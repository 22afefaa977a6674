"""What a run does and leaves."""

import json
import math
import re
import urllib.request

import numpy as np
import pytest
import tiny
import yaml
from jobs import free_port, wait_until

SUMMARY_KEYS = {"run_directory", "adapter", "updates", "train_loss", "validation_loss", "test_loss", "tokens_per_s"}
SUMMARY_KEYS |= {"peak_memory_gib", "resumed_from_update", "plan", "ranks"}


def test_the_run_directory(finetune, tiny_config, tmp_path):
    config = tiny.write_config(tmp_path / "config.yaml", tiny_config)
    result = finetune("--config", config, "--json", cwd=tmp_path)
    run = tiny.Run(tmp_path / "results" / "experiment_run")
    summary = json.loads(result.stdout)
    assert summary == run.summary and summary.keys() >= SUMMARY_KEYS
    assert (summary["updates"], summary["test_loss"], summary["resumed_from_update"]) == (8, None, 0)
    assert "8 steps of 6 rows" in result.stderr and "\r" not in result.stderr
    assert run.column("update") == list(range(1, 9)) and run.column("epoch") == [1] * 4 + [2] * 4
    assert sum(run.column("tokens")) == 2 * sum(len(row["input_ids"]) for row in tiny.make_rows(20))

    losses = run.column("loss", "evaluation")
    assert summary["validation_loss"] == losses[1] < losses[0]
    statistics = json.loads((run.directory / "training_statistics.json").read_text())
    assert statistics["validation"]["answer"] == {"loss": losses, "perplexity": pytest.approx(np.exp(losses))}
    assert json.loads((run.directory / "description.json").read_text())["config"]["adapter"]["r"] == 4
    assert yaml.safe_load((run.directory / "config.yaml").read_text())["trainer"]["epochs"] == 2

    finetune("train", "--config", run.directory / "config.yaml", cwd=tmp_path)
    again = tiny.Run(tmp_path / "results" / "experiment_run_0")
    tiny.assert_same_training(again, run)
    assert summary["ranks"][0]["device"] != "cpu" or again.adapter_file.read_bytes() == run.adapter_file.read_bytes()


def test_runs_started_at_once_never_share_a_directory(background, tiny_config, tmp_path):
    config = tiny.write_config(tmp_path / "config.yaml", tiny.changed(tiny_config, {"trainer.epochs": 1}))
    for job in [background("--config", config, "--output_directory", tmp_path / "runs") for _ in range(3)]:
        job.expect(0)
    assert [tiny.Run(folder).summary["updates"] for folder in (tmp_path / "runs").iterdir()] == [4] * 3


def test_a_directory_that_holds_a_run_is_refused(train):
    run = train({"trainer.epochs": 1})
    before = run.adapter_file.read_bytes()
    assert "--resume" in train(directory=run.directory, code=2).log
    assert run.adapter_file.read_bytes() == before


def test_ludwigs_steps_are_batches(train):
    batches = {"trainer.effective_batch_size": None, "trainer.batch_size": 2, "trainer.gradient_accumulation_steps": 2}
    run = train(batches | {"trainer.train_steps": 10, "trainer.steps_per_checkpoint": 4}, nproc=2)
    assert "5 steps of 8 rows" in run.log
    assert run.column("update", "evaluation") == [2, 4, 5]


def test_early_stopping_keeps_the_best_adapter(train, tmp_path):
    noise = np.random.default_rng(0).integers(3, 100, (5, 20)).tolist()
    held_out = tiny.write_rows(tmp_path / "noise.jsonl", [{"input_ids": ids} for ids in noise])
    changes = {"validation_set": held_out, "test_set": held_out, "trainer.learning_rate": 0.03}
    run = train(changes | {"trainer.epochs": 30, "trainer.early_stop": 3})
    losses = [event["loss"] for event in run.events("evaluation") if event["split"] == "validation"]
    best = int(np.argmin(losses)) + 1
    assert len(losses) == best + 3 < 30
    assert run.summary["validation_loss"] == run.summary["test_loss"] == min(losses)
    assert [int(path.stem[-8:]) for path in run.checkpoints] == [4 * best, 4 * (best + 2), 4 * (best + 3)]
    for name, values in train(changes | {"trainer.epochs": best}).adapter.items():
        tiny.assert_close(run.adapter[name], values, 1e-4, name)


@pytest.mark.parametrize("nproc", [1, 2])
def test_divergence_keeps_the_last_good_adapter(train, nproc):
    optimizer = {"type": "adamw", "weight_decay": 1e9}  # multiplies the adapter until it overflows
    run = train({"trainer.optimizer": optimizer, "validation_set": None}, nproc=nproc, code=5)
    assert run.log.count("training diverged") == 1 and "trainer.learning_rate" in run.log
    assert all(map(math.isfinite, run.column("loss")))
    assert all(np.isfinite(values).all() for values in run.adapter.values())


def test_the_route_of_a_t4_converges_like_bfloat16_and_recovers_from_overflow(train):
    longer = {"trainer.epochs": 5}
    reference = train(longer | {"trainer.precision": "bfloat16"})
    t4 = {"trainer.precision": "float16", "trainer.portable_attention": True, "trainer.initial_loss_scale": 2**26}
    run = train(longer | t4, nproc=2)
    assert "step 1 overflowed float16" in run.log
    assert run.column("update") == reference.column("update")
    assert run.column("loss")[-1] < 0.7 * run.column("loss")[0]
    for key in ("train_loss", "validation_loss"):
        tiny.assert_close([run.summary[key]], [reference.summary[key]], 0.03, key)


def test_fp8_learns_and_is_evaluated_in_16_bits(finetune, train):
    runs = [train({"trainer.precision": name}) for name in ("fp8", "bfloat16")]
    losses = [run.summary["validation_loss"] for run in runs]
    assert losses[0] != losses[1]
    tiny.assert_close(*losses, 0.03)
    again = finetune("evaluate", "-m", runs[0].directory, "--set", "trainer.precision=bfloat16", "--json")
    tiny.assert_close(json.loads(again.stdout)["loss"], losses[0], 1e-3)


def test_prometheus_metrics(prepare, background):
    port = free_port()
    arguments, directory = prepare({"trainer.epochs": 10000})
    job = background(*arguments, "--metrics_port", port)
    wait_until(lambda: tiny.Run(directory).checkpoints or job.process.poll() is not None)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    for name in ("finetune_loss", "finetune_tokens_per_second"):
        assert float(re.search(rf"^{name} (\S+)$", text, re.MULTILINE)[1]) > 0


def test_doctor(finetune):
    checks = [json.loads(line) for line in finetune("doctor", "--json", "--nproc", 2).stdout.splitlines()]
    assert all(check["ok"] for check in checks)
    assert {"build", "host"} < {check["check"] for check in checks}
    assert [check["detail"].split(" 64.0 MiB")[0] for check in checks[-3:]] == [
        "2 ranks summed",
        "2 ranks gathered",
        "neighbours sent",
    ]


@pytest.mark.parametrize(
    ("keys", "message", "evaluates"),
    [
        ({"lora_scale": 4.0}, "`lora_scale` is not a key of PEFT", True),
        ({"init_lora_weights": "mica"}, "freezes every B", True),
        ({"init_lora_weights": "OLoRA"}, "needs a base that PEFT changes", False),
    ],
)
def test_an_adapter_is_not_trained_further_under_keys_that_are_not_obeyed(finetune, train, keys, message, evaluates):
    run = train({"trainer.epochs": 1})
    file = run.adapter_file.with_name("adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))
    assert message in train({}, "--model_load_path", run.directory, code=3).log
    finetune("evaluate", "-m", run.directory, code=0 if evaluates else 3)
