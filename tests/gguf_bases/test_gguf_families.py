"""Every family from a GGUF file, against Transformers with PEFT and against llama.cpp."""

import gguf
import numpy as np
import pytest
import reference
import tiny
import torch
from gguf_models import NAMES, Converted, assert_first_step_matches

PROMPT = "in the token of a merge is 2024 the tokens"
KINDS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "IQ4_NL", "IQ4_XS", "BF16"]
# llama.cpp takes Phi's long factors by the context's size, and rounds the ends of gpt-oss's ramp.
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "rope_theta": 1.5e5}
AS_IN_LLAMA_CPP = {
    "phi3": {"original_max_position_embeddings": 512},
    "gpt_oss": {"rope_parameters": YARN | {"truncate": True}},
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}


@pytest.fixture
def logits_in_llama_cpp(llama, tmp_path):
    def run(model, *args):
        exact = ["-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 256, "--no-warmup"]
        llama("debug", "-m", model, "-p", PROMPT, "--save-logits", "--logits-output-dir", tmp_path, *exact, *args)
        return np.fromfile(tmp_path / f"llamacpp-{model.stem}.bin", np.float32)

    return run


def logits_of(model, source):
    return model(input_ids=torch.tensor([source.tokenizer.encode(PROMPT).ids])).logits[0, -1].detach().numpy()


def export(finetune, run, base, kind, output, *args):
    finetune("export", "-m", run, f"--set=base_model={base}", "--format", kind, "--output", output, *args)
    return output


@pytest.mark.parametrize("name", NAMES)
def test_a_quantised_file_trains_and_merges(finetune, train, converted, quantised, tmp_path, name):
    source = converted(name)
    path = quantised(source.path, "MXFP4_MOE" if name == "gpt_oss" else "Q4_K_M")
    model = source.adapted(path, tmp_path / "adapter")
    assert "GGUF" in assert_first_step_matches(train, model, path, tmp_path / "adapter").log
    merged = export(finetune, tmp_path / "adapter", path, "merged", tmp_path / "merged", "--dtype", "float32")
    tiny.assert_close(logits_of(reference.load_base(merged), source), logits_of(model, source), 1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_an_adapter_fits_its_file_in_llama_cpp(finetune, logits_in_llama_cpp, converted, tmp_path, name):
    source = Converted(tmp_path, name, **AS_IN_LLAMA_CPP[name]) if name in AS_IN_LLAMA_CPP else converted(name)
    expected = logits_of(source.adapted(source.path, tmp_path / "adapter"), source)
    lora = export(finetune, tmp_path / "adapter", source.path, "gguf-adapter", tmp_path / "lora.gguf", "--dtype", "f32")
    tiny.assert_close(logits_in_llama_cpp(source.path, "--lora", lora), expected, 5e-3)
    assert np.abs(logits_of(source.base(source.path), source) - expected).max() > 0.1 * np.abs(expected).max()


@pytest.mark.parametrize("kind", KINDS)
def test_each_type(train, converted, quantised, tmp_path, kind):
    source = converted("llama3-tied", **WIDE)
    path = quantised(source.path, kind)
    assert kind.removesuffix("_M") in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert_first_step_matches(train, source.adapted(path, tmp_path / "adapter"), path, tmp_path / "adapter")


def test_an_adapter_on_k_quants_in_llama_cpp(finetune, logits_in_llama_cpp, converted, quantised, tmp_path):
    """llama.cpp rounds activations to 8 bits beside such weights."""
    source = converted("llama3-tied", **WIDE)
    path = quantised(source.path, "Q4_K_M")
    expected = logits_of(source.adapted(path, tmp_path / "adapter"), source)
    lora = export(finetune, tmp_path / "adapter", path, "gguf-adapter", tmp_path / "lora.gguf")
    tiny.assert_close(logits_in_llama_cpp(path, "--lora", lora), expected, 0.05)
    assert np.abs(logits_in_llama_cpp(path) - expected).max() > 0.2 * np.abs(expected).max()
    assert f'FROM "{path}"\nADAPTER "./lora.gguf"\nTEMPLATE' in (tmp_path / "Modelfile").read_text()


def test_a_module_in_tensors_of_two_types(train, converted, quantised, tmp_path):
    source = converted("qwen3_next")
    path = quantised(source.path, "Q4_0", "--tensor-type", "attn_gate=q8_0")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert (types["blk.0.attn_qkv.weight"], types["blk.0.attn_gate.weight"]) == ("Q4_0", "Q8_0")
    assert_first_step_matches(train, source.adapted(path, tmp_path / "adapter"), path, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("name", "joints"),
    [
        ("linear-biases", {"attn_qkv": ["attn_q", "attn_k", "attn_v"]}),
        ("qwen3_5", {"attn_qkv_gate": ["attn_qkv", "attn_gate"], "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"]}),
    ],
)
def test_modules_joined_in_one_tensor(finetune, train, converted, tmp_path, name, joints):
    """Newer converters join them. The joint tensor's adapter must be its modules' adapters, one below another."""
    source, tensors = converted(name), {}
    groups = {
        f"blk.0.{joint}.{kind}": [f"blk.0.{member}.{kind}" for member in members]
        for joint, members in joints.items()
        for kind in ("weight", "bias")
        if f"blk.0.{members[0]}.{kind}" in source.tensors
    }
    for joint, members in groups.items():
        tensors |= dict.fromkeys(members) | {joint: np.concatenate([source.tensors[member] for member in members])}
    path = source.changed(tmp_path / "joined.gguf", tensors=tensors)
    assert_first_step_matches(train, source.adapted(source.path, tmp_path / "adapter"), path, tmp_path / "adapter")

    def changes_on(base):
        lora = export(
            finetune, tmp_path / "adapter", base, "gguf-adapter", tmp_path / f"lora-{base.name}", "--dtype=f32"
        )
        factors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(lora).tensors}
        return {key[:-7]: factors[key[:-1] + "b"] @ a for key, a in factors.items() if key.endswith(".lora_a")}

    together, apart = changes_on(path), changes_on(source.path)
    for joint in (joint for joint in groups if joint.endswith("weight")):
        tiny.assert_close(together[joint], np.concatenate([apart[member] for member in groups[joint]]), 1e-6)


def test_llama_3s_rope_gets_its_own_name_back(described, tmp_path):
    rope = reference.LLAMA3 | {"original_max_position_embeddings": 8192, "rope_theta": 5e5, "factor": 32.0}
    source = Converted(tmp_path, "llama3-tied", rope_scaling=rope, max_position_embeddings=131072)
    config = reference.AutoConfig.from_pretrained(described(source.path))
    assert config.rope_parameters == rope
