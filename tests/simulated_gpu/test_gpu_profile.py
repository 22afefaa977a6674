"""FINETUNE_PROFILE's output, timed by the simulated card's clock."""

import json

import pytest
import tiny
from byte_model import make_pairs, unseen, write_byte_model


def read_profile(path):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert all(list(line) == ["op", "calls", "ms"] and line["calls"] > 0 and line["ms"] >= 0 for line in lines)
    assert [line["ms"] for line in lines] == sorted((line["ms"] for line in lines), reverse=True)
    return {line["op"]: line for line in lines}


def matmuls_in(profile):
    return [line for op, line in profile.items() if op.startswith("matmul ")]


@pytest.mark.parametrize(
    ("name", "precision", "late"), [("h100", "bfloat16", "side"), ("h100", "fp8", "main"), ("l4", "fp8", "side")]
)
def test_a_training_step(card, train_on, tmp_path, name, precision, late):
    path, simulator = tmp_path / "profile.jsonl", card(name, late=late)
    changes = {"trainer.precision": precision, "trainer.recompute": "full"}  # so that no layer stays dequantised
    run = train_on(simulator, changes, env={"FINETUNE_PROFILE": str(path)})
    profile, last = read_profile(path), simulator.steps()[-1]
    assert sum(line["calls"] for line in matmuls_in(profile)) == last["algorithm_21"]
    assert all(line["ms"] == pytest.approx(0.02 * line["calls"]) for line in matmuls_in(profile))
    attention = profile["flash attention"]["calls"] + profile["flash attention's gradient"]["calls"]
    assert attention == last["flash_attention_calls"]
    assert profile["the optimizer's step"]["calls"] == 1 and profile["the rest of the update"]["ms"] > 0
    assert {"RMSNorm", "copying", "gathering rows", "4-bit dequantisation (side stream)"} <= set(profile)
    assert run.adapter_file.read_bytes() == train_on(card(name), changes).adapter_file.read_bytes()


def test_a_decoding_step(card, train_on, finetune, tmp_path):
    answered = [{"prompt": pair["prompt"], "answer": pair["chosen"]} for pair in make_pairs(4)]
    path, rows = tmp_path / "profile.jsonl", tiny.write_rows(tmp_path / "rows.jsonl", answered)
    changes = {"base_model": write_byte_model(tmp_path / "model"), "training_set": rows}
    changes |= {"validation_set": tiny.write_rows(tmp_path / "held_out.jsonl", map(unseen, answered))}
    changes |= {"generation": {"do_sample": False, "max_new_tokens": 4}, "trainer.sample_answers": 1}
    run = train_on(card(), changes, env={"FINETUNE_PROFILE": str(path)})
    assert "Try it with" in run.log and "the rest of the update" in read_profile(path)

    arguments, h100 = ["predict", "--model_path", run.directory, "--dataset", rows], card()
    answers = finetune(*arguments, env=h100.variables() | {"FINETUNE_PROFILE": str(path)}).stdout
    profile = read_profile(path)
    layers = json.loads((tmp_path / "model/config.json").read_text())["num_hidden_layers"]
    assert profile["attention to the KV cache"]["calls"] == layers and "the rest of the step" in profile
    assert h100.totals()["graph_launches"] == 0 and answers == finetune(*arguments, env=card().variables()).stdout


def test_the_cpu_says_that_it_has_none(train, tmp_path):
    run = train({"trainer.epochs": 1}, "--device", "cpu", env={"FINETUNE_PROFILE": str(tmp_path / "profile.jsonl")})
    assert run.log.count("FINETUNE_PROFILE does not apply") == 1 and not (tmp_path / "profile.jsonl").exists()
