"""Against Transformers, PEFT and bitsandbytes."""

import hashlib
import json
import os
import subprocess

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import reference
import tiny
import torch
from safetensors.torch import load_file

ROWS = tiny.make_rows(5, seed=2)
QUANTIZATIONS = {
    "unquantised": None,
    "nf4": {"bits": 4},
    "nf4-plain-scales": {"bits": 4, "bnb_4bit_use_double_quant": False},
    "fp4": {"bits": 4, "bnb_4bit_quant_type": "fp4"},
}
SHAPE = {key: value for key, value in tiny.LLAMA.items() if key not in ("model_type", "architectures", "rope_theta")}
SHAPE |= {"pad_token_id": 0}
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 20, "sliding_window": 7, "tie_word_embeddings": True}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 3.0, 4.0]}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 24}
FAMILIES = {
    "llama3-tied": ("llama", {"tie_word_embeddings": True, "rope_scaling": LLAMA3 | ORIGINAL}),
    "linear-biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ),
    "yarn": ("llama", {"max_position_embeddings": 96, "rope_scaling": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5, "rope_scaling": LONG} | ORIGINAL),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"sliding_window_pattern": 2}),
}


@pytest.fixture
def probe(programs, tiny_config, tmp_path):
    def run(changes, rows=ROWS, program="probe"):
        changes = {
            "training_set": tiny.write_rows(tmp_path / "rows.jsonl", rows),
            "validation_set": None,
            "trainer.pass_tokens": 512,
        } | changes
        config = tiny.write_config(tmp_path / "config.yaml", tiny.changed(tiny_config, changes))
        environment = os.environ | {"FINETUNE_CACHE": str(tmp_path)}
        subprocess.run([programs / program, config, tmp_path / "probe.safetensors"], check=True, env=environment)
        return {name: value.clone() for name, value in load_file(tmp_path / "probe.safetensors").items()}

    return run


def pretrained(folder):
    return {"adapter": {"type": "lora", "pretrained_adapter_weights": folder}}


def assert_matches(ours, model, rows=ROWS, before_row=None, logits_too=True):
    loss, logits = reference.loss_and_logits(model, rows, before_row)
    loss.backward()
    tiny.assert_close(ours["loss"], [loss.item()], 1e-5, "loss")
    if logits_too:
        tiny.assert_close(ours["logits"][:, : tiny.VOCABULARY], logits.detach(), 1e-4, "logits")
    expected = reference.trained(model)
    assert {name for name in ours if "lora_" in name} == set(expected)
    for name, parameter in expected.items():
        tiny.assert_close(ours[name], parameter.grad, 1e-3, name)


@pytest.mark.parametrize("kind", QUANTIZATIONS)
def test_logits_and_gradients(probe, tiny_config, tmp_path, kind):
    base = reference.load_base(tiny_config["base_model"], QUANTIZATIONS[kind])
    model = reference.with_random_adapter(base, tmp_path / "adapter")
    assert_matches(probe(pretrained(tmp_path / "adapter") | {"quantization": QUANTIZATIONS[kind]}), model)


@pytest.mark.parametrize("name", FAMILIES)
def test_families(probe, tmp_path, name):
    family, settings = FAMILIES[name]
    folder = reference.write_model(tmp_path / "model", family, **SHAPE | settings)
    model = reference.with_random_adapter(reference.load_base(folder), tmp_path / "adapter")
    changes = pretrained(tmp_path / "adapter") | {"base_model": folder, "quantization": None}
    for recompute in ("none", "full"):
        model.zero_grad()
        # The probe's logits come before the soft cap.
        assert_matches(probe(changes | {"trainer.recompute": recompute}), model, logits_too=name != "gemma2")


def test_both_spellings_of_a_config_agree(probe, tmp_path):
    old = {"rope_theta": 500.0, "rope_scaling": LLAMA3 | ORIGINAL, "torch_dtype": "float32"}
    new = {"rope_theta": None, "rope_parameters": LLAMA3 | ORIGINAL | {"rope_theta": 500.0}, "dtype": "float32"}
    logits = [
        probe({"base_model": tiny.write_llama(tmp_path / f"model{index}", **spelling)})["logits"]
        for index, spelling in enumerate([old, new, {}])
    ]
    assert torch.equal(logits[0], logits[1]) and not torch.allclose(logits[0], logits[2], atol=0.01)


@pytest.mark.parametrize(
    ("program", "recompute", "settings"),
    [
        ("probe", "none", {}),
        ("probe", "partial", {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True}),
        ("probe", "offload", {"rank_pattern": {"k_proj": 1, "1.mlp.down_proj": 9}, "alpha_pattern": {"o_proj": 3}}),
        ("probe_on_host", "partial", {}),
    ],
)
def test_gradients_under_dropout(probe, tiny_config, tmp_path, program, recompute, settings):
    rows = ROWS[:2] if program == "probe_on_host" else ROWS
    base = reference.load_base(tiny_config["base_model"], {"bits": 4})
    model = reference.with_random_adapter(base, tmp_path / "adapter", lora_dropout=0.25, **settings)
    ours = probe(pretrained(tmp_path / "adapter") | {"trainer.recompute": recompute}, rows, program)
    assert_matches(ours, model, rows, reference.use_our_dropout(model, seed=42, probability=0.25, prefix=6))


def test_fp8_kernels_follow_their_twins_through_the_model(probe, tiny_config, tmp_path):
    reference.with_random_adapter(reference.load_base(tiny_config["base_model"]), tmp_path / "adapter")
    changes = pretrained(tmp_path / "adapter") | {"trainer.recompute": "full"}
    exact = probe(changes, ROWS[:1])
    for program in ("probe", "probe_on_host"):
        ours = probe(changes | {"trainer.precision": "fp8"}, ROWS[:1], program)
        gradients = [torch.cat([run[name].flatten() for name in exact if "lora_" in name]) for run in (ours, exact)]
        # Three bits of mantissa on both sides of every product leave an error of about a tenth.
        assert 0.01 < torch.dist(*gradients) / gradients[1].norm() < 0.25
        tiny.assert_close(ours["loss"], exact["loss"], 0.02)


@pytest.mark.parametrize("kind", ["nf4", "nf4-plain-scales", "fp4"])
def test_codes_equal_those_of_bitsandbytes(probe, tmp_path, kind):
    quantization = QUANTIZATIONS[kind]
    folder = tiny.write_llama(tmp_path / "model", hidden_size=200, intermediate_size=333, num_hidden_layers=1)
    ours = probe({"base_model": folder, "quantization": quantization})
    weight = load_file(folder / "model.safetensors")["model.layers.0.mlp.gate_proj.weight"]
    codes, state = bnb.quantize_4bit(
        weight,
        quant_type=quantization.get("bnb_4bit_quant_type", "nf4"),
        compress_statistics=quantization.get("bnb_4bit_use_double_quant", True),
    )
    values = [state.code[torch.stack([c.flatten() >> 4, c.flatten() & 15]).long()] for c in (ours["codes"], codes)]
    assert (values[0] != values[1]).sum() <= 1  # a value on a threshold
    assert torch.equal(ours["absmax"], state.absmax)
    assert ((ours["expanded"] - bnb.dequantize_4bit(codes, state)).abs() <= 1e-6).sum() >= weight.numel() - 1


@pytest.mark.parametrize(("kind", "optimizer"), [("unquantised", "adam"), ("nf4", "adamw")])
def test_ten_updates(train, tiny_config, tmp_path, kind, optimizer):
    rows = tiny.make_rows(30, seed=3)
    base = reference.load_base(tiny_config["base_model"], QUANTIZATIONS[kind])
    model = reference.with_random_adapter(base, tmp_path / "adapter")
    changes = {
        "training_set": tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "quantization": QUANTIZATIONS[kind],
        "trainer.epochs": 1,
        "trainer.effective_batch_size": 3,
        "trainer.optimizer": {"type": optimizer, "weight_decay": 0.1, "betas": [0.8, 0.95]},
        "trainer.gradient_clipping": {"clipglobalnorm": 2.0, "clipvalue": 0.05},
    }
    run = train(changes | pretrained(tmp_path / "adapter"))

    parameters = reference.trained(model)
    kinds = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    stepper = kinds[optimizer](parameters.values(), lr=0.01, weight_decay=0.1, betas=(0.8, 0.95))
    losses, norms = [], []
    for indices in np.random.RandomState(42).permutation(30).reshape(10, 3):
        loss, _ = reference.loss_and_logits(model, [rows[index] for index in indices])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(parameters.values(), 2.0).item())
        torch.nn.utils.clip_grad_value_(parameters.values(), 0.05)
        stepper.step()
        stepper.zero_grad()
    np.testing.assert_allclose(run.column("loss"), losses, rtol=1e-4, equal_nan=False)
    np.testing.assert_allclose(run.column("grad_norm"), norms, rtol=1e-3, equal_nan=False)


def test_peft_loads_the_adapter_and_gets_our_loss(train, tiny_config):
    run = train({"adapter.use_rslora": True})
    base = reference.load_base(tiny_config["base_model"], {"bits": 4})
    model = reference.with_saved_adapter(base, run.summary["adapter"])
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.eval()
    loss, _ = reference.loss_and_logits(model, tiny.make_rows(5, seed=1))
    tiny.assert_close([run.summary["validation_loss"]], [loss.item()], 1e-5)
    assert run.summary["ranks"][0]["adapter_sha256"] == hashlib.sha256(run.adapter_file.read_bytes()).hexdigest()
    assert json.loads((run.adapter_file.parent / "adapter_config.json").read_text())["lora_dropout"] == 0.1
