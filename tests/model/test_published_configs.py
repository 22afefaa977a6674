"""The config.json files of published models."""

import json

import pytest

MIXTURES = ["qwen3_moe", "qwen2_moe", "mixtral", "olmoe", "granitemoe", "gpt_oss", "qwen3_5_moe", "qwen3_next"]
OTHERS = ["qwen3_5", "qwen3_5-27b", "gemma4-e2b", "gemma4-moe", "gemma4-dense-nvfp4", "lfm2"]
OTHERS += ["qwen3_vl", "idefics3"]


@pytest.mark.parametrize("name", MIXTURES + OTHERS)
def test_published_configs_are_planned(finetune, prepare, shared, tmp_path, name):
    config = json.loads((shared / "data/family-configs" / name / "config.json").read_text())
    config.pop("quantization_config", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments, _ = prepare({"base_model": tmp_path, "adapter.dropout": 0, "trainer.precision": None})
    assert "predicted peak memory" in finetune("validate", *arguments[:2], "--gpu", "h100").stdout


@pytest.mark.parametrize(("name", "gibibytes"), [("gpt_oss", 12.8), ("qwen3_moe-fp8", 29.0)])
def test_quantised_models_are_planned_at_their_own_size(finetune, prepare, shared, name, gibibytes):
    """gpt-oss-20b has 19.1 billion weights of 4.25 bits and 1.8 of 16; Qwen3-30B-A3B 29.9 of 8 bits and 0.6 of 16."""
    changes = {"base_model": shared / "data/family-configs" / name, "quantization": None, "trainer.precision": None}
    arguments, _ = prepare(changes | {"adapter.dropout": 0})
    plan = json.loads(finetune("validate", *arguments[:2], "--gpu", "h100", "--json").stdout)
    assert plan["stages"][0]["weights_gib"] == pytest.approx(gibibytes, rel=0.01)
