"""Qwen3.5, Gemma 4 and LFM2, against Transformers and PEFT, which take each row alone."""

import functools
import json
import shutil

import pytest
import reference
import tiny
import torch
from byte_model import EOS, write_byte_tokenizer
from peft import PeftModel
from reference import HYBRIDS, ROWS, SHAPE, STACKS, assert_matches, pretrained
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM

NF4 = {"bits": 4, "bnb_4bit_use_double_quant": False}
PLAIN = {"quantization": None, "adapter.dropout": 0, "trainer.epochs": 1}
LONG_ROWS = tiny.make_rows(3, seed=4, shortest=70, longest=200)  # of several chunks


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: reference.write_family(tmp_path_factory.mktemp(name), name))


def adapted(folder, adapter, quantization=None, **settings):
    """With LoRA on every linear module of the layers, and on any experts."""
    base = reference.load_base(folder, quantization)
    paths = [
        path for path, module in base.named_modules() if isinstance(module, torch.nn.Linear) and ".layers." in path
    ]
    if base.config.model_type == "qwen3_next":  # PEFT would take the shared expert's modules for the others'
        paths = [path for path in paths if "shared_expert." not in path]
    has_experts = any(name.endswith(STACKS[0]) for name, _ in base.named_parameters())
    settings |= {"target_modules": paths, "target_parameters": STACKS if has_experts else None}
    return reference.with_random_adapter(base, adapter, **settings)


def check(ours, model, rows):
    assert_matches(ours, model, rows, logits_too="gemma" not in model.config.model_type, tolerance=1e-4)  # its soft cap


@pytest.mark.parametrize("name", HYBRIDS)
def test_losses_and_gradients(probe, folder_of, tmp_path, name):
    for quantization, recompute, rows in [(None, "none", LONG_ROWS), (NF4, "full", ROWS)]:
        model = adapted(folder_of(name), tmp_path / "adapter", quantization)
        changes = {"base_model": folder_of(name), "quantization": quantization, "trainer.recompute": recompute}
        check(probe(pretrained(tmp_path / "adapter") | changes | {"trainer.pass_tokens": 1024}, rows), model, rows)


@pytest.mark.parametrize(
    ("name", "program", "changes"),
    [
        ("qwen3_5", "probe", {"trainer.recompute": "partial"}),
        ("qwen3_5", "probe_on_host", {"trainer.recompute": "none"}),
        ("qwen3_5-odd", "probe", {"trainer.kernels": "plain"}),
        ("qwen3_next", "probe", {"trainer.recompute": "offload"}),
        ("lfm2-biases", "probe_on_host", {"trainer.recompute": "partial"}),
        ("lfm2", "probe", {"trainer.kernels": "plain"}),
        ("gemma4-small", "probe", {"trainer.recompute": "partial"}),
        ("gemma4-small", "probe", {"trainer.recompute": "offload", "trainer.kernels": "plain"}),
        ("gemma4-experts", "probe", {"trainer.recompute": "partial"}),
    ],
)
def test_gradients_flow_back_through_a_shared_prefix(probe, folder_of, tmp_path, name, program, changes):
    """The embedding is trained too, which Gemma's per-layer inputs depend on."""
    rows = tiny.make_tree_rows(stretch=5)[: 6 if program == "probe_on_host" else 12]
    model = adapted(folder_of(name), tmp_path, modules_to_save=["embed_tokens"])
    changes = changes | {"base_model": folder_of(name), "quantization": None, "trainer.pass_tokens": 2048}
    check(probe(pretrained(tmp_path) | changes, rows, program), model, rows)


@pytest.mark.parametrize("name", HYBRIDS)
def test_peft_loads_the_adapter_and_gets_our_loss(train, folder_of, name):
    summary = train(PLAIN | {"base_model": folder_of(name)}).summary
    loaded = reference.with_saved_adapter(reference.load_base(folder_of(name)), summary["adapter"])
    tiny.assert_close([summary["validation_loss"]], [reference.validation_loss(loaded)], 1e-5)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "gemma4-large", "lfm2"])
def test_the_default_targets_reach_every_layer(train, folder_of, name):
    run = train(PLAIN | {"base_model": folder_of(name), "adapter.target_modules": None})
    depth = json.loads((folder_of(name) / "config.json").read_text())["num_hidden_layers"]
    assert {int(key.split(".")[4]) for key in run.adapter} == set(range(depth))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [("rope_scaling", {"type": "linear", "factor": 2}, "two kinds of RoPE"), ("new_tokens", ["<a>"], "cannot grow")],
)
def test_what_gemma_4_refuses(train, tmp_path, key, value, cause):
    ids = {"vocab_size": EOS + 1, "vocab_size_per_layer_input": EOS + 1}
    write_byte_tokenizer(reference.write_family(tmp_path, "gemma4-small", **ids))
    run = train({"base_model": tmp_path, f"model_parameters.{key}": value}, code=2)
    tiny.assert_says(run.log, f"model_parameters.{key}: .*{cause}")


QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
QWEN_TOWER |= {"num_position_embeddings": 16}
GEMMA_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA_TOWER |= {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
WHOLE = {
    "qwen3_5": ("qwen3_5", QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN_TOWER),
    "gemma4": ("gemma4-small", GEMMA_TOWER),
    "gemma4_unified": ("gemma4_unified", {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 16}),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    @functools.cache
    def write(family):
        """Qwen3.5 is published with a draft head, which Transformers does not hold."""
        name, tower = WHOLE[family]
        text = SHAPE | HYBRIDS[name][1] | {"model_type": HYBRIDS[name][0], "pad_token_id": 0}
        tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
        folder = reference.write_model(
            tmp_path_factory.mktemp(family), family, text_config=text, vision_config=tower, **tied
        )
        draft = {"mtp.fc.weight": torch.randn(64, 128), "mtp.layers.0.self_attn.q_proj.weight": torch.randn(256, 64)}
        if family.startswith("qwen"):
            save_file(load_file(folder / "model.safetensors") | draft, folder / "model.safetensors", {"format": "pt"})
        return folder

    return write


@pytest.mark.parametrize("family", WHOLE)
def test_whole_checkpoints_under_the_published_class(train, whole, family):
    summary = train(PLAIN | {"base_model": whole(family)}).summary
    loaded = reference.with_saved_adapter(reference.load_base(whole(family)), summary["adapter"])
    tiny.assert_close([summary["validation_loss"]], [reference.validation_loss(loaded)], 1e-5)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_decoders_class_takes_a_text_adapter(train, finetune, whole, tmp_path, family):
    """For Gemma 4, AutoModelForCausalLM chooses the published class."""
    folder = shutil.copytree(whole(family), tmp_path / "model")
    Tokenizer(models.BPE({"a": 0, "b": 1, "</s>": 2}, [])).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    run = train(PLAIN | {"base_model": folder, "adapter.modules_to_save": ["embed_tokens"]})
    with pytest.raises(ValueError, match="No modules were targeted"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), run.summary["adapter"])
    for _ in range(2):
        finetune(
            "export", "-m", run.directory, "--format", "text-adapter", "--output", tmp_path / "text", "--overwrite"
        )
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "text")
    tiny.assert_close([run.summary["validation_loss"]], [reference.validation_loss(loaded)], 1e-5)


def test_an_adapter_that_the_decoders_class_made(probe, whole, tmp_path):
    model = reference.with_random_adapter(AutoModelForCausalLM.from_pretrained(whole("qwen3_5")), tmp_path)
    check(probe(pretrained(tmp_path) | {"base_model": whole("qwen3_5"), "quantization": None}), model, ROWS)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_merged_model_keeps_what_is_not_trained(train, whole, tmp_path, family):
    """As published: in bfloat16, but for the delta rule's A_log."""
    folder = shutil.copytree(whole(family), tmp_path / "model")
    tensors = {
        key: value if key.endswith("A_log") else value.bfloat16()
        for key, value in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    changes = {
        "base_model": folder,
        "adapter.target_modules": ["up_proj"],
        "adapter.postprocessor.merge_adapter_into_base_model": True,
    }
    merged = load_file(train(PLAIN | changes).directory / "model/model_weights/model.safetensors")
    assert merged.keys() == tensors.keys()
    for key, value in tensors.items():
        assert merged[key].dtype == value.dtype
        assert torch.equal(merged[key], value) != ("language_model" in key and ".up_proj" in key), key
