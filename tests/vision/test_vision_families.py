"""The decoders of Qwen3-VL and SmolVLM on text, and adapters beside a frozen tower."""

import functools
import json

import pytest
import reference
import tiny
import torch
from peft import LoraConfig, get_peft_model
from reference import SHAPE, STACKS
from safetensors.torch import load_file, save_file
from vision_models import QWEN, SIGLIP, write_vision_model

PLAIN = {"quantization": None, "adapter.dropout": 0, "trainer.epochs": 1}
QWEN_TOWER = QWEN["vision"] | {"deepstack_visual_indexes": [0]}
SMOL = {"text_config": SHAPE | {"model_type": "llama"}, "vision_config": SIGLIP | {"image_size": 16}, "pad_token_id": 0}
# With no rope_theta or norm_topk_prob, so that the family's own apply.
WHOLE = {
    "qwen3_vl": {"text_config": SHAPE | {"head_dim": 24}, "vision_config": QWEN_TOWER, "tie_word_embeddings": True},
    "qwen3_vl_moe": {
        "text_config": SHAPE | reference.QWEN_EXPERTS | {"mlp_only_layers": [1]},
        "vision_config": QWEN_TOWER,
    },
    "idefics3": SMOL,
    "smolvlm": SMOL | {"tie_word_embeddings": True},
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    @functools.cache
    def write(family):
        if family not in WHOLE:
            return write_vision_model(tmp_path_factory.mktemp(family), family)
        return reference.write_model(tmp_path_factory.mktemp(family), family, **WHOLE[family])

    return write


def assert_same_loss(run, model):
    tiny.assert_close([run.summary["validation_loss"]], [reference.validation_loss(model)], 1e-5)


def wrapped(model):
    return [name for name, module in model.named_modules() if hasattr(module, "lora_A")]


@pytest.mark.parametrize("family", WHOLE)
def test_text_trains_and_merges_as_in_peft(train, finetune, whole, tmp_path, family):
    run = train(PLAIN | {"base_model": whole(family)})
    model = reference.with_saved_adapter(reference.load_base(whole(family)), run.summary["adapter"])
    assert_same_loss(run, model)
    assert all(".language_model." in name or ".text_model." in name for name in wrapped(model))
    assert len(wrapped(model)) == (19 if "moe" in family else 21)
    finetune("export", "-m", run.directory, "--format", "merged", "--output", tmp_path / "merged")
    assert_same_loss(run, reference.load_base(tmp_path / "merged"))


@pytest.mark.parametrize(
    ("family", "key", "name"),
    [
        ("qwen3_vl", "target_modules", "visual.blocks.0.attn.qkv"),
        ("qwen3_vl", "target_modules", "qkv"),
        ("qwen3_5", "target_modules", "linear_fc1"),
        ("qwen3_vl", "target_parameters", "merger.linear_fc2.weight"),
        ("qwen3_vl", "modules_to_save", "visual.merger"),
        ("gemma3", "target_modules", "vision_tower"),
        ("gemma3", "target_modules", "model.vision_tower.encoder.layers.0.self_attn.q_proj"),
        ("gemma3", "modules_to_save", "multi_modal_projector"),
        ("gemma4", "target_modules", "q_proj.linear"),
        ("gemma4", "target_modules", "embedding_projection"),
        ("idefics3", "target_modules", "fc1"),
        ("idefics3", "target_modules", "out_proj"),
        ("smolvlm", "target_modules", "modality_projection.proj"),
    ],
)
def test_a_target_in_the_tower_is_refused(train, whole, family, key, name):
    changes = {"base_model": whole(family), "adapter.target_modules": ["q_proj"]}
    changes[f"adapter.{key}"] = [name, "lm_head"] if key == "target_modules" else [name]
    log = train(PLAIN | changes, code=2).log
    assert f"adapter.{key}" in log and name in log
    tiny.assert_says(log, "tower.* frozen")


def test_a_misspelt_target_is_not_put_down_to_the_tower(train, whole):
    log = train(PLAIN | {"base_model": whole("idefics3"), "adapter.target_modules": ["q_prj"]}, code=2).log
    assert "has no module q_prj" in log and "frozen" not in log


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "gemma4"])
def test_the_default_targets_are_the_decoders_alone(train, whole, family):
    """These towers have a q_proj and a v_proj too."""
    run = train(PLAIN | {"base_model": whole(family), "adapter.target_modules": None})
    names = wrapped(reference.with_saved_adapter(reference.load_base(whole(family)), run.summary["adapter"]))
    assert {name.rpartition(".")[2] for name in names} == {"q_proj", "v_proj"}
    assert not any("vision" in name for name in names)


def test_an_adapter_that_changes_the_tower_takes_only_text(train, finetune, seeing, pictures, tmp_path):
    """After training on text, PEFT's adapter has the tower's tensors too, but with B at zero."""
    folder, targets = seeing("gemma3")["base_model"], {"target_modules": ["q_proj"]}
    get_peft_model(reference.load_base(folder), LoraConfig(**targets)).save_pretrained(tmp_path / "idle")
    reference.with_random_adapter(reference.load_base(folder), tmp_path / "active", **targets)
    for name in ("idle", "active"):
        log = train(PLAIN | reference.pretrained(tmp_path / name) | {"base_model": folder}).log
        assert ("the adapter changes the vision tower" in log) == (name == "active")
        code = 3 if name == "active" else 0
        predict = ["predict", "-m", tmp_path / name, "--prompt", "a", "--image", pictures / "a.png"]
        logs = [train(seeing("gemma3") | reference.pretrained(tmp_path / name), code=code).log]
        logs.append(finetune(*predict, "--set=generation.max_new_tokens=1", code=code).stderr)
        assert all(("pictures would give other results" in log) == (name == "active") for log in logs)


def test_stacks_of_experts_as_qwen3_vl_was_published(train, finetune, whole, tmp_path):
    """They are [experts, in, out], and the merged export keeps them so."""
    tensors = load_file(whole("qwen3_vl_moe") / "model.safetensors")
    stacks = [key for key in tensors if key.endswith(tuple(STACKS))]
    assert [tensors[key].shape for key in stacks] == [(6, 64, 48), (6, 96, 64)] * 2
    (base := tmp_path / "base").mkdir()
    (base / "config.json").write_text((whole("qwen3_vl_moe") / "config.json").read_text())
    turned = {key: tensors[key].mT.contiguous() for key in stacks}
    save_file(tensors | turned, base / "model.safetensors", {"format": "pt"})
    run = train(PLAIN | {"base_model": base})
    assert_same_loss(run, reference.with_saved_adapter(reference.load_base(base), run.summary["adapter"]))
    for kind in ("merged", "vllm-adapter"):
        finetune("export", "-m", run.directory, "--format", kind, "--output", tmp_path / kind)
    assert_same_loss(run, reference.load_base(tmp_path / "merged"))
    merged = load_file(tmp_path / "merged/model.safetensors")
    assert all(merged[key].shape == turned[key].shape and not torch.equal(merged[key], turned[key]) for key in stacks)
    assert load_file(tmp_path / "vllm-adapter/adapter_model.safetensors").keys() == run.adapter.keys()
    assert "experts" in json.loads((tmp_path / "vllm-adapter/adapter_config.json").read_text())["target_modules"]
