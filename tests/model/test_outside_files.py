"""A key of config.json or adapter_config.json that changes the reference's result is obeyed or refused."""

import json

import pytest
import reference
import tiny
import torch
import transformers
from peft import LoraConfig, get_peft_model
from reference import pretrained
from safetensors.torch import load_file, save_file

PLAIN = {"quantization": None, "trainer.epochs": 1}
VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_loss(run, base):
    model = reference.with_saved_adapter(reference.load_base(base), run.summary["adapter"])
    tiny.assert_close([run.summary["validation_loss"]], [reference.validation_loss(model)], 1e-5)


@pytest.fixture
def export(finetune, tmp_path):
    def merged(run):
        finetune("export", "-m", run.directory, "--format", "merged", "--output", tmp_path / "merged")
        return tmp_path / "merged"

    return merged


@pytest.fixture
def gemma3(tmp_path):
    torch.manual_seed(0)
    text = (
        reference.SHAPE | reference.GEMMA | {"intermediate_size": 128, "head_dim": 16, "final_logit_softcapping": 0.1}
    )
    config = transformers.Gemma3Config(
        text_config=text, vision_config=VISION, mm_tokens_per_image=4, image_token_index=101
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "gemma3")
    return tmp_path / "gemma3"


@pytest.mark.parametrize("differs", [True, False])
def test_a_tied_config_with_a_head_of_its_own(finetune, train, export, tmp_path, differs):
    base = tiny.write_llama(tmp_path / "model")
    edit(base / "config.json", tie_word_embeddings=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][50] *= -9 if differs else 1
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    run = train(PLAIN | {"base_model": base})
    assert_same_loss(run, base)
    merged = export(run)
    assert ("lm_head.weight" in load_file(merged / "model.safetensors")) == differs
    evaluated = json.loads(finetune("evaluate", "-m", run.directory, "--json").stdout)["loss"]
    tiny.assert_close(
        [evaluated, reference.validation_loss(reference.load_base(merged))], [run.summary["validation_loss"]] * 2, 1e-5
    )


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention", "full_attention"], "sliding_window": 5}),
        ("llama", {"partial_rotary_factor": 0.5, "sliding_window": 5}),
    ],
)
def test_keys_mean_what_they_do_in_transformers(train, tmp_path, family, keys):
    base = reference.write_model(tmp_path / "model", family, **reference.SHAPE, head_dim=16)
    edit(base / "config.json", **keys)
    assert_same_loss(train(PLAIN | {"base_model": base}), base)


@pytest.mark.parametrize(
    "keys",
    [
        {"is_causal": False},
        {"per_layer_config": {"0": {"sliding_window": 2}}},
        {"layer_types": ["chunked_attention"] * 3},
        {"use_bidirectional_attention": True, "model_type": "gemma3_text"},
    ],
)
def test_other_computations_are_refused(train, tmp_path, keys):
    assert f"`{next(iter(keys))}` is" in train({"base_model": tiny.write_llama(tmp_path, **keys)}, code=3).log


@pytest.mark.parametrize("trained", [None, ["lm_head"], ["embed_tokens"]])
def test_stored_tables_stay_frozen(train, tiny_config, tmp_path, trained):
    model = get_peft_model(reference.load_base(tiny_config["base_model"]), LoraConfig(modules_to_save=trained))
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    before = load_file(tmp_path / "adapter_model.safetensors")
    if trained:  # PEFT then stores that table under two more names, which it does not read
        before = {
            key: value.clone()
            for key, value in before.items()
            if "original_module" not in key and "modules_to_save" not in key
        }
        save_file(before, tmp_path / "adapter_model.safetensors")
    run = train(PLAIN | pretrained(tmp_path) | {"trainer.optimizer": {"type": "adamw", "weight_decay": 0.1}})
    after = load_file(run.adapter_file)
    frozen = {key.split(".")[-2] for key in before if before[key].equal(after[key])}
    assert frozen == {"embed_tokens", "lm_head"} - set(trained or [])
    assert_same_loss(run, tiny_config["base_model"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_bdlora": {"nblocks": 2}}, "`use_bdlora` is not supported"),
        ({"layers_to_transform": [0]}, "leaves out model.layers.1"),
        ({"target_modules": ".*v_proj"}, "leaves out model.layers.0.self_attn.q_proj"),
        ({"exclude_modules": ["v_proj"]}, "leaves out model.layers.0.self_attn.v_proj"),
        ({"alpha_pattern": {"(.*)*(.*)*\\d": 4}}, "steps"),
    ],
)
def test_keys_of_an_adapter_that_cannot_be_obeyed(train, tiny_config, tmp_path, keys, message):
    get_peft_model(reference.load_base(tiny_config["base_model"]), LoraConfig()).save_pretrained(tmp_path)
    edit(tmp_path / "adapter_config.json", **keys)
    assert message in train(pretrained(tmp_path), code=3).log


def test_an_adapter_is_not_taken_for_something_else(train, tiny_config, tmp_path):
    base = reference.load_base(tiny_config["base_model"])
    get_peft_model(base, LoraConfig(target_modules=["q_proj", "embed_tokens"])).save_pretrained(tmp_path)
    assert "LoRA on embed_tokens, and DoRA on lm_head, are not supported" in train(pretrained(tmp_path), code=3).log
    run = train(PLAIN)
    for folder in (tmp_path, run.directory, run.adapter_file.parent):
        tiny.assert_says(train({"base_model": folder}, code=3).log, "holds an adapter.*--model_load_path")


@pytest.mark.parametrize("rslora", [False, True])
def test_every_module_has_the_scale_that_vllm_assumes(train, tiny_config, rslora):
    patterns = {"adapter.rank_pattern": {"v_proj": 16}, "adapter.alpha_pattern": {"o_proj": 3}}
    run = train(PLAIN | patterns | {"adapter.use_rslora": rslora})
    assert_same_loss(run, tiny_config["base_model"])
    model = reference.with_saved_adapter(reference.load_base(tiny_config["base_model"]), run.summary["adapter"])
    scales = [module.scaling["default"] for module in model.modules() if hasattr(module, "lora_A")]
    tiny.assert_close(scales, [8 / (2 if rslora else 4)] * 21, 1e-12)


def test_a_runaway_pattern_is_refused(train):
    for pattern in ("(.*)*x", "(.*)*(.*)*\\d"):
        assert pattern in train({"adapter.rank_pattern": {pattern: 4}}, code=2, timeout=120).log


def test_an_export_needs_no_code_and_says_what_yarn_stretches(train, export, tmp_path):
    base = tiny.write_llama(tmp_path / "model", auto_map={"AutoConfig": "configuration_own.OwnConfig"})
    run = train(PLAIN | {"base_model": base, "model_parameters.rope_scaling": {"type": "yarn", "factor": 2}})
    config = json.loads(((merged := export(run)) / "config.json").read_text())
    assert "auto_map" not in config and config["rope_scaling"]["original_max_position_embeddings"] == 4096
    tiny.assert_close([reference.validation_loss(reference.load_base(merged))], [run.summary["validation_loss"]], 1e-5)


def test_a_vision_towers_adapter_is_carried_along(train, gemma3, tmp_path):
    reference.with_random_adapter(reference.load_base(gemma3), tmp_path / "a", target_modules=["q_proj", "v_proj"])
    run = train(PLAIN | pretrained(tmp_path / "a") | {"base_model": gemma3})
    before, after = load_file(tmp_path / "a/adapter_model.safetensors"), load_file(run.adapter_file)
    assert (
        {key for key in before if before[key].equal(after[key])} == {key for key in before if "vision" in key} != set()
    )
    assert_same_loss(run, gemma3)


def test_a_quantised_vision_tower_is_exported(train, export, gemma3, tmp_path):
    quantised = reference.load_base(gemma3, {"bits": 4})
    quantised.save_pretrained(tmp_path / "bnb")
    merged = reference.load_base(export(train({"base_model": tmp_path / "bnb", "trainer.epochs": 1})))
    name = next(name for name, _ in merged.named_parameters() if "vision" in name and "fc1.weight" in name)
    theirs = quantised.get_parameter(name)
    expected = reference.bnb.dequantize_4bit(theirs.data, theirs.quant_state)
    tiny.assert_close(merged.get_parameter(name).detach(), expected, 1e-6)
