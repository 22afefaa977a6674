"""The cache is shared with the huggingface_hub library, both ways."""

from pathlib import Path

import huggingface_hub
import pytest
from fake_hub import etag_of
from huggingface_hub.utils import WeakFileLock


@pytest.fixture
def options(hub, fetch, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1,127.0.0.2")
    return {"cache_dir": fetch.cache, "endpoint": hub.url, "token": False}


def test_python_reads_what_we_fetched(hub, fetch, model, options):
    folder, commit = fetch("model", "org/model")
    hub.requests.clear()
    assert huggingface_hub.snapshot_download("org/model", local_files_only=True, **options) == folder
    absent = huggingface_hub.try_to_load_from_cache("org/model", "tokenizer.model", cache_dir=fetch.cache)
    assert absent is huggingface_hub._CACHED_NO_EXIST
    assert huggingface_hub.hf_hub_download("org/model", "model.safetensors", **options) == f"{folder}/model.safetensors"
    assert not hub.seen("GET", "")
    assert not (Path(folder) / "config.json").readlink().is_absolute()

    report = huggingface_hub.scan_cache_dir(fetch.cache)
    assert not report.warnings
    [[revision]] = [repo.revisions for repo in report.repos]
    assert (revision.commit_hash, revision.refs, revision.nb_files) == (commit, {"main"}, len(model))


def test_python_reads_our_dataset(hub, fetch, options):
    hub.publish("datasets/org/set", {"data/train.jsonl": b"{}"})
    [file] = fetch("dataset", "hf://org/set")
    where = {"repo_type": "dataset", "local_files_only": True}
    assert huggingface_hub.hf_hub_download("org/set", "data/train.jsonl", **where, **options) == file
    assert not huggingface_hub.scan_cache_dir(fetch.cache).warnings


def test_we_read_what_python_fetched(hub, fetch, model, options):
    folder = huggingface_hub.snapshot_download("org/model", **options)
    commit = Path(folder).name
    hub.requests.clear()
    assert fetch("model", "org/model", HF_HUB_OFFLINE=1) == fetch("model", "org/model", commit) == [folder, commit]
    assert not hub.requests
    assert fetch.files("model", "org/model") == model
    assert not hub.seen("GET", "")


def test_we_complete_what_python_began(hub, fetch, model, options):
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        commit = Path(huggingface_hub.hf_hub_download("org/model", name, **options)).parent.name
    fetch("model", "org/model", HF_HUB_OFFLINE=1)
    assert "tokenizer_config.json" in fetch.log  # it may exist, so that is said
    assert fetch.files("model", "org/model", commit) == model
    assert len(hub.downloads()) == 1


def test_we_wait_for_pythons_lock(hub, fetch, model):
    lock = fetch.cache / ".locks/models--org--model" / f"{etag_of('config.json', model['config.json'])}.lock"
    lock.parent.mkdir(parents=True)
    with WeakFileLock(lock):
        process = fetch.start("model", "org/model")
        assert "Waiting for another process" in process.stderr.readline()
        assert not hub.seen("GET", "")
    fetch.finish(process)
