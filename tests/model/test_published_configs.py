"""The config.json files of published models."""

import json

import pytest

MIXTURES = ["qwen3_moe", "qwen2_moe", "mixtral", "olmoe", "granitemoe", "gpt_oss", "qwen3_5_moe", "qwen3_next"]
OTHERS = ["qwen3_5", "qwen3_5-27b", "gemma4-e2b", "gemma4-moe", "gemma4-dense-nvfp4", "lfm2"]


@pytest.mark.parametrize("name", MIXTURES + OTHERS)
def test_published_configs_are_planned(finetune, prepare, shared, tmp_path, name):
    config = json.loads((shared / "data/family-configs" / name / "config.json").read_text())
    config.pop("quantization_config", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments, _ = prepare({"base_model": tmp_path, "adapter.dropout": 0, "trainer.precision": None})
    assert "predicted peak memory" in finetune("validate", *arguments[:2], "--gpu", "h100").stdout
