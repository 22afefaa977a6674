"""hf:// addresses of datasets."""

import json
from pathlib import Path

import pytest
import tiny
from fake_hub import Reply

CARD = b"""---
configs:
- config_name: plain
  data_files:
  - split: train
    path: a/train-*
  - split: test
    path: [a/test.parquet]
- config_name: other
  data_dir: b
---
# A dataset
"""
DATA = ["a/test.parquet", "a/train-0.parquet", "a/train-1.parquet", "b/deep/x y.jsonl.gz", "top.csv"]


def publish(hub, names, card=None, revision="main"):
    files = {name: name.encode() for name in reversed(names)} | ({"README.md": card} if card else {})
    hub.publish("datasets/org/set", files, revision)


def names(fetch, address, *split, **variables):
    files = [Path(file) for file in fetch("dataset", address, *split, **variables)]
    assert all(str(file).endswith(file.read_text()) for file in files)
    return [file.read_text() for file in files]


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("org/set", DATA[:3]),
        ("datasets/org/set/", DATA[:3]),
        ("org/set/**", DATA),
        ("org/set/top.csv", ["top.csv"]),
        ("org/set/notes.txt", ["notes.txt"]),
        ("org/set@main/a", DATA[:3]),
        ("org/set/a/train-*", DATA[1:3]),
        ("org/set/*.csv", ["top.csv"]),
        ("org/set/**/*.csv", ["top.csv"]),
        ("org/set/**/*.gz", [DATA[3]]),
        ("org/set--b", [DATA[3]]),
        ("org/set--top", ["top.csv"]),
        ("org/set@refs/convert/parquet/c", ["c/0.parquet"]),
        ("org/set@refs%2Fconvert%2Fparquet", ["c/0.parquet"]),
    ],
)
def test_addresses(hub, fetch, address, expected):
    publish(hub, [*DATA, "notes.txt", "dataset_infos.json", ".hidden/x.json"], card=b"# No header")
    publish(hub, ["c/0.parquet"], revision="refs/convert/parquet")
    assert names(fetch, f"hf://{address}") == expected
    hub.requests.clear()
    assert names(fetch, f"hf://{address}", HF_HUB_OFFLINE=1) == expected
    assert not hub.requests


def test_a_split_by_its_name(hub, fetch):
    publish(hub, DATA, CARD.replace(b"split: train", b"split: train_prefs"))
    assert names(fetch, "hf://org/set--plain", "#train_prefs") == DATA[1:3]
    assert names(fetch, "hf://org/set/a", "#test") == DATA[:1]
    assert "Choose from: test, train_prefs." in fetch.error(3, "dataset", "hf://org/set--plain", "#train")


def test_subsets_come_from_the_card(hub, fetch):
    publish(hub, DATA, CARD)
    assert names(fetch, "hf://org/set--plain") == DATA[:3]
    assert names(fetch, "hf://org/set--other") == [DATA[3]]
    for address in ("hf://org/set", "hf://org/set--typo"):
        assert "The subsets are: plain, other." in fetch.error(3, "dataset", address)
    publish(hub, DATA, CARD.replace(b"  data_dir", b"  default: true\n  data_dir"))
    assert names(fetch, "hf://org/set") == [DATA[3]]


@pytest.mark.parametrize(
    ("files", "card", "address", "message"),
    [
        (DATA, None, "org/set/typo.csv", "matches no data file. Name some of the dataset's, such as: a/test.parquet"),
        (DATA, None, "org/typo", "no such dataset"),
        (DATA, None, "org/set/../x.csv", "not a dataset's address"),
        (DATA, None, "", "not a dataset's address"),
        (DATA, b"---\nconfigs: [\n---", "org/set", "cannot tell the dataset's subsets"),
        (["set.py"], None, "org/set", "@refs/convert/parquet"),
        (["/escaped.csv"], None, "org/set", "outside its folder"),
    ],
)
def test_errors(hub, fetch, files, card, address, message):
    publish(hub, files, card)
    assert message in fetch.error(3, "dataset", f"hf://{address}")


def test_a_folder_that_is_only_partly_cached_is_not_taken_for_whole(hub, fetch):
    publish(hub, DATA)
    for address in ("hf://org/set/a/train-0.parquet", "hf://org/set/b"):  # without a listing, and with one
        names(fetch, address)
        assert "not whole in the cache" in fetch.error(3, "dataset", "hf://org/set/a", HF_HUB_OFFLINE=1)


def test_a_broken_listing_is_a_network_error(hub, fetch):
    hub.fault("GET", "/revision/main", Reply(200, body=b'{"sha": "../x", "siblings": []}'))
    assert "no valid list of files" in fetch.error(4, "dataset", "hf://org/set")


@pytest.mark.parametrize(
    ("files", "card", "expected"),
    [
        (DATA, CARD.replace(b"plain", b"default"), [DATA[1:3], DATA[:1]]),
        (
            ["a/train-0.csv", "a/test.parquet"],
            CARD.replace(b"plain", b"default")
            .replace(b"split: train", b"split: test_sft")
            .replace(b"split: test\n", b"split: train_sft\n"),
            [["a/test.parquet"], ["a/train-0.csv"]],
        ),
        (["x_train.jsonl", "x_eval.jsonl", "valid.jsonl", "all.jsonl"], None, [["x_train.jsonl"], ["x_eval.jsonl"]]),
        (["rows.jsonl", "rows.parquet"], None, [["rows.parquet"]] * 2),
    ],
)
def test_a_set_takes_its_own_split(hub, fetch, files, card, expected):
    publish(hub, files, card)
    assert names(fetch, "hf://org/set", "train") == expected[0]
    assert len(list(fetch.cache.glob("*/blobs/*"))) == len(expected[0]) + bool(card)
    assert names(fetch, "hf://org/set", "test") == expected[1]


def test_a_long_list_of_files_is_read_to_its_end(hub, fetch):
    shards = [f"{index}.csv" for index in range(5)]
    publish(hub, shards)
    hub.page_size = 2
    assert names(fetch, "hf://org/set") == shards


def test_a_mirror_needs_no_tree(hub, fetch):
    commit = hub.publish("datasets/org/set", {"a.csv": b"a.csv"})
    hub.fault("GET", f"/tree/{commit}", Reply(404))
    assert names(fetch, "hf://org/set") == ["a.csv"]


def test_evaluation_finds_the_test_split_again(hub, finetune, train, tmp_path):
    rows = {
        name: tiny.write_rows(tmp_path / name, tiny.make_rows(count, count)).read_bytes()
        for name, count in [("train.jsonl", 6), ("test.jsonl", 2)]
    }
    hub.publish("datasets/org/set", rows)
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
    run = train({"training_set": "hf://org/set", "validation_set": None, "test_set": "hf://org/set"}, env=env)
    assert "6 training, 0 validation and 2 test rows" in run.log and "warning" not in run.log
    assert json.loads(finetune("evaluate", "-m", run.directory, "--json", env=env).stdout)["rows"] == 2
