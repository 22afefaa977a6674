"""A held-out score never includes a row that was trained on."""

import json
import shutil
import struct

import pytest
import tiny
from byte_model import answered, write_byte_model

ROWS = [{"prompt": f"q{number}", "answer": str(number)} for number in range(50)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture
def file(tmp_path):
    return lambda rows, name="rows": tiny.write_rows(tmp_path / f"{name}.jsonl", rows)


@pytest.fixture
def train_on(train, model):
    def run(changes, *args, **options):
        settings = {"base_model": model, "training_set": None, "validation_set": None, "trainer.epochs": 1}
        return train(settings | changes, *args, **options)

    return run


@pytest.fixture
def evaluate(finetune):
    return lambda run, *args: json.loads(finetune("evaluate", "-m", run.directory, "--json", "--no_base", *args).stdout)


@pytest.fixture
def answers_in(evaluate, tmp_path):
    """The rows that are scored, by their numbers."""

    def numbers(run, *args):
        evaluate(run, "--generate", "--output", tmp_path / "out.jsonl", "--overwrite", *args)
        return [int(json.loads(line)["expected"]) for line in (tmp_path / "out.jsonl").read_text().splitlines()]

    return numbers


def test_trained_rows_in_a_given_set_change_no_score_and_no_choice(train_on, evaluate, file):
    common = {"training_set": file(ROWS[:20]), "trainer.epochs": 4}
    clean = train_on(common | {"validation_set": file(ROWS[20:25], "clean")})
    leaky = train_on(common | {"validation_set": file(ROWS[12:25], "leaky")}, nproc=2)
    tiny.assert_same_training(leaky, clean)
    assert leaky.summary["adapter_update"] == clean.summary["adapter_update"]
    assert leaky.summary["rows_left_out"] == {"validation": 8, "test": 0} and "8 of the 13 validation rows" in leaky.log
    scores = evaluate(leaky)
    assert (scores["rows"], scores["rows_left_out"]) == (5, 8)
    tiny.assert_close([scores["loss"]], [clean.summary["validation_loss"]], 1e-4)


def test_a_set_of_only_trained_rows_is_refused(finetune, train_on, evaluate, file):
    rows = file(ROWS[:20])
    for changes in [
        {"training_set": rows, "test_set": rows},
        {"datasets": [{"path": rows}], "test_set": rows},
        {"dataset": file(ROWS[:1] * 20, "same")},
    ]:
        assert "none is left to score" in train_on(changes, code=3).log
    run = train_on({"training_set": rows})
    assert "--split train" in finetune("evaluate", "-m", run.directory, "--dataset", rows, code=3).stderr
    assert evaluate(run, "--split", "train")["rows"] == 20


def test_a_dataset_of_weight_0_is_not_trained_on(train_on, evaluate, file):
    idle = file(ROWS[20:], "idle")
    run = train_on({"datasets": [{"path": file(ROWS[:20])}, {"path": idle, "weight": 0}]})
    assert evaluate(run, "--dataset", idle)["rows"] == 30


def test_a_trained_row_is_known_under_another_template_name_or_layout(train_on, answers_in, file, tmp_path):
    run = tiny.Run(shutil.copytree(train_on({"training_set": file(ROWS[:20])}).directory / "model", tmp_path / "alone"))
    (tmp_path / "rows.jsonl").unlink()
    (tmp_path / "other.csv").write_text("id,in,answer\n" + "".join(f"x,q{n},{n}\n" for n in range(15, 25)))
    renamed = ["--dataset", tmp_path / "other.csv", "--set", "input_features.0.column=in"]
    tokens = file([answered(row["prompt"], row["answer"]) for row in ROWS[15:25]], "tokens")
    for flags in ([*renamed, "--set", 'prompt.template="Q: {in}"'], ["--dataset", tokens]):
        assert answers_in(run, *flags) == list(range(20, 25))


@pytest.mark.parametrize("merged", [False, True])
def test_a_continued_run_inherits_the_trained_rows(train_on, answers_in, file, merged):
    first = train_on({"dataset": file(ROWS[:40]), "adapter.postprocessor.merge_adapter_into_base_model": merged})
    trained = set(answers_in(first, "--split", "train"))
    weights = first.directory / "model/model_weights"
    grown = {"dataset": file(ROWS, "grown"), "base_model" if merged else "adapter.pretrained_adapter_weights": weights}
    second = train_on(grown | {"random_seed": 3}, nproc=2)
    fresh = answers_in(train_on({"dataset": grown["dataset"], "random_seed": 3}))
    assert answers_in(second) == [number for number in fresh if number not in trained] != fresh
    assert second.summary["rows_left_out"]["test"] == len(trained & set(fresh))

    trained |= set(answers_in(second, "--split", "train"))
    further = train_on(
        grown | {"training_set": file(ROWS[:1], "one"), "dataset": None}, "--model_load_path", second.directory
    )
    assert set(answers_in(further, "--dataset", grown["dataset"])) == set(range(50)) - trained - {0}


def test_no_flag_draws_the_split_anew_or_hides_a_change(finetune, train_on, answers_in, file):
    run = train_on({"dataset": file(ROWS)})
    test = answers_in(run)
    flags = [
        ["--random_seed", 1],
        ["--set", "preprocessing.split={type: random, probabilities: [0.2, 0, 0.8], seed: 1}"],
        ["--set", "preprocessing.sample_size=20"],
        ["--set", "preprocessing.global_max_sequence_length=512"],
        ["--set", 'prompt.template="Q: {prompt}"'],
        ["--dataset", file(ROWS, "moved"), "--split", "test"],
    ]
    for flag in flags:
        assert answers_in(run, *flag) == test
    file(ROWS[1:], "moved")
    file(ROWS[1:])
    for flag in flags:
        for command in ("evaluate", "predict"):
            assert "has changed" in finetune(command, "-m", run.directory, "--split", "test", *flag, code=3).stderr
    own = file([row | {"split": ["train", "test"][number % 2]} for number, row in enumerate(ROWS)], "own")
    assert set(answers_in(run, "--dataset", own, "--split", "test")) >= {number for number in test if number % 2}


def test_a_flag_that_would_drop_other_rows_is_refused(finetune, train_on, file):
    run = train_on({"dataset": file([{"prompt": None, "answer": "x"}, *ROWS])})
    flag = "--set=input_features.0.preprocessing.missing_value_strategy=fill_with_const"
    assert "draw the splits anew" in finetune("evaluate", "-m", run.directory, flag, code=2).stderr


def test_each_set_of_rows_keeps_its_own_record(train_on, evaluate, file):
    run = train_on({"dataset": file(ROWS)})
    test, rest = evaluate(run, "--generate"), evaluate(run, "--dataset", file(ROWS), "--generate")
    assert (test["rows"], rest["rows"], rest["rows_left_out"]) == (10, 15, 35)
    evaluate(run, "--dataset", file(ROWS))
    assert json.loads((run.directory / "evaluation.json").read_text())["exact_match"] == test["exact_match"]
    assert len(json.loads((run.directory / "samples.json").read_text())["samples"]) == 10
    [other] = (run.directory / "evaluations").iterdir()
    assert json.loads(other.read_text())["loss"] == rest["loss"]
    tiny.assert_says((run.directory / "report.html").read_text(), "(?s)10 rows of the test.*15 rows.*without 35")


def test_the_end_of_one_document_is_scored(train_on, evaluate, file):
    documents = {"prompt.text.column": "text", "preprocessing.global_max_sequence_length": 11}
    run = train_on(documents | {"dataset": file([{"text": "".join(f"{n:09} " for n in range(20))[:-1]}])})
    assert run.summary["rows_left_out"] == {"validation": 0, "test": 0} and evaluate(run)["rows"] == 4


def test_the_hashes_are_as_the_manual_says(finetune, train_on, file):
    def fnv(*texts):
        value = 0xCBF29CE484222325
        for byte in b"".join(text + b"\xff" for text in texts):
            value = (value ^ byte) * 0x100000001B3 % 2**64
        return value

    run = train_on({"training_set": file(ROWS[:1])})
    ids, stored = answered("q0", "0")["input_ids"], run.directory / "model/trained_rows.bin"
    hashes = sorted([fnv(b"q0", b"0"), fnv(struct.pack(f"<{len(ids)}i", *ids))])
    assert stored.read_bytes() == b"finetune trained rows 1\n" + struct.pack("<2Q", *hashes)
    for content, message in [(b"finetune trained rows 2\n", "newer finetune"), (stored.read_bytes()[:-1], "damaged")]:
        stored.write_bytes(content)
        assert message in finetune("evaluate", "-m", run.directory, "--dataset", file(ROWS), code=3).stderr
