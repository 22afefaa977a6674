"""8 bits, and checkpoints that bitsandbytes has already quantised."""

import json

import bitsandbytes.functional as bnb
import pytest
import reference
import tiny
import torch
from reference import assert_matches, pretrained
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

MIXED = ["lm_head", "model.layers.1.mlp", "model.layers.2.self_attn.k_proj"]
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.float32}


def save_quantised(source, folder, **settings):
    options = {"dtype": torch.float32, "device_map": "cpu", "quantization_config": BitsAndBytesConfig(**settings)}
    AutoModelForCausalLM.from_pretrained(source, **options).save_pretrained(folder)
    return folder


def with_dequantised_int8(source, folder):
    """bitsandbytes' own 8-bit product also rounds its input, which ours does not."""
    model, stored = reference.load_base(source), load_file(folder / "model.safetensors")
    for name, module in model.named_modules():
        if f"{name}.SCB" in stored:
            module.weight.data = bnb.int8_vectorwise_dequant(stored[f"{name}.weight"], stored[f"{name}.SCB"])
    return model


def test_8_bit_codes_equal_those_of_bitsandbytes(probe, tiny_config):
    ours = probe({"quantization.bits": 8})
    weight = load_file(f"{tiny_config['base_model']}/model.safetensors")["model.layers.0.mlp.gate_proj.weight"]
    codes, scales, _ = bnb.int8_vectorwise_quant(weight.half())
    exact = weight.half().double() * 127 / scales[:, None]
    assert torch.equal(ours["gate.SCB"], scales.float())
    assert ((ours["gate.weight"] - exact).abs() <= 0.50001).all()
    # bitsandbytes' CPU code scales in float16, which moves a value by up to 1/16 before it is rounded.
    assert ((ours["gate.weight"] == codes) | ((exact.frac().abs() - 0.5).abs() < 0.1)).all()


@pytest.mark.parametrize(
    "settings",
    [
        FOUR_BITS,
        FOUR_BITS | {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": MIXED},
        FOUR_BITS | {"bnb_4bit_quant_storage": torch.bfloat16, "llm_int8_skip_modules": ["q_proj"]},  # and the head
        {"load_in_8bit": True, "llm_int8_skip_modules": MIXED},
    ],
)
def test_quantised_checkpoints_load_as_they_are(probe, train, tiny_config, tmp_path, settings):
    source = tiny_config["base_model"]
    folder = save_quantised(source, tmp_path / "model", **settings)
    base = with_dequantised_int8(source, folder) if "load_in_8bit" in settings else reference.load_base(folder)
    model = reference.with_random_adapter(base, tmp_path / "adapter")
    assert_matches(probe(pretrained(tmp_path / "adapter") | {"base_model": folder}), model)
    if settings.get("llm_int8_skip_modules") == MIXED:
        changes = {"base_model": folder, "quantization": None, "trainer.epochs": 1}
        sharded = train(changes, "--backend", "fsdp", nproc=2)
        assert "already quantised" in sharded.log
        tiny.assert_same_training(sharded, train(changes))


def test_other_layouts_are_refused(train, tiny_config, tmp_path):
    file = save_quantised(tiny_config["base_model"], tmp_path, **FOUR_BITS) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    key = "model.layers.0.mlp.up_proj.weight.quant_state.bitsandbytes__fp4"
    state = json.loads(bytes(tensors[key].tolist())) | {"blocksize": 128}
    save_file(tensors | {key: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)}, file)
    tiny.assert_says(train({"base_model": tmp_path}, code=3).log, "layers.0.mlp.up_proj has blocks of another size")
