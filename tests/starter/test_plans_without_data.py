"""Sizing a job for a card that is not there."""

import json
from pathlib import Path

import pytest
import tiny

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192, "model_type": "llama"}


@pytest.fixture
def plan(finetune, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))

    def run(*args, config="qlora", **options):
        path = Path(__file__).parents[2] / f"configs/{config}.yaml"
        return finetune("validate", "--plan", "--config", path, "--base_model", tmp_path, *args, **options)

    return run


def test_the_plan_is_that_for_real_rows_of_that_length(plan, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [index] * 2048} for index in range(200)])
    made_up = json.loads(plan("--gpu", "Tesla T4", "--max_length", 2048, "--json").stdout)
    real = json.loads(
        plan(
            "--gpu", "t4", "--training_set", rows, "--set", "preprocessing.global_max_sequence_length=2048", "--json"
        ).stdout
    )
    assert made_up == real


def test_the_card_decides(plan):
    assert "1 x T4 in float16" in plan("--gpu", "T4", "--max_length", 512).stderr
    assert "4 x RTX-4090 in bfloat16" in plan("--gpu", "rtx 4090", "--max_length", 512, "--nproc", 4).stderr
    plan("--gpu", "H100", "--max_length", 8192, "--set", "quantization=null")
    unquantised = ["--gpu", "T4", "--max_length", 512, "--set", "quantization=null"]
    assert "streamed from host memory" in plan(*unquantised).stdout
    tiny.assert_says(plan(*unquantised, "--set", "trainer.offload_base=false", code=4).stderr, "GiB")
    tiny.assert_says(
        plan("--gpu", "T4", "--max_length", 512, "--set", "trainer.precision=bfloat16", code=2).stderr, "sm_80"
    )


@pytest.mark.parametrize("config", ["dpo", "grpo", "classifier", "mixture", "reward"])
def test_every_objective(plan, config):
    assert "1 x L4" in plan("--gpu", "L4", "--max_length", 1024, config=config).stderr


def test_mistakes(plan):
    tiny.assert_says(plan("--gpu", "A100", "--max_length", 512, code=2).stderr, "A100-40GB, A100-80GB")
    tiny.assert_says(plan("--gpu", "T4", "--max_length", 9000, code=2).stderr, "context is 8192")
    tiny.assert_says(plan("--gpu", "T4", code=2).stderr, "--max_length")
