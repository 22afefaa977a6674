"""Rows that could be misread without a word."""

import json
import resource
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from pyarrow import feather

CLEAN = [("<s>Q", "A</s>")]


def test_bos_and_eos_are_not_doubled(data):
    assert data.rows([{"q": "Q", "a": "A</s>"}], prompt={"template": "<s>{q}"}).pairs() == CLEAN
    assert data.rows([{"q": "<s><s>Q", "a": "A</s>\n</s> "}]).pairs() == CLEAN
    assert data.rows([{"q": "Q", "a": "A</s>B \n"}]).pairs() == [("<s>Q", "A</s>B \n</s>")]


def test_no_eos_comes_between_prompt_and_target(data):
    tokenizer = json.loads((data.model / "tokenizer.json").read_text())
    processor = tokenizer["post_processor"]
    processor["single"].append({"SpecialToken": {"id": "</s>", "type_id": 0}})
    processor["special_tokens"]["</s>"] = {"id": "</s>", "ids": [257], "tokens": ["</s>"]}
    data.write("model/tokenizer.json", json.dumps(tokenizer))
    assert data.rows([{"q": "Q", "a": "A"}]).pairs() == CLEAN


@pytest.mark.parametrize("column", ["completion_mask", "assistant_masks"])
def test_masks_of_tokenised_rows(data, column):
    ids = {"input_ids": [100, 101, 102, 103]}
    rows = [ids | {column: [0, 0, 1, 1]}, ids | {column: [False, True, True, True], "labels": [1, -100, 102, 103]}]
    assert [row["labels"] for row in data.rows(rows).parts[0]] == [[-100, -100, 102, 103]] * 2
    assert '"answer_mask"' in data.rows([ids | {"answer_mask": [0, 0, 1, 1]}], code=3).log


def test_axolotls_segments(data):
    assert (
        data.rows([{"segments": [{"label": False, "text": "<s>Q"}, {"label": True, "text": "A</s>"}]}]).pairs() == CLEAN
    )
    assert "line 1: the row's segments are malformed" in data.rows([{"segments": [{"text": "A"}]}], code=3).log


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_nested_fields(data, format):
    row = {"meta": {"q": "Q", "n": 7}, "answers": {"text": ["no", "A"]}}
    cells = ",".join('"' + json.dumps(cell).replace('"', '""') + '"' for cell in row.values())
    file = data.write(f"rows.{format}", f"meta,answers\n{cells}\n" if format == "csv" else [row])
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist([row]), file)

    def load(question, answer, **more):
        return data.rows(file, input_features=[{"name": question}], output_features=[{"name": answer}], **more)

    assert load("meta.q", "answers.text[1]").pairs() == load("meta[q]", "answers.text.-1").pairs() == CLEAN
    assert load("q", "answers.text.1", prompt={"template": "{meta.q}{meta[n]:.1f}"}).pairs() == [("<s>Q7.0", "A</s>")]
    assert "No row has that field inside 'meta'" in load("meta.z", "answers.text.1", code=3).log


def test_a_column_with_a_dot_comes_before_a_field(data):
    assert data.rows([{"m.q": "Q", "m": {"q": "no"}, "a": "A"}], input_features=[{"name": "m.q"}]).pairs() == CLEAN


def test_an_extra_cell_is_refused_unless_every_row_has_it(data):
    for rows, line in [("b,c,d\nHello, world,hi,\n", 3), ("Hello, world,hi,\ne,f,\n", 2)]:
        assert f"line {line}: 4 cells" in data.rows(data.write("x.csv", "q,a,note\n" + rows), code=3).log
    assert data.rows(data.write("x.csv", "q,a\nQ,A,\nq,a\nQ,A,\n")).pairs() == CLEAN * 2


def test_the_encoding_reaches_files_pipes_and_documents(data):
    text = "q,a\nGdzie?,w Łodzi\n"
    file, polish = data.write("x.csv", text.encode("cp1250")), {"preprocessing": {"encoding": "cp1250"}}
    assert data.rows(file, **polish).pairs() == [("<s>Gdzie?", "w Łodzi</s>")]
    assert "preprocessing.encoding" in data.rows(file, code=3).log
    piped = subprocess.run(
        [data.driver, "rows", data.config("-", **polish)], input=text.encode("cp1250"), capture_output=True
    )
    assert [json.loads(piped.stdout)] == data.rows(file, **polish).parts
    document = data.write("x.txt", "Łódź".encode("cp1250"))
    assert data.rows(document, prompt={"text": {"column": "text"}}, **polish).pairs() == [("<s>", "Łódź</s>")]


@pytest.mark.parametrize("kind", ["dictionary", "plain", "feather"])
def test_a_file_that_decompresses_beyond_memory_is_named(data, kind):
    cells = pa.DictionaryArray.from_arrays(pa.array([0] * 40_000, pa.int32()), pa.array(["x " * 500_000]))
    table, file = pa.table({"q": cells, "a": ["a"] * 40_000}), data.folder / "small"
    if kind == "feather":
        feather.write_feather(table, file)
    else:
        pq.write_table(
            table, file, dictionary_pagesize_limit=1 << 24, write_statistics=False, store_schema=kind != "plain"
        )

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))

    command = [data.driver, "rows", data.config(str(file))]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
    assert result.returncode == 3 and f"{file}: the file decompresses to more than" in result.stderr


def test_a_given_set_takes_its_own_split_of_a_folder(data):
    for number, name in enumerate(["train/0.jsonl", "train/1.jsonl", "eval/0.jsonl"]):
        data.write(f"set/{name}", [{"q": "Q", "a": number}])
    folder = str(data.folder / "set")
    assert data.splits(None, training_set=folder, test_set=folder).numbers() == [[0, 1], [], [2]]
    assert "none for validation" in data.splits(None, 3, training_set=folder, validation_set=folder).log


@pytest.mark.parametrize("flag", ["--dataset", "--training_set"])
def test_a_second_path_adds_to_the_first(finetune, data, flag):
    files = [data.write(f"{name} 'é\".jsonl", [{"q": "Q", "a": name}]) for name in "AB"]
    arguments = ["--config", data.config("unused.jsonl"), flag, files[0], flag, files[1]]
    tiny.assert_says(finetune("preview", *arguments).stdout, r"(?s)⟦A</s>⟧.*⟦B</s>⟧")
    assert json.loads(finetune("validate", *arguments, "--json").stdout)[flag[2:]] == files
