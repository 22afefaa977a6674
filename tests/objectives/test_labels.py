"""Which spellings of a label are one class."""

import json

import pytest
import tiny

CATEGORY = {"output_features": [{"name": "kind", "type": "category"}], "trainer.epochs": 1}


def rows_of(*labels):
    return [{"prompt": f"row {index}", "kind": label} for index, label in enumerate(labels)]


def classes(run):
    return set(json.loads((run.directory / "model/classes.json").read_text())["token_ids"])


def test_labels_that_are_equal_as_numbers_are_one_class(learn, lines, rows_file):
    clean = learn(rows_of(1, 0, 1, 0, 1, 0), CATEGORY)
    mixed = learn(rows_of(1.0, 0, 1, "-0.0", "1e0", 0.0), CATEGORY)
    tiny.assert_same_training(mixed, clean)
    assert classes(mixed) == {"0", "1"}
    whole, pointed = (
        lines("evaluate", "-m", clean.directory, "--dataset", rows_file([{"prompt": "new", "kind": one}]))[0]["adapter"]
        for one in (1, 1.0)
    )
    assert whole == pointed
    assert len(classes(learn(rows_of(2**53, 2**53 + 1), CATEGORY))) == 2


@pytest.mark.parametrize(
    "pair",
    [("no", "NO"), ("no", "no."), ("no", "\uff4e\uff4f"), ("caf\u00e9", "cafe\u0301"), ("a b", "a  b"), ("a b", "ab")],
)
def test_labels_that_look_alike_stop_the_run(learn, pair):
    log = learn(rows_of(*pair), CATEGORY, code=3).log
    assert all(f"'{label}'" in log for label in pair) and "preprocessing.similar_labels" in log


def test_the_config_says_which_is_meant(learn):
    rows = rows_of("No", "no", "no", "1", "1.0")
    assert classes(learn(rows, CATEGORY | {"preprocessing.similar_labels": "merge"})) == {"no", "1"}
    assert len(classes(learn(rows, CATEGORY | {"preprocessing.similar_labels": "distinct"}))) == 4
