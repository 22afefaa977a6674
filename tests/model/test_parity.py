"""Parity with Transformers, PEFT and bitsandbytes."""

import hashlib
import json

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import reference
import tiny
import torch
from peft.optimizers import create_loraplus_optimizer
from reference import FAMILIES, LLAMA3, ORIGINAL, ROWS, SHAPE, assert_matches, pretrained
from safetensors.torch import load_file

QUANTIZATIONS = {
    "unquantised": None,
    "nf4": {"bits": 4},
    "nf4-plain-scales": {"bits": 4, "bnb_4bit_use_double_quant": False},
    "fp4": {"bits": 4, "bnb_4bit_quant_type": "fp4"},
}


@pytest.mark.parametrize("width", [64, 96, 111, 112])
def test_the_reference_dequantises_rows_of_any_width(width):
    weight = torch.randn(48, width, generator=torch.Generator().manual_seed(0))
    error = torch.dist(bnb.dequantize_4bit(*bnb.quantize_4bit(weight, quant_type="nf4")), weight) / weight.norm()
    assert 0.08 < error < 0.1  # NF4's quantisation error


@pytest.mark.parametrize("kind", QUANTIZATIONS)
def test_logits_and_gradients(probe, tiny_config, tmp_path, kind):
    base = reference.load_base(tiny_config["base_model"], QUANTIZATIONS[kind])
    model = reference.with_random_adapter(base, tmp_path / "adapter")
    assert_matches(probe(pretrained(tmp_path / "adapter") | {"quantization": QUANTIZATIONS[kind]}), model)


@pytest.mark.parametrize("name", FAMILIES)
def test_families(probe, train, tmp_path, name):
    family, settings = FAMILIES[name]
    folder = reference.write_model(tmp_path / "model", family, **SHAPE | settings)
    model = reference.with_random_adapter(reference.load_base(folder), tmp_path / "adapter")
    changes = pretrained(tmp_path / "adapter") | {"base_model": folder, "quantization": None}
    ours = train({"base_model": folder, "quantization": None, "trainer.epochs": 1}).summary
    loaded = reference.with_saved_adapter(reference.load_base(folder), ours["adapter"])
    tiny.assert_close([ours["validation_loss"]], [reference.validation_loss(loaded)], 1e-5)
    for recompute in ("none", "full"):
        model.zero_grad()
        # The probe's logits come before the soft cap.
        assert_matches(probe(changes | {"trainer.recompute": recompute}), model, logits_too=name != "gemma2")


@pytest.mark.parametrize(("whole", "decoder"), [("gemma3", "gemma3"), ("mistral3", "ministral3")])
def test_a_decoder_beside_a_vision_tower(train, tmp_path, whole, decoder):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 8}
    text = SHAPE | FAMILIES[decoder][1] | {"model_type": FAMILIES[decoder][0]}
    folder = reference.write_model(tmp_path, whole, text_config=text, vision_config=vision, mm_tokens_per_image=4)
    ours = train({"base_model": folder, "quantization": None, "trainer.epochs": 1}).summary
    loaded = reference.with_saved_adapter(reference.load_base(folder), ours["adapter"])
    tiny.assert_close([ours["validation_loss"]], [reference.validation_loss(loaded)], 1e-5)


@pytest.mark.parametrize("kind", ["linear", "dynamic", "yarn"])
def test_rope_scaling_from_the_config_stretches_the_context(probe, tmp_path, kind):
    rows = sorted(ROWS, key=lambda row: len(row["input_ids"]))  # Transformers' dynamic scaling remembers longer rows
    assert len(rows[-1]["input_ids"]) > 16
    scaling = {"rope_type": kind, "factor": 4.0}
    scaled = tiny.write_llama(tmp_path / "scaled", max_position_embeddings=16, rope_scaling=scaling)
    model = reference.with_random_adapter(reference.load_base(scaled), tmp_path / "adapter")
    changes = {"base_model": tiny.write_llama(tmp_path / "plain", max_position_embeddings=16), "quantization": None}
    changes |= {"model_parameters.rope_scaling": {"type": kind, "factor": 4}}
    assert_matches(probe(changes | pretrained(tmp_path / "adapter"), rows), model, rows)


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
    assert_matches(ours, model, rows, reference.use_our_dropout(model, seed=42, probability=0.25, rows=rows))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("yarn", {}),
        ("yarn", {"trainer.portable_attention": True, "trainer.recompute": "full"}),
        ("mistral", {}),
        ("mistral", {"trainer.kernels": "plain"}),
        ("gemma2", {"trainer.recompute": "offload"}),
    ],
)
def test_gradients_over_a_prefix_tree(probe, tmp_path, name, changes):
    """PEFT takes each row alone. The head is trained too, as a shared label must count there for each of its rows."""
    family, settings = FAMILIES[name]
    folder = reference.write_model(tmp_path / "model", family, **SHAPE | settings)
    options = {"lora_dropout": 0.25, "modules_to_save": ["embed_tokens", "lm_head"]}
    model = reference.with_random_adapter(reference.load_base(folder), tmp_path / "adapter", **options)
    rows = tiny.make_tree_rows()
    ours = probe(pretrained(tmp_path / "adapter") | {"base_model": folder, "quantization": None} | changes, rows)
    masks = reference.use_our_dropout(model, seed=42, probability=0.25, rows=rows)
    assert_matches(ours, model, rows, masks, logits_too=name != "gemma2")


def in_fp8(values, largest):
    return (values * (448 / largest)).to(torch.float8_e4m3fn).float() * (largest / 448)


class Fp8Product(torch.autograd.Function):
    """One scale for the weight, and one for each token of the input and of the gradient."""

    @staticmethod
    def forward(context, x, weight):
        context.weight = in_fp8(weight, weight.abs().max())
        return in_fp8(x, x.abs().amax(-1, True)) @ context.weight.T

    @staticmethod
    def backward(context, dy):
        return in_fp8(dy, dy.abs().amax(-1, True).clamp_min(1e-30)) @ context.weight, None


@pytest.mark.parametrize("program", ["probe", "probe_on_host"])
def test_fp8_is_as_exact_as_a_plain_emulation(probe, tiny_config, tmp_path, program):
    """Roundings amplify one another, so two FP8 runs agree only in how far they are from the exact one."""
    rows = ROWS[:3]
    model = reference.with_random_adapter(reference.load_base(tiny_config["base_model"], {"bits": 4}), tmp_path / "a")
    parameters = reference.trained(model)

    def gradient():
        loss = reference.loss_and_logits(model, rows)[0]
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(parameters.values()))])

    exact = gradient()
    for module in model.modules():
        if hasattr(module, "base_layer"):
            weight = bnb.dequantize_4bit(module.base_layer.weight.data, module.base_layer.weight.quant_state)
            module.base_layer.forward = lambda x, weight=weight: Fp8Product.apply(x, weight)
    ours = probe(pretrained(tmp_path / "a") | {"trainer.recompute": "full", "trainer.precision": "fp8"}, rows, program)
    our_error = torch.dist(torch.cat([ours[name].flatten() for name in parameters]), exact)
    assert 0.5 < our_error / torch.dist(gradient(), exact) < 1.3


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
    nibbles = [torch.stack([c.flatten() >> 4, c.flatten() & 15]).long() for c in (ours["gate.weight"], codes)]
    assert (state.code[nibbles[0]] != state.code[nibbles[1]]).sum() <= 1  # a value on a threshold
    scales = ours["gate.weight.absmax"]
    for block in (scales != state.absmax).nonzero().flatten():
        exact = (weight.flatten()[64 * block :][:64].abs().max() - state.offset) / state.state2.absmax[block // 256]
        threshold = state.state2.code[[int(scales[block]), int(state.absmax[block])]].mean()
        assert abs(exact - threshold) < 2**-15  # bitsandbytes' CPU code rounds to this before it compares
    state.absmax = scales
    tiny.assert_close(ours["dequantised"], bnb.dequantize_4bit(ours["gate.weight"], state), 1e-6)


class Lion(torch.optim.Optimizer):
    """As in Chen et al., Symbolic Discovery of Optimization Algorithms."""

    def __init__(self, parameters, **settings):
        super().__init__(parameters, settings)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for value in group["params"]:
                moment = self.state[value].setdefault("moment", torch.zeros_like(value))
                value -= group["lr"] * (
                    value.grad.lerp(moment, group["betas"][0]).sign() + group["weight_decay"] * value
                )
                moment.lerp_(value.grad, 1 - group["betas"][1])


OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD, "lion": Lion}


@pytest.mark.parametrize(
    ("kind", "optimizer", "settings", "ratio"),
    [
        ("unquantised", "adam", {"betas": (0.8, 0.95)}, 1),
        ("nf4", "adamw", {}, 1),
        ("unquantised", "adamw", {}, 2),
        ("unquantised", "sgd", {"momentum": 0.9, "dampening": 0.3}, 4),
        ("unquantised", "sgd", {"momentum": 0.9, "nesterov": True}, 1),
        ("unquantised", "lion", {"betas": (0.8, 0.95)}, 1),
    ],
)
def test_ten_steps(train, tiny_config, tmp_path, kind, optimizer, settings, ratio):
    rows = tiny.make_rows(30, seed=3)
    base = reference.load_base(tiny_config["base_model"], QUANTIZATIONS[kind])
    model = reference.with_random_adapter(base, tmp_path / "adapter")
    changes = {
        "training_set": tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "quantization": QUANTIZATIONS[kind],
        "trainer.epochs": 1,
        "trainer.effective_batch_size": 3,
        "trainer.optimizer": {"type": optimizer, "weight_decay": 0.1} | settings,
        "trainer.gradient_clipping": {"clipglobalnorm": 2.0, "clipvalue": 0.05},
    }
    run = train(changes | pretrained(tmp_path / "adapter") | {"adapter.loraplus_lr_ratio": ratio})

    parameters = reference.trained(model)
    stepper = create_loraplus_optimizer(
        model, OPTIMIZERS[optimizer], lr=0.01, loraplus_lr_ratio=ratio, loraplus_weight_decay=0.1, **settings
    )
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
    tiny.assert_close([run.summary["validation_loss"]], [reference.validation_loss(model)], 1e-5)
    assert run.summary["ranks"][0]["adapter_sha256"] == hashlib.sha256(run.adapter_file.read_bytes()).hexdigest()
    assert json.loads((run.adapter_file.parent / "adapter_config.json").read_text())["lora_dropout"] == 0.1
