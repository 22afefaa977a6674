"""PATH#SPLIT[START:END], against the datasets library."""

import pytest

ROWS = [{"q": "q", "a": str(number)} for number in range(25)]


@pytest.fixture
def folder(data):
    for name, rows in [("train-0", ROWS[:7]), ("train-1", ROWS[7:]), ("train_prefs-0", ROWS[:2]), ("test", ROWS[3:4])]:
        data.write(f"set/{name}.jsonl", rows)
    return data.folder / "set"


def numbers(data, path):
    return [int(target.removesuffix("</s>")) for _, target in data.rows(path).pairs()]


@pytest.mark.parametrize("rows", ["", "[:10%]", "[:30%]", "[50%:]", "[5:9]", "[-3:]", "[:-10%]", "[:100]"])
def test_slices_are_those_of_the_datasets_library(data, folder, rows):
    reader = pytest.importorskip("datasets.arrow_reader")
    [theirs] = reader.ReadInstruction.from_spec(f"train{rows}").to_absolute({"train": 25})
    assert numbers(data, f"{folder}#train{rows}") == list(range(25))[theirs.from_ : theirs.to]


def test_splits_by_name(data, folder):
    assert numbers(data, f"{folder}#train_prefs") == [0, 1]
    assert numbers(data, f"{folder}#test") == [3]
    assert numbers(data, f"{folder}/train-1.jsonl#[:2]") == [7, 8]
    assert numbers(data, data.write("rows#train", ROWS[:1])) == [0]
    assert "no split 'validation'" in data.rows(f"{folder}#validation", code=3).log
    assert "leaves none of the 25 rows" in data.rows(f"{folder}#train[:1%]", code=3).log
    assert "no range of rows" in data.rows(f"{folder}#train[3]", code=2).log
