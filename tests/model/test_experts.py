"""Mixtures of experts, against Transformers and PEFT."""

import functools
import json
import shutil

import bitsandbytes.functional as bnb
import pytest
import reference
import tiny
import torch
from reference import MIXTURES, ROWS, STACKS, assert_matches, pretrained
from safetensors.torch import load_file, save_file
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
NF4 = {"bits": 4, "bnb_4bit_use_double_quant": False}
PLAIN = {"quantization": None, "adapter.dropout": 0, "trainer.epochs": 1}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: reference.write_family(tmp_path_factory.mktemp(name), name))


def everything(name):
    """Attention, the experts, the router, and any shared expert with its gate."""
    router = "router.weight" if name in ("granitemoe", "gpt_oss") else "gate.weight"
    shared = ["gate_proj", "up_proj", "down_proj", "shared_expert_gate"] if name == "qwen2_moe" else []
    return {"target_modules": ATTENTION + shared, "target_parameters": [*STACKS, router]}


def assert_loads_in_peft(run, folder, quantization=None):
    loaded = reference.with_saved_adapter(reference.load_base(folder, quantization), run.summary["adapter"])
    tiny.assert_close([run.summary["validation_loss"]], [reference.validation_loss(loaded)], 1e-5)


def saved_config(run):
    return json.loads((run.adapter_file.parent / "adapter_config.json").read_text())


@pytest.mark.parametrize("name", MIXTURES)
def test_losses_and_gradients(probe, folder_of, tmp_path, name):
    for quantization, recompute in [(None, "none"), (NF4, "full")]:
        base = reference.load_base(folder_of(name), quantization)
        model = reference.with_random_adapter(base, tmp_path / "adapter", **everything(name))
        changes = {"base_model": folder_of(name), "quantization": quantization, "trainer.recompute": recompute}
        assert_matches(probe(pretrained(tmp_path / "adapter") | changes), model, tolerance=1e-4)


@pytest.mark.parametrize(
    ("name", "program", "changes"),
    [
        ("gpt_oss", "probe_on_host", {}),
        ("qwen2_moe", "probe_on_host", {"trainer.recompute": "offload"}),
        ("gpt_oss", "probe", {"trainer.kernels": "plain"}),
        ("qwen3_moe-odd", "probe", {"trainer.kernels": "plain"}),
    ],
)
def test_the_gpus_kernels_and_the_references(probe, folder_of, tmp_path, name, program, changes):
    model = reference.with_random_adapter(reference.load_base(folder_of(name), NF4), tmp_path, **everything(name))
    ours = probe(
        pretrained(tmp_path) | {"base_model": folder_of(name), "quantization": NF4} | changes, ROWS[:2], program
    )
    assert_matches(ours, model, ROWS[:2], tolerance=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": [], "target_parameters": STACKS[:1]},
        {"target_modules": ["v_proj"], "target_parameters": STACKS[1:], "use_rslora": True},
        {
            "target_modules": [],
            "target_parameters": [*STACKS, "o_proj.weight"],
            "rank_pattern": {"1.mlp.experts.down_proj": 7},
        },
        {"target_modules": "all-linear"},  # which PEFT rewrites, with the router and a doubled rank
        {"target_modules": ["q_proj"], "use_dora": True},
    ],
)
def test_adapters_that_peft_made(probe, folder_of, tmp_path, settings):
    folder = folder_of("qwen3_moe")
    model = reference.with_random_adapter(reference.load_base(folder), tmp_path, **settings)
    assert_matches(probe(pretrained(tmp_path) | {"base_model": folder, "quantization": None}), model, tolerance=1e-4)


@pytest.mark.parametrize("name", MIXTURES)
def test_all_linear_takes_every_expert_and_no_router(train, folder_of, name):
    run = train(PLAIN | {"base_model": folder_of(name)})
    assert_loads_in_peft(run, folder_of(name))
    adapted = {key.split(".", 5)[5].rsplit(".", 2)[0].split(".", 1)[1] for key in run.adapter}
    dense = {"gate_proj", "up_proj", "down_proj"}
    others = {"qwen3_moe-odd": dense, "qwen2_moe": {f"shared_expert.{module}" for module in dense}}.get(name, set())
    assert adapted == {*ATTENTION, "experts", "experts.base_layer", *others}
    assert "all-linear" not in json.dumps(saved_config(run))


@pytest.mark.parametrize(
    ("name", "modules"),
    [("olmoe", ["q_proj", "gate_proj", "up_proj", "down_proj", "gate"]), ("mixtral", ["w1", "w3"])],
)
def test_experts_named_as_modules_mean_what_they_do_in_peft(train, folder_of, tmp_path, name, modules):
    run = train(PLAIN | {"base_model": folder_of(name), "adapter.target_modules": modules})
    assert_loads_in_peft(run, folder_of(name))
    theirs = reference.with_random_adapter(reference.load_base(folder_of(name)), tmp_path, target_modules=modules)
    assert {key: value.shape for key, value in run.adapter.items()} == {
        key: tuple(value.shape) for key, value in reference.trained(theirs).items()
    }


def test_target_parameters_alone_needs_no_other_key(train, folder_of):
    changes = {"base_model": folder_of("granitemoe"), "adapter.dropout": None, "adapter.target_modules": None}
    changes |= {"adapter.target_parameters": [*STACKS, "router.weight"], "adapter.rank_pattern": {"down_proj": 2}}
    run = train(PLAIN | changes | {"quantization": NF4})
    assert_loads_in_peft(run, folder_of("granitemoe"), NF4)
    assert saved_config(run)["target_modules"] == [] and len(run.adapter) == 3 * 3 * 2


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mixtral", {"adapter.dropout": 0.1}, r"adapter\.dropout: .*target_parameters.* Set adapter\.dropout: 0"),
        ("mixtral", {"adapter.use_dora": True}, r"adapter\.use_dora.*target_parameters"),
        ("mixtral", {"adapter.init_lora_weights": "pissa"}, r"adapter\.init_lora_weights.*target_parameters"),
        ("olmoe", {"adapter.target_modules": ["up_proj"]}, "gate_proj and up_proj are one weight"),
        (
            "gpt_oss",
            {"adapter.target_modules": ["up_proj"]},
            r"no module up_proj.*takes mlp\.router\.weight, mlp\.experts",
        ),
        ("gpt_oss", {"adapter.target_parameters": ["gate.weight"]}, r"no parameter gate\.weight.*mlp\.router\.weight"),
        ("gpt_oss", {"adapter.target_parameters": ["q_proj.weight"]}, "also adapted by target_modules"),
        ("qwen3", {"adapter.target_parameters": STACKS}, r"no parameter experts\.gate_up_proj"),
        ("qwen3", {"trainer.router_aux_loss_coef": 0.1}, "router_aux_loss_coef: a qwen3 model has no router"),
    ],
)
def test_refusals_need_no_weights(finetune, prepare, folder_of, tmp_path, name, changes, message):
    shutil.copy(folder_of(name) / "config.json", tmp_path)
    arguments, _ = prepare(PLAIN | {"base_model": tmp_path} | changes)
    tiny.assert_says(finetune("validate", "--plan", *arguments[:2], code=2).stderr, message)


def test_an_adapter_with_a_key_for_each_expert_is_refused(train, folder_of, tmp_path):
    config = {"peft_type": "LORA", "r": 4, "target_modules": ["down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    key = "base_model.model.model.layers.0.mlp.experts.0.down_proj.lora_A.weight"
    save_file({key: torch.zeros(4, 48)}, tmp_path / "adapter_model.safetensors")
    run = train(pretrained(tmp_path) | {"base_model": folder_of("qwen3_moe")}, code=3)
    assert "adapts one expert by itself" in run.log


def test_files_with_stacked_or_quantised_experts(train, folder_of, tmp_path):
    """Transformers 5 can save its own stacks, and Transformers 4 saved each expert in bitsandbytes' format."""
    folder = folder_of("qwen2_moe")
    changes = PLAIN | {"quantization": NF4}
    usual = train(changes | {"base_model": folder})
    reference.load_base(folder).save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in load_file(tmp_path / "stacked/model.safetensors")
    tiny.assert_same_training(train(changes | {"base_model": tmp_path / "stacked"}), usual, 1e-6)

    quantised = shutil.copytree(folder, tmp_path / "quantised")
    tensors = load_file(folder / "model.safetensors")
    plain = dict(tensors)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors[key], state = bnb.quantize_4bit(tensors[key], quant_type="nf4")
        tensors |= {f"{key}.{part}": value for part, value in state.as_dict(packed=True).items()}
    save_file(tensors, quantised / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    (quantised / "config.json").write_text(json.dumps(config))
    tiny.assert_same_training(train(changes | {"base_model": quantised}), usual, 1e-5)

    one = "model.layers.1.mlp.experts.2.up_proj.weight"
    tensors = {key: value for key, value in tensors.items() if not key.startswith(one)} | {one: plain[one]}
    save_file(tensors, quantised / "model.safetensors")
    assert "only some of a layer's experts are quantised" in train(changes | {"base_model": quantised}, code=3).log


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe-odd"])
def test_the_auxiliary_loss_is_that_of_the_whole_step(train, folder_of, tmp_path, name):
    """One step of plain SGD shows the gradient. The rows share prefixes, and fill several micro-batches."""
    rows = tiny.make_tree_rows()[:12]
    model = reference.with_random_adapter(reference.load_base(folder_of(name)), tmp_path, **everything(name))
    routers = [module for path, module in model.named_modules() if type(module).__name__.endswith("Router")]
    logits = {router: [] for router in routers}
    for router in routers:
        router.register_forward_hook(lambda module, _, output: logits[module].append(output[0]))
    loss, _ = reference.loss_and_logits(model, rows)
    by_layer = tuple(torch.cat(values) for values in logits.values())
    experts, chosen = by_layer[0].shape[1], model.config.num_experts_per_tok
    balance = load_balancing_loss_func(by_layer, experts, chosen)
    (loss + 5 * balance).backward()

    changes = {"base_model": folder_of(name), "training_set": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    changes |= {"trainer.router_aux_loss_coef": 5, "trainer.effective_batch_size": 12, "trainer.pass_tokens": 50}
    changes |= {"trainer.optimizer.type": "sgd", "trainer.learning_rate": 1, "validation_set": None}
    changes |= {"trainer.gradient_clipping.clipglobalnorm": 1e9, "trainer.learning_rate_scheduler.warmup_fraction": 0}
    run = train(PLAIN | changes | pretrained(tmp_path) | {"preprocessing.split.probabilities": [1, 0, 0]})
    (step,) = run.events("update")
    assert step["computed_tokens"] < step["tokens"]
    tiny.assert_close([step["router_aux_loss"]], [balance.item()], 1e-5)
    tiny.assert_close([step["loss"]], [(loss + 5 * balance).item()], 1e-5)
    for key, parameter in reference.trained(model).items():
        tiny.assert_close(parameter.detach().numpy() - run.adapter[key], parameter.grad, 1e-4, key)
    counts = torch.stack([values.topk(chosen).indices.flatten().bincount(minlength=experts) for values in by_layer])
    tiny.assert_close([step["expert_imbalance"]], [(counts.amax(1) / counts.double().mean(1)).mean()], 1e-6)
    assert step["idle_experts"] == (counts == 0).double().mean()
