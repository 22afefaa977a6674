"""Preference training under every way of splitting a step into micro-batches, and in every command."""

import functools
import json

import numpy as np
import pytest
import tiny
from byte_model import answered, make_pairs

PAIRS = make_pairs()
FOUR_BIT = {"quantization": {"bits": 4}}


@pytest.fixture(scope="module")
def plain(learn):
    return functools.cache(lambda kind: learn(PAIRS, FOUR_BIT | {"trainer.type": kind}))


@pytest.mark.parametrize(
    ("kind", "backend", "nproc", "changes"),
    [
        ("dpo", "local", 1, {"trainer.share_prefix": False, "trainer.pass_tokens": 1}),  # pairs are split
        ("dpo", "pipeline", 2, {"trainer.recompute": "full"}),
        ("simpo", "fsdp", 3, {"trainer.pass_tokens": 1}),
        ("orpo", "local", 3, {}),
        ("kto", "fsdp", 2, {"trainer.pass_tokens": 50}),
        ("reward", "pipeline", 3, {"trainer.share_prefix": False, "trainer.pass_tokens": 1}),
        ("reward", "local", 2, {"trainer.recompute": "offload"}),
    ],
)
def test_losses_do_not_depend_on_ranks_or_packing(learn, plain, kind, backend, nproc, changes):
    run = learn(PAIRS, FOUR_BIT | {"trainer.type": kind, "backend.type": backend} | changes, nproc=nproc)
    tiny.assert_same_training(run, plain(kind), 1e-3)


@pytest.mark.parametrize("kind", ["dpo", "kto", "reward"])
def test_memory_stays_within_the_plan(learn, kind):
    long = [{key: 12 * text for key, text in pair.items()} for pair in PAIRS]
    summary = learn(long, {"trainer.type": kind, "trainer.epochs": 1, "trainer.recompute": "full"}).summary
    assert summary["peak_memory_gib"] <= summary["plan"]["peak_memory_gib"]


def test_a_pairs_prompt_is_computed_once(plain):
    lengths = [
        len(answered(pair["prompt"], pair[side])["input_ids"]) for pair in PAIRS for side in ("chosen", "rejected")
    ]
    prompts = sum(1 + len(pair["prompt"]) for pair in PAIRS)
    summary = plain("dpo").summary
    assert summary["tokens"] == 2 * sum(lengths)
    assert summary["computed_tokens"] <= 2 * (sum(lengths) - prompts)
    assert sum(rank["rows"] for rank in summary["ranks"]) == 40


@pytest.mark.parametrize(
    "changes",
    [
        {"trainer.type": "dpo", "quantization": {"bits": 8}, "adapter.use_dora": True, "trainer.should_shuffle": True},
        {"trainer.type": "kto", "adapter.init_lora_weights": "pissa", "trainer.precision": "float16"} | FOUR_BIT,
        {"trainer.type": "reward", "trainer.precision": "bfloat16"},
    ],
)
def test_resuming_is_exact_and_evaluate_agrees(learn, lines, changes):
    whole = learn(PAIRS, changes)
    part = learn(PAIRS, changes | {"trainer.epochs": 1})
    resumed = learn(PAIRS, changes, "--resume", directory=part.directory)
    assert resumed.summary["resumed_from_update"] == 5
    assert resumed.column("loss") == whole.column("loss")
    assert resumed.adapter_file.read_bytes() == whole.adapter_file.read_bytes()

    (scores,) = lines("evaluate", "--model_path", resumed.directory)
    assert scores["rows"] == 5
    assert scores["loss"] == pytest.approx(whole.summary["validation_loss"], rel=1e-2)
    assert scores["preference_accuracy"] == whole.summary["validation_metrics"]["preference_accuracy"]
    assert scores["preference_accuracy"] in [met / scores["rows"] for met in range(scores["rows"] + 1)]
    if changes["trainer.type"] != "reward":
        assert scores["base"]["margin"] == 0
        assert scores["base"]["loss"] == pytest.approx(np.log(2) if changes["trainer.type"] == "dpo" else 0.5)


def test_a_preference_run_answers_reports_and_exports(plain, lines, finetune, tmp_path):
    run = plain("dpo")
    assert run.column("preference_accuracy", "evaluation")[-1] == 1
    assert "preference_accuracy" in (run.directory / "report.html").read_text()
    answers = lines(
        "predict", "--model_path", run.directory, "--split", "validation", "--set=generation.max_new_tokens=3"
    )
    assert [line["row"] for line in answers] == list(range(5))
    assert lines("evaluate", "--model_path", run.directory, "--generate", "--rows", 3)[0]["answers"] == 3
    finetune("export", "--model_path", run.directory, "--format", "merged", "--output", tmp_path / "merged")
    assert (tmp_path / "merged" / "model.safetensors").exists()


def test_a_reward_run_from_before_margins_is_scored_without_them(learn, lines):
    run = learn([pair | {"margin": 2} for pair in PAIRS], {"trainer.type": "reward"})

    def loss():
        return lines("evaluate", "--model_path", run.directory)[0]["loss"]

    with_margins = loss()
    file = run.directory / "model" / "model_hyperparameters.json"
    settings = json.loads(file.read_text())
    settings["trainer"]["margin_column"] = None
    file.write_text(json.dumps(settings))
    without = loss()
    del settings["trainer"]["margin_column"]
    file.write_text(json.dumps(settings))
    assert loss() == without < with_margins


def test_dropout_is_off_and_a_changed_loss_does_not_resume(learn, plain):
    changes = FOUR_BIT | {"trainer.type": "dpo"}
    run = learn(PAIRS, changes | {"adapter.dropout": 0.5})
    assert "adapter.dropout: no effect" in run.log
    assert run.column("loss") == plain("dpo").column("loss")
    refused = learn(PAIRS, changes | {"trainer.beta": 0.2}, "--resume", directory=run.directory, code=2)
    assert "trainer.dpo_beta: was 0.1, is now 0.2" in refused.log


def test_a_sweep_ranks_by_preference_accuracy(plain, lines, tmp_path):
    config = plain("dpo").directory / "config.yaml"
    grid = ["--grid", "trainer.learning_rate=0,0.003", "--set", "hyperopt={metric: preference_accuracy}"]
    lines("sweep", "--config", config, *grid, "--run_directory", tmp_path / "sweep")
    results = json.loads((tmp_path / "sweep" / "hyperopt_statistics.json").read_text())["hyperopt_results"]
    assert [(each["parameters"]["trainer.learning_rate"], each["metric_score"]) for each in results] == [
        (0.003, 1),
        (0, 0),
    ]


def test_ludwigs_example_runs(finetune, shared, byte_model, rows_file, tmp_path):
    config = shared / "data/ludwig-configs/09_dpo.yaml"
    data = ["--dataset", rows_file(PAIRS), "--set", f"base_model={byte_model}"]
    finetune("--config", config, *data, "--run_directory", tmp_path / "run")
    assert tiny.Run(tmp_path / "run").column("loss") == [pytest.approx(np.log(2))]
