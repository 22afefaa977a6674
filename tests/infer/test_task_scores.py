"""`evaluate --generate`, its worst rows, `compare`'s verdicts, and the columns of `predict --output`."""

import csv
import json
import sys

import pytest
import reference
import tiny
import torch
from byte_model import answered, write_byte_model

CITIES = {"a": "Oslo", "b": "Rome", "c": "Bern", "d": "Riga"}


def row(letter, number, city=None):
    answer = json.dumps({"ok": True, "at": {"city": city or CITIES[letter]}})
    return {"id": f"{letter}{number}", "prompt": f"{number}{letter}", "answer": answer}


MISLABELLED = row("a", 7, city="<i>")
TRAINING = [row(letter, number) for number in range(6) for letter in CITIES]
TRAINING.insert(9, MISLABELLED)
# The prompts are known, so that a tiny model answers them. The answers have other spacing, and the last another city.
HELD_OUT = [each | {"answer": each["answer"].replace(", ", ",")} for each in TRAINING[:8]]
HELD_OUT.append(row("b", 2) | {"answer": '{"at": {"city": "<b>Pisa"}, "ok": true}'})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("task")


@pytest.fixture(scope="module")
def settings(folder):
    held_out = folder / "held out.jsonl"
    held_out.write_text("\n" + "\n\n".join(map(json.dumps, HELD_OUT)))  # row i is on line 2 + 2i
    return {
        "base_model": write_byte_model(folder / "model"),
        "training_set": tiny.write_rows(folder / "training.jsonl", TRAINING),
        "validation_set": held_out,
        "quantization": None,
        "adapter.dropout": 0,
        "adapter.r": 16,
        "trainer.epochs": 24,
        "trainer.validation_metric": "fields.at.city",
        "generation.max_new_tokens": 48,
    }


@pytest.fixture(scope="module")
def run(train, settings, folder):
    return train(settings, directory=folder / "run")


def evaluate(finetune, run, *args):
    return json.loads(finetune("evaluate", "-m", run.directory, "--json", *args).stdout)


def test_json_gets_its_scores_and_its_worst_rows(finetune, run):
    scores = evaluate(finetune, run, "--generate", "--worst", 5)
    own = scores["adapter"]
    assert (own["exact_match"], own["json_valid"], own["json_match"]) == (0, 1, pytest.approx(8 / 9))
    assert own["fields"] == {"at.city": pytest.approx(8 / 9), "ok": 1}
    assert scores["base"]["json_valid"] == 0 and "tool_name_match" not in own
    assert all(low <= own[name] <= high and low < high for name, (low, high) in own["intervals"].items())
    assert set(own["intervals"]) == {"exact_match", "json_valid", "json_match", "chrf", "rouge_l"}
    [worst] = scores["worst"]
    assert (worst["line"], worst["expected"], worst["response"]) == (18, HELD_OUT[-1]["answer"], row("b", 0)["answer"])

    shown = finetune("evaluate", "-m", run.directory, "--generate", "--no_base", "--worst", 1).stdout
    tiny.assert_says(
        shown, r"(?s)fields.at.city .* 0.8889 +\[0.57, 0.98\].*held out.jsonl, line 18: wrong at.city.*\{\+Rome\+\}"
    )
    assert "worst" not in evaluate(finetune, run)  # and the report keeps what was generated
    report = (run.directory / "report.html").read_text()
    assert "<ins>Rome</ins>" in report and "&#60;b&#62;Pisa" in report and "fields.at.city" in report


def test_training_selects_by_the_score_that_evaluate_gives(finetune, run):
    by_step = {event["update"]: event["fields"]["at.city"] for event in run.events("evaluation")}
    kept = run.summary["validation_metrics"]
    assert (
        by_step[run.summary["adapter_update"]]
        == max(by_step.values())
        == kept["fields"]["at.city"]
        > min(by_step.values())
    )
    own = evaluate(finetune, run, "--generate", "--no_base")
    assert [kept[name] for name in ("json_match", "chrf")] == [own[name] for name in ("json_match", "chrf")]


@pytest.mark.parametrize("backend", ["local", "fsdp", "pipeline"])
def test_several_ranks_score_alike(train, settings, run, backend):
    other = train(settings | {"trainer.epochs": 6}, "--backend", backend, nproc=2)
    assert other.column("chrf", "evaluation") == pytest.approx(run.column("chrf", "evaluation")[:6])


def test_a_score_that_no_row_has_is_refused_before_training(train, settings):
    log = train(settings | {"trainer.validation_metric": "tool_name_match"}, code=2).log
    tiny.assert_says(log, "validation_metric.*`tool_name_match`.*json_match.*fields.at.city")
    assert "--reward_command" in train(settings | {"trainer.validation_metric": "reward"}, code=2).log


def test_the_highest_loss_finds_a_wrong_label(finetune, run, settings):
    first, second = evaluate(finetune, run, "--split", "train", "--worst", 2, "--no_base")["worst"]
    assert (first["line"], first["expected"]) == (10, MISLABELLED["answer"]) and first["loss"] > second["loss"]
    model = reference.with_saved_adapter(reference.load_base(settings["base_model"], None), run.summary["adapter"])
    tensors = {key: torch.tensor([ids]) for key, ids in answered(MISLABELLED["prompt"], MISLABELLED["answer"]).items()}
    assert first["loss"] == pytest.approx(model(**tensors).loss.item(), rel=1e-3)
    assert "training.jsonl, line 10" in (run.directory / "report.html").read_text()


SCORER = """import json, sys
for answer in map(json.loads, sys.stdin):
    print(3 * ("Rome" in answer["response"]) - (answer["row"]["id"] == "c1"))
"""


def test_a_reward_command_scores_any_run(finetune, train, run, settings, tmp_path):
    (tmp_path / "scorer.py").write_text(SCORER)
    command = ["--reward_command", f"{sys.executable} {tmp_path / 'scorer.py'}"]
    scores = evaluate(finetune, run, *command, "--worst", 1)
    assert (scores["base"]["reward"], scores["adapter"]["reward"]) == pytest.approx((-1 / 9, 8 / 9))
    assert scores["worst"][0]["line"] == 14 and "reward" in scores["adapter"]["intervals"]
    short = train(settings | {"trainer.validation_metric": "reward", "trainer.max_updates": 1}, *command)
    assert short.summary["validation_metrics"]["reward"] == pytest.approx(-1 / 9)


def test_a_schema_makes_the_base_write_json(finetune, run, tmp_path):
    (tmp_path / "schema.json").write_text('{"properties": {"ok": {"const": true}}, "required": ["ok"]}')
    base = evaluate(
        finetune, run, "--schema", tmp_path / "schema.json", "--rows", 4, "--set", "generation.max_new_tokens=200"
    )["base"]
    assert (base["json_valid"], base["fields"]["ok"]) == (1, 1)


def test_a_sweep_ranks_by_a_score_and_stands_for_its_trials(finetune, tiny_config, settings, tmp_path):
    changes = settings | {"trainer.validation_metric": None, "hyperopt.metric": "json_match"}
    config = tiny.write_config(tmp_path / "config.yaml", tiny.changed(tiny_config, changes))
    sweep = tmp_path / "sweep"
    finetune("sweep", "--config", config, "--grid", "trainer.learning_rate=0.00001,0.01", "--run_directory", sweep)
    result = finetune("evaluate", "-m", sweep, "--generate", "--no_base", "--json")
    assert "best trial is trial_1" in result.stderr and json.loads(result.stdout)["json_match"] == pytest.approx(8 / 9)

    compared = json.loads(finetune("compare", sweep, "--json", cwd=tmp_path).stdout)
    assert [each["run_directory"] for each in compared["runs"]] == [str(sweep / "trial_1"), str(sweep / "trial_0")]
    by_score = {each["score"]: each for each in compared["differences"]}
    assert (by_score["json_match"]["p_value"], by_score["json_match"]["significant"]) == (pytest.approx(2 / 2**8), True)
    assert (by_score["exact_match"]["difference"], by_score["exact_match"]["significant"]) == (0, False)
    tiny.assert_says(
        finetune("compare", sweep, cwd=tmp_path).stdout, "json_match .*trial_1 is better, by more than chance"
    )


def test_predictions_keep_the_inputs_columns(finetune, run, tmp_path):
    rows = [{"n": 1, "Prompt": "1a", "response": "=old", "tags": ["x"]}, {"n": 2, "Prompt": "2b", "late": "é"}]
    arguments = ["predict", "-m", run.directory, "--set", "generation.do_sample=false", "--output"]
    data = ["--dataset", tiny.write_rows(tmp_path / "rows.jsonl", rows)]
    finetune(*arguments, tmp_path / "out.jsonl", *data)
    first = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    answer = {"row": 0, "response": row("a", 0)["answer"]}
    assert first == answer | {"n": 1, "Prompt": "1a", "input_response": "=old", "tags": ["x"], "late": None}
    finetune(*arguments, tmp_path / "out.csv", *data)
    table = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert [(each["input_response"], each["tags"], each["late"]) for each in table] == [
        ("'=old", '["x"]', ""),
        ("", "", "é"),
    ]
    finetune(*arguments, tmp_path / "split.csv", "--split", "validation", "--rows", 3)
    assert [each["id"] for each in csv.DictReader((tmp_path / "split.csv").open())] == ["a0", "b0", "c0"]
