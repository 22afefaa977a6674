"""Sampling, splits and the order of rows, against NumPy and Ludwig's formulas."""

import base64
import hashlib
import json
import zlib
from collections import Counter

import numpy as np
import pytest


def numbered(count, key=lambda i: 0):
    return [{"q": "q", "a": i, "key": key(i)} for i in range(count)]


def split(**keys):
    return {"preprocessing": {"split": keys}}


def permutation(count, seed=42):
    return np.random.RandomState(seed).permutation(count)


@pytest.mark.parametrize(
    ("rows", "seed", "epoch"), [(0, 1, 0), (1, 1, 0), (2, 0, 0), (257, 42, 3), (70000, 2**32 - 2, 1)]
)
def test_epoch_order_is_numpys(data, rows, seed, epoch):
    assert data.run("order", rows, seed, epoch).parts == [permutation(rows, seed + epoch).tolist()]


@pytest.mark.parametrize(
    ("count", "shares", "sizes"),
    [
        (101, [0.7, 0.1, 0.2], [71, 10, 20]),
        (10, [0.7, 0.1, 0.2], [4, 3, 3]),
        (45, [0.9, 0.1, 0], [41, 4, 0]),
        (5, [1, 0, 0], [5, 0, 0]),
    ],
)
def test_the_random_split_is_ludwigs(data, count, shares, sizes):
    expected = [part.tolist() for part in np.split(permutation(count, 7), np.cumsum(sizes)[:2])]
    assert data.splits(numbered(count), **split(probabilities=shares), random_seed=7).numbers() == expected


@pytest.mark.parametrize(("keys", "size"), [({"sample_ratio": 0.25}, 12), ({"sample_size": 20}, 20)])
def test_the_sample_comes_before_the_split(data, keys, size):
    loaded = data.splits(numbered(50), preprocessing={**keys, "split": {"probabilities": [1, 0, 0]}})
    assert loaded.numbers()[0] == permutation(50)[:size][permutation(size)].tolist()


def test_a_fixed_split_keeps_file_order(data):
    marks = [0, "2", 1.0, "train", " Test", 0]
    fixed = split(type="fixed", column="key")
    assert data.splits(numbered(6, marks.__getitem__), **fixed).numbers() == [[0, 3, 5], [2], [1, 4]]
    assert "line 4: 'key' is '3'" in data.splits(numbered(6, int), **fixed, code=3).log
    assert "no column 'split'" in data.splits(numbered(6), **split(type="fixed"), code=3).log


def test_given_sets_keep_file_order_and_shared_rows_are_reported(data):
    sets = {
        "training_set": data.write("one.jsonl", numbered(5)),
        "validation_set": data.write("two.csv", "a,q\n9,q\n4,q\n"),
    }
    loaded = data.splits(None, **sets)
    assert loaded.numbers() == [[0, 1, 2, 3, 4], [9, 4], []]
    assert "share 1 row (" in loaded.log
    assert "two.csv, line 3" in loaded.log


def test_the_hash_split_is_ludwigs(data):
    rows = numbered(200, lambda i: i if i % 2 else f"é{i}")
    expected = [[], [], []]
    for row in rows:
        digest = hashlib.md5(json.dumps({"value": row["key"]}).encode()).digest()
        place = zlib.crc32(base64.b64encode(digest, altchars=b"__")) / 2**32
        expected[(place >= 0.7) + (place >= 0.8)].append(row["a"])
    assert data.splits(rows, **split(type="hash", column="key")).numbers() == expected


def test_the_datetime_split_sorts_by_the_instant(data):
    times = ["2024-01-10", "2024-01-09T23:30:00-01:00", "2024/1/9 8:00", "2023-12-31T00:00:00.5Z", "2025-01-01"]
    by_time = split(type="datetime", column="key", probabilities=[0.5, 0.25, 0.25])
    loaded = data.splits(numbered(5, times.__getitem__), **by_time)
    assert loaded.numbers() == [[3, 2], [0], [1]]
    assert "leaves out the newest 1 row" in loaded.log
    for bad in ("01/02/2024", "2023-02-29"):
        assert f"line 1: 'key' is '{bad}'" in data.splits([{"q": "q", "a": 0, "key": bad}], **by_time, code=3).log


def test_the_stratified_split_keeps_each_values_share(data):
    rows = numbered(201, lambda i: "lone" if i == 200 else "xxxy"[i % 4])
    parts = data.splits(rows, **split(type="stratify", column="key", probabilities=[0.5, 0.2, 0.3])).numbers()
    assert [Counter(rows[i]["key"] for i in part) for part in parts] == [
        {"x": 75, "y": 25, "lone": 1},
        {"x": 30, "y": 10},
        {"x": 45, "y": 15},
    ]
    assert sorted(i for part in parts for i in part) == list(range(201))


def test_the_stratified_split_draws_what_scikit_learn_drew(data):
    parts = data.splits(numbered(29, lambda i: "xyz"[i % 3]), **split(type="stratify", column="key")).numbers()
    assert parts == [
        [20, 0, 3, 15, 4, 1, 6, 16, 19, 18, 24, 14, 27, 2, 7, 17, 8, 28, 26, 25],
        [22, 11, 9],
        [5, 21, 13, 23, 10, 12],
    ]


def test_no_data_and_no_training_rows(data):
    assert "--dataset" in data.splits(None, code=2).log
    assert "no such file" in data.splits("absent.csv", code=3).log
    assert "no rows" in data.splits(data.write("empty.csv", "q,a\n"), code=3).log
    assert (
        "no row is left to train on"
        in data.splits(numbered(4, lambda i: 1), **split(type="fixed", column="key"), code=3).log
    )
