"""The reports and logs that a run leaves for people to read."""

import csv
import html.parser
import json

import tiny
from huggingface_hub import ModelCard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

HOSTILE = '=1+1"</td><script>alert(1)</script>\x1b[2J'


class Outline(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.addresses = [], "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_tensorboard_reads_each_step_once_after_a_resume(train):
    run = train({"trainer.epochs": 3}, "--resume", directory=train().directory)
    events = EventAccumulator(str(run.directory / "model" / "logs")).Reload()
    for tag, key, kind in [("train/loss", "loss", "update"), ("validation/loss", "loss", "evaluation")]:
        assert [scalar.step for scalar in events.Scalars(tag)] == run.column("update", kind)
        tiny.assert_close([scalar.value for scalar in events.Scalars(tag)], run.column(key, kind), 1e-6)


def test_users_text_stays_text(finetune, train, text_model, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": HOSTILE, "answer": HOSTILE}] * 2)
    held_out = tiny.write_rows(tmp_path / "held.jsonl", [{"prompt": HOSTILE + "?", "answer": HOSTILE}] * 2)
    changes = {"base_model": text_model("qwen3"), "training_set": rows, "validation_set": held_out}
    changes |= {"prompt.template": "{prompt}```\n<b>", "trainer.sample_answers": 1, "generation.max_new_tokens": 4}
    run = train(changes)
    assert "\x1b" not in run.log and all(f" {word}  " in run.log for word in ("prompt", "expected", "before", "after"))

    page = Outline(run.directory / "report.html")
    assert page.tags.count("svg") >= 5 and not {"script", "b"} & set(page.tags) and not page.addresses
    assert "<script>alert(1)</script>" in page.text and "learning_rate: 0.01" in page.text

    finetune("evaluate", "-m", run.directory, "--generate", "--output", tmp_path / "answers.csv")
    assert next(csv.DictReader((tmp_path / "answers.csv").open(newline="")))["expected"] == "'" + HOSTILE
    assert "exact_match" in Outline(run.directory / "report.html").text
    assert json.loads((run.directory / "evaluation.json").read_text())["rows"] == 2

    card = ModelCard.load(run.adapter_file.parent / "README.md")
    assert card.data.library_name == "peft" and "\n    <b>" in card.text
    assert text_model("qwen3").name in card.text and str(text_model("qwen3").parent) not in card.text


def test_numbers_stay_numbers_and_json_lines_are_exact(finetune, train, text_model, tmp_path):
    labels = ["-5", "+1.5e3", "-2+3", "- a list"]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "the", "answer": label} for label in labels])
    changes = {"base_model": text_model("qwen3"), "training_set": rows, "validation_set": None, "trainer.epochs": 1}
    run = train(changes | {"output_features": [{"name": "answer", "type": "category"}]})
    for name in ("answers.csv", "answers.jsonl"):
        finetune("evaluate", "-m", run.directory, "--split", "train", "--generate", "--output", tmp_path / name)
    with (tmp_path / "answers.csv").open(newline="") as table:
        assert [row["expected"] for row in csv.DictReader(table)] == ["-5", "+1.5e3", "'-2+3", "'- a list"]
    assert [json.loads(line)["expected"] for line in (tmp_path / "answers.jsonl").read_text().splitlines()] == labels
    printed = finetune("predict", "-m", run.directory, "--dataset", rows, "--json", "--output", tmp_path / "p.jsonl")
    inputs = [json.loads(line) for line in rows.read_text().splitlines()]
    expected = [json.loads(line) | row for line, row in zip(printed.stdout.splitlines(), inputs, strict=True)]
    assert [json.loads(line) for line in (tmp_path / "p.jsonl").read_text().splitlines()] == expected
