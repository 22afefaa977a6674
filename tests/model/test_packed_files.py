"""Checkpoints that come quantised in GPTQ, AWQ, compressed-tensors, FP8 or MXFP4, against those formats' libraries."""

import functools
import json
import shutil

import packers
import pytest
import reference
import tiny
import torch
from reference import STACKS, assert_matches, pretrained
from safetensors.torch import load_file, save_file

UP = "model.layers.1.mlp.up_proj"
SHORT = {"quantization": None, "adapter.dropout": 0, "trainer.epochs": 1}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A packed checkpoint, in which one module is left plain, and its dequantised twin."""
    source = tiny.write_llama(tmp_path_factory.mktemp("source"), intermediate_size=160, num_hidden_layers=2)
    modules = r"layers\.(?!1\.self_attn\.k_proj).*_proj\.weight"
    return functools.cache(lambda name: packers.write_packed(source, tmp_path_factory.mktemp(name), name, modules))


def assert_held_exactly(ours, plain):
    expected = load_file(plain / "model.safetensors")
    held = {name.removeprefix("held/") + ".weight": value for name, value in ours.items() if name.startswith("held/")}
    assert len(held) >= 13
    for name, value in held.items():
        assert torch.equal(value, expected[name]), name


def assert_trains_as_its_twin(probe, folders, adapter, program="probe", changes=None, **settings):
    packed, plain = folders
    model = reference.with_random_adapter(reference.load_base(plain), adapter, **settings)
    changes = pretrained(adapter) | {"base_model": packed, "quantization": None} | (changes or {})
    ours = probe(changes, program=program)
    assert_matches(ours, model)
    return ours


@pytest.mark.parametrize("name", packers.FORMATS)
def test_each_kernel_gives_the_librarys_values(probe, pair, tmp_path, name):
    packed, plain = pair(name)
    assert_held_exactly(assert_trains_as_its_twin(probe, pair(name), tmp_path / "adapter"), plain)
    changes = {"base_model": packed, "quantization": None}
    assert_held_exactly(probe(changes, reference.ROWS[:1], program="probe_on_host"), plain)
    assert_held_exactly(probe(changes | {"trainer.kernels": "plain"}, reference.ROWS[:1]), plain)


@pytest.mark.parametrize(
    ("name", "family", "program"),
    [("awq", "mixtral", "probe"), ("nvfp4", "qwen3_moe", "probe_on_host"), ("gptq", "qwen2_moe", "probe")],
)
def test_packed_experts(probe, tmp_path, name, family, program):
    sizes = {"intermediate_size": 96, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 64}
    source = reference.write_family(tmp_path / "source", family, head_dim=16, **sizes)
    folders = packers.write_packed(source, tmp_path, name)
    settings = {"target_modules": ["q_proj", "o_proj"], "target_parameters": STACKS}
    assert_trains_as_its_twin(probe, folders, tmp_path / "adapter", program, **settings)


def test_experts_that_differ_are_refused(train, tmp_path):
    source = reference.write_family(tmp_path / "source", "mixtral", intermediate_size=64)
    packed, _ = packers.write_packed(source, tmp_path, "awq", r"experts\.[^4]\.w\d\.weight")
    tiny.assert_says(train(SHORT | {"base_model": packed}, code=3).log, "must be quantised alike, and .*experts.4.w1")


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    source = reference.write_family(tmp_path_factory.mktemp("source"), "gpt_oss", intermediate_size=96)
    return packers.write_mxfp4_experts(source, tmp_path_factory.mktemp("gpt_oss"))


@pytest.mark.parametrize("program", ["probe", "probe_on_host"])
def test_gpt_oss_as_published(probe, gpt_oss, tmp_path, program):
    settings = {"target_modules": ["q_proj", "v_proj"], "target_parameters": STACKS}
    assert_trains_as_its_twin(probe, gpt_oss, tmp_path / "adapter", program, **settings)


def test_a_packed_head_and_dora(probe, tmp_path):
    source = tiny.write_llama(tmp_path / "source", intermediate_size=96)
    folders = packers.write_packed(source, tmp_path, "int4-asymmetric", r"(_proj|lm_head)\.weight")
    assert_trains_as_its_twin(probe, folders, tmp_path / "adapter", use_dora=True)


@pytest.mark.parametrize("name", ["gptq", "gpt_oss"])
def test_a_run_is_that_of_the_dequantised_model(finetune, train, pair, gpt_oss, tmp_path, name):
    """Sharded, and with the same merged model."""
    packed, plain = gpt_oss if name == "gpt_oss" else pair(name)
    runs = [train(SHORT | {"base_model": packed}, "--backend", "fsdp", nproc=2), train(SHORT | {"base_model": plain})]
    tiny.assert_same_training(*runs)
    tiny.assert_says(runs[0].log, "layers, (4-bit GPTQ|MXFP4)")

    merged = []
    for index, run in enumerate(runs):
        finetune("export", "--model_path", run.directory, "--format", "merged", "--output", tmp_path / str(index))
        merged.append(load_file(tmp_path / str(index) / "model.safetensors"))
    assert "quantization_config" not in json.loads((tmp_path / "0" / "config.json").read_text())
    assert merged[0].keys() == merged[1].keys()
    for key, expected in merged[1].items():
        tiny.assert_close(merged[0][key], expected, 1e-3, key)


def test_the_base_is_held_in_its_own_bytes(finetune, prepare, pair, tmp_path):
    """With the weights or without them."""

    def layers_bytes(folder):
        arguments, _ = prepare({"base_model": folder, "quantization": None})
        plan = json.loads(finetune("validate", *arguments[:2], "--plan", "--json", "--device", "cpu").stdout)
        return plan["stages"][0]["weights_gib"] * 2**30 - 2 * 128 * 64 * 4

    packed, plain = pair("int4")
    shutil.copy(packed / "config.json", tmp_path)
    assert layers_bytes(tmp_path) < layers_bytes(packed) < layers_bytes(plain) * 0.2


def test_init_asks_for_no_second_quantisation(finetune, pair, tmp_path):
    config = json.loads((pair("awq")[0] / "config.json").read_text()) | {
        "hidden_size": 4096,
        "intermediate_size": 2**16,
    }
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 16}))
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(5))
    draft = finetune("init", "--dataset", rows, "--base_model", tmp_path).stdout
    assert "is quantised already" in draft and "quantization:" not in draft


def test_a_refusal_gives_each_note_once(train, pair):
    log = train(SHORT | {"base_model": pair("fp8-by-block")[0], "trainer.memory_limit": "1MiB"}, code=4).log
    assert log.count("activations are not rounded") == 1 and "quantization.bits" not in log


def changed_copy(folder, target, settings=None, tensors=None):
    shutil.copytree(folder, target)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = tiny.changed(config["quantization_config"], settings or {})
    (target / "config.json").write_text(json.dumps(config))
    stored = load_file(folder / "model.safetensors")
    for suffix, change in (tensors or {}).items():
        stored[f"{UP}.{suffix}"] = change(stored[f"{UP}.{suffix}"])
    save_file(
        {key: value.contiguous() for key, value in stored.items() if value is not None}, target / "model.safetensors"
    )
    return target


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gptq", "quant_method", "hqq"),
        ("gptq", "checkpoint_format", "marlin"),
        ("gptq", "bits", 5),
        ("gptq", "group_size", 24),
        ("awq", "version", "gemv"),
        ("fp8-by-block", "fmt", "e5m2"),
        ("int4", "format", "marlin-24"),
        ("int4", "sparsity_config.format", "sparse-24-bitmask"),
        ("int4", "transform_config", {"config_groups": {"R1": {"type": "hadamard"}}}),
        ("int4", "config_groups.group_0.weights.num_bits", 6),
    ],
)
def test_validation_names_an_unknown_variant(finetune, prepare, pair, tmp_path, name, key, value):
    folder = changed_copy(pair(name)[0], tmp_path / "model", {key: value})
    arguments, _ = prepare({"base_model": folder, "quantization": None})
    message = finetune("validate", *arguments[:2], code=3).stderr
    assert (
        f"`{key.split('.')[-1]}` is {json.dumps(value, separators=(',', ':'))}" in message and "config.json" in message
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "quantization: .* is already quantised, in 4-bit AWQ.*Remove the `quantization` section"),
        ({"quantization": None, "adapter.init_lora_weights": "pissa"}, "needs the original weights"),
    ],
)
def test_nothing_is_quantised_twice(finetune, prepare, train, pair, changes, message):
    changes = changes | {"base_model": pair("awq")[0]}
    tiny.assert_says(finetune("validate", *prepare(changes)[0][:2], code=2).stderr, message)
    tiny.assert_says(train(changes, code=2).log, message)


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        ("gptq", "g_idx", lambda index: index + 1, "names a group with no scale"),
        ("gptq", "g_idx", lambda index: None, "lacks its .g_idx"),
        ("int4-asymmetric", "weight_zero_point", lambda zeros: None, "lacks its .weight_zero_point"),
        ("fp8-by-row", "weight", lambda codes: codes.half(), "has scales, but no codes"),
        ("gptq", "qzeros", lambda zeros: None, "lacks its .qzeros"),
        ("gptq", "qweight", lambda words: words.float(), "unexpected .qweight"),
        ("awq", "qweight", lambda words: words.repeat(2, 1), "is 160 x 128, and config.json calls for 160 x 64"),
        ("int4", "weight_scale", lambda scales: scales[:7], "another number of scales"),
        ("int4", "weight_shape", lambda shape: shape - 16, "codes of another size"),
        ("nvfp4", "weight_global_scale", lambda scale: None, "lacks its .weight_global_scale"),
        ("fp8-by-row", "weight_scale", lambda scales: scales.int(), "scales of an unknown type"),
    ],
)
def test_damaged_tensors_are_named(train, pair, tmp_path, name, suffix, change, message):
    folder = changed_copy(pair(name)[0], tmp_path / "model", tensors={suffix: change})
    tiny.assert_says(train(SHORT | {"base_model": folder}, code=3).log, f"weight of {UP} .*{message}")
