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


def test_given_sets_keep_file_order(data):
    sets = {
        "training_set": data.write("one.jsonl", numbered(5)),
        "validation_set": data.write("two.csv", "a,q\n9,q\n4,q\n"),
    }
    loaded = data.splits(None, **sets)
    assert loaded.numbers() == [[0, 1, 2, 3, 4], [9, 4], []]


@pytest.mark.parametrize(
    ("files", "given"),
    [
        (["d/train.jsonl", "d/test.jsonl"], "d"),
        (["d/rows.jsonl", "d/test.jsonl"], "d/*.jsonl"),
        (["d/train/a.jsonl", "d/test/a.jsonl"], "d"),
        (["dev/rows.jsonl", "dev/rows_test.jsonl"], ["dev/rows.jsonl", "dev/rows_test.jsonl"]),
        (["train/a.jsonl", "test/a.jsonl"], ["train", "test"]),
    ],
)
def test_files_named_for_splits_are_kept_apart(data, files, given):
    for file, rows in zip(files, [numbered(20)[:15], numbered(20)[15:]], strict=True):
        data.write(file, rows)
    config = data.config(None)
    data.write("config.yaml", (data.folder / config).read_text() + f"dataset: {json.dumps(given)}\n")
    assert data.run("splits", config).numbers() == [list(range(15)), [], list(range(15, 20))]


def test_a_split_column_is_kept_if_it_divides_the_rows(data):
    def marked(*marks, **keys):
        return data.splits([row | {"split": marks[row["a"] % len(marks)]} for row in numbered(30)], **keys)

    drawn = data.splits(numbered(30)).numbers()
    for marks in [("train", "dev", "test"), (0, 1, 2), ("train_sft", "Validation", "test_sft")]:
        assert marked(*marks).numbers() == [list(range(first, 30, 3)) for first in range(3)]
        assert marked(*marks, **split(type="random")).numbers() == drawn
    assert marked("train").numbers() == marked("test").numbers() == marked("pear", "plum").numbers() == drawn
    assert "line 2: 'split' is 'trian'" in marked("train", "trian", code=3).log


def test_copies_of_a_row_go_to_one_split(data):
    once, thrice = (data.splits(numbered(30) * copies).numbers() for copies in (1, 3))
    assert [sorted(part) for part in thrice] == [sorted(part * 3) for part in once]


def test_the_splits_seed_replaces_the_runs(data):
    assert data.splits(numbered(30), **split(seed=7)).numbers() == data.splits(numbered(30), random_seed=7).numbers()


@pytest.mark.parametrize("kind", ["auto", "random", "stratify", "hash", "datetime"])
@pytest.mark.parametrize("shares", [[0.7, 0.1, 0.2], [0.85, 0.15, 0], [0.34, 0, 0.66], [1, 0, 0]])
def test_no_split_loses_a_row(data, kind, shares):
    parts = data.splits(
        numbered(19, lambda i: 3 + i % 4), **split(type=kind, probabilities=shares, column="key")
    ).numbers()
    assert sorted(number for part in parts for number in part) == list(range(19))
    assert not any(part for part, share in zip(parts, shares, strict=True) if share == 0)


def test_one_long_document_gives_its_share_of_held_out_rows(data):
    text = "".join(f"{number:09} " for number in range(20))[:-1]

    def parts(documents, **keys):
        settings = {"global_max_sequence_length": 11, "split": {"probabilities": [0.7, 0.1, 0.2]} | keys}
        loaded = data.splits(
            [{"text": each} for each in documents], prompt={"text": {"column": "text"}}, preprocessing=settings
        )
        return ["".join(learned for _, learned in loaded.pairs(part)) for part in range(3)]

    assert parts([text]) == parts([text], type="random") == [text[:140], text[140:160], text[160:] + "</s>"]
    assert parts([text], whole_documents=True) == [text + "</s>", "", ""]
    many = [f"{number}{text}" for number in range(30)]
    assert parts(many) == parts(many, whole_documents=True)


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
    assert loaded.numbers() == [[3, 2], [0], [1, 4]]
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
