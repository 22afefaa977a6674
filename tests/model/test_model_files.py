"""Loading model folders, whole or broken."""

import json

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

WEIGHT = "model.layers.1.mlp.up_proj.weight"
BRIEF = {"trainer.epochs": 1}


def shard(folder, dtype=np.float32):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(places.values()):
        save_file({name: tensors[name].astype(dtype) for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def test_shards_in_another_type(train, tmp_path):
    tiny.assert_same_training(
        train(BRIEF | {"base_model": shard(tiny.write_llama(tmp_path), np.float64)}), train(BRIEF)
    )


def edit_tensors(change):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return edit


def edit_bytes(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def edit_config(**changes):
    return lambda folder: (folder / "config.json").write_text(json.dumps(tiny.LLAMA | changes))


FAULTS = {
    "truncated": (edit_bytes("model.safetensors", lambda data: data[:-100]), "model.safetensors: .*truncated"),
    "empty": (edit_bytes("model.safetensors", lambda data: b""), "model.safetensors: it has no header"),
    "huge header": (edit_bytes("model.safetensors", lambda data: b"\xff" * 8 + data[8:]), "header's length"),
    "pointer": (edit_bytes("model.safetensors", lambda data: b"version https://git-lfs.github.com/"), "git lfs pull"),
    "no shard": (lambda folder: (shard(folder) / "model-00002-of-00002.safetensors").unlink(), "model-00002-of"),
    "no tensor": (edit_tensors(lambda tensors: tensors.pop(WEIGHT)), f"{WEIGHT} is missing"),
    "wrong shape": (
        edit_tensors(lambda all: all.update({WEIGHT: all[WEIGHT].T.copy()})),
        rf"{WEIGHT} is F32 \[64, 112",
    ),
    "extra layer": (edit_config(num_hidden_layers=2), "model.layers.2.* no place"),
    "broken config": (edit_bytes("config.json", lambda data: data[:-5]), "config.json"),
    "wrong type": (edit_config(hidden_size="64"), "`hidden_size` has the wrong type"),
    "uneven heads": (edit_config(num_key_value_heads=3), "must divide"),
}
REFUSED = {
    "aqlm": {"quantization_config": {"quant_method": "aqlm"}},
    "`deepseek_v3`": {"model_type": "deepseek_v3", "n_routed_experts": 8},
    "`gpt_neox`": {"model_type": "gpt_neox"},
    "`sideways`": {"rope_scaling": {"rope_type": "sideways"}},
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(train, tmp_path, name):
    damage, message = FAULTS[name]
    damage(tiny.write_llama(tmp_path))
    run = train({"base_model": tmp_path}, code=3)
    assert str(tmp_path) in run.log.partition("error: ")[2]
    tiny.assert_says(run.log, message)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_trained_is_refused_before_the_weights_are_needed(train, tmp_path, name):
    edit_config(**REFUSED[name])(tmp_path)
    assert name in train({"base_model": tmp_path}, code=3).log


@pytest.mark.parametrize("quantization", [None, {"bits": 4}, {"bits": 8}])
def test_quantising_does_not_hide_a_nan(train, tmp_path, quantization):
    edit_tensors(lambda tensors: tensors[WEIGHT].put(5, np.nan))(tiny.write_llama(tmp_path))
    assert "weights are finite" in train({"base_model": tmp_path, "quantization": quantization}, code=5).log


def test_an_unknown_target_lists_the_modules(train):
    tiny.assert_says(train({"adapter.target_modules": ["c_attn"]}, code=2).log, "c_attn.*q_proj")


def test_real_configs_are_planned(finetune, shared, tiny_config, tmp_path):
    config = tiny.write_config(tmp_path / "config.yaml", tiny.changed(tiny_config, {"base_model": tmp_path}))
    for path in sorted((shared / "data" / "model-configs").glob("*.json")):
        (tmp_path / "config.json").write_bytes(path.read_bytes())
        result = finetune("validate", "--plan", "--json", "--config", config, "--gpu_memory_limit", "70GiB")
        assert json.loads(result.stdout)["stages"][0]["weights_gib"] > 0.3, path
