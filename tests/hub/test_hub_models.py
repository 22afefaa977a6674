"""Which files are fetched, from where, and how the cache serves them again."""

import json
from pathlib import Path

import pytest
from fake_hub import refusal


def index_of(*shards):
    return json.dumps({"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}}).encode()


def description_of(model):
    return {name: content for name, content in model.items() if name != "model.safetensors"}


def test_only_the_needed_files_are_fetched_and_the_commit_is_returned(hub, fetch, model):
    commit = hub.publish("org/model", model | {"pytorch_model.bin": b"x", "onnx/model.onnx": b"y"})
    assert fetch.files("description", "org/model") == description_of(model)
    assert fetch.files("model", "org/model") == model
    assert "Downloading model.safetensors 100%" in fetch.log
    hub.requests.clear()
    assert fetch("model", "org/model") == [str(fetch.cache / "models--org--model/snapshots" / commit), commit]
    assert len(hub.requests) == 1


def test_shards_follow_the_index(hub, fetch, model):
    files = description_of(model) | {"a.safetensors": b"a", "b.safetensors": b"b", "chat_template.jinja": b""}
    files["model.safetensors.index.json"] = index_of("a.safetensors", "b.safetensors", "a.safetensors")
    hub.publish("org/model", files | {"consolidated.safetensors": b"unused"})
    assert fetch.files("model", "org/model") == files


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pytorch_model.bin": b"x"}, "only as a Python pickle (pytorch_model.bin)"),
        ({}, "has no model.safetensors"),
        ({"model.safetensors.index.json": b"[]"}, "weight_map"),
        ({"model.safetensors.index.json": index_of(3)}, "weight_map"),
        ({"model.safetensors.index.json": index_of("gone.safetensors")}, "has no gone.safetensors"),
        ({"model.safetensors.index.json": index_of("../../escaped")}, "outside its folder"),
        ({"model.safetensors.index.json": index_of("/escaped")}, "outside its folder"),
    ],
)
def test_unusable_weights_are_refused(hub, fetch, model, files, message):
    hub.publish("org/model", description_of(model) | files)
    assert message in fetch.error(3, "model", "org/model")
    assert not hub.seen("GET", ".bin") + hub.seen("HEAD", "escaped")


@pytest.mark.parametrize("absent", ["config.json", "tokenizer.json"])
def test_a_missing_file_is_named(hub, fetch, model, absent):
    del model[absent]
    assert absent in fetch.error(3, "model", "org/model")


def test_adapters(hub, fetch):
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"w"}
    hub.publish("org/adapter", files)
    hub.publish("org/pickled", {"adapter_config.json": b"{}", "adapter_model.bin": b"w"})
    assert fetch.files("adapter", "org/adapter") == files
    assert "pickle (adapter_model.bin)" in fetch.error(3, "adapter", "org/pickled")


def test_a_folder_is_used_as_it_is(hub, fetch, tmp_path):
    folder = tmp_path / "home/llama"
    folder.mkdir(parents=True)
    (folder / "pytorch_model.bin").touch()
    assert fetch("description", "~/llama") == [str(folder), ""]
    assert "pickle" in fetch.error(3, "model", "home/llama")
    (folder / "model.safetensors").touch()
    assert fetch("model", "home/llama") == ["home/llama", ""]
    assert "is a file" in fetch.error(3, "model", "home/llama/model.safetensors")
    assert not hub.requests


@pytest.mark.parametrize("name", ["./typo", "../typo", "/typo", "~/typo", "a/b/c", "typo/", "models/typo", "a b", ""])
def test_a_missing_folder_is_not_looked_up(hub, fetch, tmp_path, name):
    (tmp_path / "models").mkdir()
    assert "no such folder" in fetch.error(3, "model", name)
    assert not hub.requests


def test_revisions(hub, fetch, model, tmp_path):
    commit = hub.publish("org/model", model | {"config.json": b"[]"}, "refs/pr/1")
    (tmp_path / "org").mkdir()
    assert fetch("model", "hf://org/model@refs/pr/1")[1] == commit
    assert fetch("model", "hf://org/model@refs/pr/1", HF_HUB_OFFLINE=1)[1] == commit
    assert "no branch, tag or commit 'v9'" in fetch.error(3, "model", "hf://org/model@v9")
    assert "cannot be a revision" in fetch.error(3, "model", "hf://org/model@../../x")


def test_a_branch_moves_and_a_cached_commit_needs_no_network(hub, fetch, model):
    old = fetch("model", "org/model")[1]
    new = hub.publish("org/model", model | {"config.json": b"[]"})
    assert fetch("model", "org/model")[1] == new
    assert len(hub.downloads()) == 1  # the weights did not change
    hub.requests.clear()
    assert fetch.files("model", "org/model", old) == model
    assert not hub.requests
    assert fetch("model", "org/model", HF_HUB_OFFLINE=1)[1] == new


def test_an_interrupted_update_leaves_the_old_commit_usable(hub, fetch, model):
    fetch("model", "org/model")
    hub.publish("org/model", model | {"model.safetensors": b"new"})
    hub.fault("GET", ".blob", refusal(500))
    fetch.error(4, "model", "org/model")
    assert fetch.files("model", "org/model", HF_HUB_OFFLINE=1) == model


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_offline(hub, fetch, model, variable):
    assert f"{variable} forbids" in fetch.error(3, "model", "org/model", **{variable: "Yes"})
    assert not hub.requests
    fetch("description", "org/model", **{variable: 0})
    hub.requests.clear()
    assert fetch.files("description", "org/model", **{variable: 1}) == description_of(model)
    assert "model.safetensors" in fetch.error(3, "model", "org/model", **{variable: 1})
    assert not hub.requests


def test_the_cache_serves_when_the_hub_is_unreachable(hub, fetch, model):
    fetch("model", "org/model")
    hub.fault("HEAD", "", lambda reply: setattr(reply, "status", 0))  # not HTTP
    assert fetch.files("model", "org/model") == model
    assert "Using the cached copy" in fetch.log
    assert "Trying again" not in fetch.log


def test_a_deleted_blob_is_fetched_again(fetch, model):
    (Path(fetch("model", "org/model")[0]) / "model.safetensors").resolve().unlink()
    assert fetch.files("model", "org/model") == model


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "${HOME}/h"}, "h/hub"),
        ({"HF_HOME": "~/h", "HUGGINGFACE_HUB_CACHE": "$HOME/old"}, "old"),
        ({"HUGGINGFACE_HUB_CACHE": "~/old", "HF_HUB_CACHE": "~/new"}, "new"),
    ],
)
def test_where_the_cache_lies(fetch, model, tmp_path, variables, cache):
    assert Path(fetch("description", "org/model", **variables)[0]).parents[2] == tmp_path / "home" / cache


def test_a_model_that_sees_comes_with_its_processor(hub, fetch, model):
    files = model | {
        "config.json": b'{"vision_config": {}}',
        "preprocessor_config.json": b"{}",
        "processor_config.json": b"{}",
        "video_preprocessor_config.json": b"{}",
    }
    hub.publish("org/seeing", files)
    assert fetch.files("model", "org/seeing") == files


@pytest.mark.parametrize(("name", "revision"), [("org/tiny@v1", "v1"), ("hf://org/tiny", None)])
def test_an_adapter_names_its_base_as_peft_and_the_hub_do(hub, train, tiny_config, tmp_path, name, revision):
    files = {file.name: file.read_bytes() for file in Path(tiny_config["base_model"]).iterdir()}
    hub.publish("org/tiny", files | {"tokenizer.json": b"{}"}, revision or "main")
    folder = train({"base_model": name}, env={"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}).adapter_file.parent
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config.get("revision")) == ("org/tiny", revision)
    assert 'base_model: "org/tiny"\n' in (folder / "README.md").read_text()
