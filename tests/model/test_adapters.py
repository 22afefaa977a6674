"""LoRA's variants and initialisations, against PEFT."""

import inspect
import json

import numpy as np
import pytest
import reference
import tiny
import torch
from peft import LoraConfig, get_peft_model
from peft.utils import loftq_utils
from reference import ROWS, assert_matches, pretrained
from safetensors.torch import load_file

NF4 = {"bits": 4}
TABLES = ["embed_tokens", "lm_head"]


def start_of(probed, module):
    return [probed[f"start/base_model.model.model.layers.1.{module}.lora_{letter}.weight"] for letter in "AB"]


@pytest.mark.parametrize(
    ("quantization", "dropout", "recompute", "targets"),
    [(None, 0, "none", "all-linear"), (NF4, 0.25, "full", "all-linear"), (NF4, 0, "partial", ["k_proj", "up_proj"])],
)
def test_dora(probe, tiny_config, tmp_path, quantization, dropout, recompute, targets):
    base = reference.load_base(tiny_config["base_model"], quantization)
    model = reference.with_random_adapter(
        base, tmp_path / "a", use_dora=True, lora_dropout=dropout, target_modules=targets
    )
    ours = probe(pretrained(tmp_path / "a") | {"quantization": quantization, "trainer.recompute": recompute})
    assert_matches(ours, model, ROWS, reference.use_our_dropout(model, 42, dropout) if dropout else None)


def test_dora_starts_as_the_base(probe):
    tiny.assert_close(probe({"adapter.use_dora": True})["logits"], probe({})["logits"], 1e-5)


@pytest.mark.parametrize(("family", "tables"), [("yarn", TABLES), ("llama3-tied", ["lm_head"]), ("gemma3", TABLES)])
def test_trained_tables(probe, tmp_path, family, tables):
    name, settings = reference.FAMILIES[family]
    folder = reference.write_model(tmp_path / "model", name, **reference.SHAPE | settings)
    model = reference.with_random_adapter(reference.load_base(folder), tmp_path / "a", modules_to_save=tables)
    assert_matches(probe(pretrained(tmp_path / "a") | {"base_model": folder, "quantization": None}), model)


def test_neftune(probe, train, tiny_config, tmp_path):
    model = reference.with_random_adapter(reference.load_base(tiny_config["base_model"], NF4), tmp_path / "a")
    seed = reference.hash_combine(reference.hash_combine(42, 0), tiny.LLAMA["num_hidden_layers"])

    def add_noise(module, inputs, embeddings):
        _, length, width = embeddings.shape
        keys = reference.keys_by_row(length, prefix=6)
        draws = reference.hash_combine(reference.hash_combine(seed, keys), np.arange(width)).astype(np.int32) / 2**31
        assert abs(draws.mean()) < 0.1 and abs(draws.var() - 1 / 3) < 0.05
        return embeddings + torch.from_numpy(draws).float() * 5 / (length * width) ** 0.5

    model.get_input_embeddings().register_forward_hook(add_noise)
    noisy = {"model_parameters.neftune_noise_alpha": 5}
    assert_matches(probe(pretrained(tmp_path / "a") | noisy), model, ROWS, reference.set_row)
    still = {"trainer.learning_rate": 0, "trainer.epochs": 1}
    tiny.assert_close(*[[train(still | more).summary["validation_loss"]] for more in (noisy, {})], 1e-6)


def test_random_starts_have_pefts_spread(probe):
    uniform, zeros = start_of(probe({"adapter.r": 32}), "mlp.down_proj")
    assert 0.99 < uniform.abs().max() * 112**0.5 <= 1 and abs(uniform.std() * (3 * 112) ** 0.5 - 1) < 0.03
    normal, _ = start_of(probe({"adapter.r": 32, "adapter.init_lora_weights": "gaussian"}), "mlp.down_proj")
    assert abs(normal.std() * 32 - 1) < 0.05 and abs((normal.abs() < 1 / 32).float().mean() - 0.683) < 0.03
    assert not zeros.any()


def test_pissa_starts_as_peft_does(probe, tiny_config):
    settings = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights="pissa")
    model = get_peft_model(reference.load_base(tiny_config["base_model"]), settings)
    ours = probe({"adapter.init_lora_weights": "pissa", "adapter.dropout": 0, "quantization": None})
    tiny.assert_close(ours["logits"][:, : tiny.VOCABULARY], reference.loss_and_logits(model, ROWS)[1].detach(), 1e-4)
    for name in ("mlp.down_proj", "mlp.up_proj"):
        theirs = model.get_submodule(f"base_model.model.model.layers.1.{name}")
        a, b = start_of(ours, name)
        tiny.assert_close(a.abs(), theirs.lora_A.default.weight.detach().abs(), 1e-3)  # a component's sign is free
        tiny.assert_close(b @ a, (theirs.lora_B.default.weight @ theirs.lora_A.default.weight).detach(), 1e-3)


@pytest.mark.parametrize("rounds", [1, 2])
def test_loftq_fits_what_peft_fits(probe, tiny_config, rounds):
    names = dict(vars(loftq_utils))
    exec(inspect.getsource(loftq_utils.loftq_init).replace('"cuda"', '"cpu"'), names)  # PEFT's code asks for a GPU
    weight = load_file(f"{tiny_config['base_model']}/model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    _, right, left = names["loftq_init"](weight, 4, 4, rounds)
    changes = {"adapter.init_lora_weights": "loftq", "adapter.loftq_config.loftq_iter": rounds, "quantization": None}
    a, b = start_of(probe(changes), "mlp.up_proj")
    tiny.assert_close(2 * b @ a, left @ right, 1e-3)  # PEFT's own leaves out the scale, here 2


VARIANTS = {
    "dora": ({"adapter.use_dora": True}, False),
    "patterns": (
        {"adapter.rank_pattern": {"1.mlp.up_proj": 7, "k_proj": 2}, "adapter.alpha_pattern": {"o_proj": 3}},
        False,
    ),
    "tables": ({"adapter.modules_to_save": TABLES}, False),
    "pissa": ({"adapter.init_lora_weights": "pissa"}, True),
    "plain pissa": (
        {"adapter.init_lora_weights": "pissa", "quantization": None, "adapter.use_rslora": True}
        | {"adapter.rank_pattern": {"k_proj": 2}, "adapter.alpha_pattern": {"o_proj": 3}, "adapter.use_dora": True},
        False,
    ),
    "loftq": ({"adapter.init_lora_weights": "loftq"}, False),
    "loftq in rounds": ({"adapter.init_lora_weights": "loftq", "adapter.loftq_config.loftq_iter": 2}, True),
    "loftq alone": ({"adapter.init_lora_weights": "loftq", "quantization": None}, True),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_peft_gets_the_same_model_from_what_is_saved(finetune, train, tiny_config, name):
    changes, own_base = VARIANTS[name]
    run = train(changes | {"trainer.epochs": 1})
    folder = json.loads((run.adapter_file.parent / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert folder == (str(run.directory / "model" / "base") if own_base else tiny_config["base_model"])
    base = reference.load_base(folder, None if own_base or "quantization" in changes else NF4)
    loss = reference.validation_loss(reference.with_saved_adapter(base, run.summary["adapter"]))
    tiny.assert_close([run.summary["validation_loss"]], [loss], 1e-5)
    tiny.assert_close([json.loads(finetune("evaluate", "-m", run.directory, "--json").stdout)["loss"]], [loss], 1e-5)
    if own_base:
        assert "model/base" in train(pretrained(run.adapter_file.parent), code=2).log


@pytest.mark.parametrize("backend", ["fsdp", "pipeline"])
def test_everything_at_once_resumes_on_other_ranks(train, backend):
    changes = {"adapter.init_lora_weights": "pissa", "adapter.use_dora": True, "adapter.modules_to_save": TABLES}
    changes |= {"quantization.bits": 8, "model_parameters.neftune_noise_alpha": 5, "trainer.learning_rate": 0.001}
    first = train(changes | {"trainer.epochs": 1})
    resumed = train(changes, "--resume", "--backend", backend, nproc=2, directory=first.directory)
    tiny.assert_same_training(resumed, train(changes))


def test_a_pattern_that_matches_nothing_is_refused(train):
    assert "`qproj` applies to no" in train({"adapter.rank_pattern": {"qproj": 2}}, code=2).log
