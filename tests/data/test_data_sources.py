"""Formats, shards, pipes, the hub and the cache."""

import csv
import datetime
import gzip
import importlib
import io
import json
import os
import random
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ROWS = [{"q": 'say "é",\nthen;\tgo', "a": "007"}, {"q": " x ", "a": "1.50"}]
PAIRS = [("<s>" + row["q"], row["a"] + "</s>") for row in ROWS]
ALL_FOR_TRAINING = {"preprocessing": {"split": {"probabilities": [1, 0, 0]}}}


def as_csv(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def as_parquet(table):
    sink = io.BytesIO()
    pq.write_table(table, sink, row_group_size=1)
    return sink.getvalue()


def as_arrow(table, new_writer):
    sink = io.BytesIO()
    with new_writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        writer.write_table(table, max_chunksize=1)
    return sink.getvalue()


TABLE = pa.Table.from_pylist([{"image": {"bytes": b"\xff", "size": 1}} | row for row in ROWS])
FILES = {
    "a.json": json.dumps(ROWS, indent=2).encode(),
    "a.tsv": as_csv(ROWS, delimiter="\t"),
    "a.txt": as_csv(ROWS, delimiter="|"),
    "a.csv.gz": gzip.compress(as_csv(ROWS)[:9]) + gzip.compress(as_csv(ROWS)[9:]),
    "a.parquet": as_parquet(TABLE),
    "a.feather": as_arrow(TABLE, pa.ipc.new_file),
    "a.arrow": as_arrow(TABLE, pa.ipc.new_stream),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_examples(data, name):
    assert data.rows(data.write(name, FILES[name])).pairs() == PAIRS


@pytest.mark.parametrize("name", ["a.json", "a.csv.gz", "a.parquet", "a.feather", "a.arrow"])
def test_a_truncated_file_is_named(data, name):
    assert name in data.rows(data.write(name, FILES[name][:-20]), code=3).log


@pytest.mark.parametrize("delimiter", ",;\t")
def test_random_cells_come_back_as_pythons_csv_wrote_them(data, delimiter):
    draw = random.Random(1)
    pieces = [",", ";", "\t", '"', '""', "\n", " ", "\\", "é", "x", "0"]
    rows = [{key: "".join(draw.choices(pieces, k=draw.randrange(6))) + key * 2 for key in "qa"} for _ in range(300)]
    loaded = data.rows(data.write("a.csv", as_csv(rows, delimiter=delimiter)))
    assert loaded.pairs() == [("<s>" + row["q"], row["a"] + "</s>") for row in rows]


def test_typed_columns_read_as_their_json_would(data):
    columns = {
        "q": pa.array(["x", None]).dictionary_encode(),
        "i": pa.array([7, None], pa.uint16()),
        "f": pa.array([1.0, float("nan")]),
        "g": pa.array([0.1, 2.5], pa.float32()),
        "b": [True, False],
        "d": [datetime.date(2024, 1, 31), None],
        "s": [[{"k": "é", "n": None}], [{"k": None, "n": 1}]],
        "a": pa.array(["y", "z"], pa.large_string()),
    }
    loaded = data.rows(
        data.write("a.parquet", as_parquet(pa.table(columns))), prompt={"template": "{q}|{i}|{f}|{g}|{b}|{d}|{s}"}
    )
    assert loaded.pairs() == [
        ('<s>x|7|1.0|0.1|true|2024-01-31|[{"k": "é"}]', "y</s>"),
        ('<s>|||2.5|false||[{"n": 1}]', "z</s>"),
    ]


def test_parquet_holds_tokens_and_names_its_rows(data):
    table = pa.table({"input_ids": pa.array([[1, 2], [3, 999]], pa.list_(pa.int32()))})
    assert data.rows(data.write("a.parquet", as_parquet(table[:1]))).parts == [
        [{"input_ids": [1, 2], "labels": [1, 2]}]
    ]
    assert "a.parquet, row 2: " in data.rows(data.write("a.parquet", as_parquet(table)), code=3).log
    assert "Its columns are 'z'" in data.rows(data.write("a.parquet", as_parquet(pa.table({"z": [1]}))), code=3).log


def test_folders_and_globs_are_read_in_natural_order(data):
    data.write("shards/part-10.jsonl", ROWS[1:])
    data.write("shards/part-2.csv", as_csv(ROWS[:1]))
    for other in ("README.md", "state.json", "cache-0f.arrow", "_SUCCESS", ".cache/x.json"):
        data.write(f"shards/{other}", "{}")
    assert data.rows(str(data.folder / "shards")).pairs() == PAIRS
    assert data.rows(str(data.folder / "shards/part-*")).pairs() == PAIRS
    data.write("shards/part-3.csv", "q,b\n1,2\n")
    assert "part-3.csv: no column 'a'" in data.rows(str(data.folder / "shards"), code=3).log


@pytest.fixture
def loopback_hub(data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "hub")
    hub = importlib.import_module("fake_hub").FakeHub()
    data.env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(data.folder / "hf"), "HF_HUB_CACHE": str(data.folder / "hub")}
    data.env |= {"HF_HUB_OFFLINE": "", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "no_proxy": "*"}
    yield hub
    hub.stop()


def test_a_hub_datasets_own_splits_are_kept_or_warned_of(data, loopback_hub):
    files = {"data/train-00000.parquet": as_parquet(TABLE[:1]), "data/test-00000.parquet": as_parquet(TABLE[1:])}
    loopback_hub.publish("datasets/org/name", files)
    for split in ({}, {"type": "fixed"}):
        loaded = data.splits("hf://org/name", preprocessing={"split": split})
        assert [loaded.pairs(part) for part in range(3)] == [PAIRS[:1], [], PAIRS[1:]]
    pooled = data.splits("hf://org/name", preprocessing={"split": {"type": "random", "probabilities": [1, 0, 0]}})
    assert sorted(pooled.pairs()) == sorted(PAIRS) and "pools them" in pooled.log


def test_standard_input_reaches_every_rank(data):
    loaded = data.run("ranks", data.config("-", **ALL_FOR_TRAINING), stdin=json.dumps(ROWS))
    assert sorted(loaded.pairs(0)) == sorted(loaded.pairs(3)) == sorted(PAIRS)
    assert "standard input, line 1" in data.run("rows", data.config("-"), stdin="[{", code=3).log


def entries(data):
    return sorted(Path(data.env["FINETUNE_CACHE"]).glob("data/*.tokens"))


def test_the_cache_is_private(data):
    cache = Path(data.env["FINETUNE_CACHE"])
    data.splits(ROWS, **ALL_FOR_TRAINING)
    assert cache.stat().st_mode & 0o777 == 0o700
    for folder in (cache, cache / "data"):  # as an earlier release left them
        folder.chmod(0o755)
    data.splits(ROWS, **ALL_FOR_TRAINING)
    assert (cache / "data").stat().st_mode & 0o777 == 0o700


def test_the_cache_is_reused_with_its_warnings_and_rebuilt_when_damaged(data):
    config = data.config([*ROWS, {"q": "no answer"}], **ALL_FOR_TRAINING)
    first = data.run("splits", config)
    [entry] = entries(data)
    inode, content = entry.stat().st_ino, entry.read_bytes()
    assert "Dropped 1 row" in first.log
    assert data.run("splits", config) == first
    assert entry.stat().st_ino == inode
    for damaged in (b"", content[:-1], content[:90] + b"\x55" + content[91:]):
        entry.write_bytes(damaged)
        again = data.run("splits", config)
        assert again.parts == first.parts
        assert "damaged" in again.log
        assert entry.read_bytes() == content


def test_the_cache_follows_all_that_shapes_the_data(data):
    changes = [{}, {"random_seed": 1}, {"prompt": {"template": "{q}!"}}, {"target_side": {"lowercase": True}}]
    for change in changes:
        data.splits(ROWS, **ALL_FOR_TRAINING, **change)
    data.splits(ROWS[::-1], **ALL_FOR_TRAINING)
    data.write("model/tokenizer_config.json", json.dumps({"eos_token": "<s>"}))
    assert data.splits(ROWS, **ALL_FOR_TRAINING).pairs()[0][1].endswith("<s>")
    assert len(entries(data)) == len(changes) + 2
    data.splits(ROWS, **ALL_FOR_TRAINING, adapter={"type": "lora", "r": 2})
    assert len(entries(data)) == len(changes) + 2


def test_an_unwritable_cache_is_not_fatal(data):
    data.env["FINETUNE_CACHE"] = data.write("a file", "")
    loaded = data.splits(ROWS, **ALL_FOR_TRAINING)
    assert sorted(loaded.pairs()) == sorted(PAIRS)
    assert "not cached" in loaded.log


def test_ranks_that_start_together_get_the_same_data(data):
    command = [data.driver, "splits", data.config([{"q": i, "a": i} for i in range(2000)])]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | data.env) for _ in range(3)]
    assert len({rank.communicate()[0] for rank in ranks}) == 1
    assert [rank.returncode for rank in ranks] == [0, 0, 0]
    assert len(entries(data)) == 1
