"""Files that are refused, damaged, split, or in the form that Ollama gives them."""

import json
import shutil
import struct

import gguf
import numpy as np
import pytest
from gguf_models import PLAIN, Converted, assert_first_step_matches

ONES = np.ones(64, np.float32)


@pytest.fixture
def refusal(finetune, prepare):
    def validate(base, code=3):
        return finetune("validate", *prepare(PLAIN | {"base_model": base})[0][:2], code=code).stderr

    return validate


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({"general.architecture": "mamba"}, {}, "the architecture `mamba` is not supported"),
        ({"general.type": "adapter"}, {}, "is of the type `adapter`"),
        ({"general.architecture": "clip"}, {}, "is of the type `mmproj`"),
        ({"tokenizer.ggml.pre": "viking"}, {}, "the pre-tokenizer `viking`"),
        ({"tokenizer.ggml.pre": None}, {}, "Fetch a newer conversion"),
        ({"tokenizer.ggml.model": "t5"}, {}, '`tokenizer.ggml.model` is "t5"'),
        ({"tokenizer.ggml.normalizer.lowercase": True}, {}, "`tokenizer.ggml.normalizer.lowercase` is true"),
        ({"tokenizer.ggml.merges": None}, {}, "`tokenizer.ggml.merges` is missing"),
        ({"tokenizer.ggml.bos_token_id": 99999}, {}, "`tokenizer.ggml.bos_token_id` must name a token"),
        ({"qwen3.attention.causal": False}, {}, "`qwen3.attention.causal` is false"),
        ({"qwen3.attention.clamp_kqv": 8.0}, {}, "`qwen3.attention.clamp_kqv` is 8.0"),
        ({"qwen3.attention.sliding_window": 16}, {}, "`qwen3.attention.sliding_window` is 16"),
        ({"qwen3.rope.dimension_count": 16}, {}, "`qwen3.rope.dimension_count` is 16"),
        ({"qwen3.rope.freq_base": float("nan")}, {}, "`qwen3.rope.freq_base` is nan"),
        ({"qwen3.block_count": "3"}, {}, "`qwen3.block_count` must be a whole number"),
        ({"qwen3.block_count": 2}, {}, "tensor blk.2.attn_k.weight has no place"),
        (
            {"qwen3.attention.head_count_kv": 4},
            {},
            "blk.0.attn_k.weight is [64, 64], but the file's keys call for [128",
        ),
        ({}, {"blk.1.ffn_up.weight": None}, "tensor blk.1.ffn_up.weight is missing"),
        ({}, {"output.bias": ONES}, "tensor output.bias has no place"),
        ({}, {"blk.0.ffn_up.weight": np.ones((96, 64), np.int8)}, "blk.0.ffn_up.weight has the type I8"),
        ({}, {"output_norm.weight": (np.ones(68, np.uint8), gguf.GGMLQuantizationType.Q8_0)}, "has the type Q8_0"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(refusal, converted, tmp_path, keys, tensors, words):
    message = refusal(converted("qwen3").changed(tmp_path / "model.gguf", keys, tensors))
    assert words in message and str(tmp_path / "model.gguf") in message


def test_an_unknown_quantisation_and_quantising_again(finetune, prepare, refusal, converted, quantised):
    wide = converted("llama3-tied", hidden_size=256, intermediate_size=256, num_hidden_layers=2)
    assert "has the type IQ3_S, which is not supported" in refusal(quantised(wide.path, "IQ3_S"))
    arguments = prepare({"base_model": quantised(wide.path, "Q4_K_M")})[0][:2]
    assert "is already quantised, in GGUF Q4_K_M" in finetune("validate", *arguments, code=2).stderr


def test_damage(refusal, converted, tmp_path):
    whole, path = converted("qwen3").path.read_bytes(), tmp_path / "model.gguf"
    entry = whole.index(b"output_norm.weight") + len("output_norm.weight")

    def with_number(at, kind, value):
        return whole[:at] + struct.pack(kind, value) + whole[at + struct.calcsize(kind) :]

    for content, words in [
        (b"", "it has no header"),
        (whole[:20], "it ends within its header"),
        (whole[:3000], "it ends within its header"),
        (whole[:-1], f"its header describes {len(whole)} bytes, and it has {len(whole) - 1}"),
        (b"<!DOCTYPE html>", "this is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (with_number(4, "<I", 1), "GGUF version 1 is not supported"),
        (with_number(4, ">I", 3), "big-endian GGUF is not supported"),
        (with_number(24, "<Q", 2**63), "it ends within its header"),
        (with_number(entry, "<I", 9), "a tensor has 9 dimensions"),
        (with_number(entry + 4, "<q", -64), "tensor output_norm.weight has an impossible shape"),
        (with_number(entry + 12, "<I", 12), "not whole blocks of Q4_K"),
        (with_number(entry + 12, "<I", 999), "has the type number 999"),
        (with_number(entry + 16, "<Q", 32), "has an impossible offset"),
    ]:
        path.write_bytes(content)
        assert words in refusal(path)


def test_wrong_paths(finetune, prepare, converted, tmp_path):
    for base, words in [
        (tmp_path / "absent.gguf", "no such file"),
        (converted("qwen3").path.parent, "but GGUF files. Name one of them"),
        ("qwen3:8b", "ollama show --modelfile qwen3:8b"),
        ("org/model:", "must follow the colon"),
    ]:
        assert words in finetune("download", *prepare({"base_model": base})[0][:2], code=3).stderr


def test_a_split_model(finetune, train, refusal, llama, converted, quantised, tmp_path):
    source = converted("qwen3")
    whole = quantised(source.path, "Q4_K_M")
    llama("gguf-split", "--split-max-tensors", 15, whole, tmp_path / "model")
    first, second, third = sorted(tmp_path.glob("model-*.gguf"))
    run = assert_first_step_matches(train, source.adapted(whole, tmp_path / "adapter"), second, tmp_path / "adapter")
    arguments = ["export", "-m", run.directory, "--format", "gguf-adapter", "--overwrite", "--output"]
    assert "llama-gguf-split --merge" in finetune(*arguments, tmp_path / "lora.gguf").stderr
    assert "which the run needs" in finetune(*arguments, third, code=2).stderr
    llama("gguf-split", "--merge", first, tmp_path / "merged.gguf")
    finetune(*arguments, tmp_path / "lora.gguf", f"--set=base_model={tmp_path / 'merged.gguf'}")

    assert "by its name this is file 1 of 1" in refusal(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(third, second)
    assert "split.no is 2 and split.count is 3" in refusal(first)
    second.unlink()
    assert f"{second}: this part of the split model is missing" in refusal(first)


def renamed(tensors, ends):
    moved = {name: name.removesuffix(old) + new for name in tensors for old, new in ends.items() if name.endswith(old)}
    return dict.fromkeys(moved) | {new: tensors[old] for old, new in moved.items()}


def as_ollama_has_it(source):
    """By the layer with which Ollama shows its library's files to llama.cpp."""
    own = source.keys["general.architecture"]
    keys = {f"{own}.vision.block_count": 2, "tokenizer.ggml.add_padding_token": False, f"{own}.pooling_type": 0}
    tensors = {"v.blk.0.attn_q.weight": np.ones((4, 4), np.int32), "mm.mm_soft_emb_norm.weight": ONES}
    if own == "gemma3":
        omitted = ["attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.freq_base_swa", "rope.scaling.type"]
        keys |= {f"gemma3.{key}": None for key in [*omitted, "rope.scaling.factor"]} | {"gemma3.mm.tokens_per_image": 4}
        keys["tokenizer.ggml.tokens"] = [*source.keys["tokenizer.ggml.tokens"], "<image_soft_token>"]
        keys["tokenizer.ggml.token_type"] = [*source.keys["tokenizer.ggml.token_type"], 3]
    if own == "gpt-oss":
        given = {key: value for key, value in (source.keys | keys).items() if key.startswith(own)}
        keys = dict.fromkeys(given) | {key.replace(own, "gptoss"): value for key, value in given.items()}
        keys |= {"general.architecture": "gptoss", "gptoss.rope.scaling.type": None, "tokenizer.ggml.pre": "default"}
        ends = {"_output.weight": "_out.weight", "_output.bias": "_out.bias", "sinks.weight": "sinks"}
        tensors |= renamed(source.tensors, ends | {"post_attention_norm.weight": "ffn_norm.weight"})
    if own == "qwen35":
        keys |= {"qwen35.attention.head_count_kv": [0, 2, 0, 2], "qwen35.ssm.v_head_reordered": True}
        keys |= {"qwen35.rope.mrope_interleaved": True, "qwen35.image_token_id": 5}
        tensors |= renamed(source.tensors, {"ssm_dt.bias": "ssm_dt"}) | {"mtp.fc.weight": ONES}
    if own == "mistral3":
        keys |= {"mistral3.attention.temperature_scale": None, "mistral3.rope.scaling_beta": 0.5}
        keys |= {"mistral3.rope.scaling.yarn_log_multiplier": None, "mistral3.rope.scaling.mscale_all_dim": 1.0}
    if own == "lfm2":
        tensors |= renamed(source.tensors, {"token_embd_norm.weight": "output_norm.weight"})
    return keys, tensors


@pytest.mark.parametrize("name", ["gemma3", "gpt_oss", "qwen3_5", "ministral3", "lfm2"])
def test_ollamas_blobs(train, converted, tmp_path, name):
    long = {
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    source = Converted(tmp_path, name, **long) if name == "gemma3" else converted(name)
    blob = source.changed(tmp_path / f"sha256-{'0' * 64}", *as_ollama_has_it(source))
    assert_first_step_matches(train, source.adapted(source.path, tmp_path / "adapter"), blob, tmp_path / "adapter")


def test_a_draft_head_is_left_out(described, converted, tmp_path):
    keys = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    path = converted("qwen3_5").changed(tmp_path / "model.gguf", keys, {"blk.4.nextn.enorm.weight": ONES})
    assert json.loads((described(path) / "config.json").read_text())["num_hidden_layers"] == 4
