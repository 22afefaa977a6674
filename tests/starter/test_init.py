"""A config from the data alone."""

import csv
import re
import subprocess
from pathlib import Path

import byte_model
import pytest
import tiny
import yaml

PAIRS = byte_model.make_pairs(40)
TICKETS = [
    {"Ticket ID": 1000 + i, "ticket": f"{['pay', 'crash'][i % 2]} no. {i}", "team": ["billing", "tech"][i % 2]}
    for i in range(40)
]


def turns(*texts, first=0):
    return [{"role": ["user", "assistant"][(first + i) % 2], "content": text} for i, text in enumerate(texts)]


def write_csv(path, rows, **options):
    with path.open("w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_documents(folder):
    folder.mkdir()
    for index in range(24):
        (folder / f"{index}.md").write_text(f"# Page {index}\n" + "It repeats. " * (60 if index == 0 else 5))
    return folder


@pytest.fixture
def init(finetune, chat_model, tmp_path):
    def run(data, *args, model=chat_model):
        data = data if isinstance(data, Path) else tiny.write_rows(tmp_path / "rows.jsonl", data)
        (tmp_path / "elsewhere").mkdir(exist_ok=True)
        path = tmp_path / "elsewhere/config.yaml"
        path.write_text(finetune("init", "--dataset", data.name, "--base_model", model, *args, cwd=data.parent).stdout)
        return path

    return run


DATA = {
    "labels": lambda folder: write_csv(folder / "tickets.csv", TICKETS),
    "chat": lambda _: [{"messages": turns(row["prompt"], row["chosen"])} for row in PAIRS],
    "pairs": lambda _: PAIRS,
    "documents": lambda folder: write_documents(folder / "pages"),
}


@pytest.mark.parametrize("kind", DATA)
def test_it_trains_with_no_edit(finetune, init, tmp_path, kind):
    config = init(DATA[kind](tmp_path))
    assert len(config.read_text().splitlines()) < 60
    run = tiny.Run(tmp_path / "run", finetune("--config", config, "--run_directory", tmp_path / "run").stderr)
    assert "warning" not in run.log
    losses, rates = run.column("loss"), run.column("learning_rate")
    assert sum(losses[-4:]) < sum(losses[:4])
    falling = rates[rates.index(max(rates)) :]
    assert falling == sorted(falling, reverse=True) and falling[-1] < 0.05 * falling[0]
    assert ("accuracy" in run.summary.get("test_metrics", {})) == (kind == "labels")
    assert ("preference_accuracy" in run.summary.get("test_metrics", {})) == (kind == "pairs")


USER, ANSWER = "<s>[user]\n\n", "</s>[assistant]\n\n"
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


@pytest.mark.parametrize(
    ("row", "prompt", "objective"),
    [
        ({"instruction": "Q", "input": "I", "output": "A", "text": "Q I A"}, "Q\n\nI", "finetune"),
        ({"instruction": "Q", "input": "", "output": "A"}, "Q", "finetune"),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "qa"}, "Q\n\nC", "finetune"),
        ({"id": 7, "Answer": "A", "Question": "Q"}, "Q", "finetune"),
        ({"question": "Q", "context": "C", "answer": "A"}, "context: C\nquestion: Q", "finetune"),
        ({"en.text {1}": "Q", "fr: [x]": "A"}, "Q", "finetune"),
        ({"conversations": SHAREGPT}, "Q", "finetune"),
        ({"dialogue": turns("Q", "A"), "id": 1}, "Q", "finetune"),
        ({"prompt": turns("Q"), "completion": turns("A", first=1)}, "Q", "finetune"),
        ({"prompt": "Q", "messages": turns("Q", "A")}, "Q", "finetune"),
        ({"question": "Q", "chosen": "A", "rejected": "B"}, "Q", "dpo"),
        ({"chosen": turns("Q", "A"), "rejected": turns("Q", "B")}, "Q", "dpo"),
        (
            {"prompt": "Q", "chosen": turns("Q", "A"), "rejected": turns("Q", "B"), "messages": turns("Q", "A")},
            "Q",
            "dpo",
        ),
        ({"prompt": turns("Q"), "chosen": turns("A", first=1), "rejected": turns("B", first=1)}, "Q", "dpo"),
        ({"prompt": "Q", "completion": "A", "label": True}, "Q", "kto"),
    ],
)
def test_layouts(init, first_row, row, prompt, objective):
    config = init([row])
    assert first_row(config) == (f"{USER}{prompt}{ANSWER}A</s>", "A</s>")
    assert yaml.safe_load(config.read_text())["trainer"].get("type", "finetune") == objective


def test_other_rows(init, first_row, plain_model):
    assert first_row(init([{"question": "Q", "answer": "A"}], model=plain_model)) == (
        "<s>question: Q\nanswer:\nA</s>",
        "A</s>",
    )
    assert first_row(init([{"id": 1, "story": "Once"}]))[0] == "<s>Once</s>"
    assert first_row(init([byte_model.answered("Q", "A")])) == ("<s>QA</s>", "A</s>")
    assert first_row(init([{"fr": "A", "en": "Q"}], "--target", "FR"))[1] == "A</s>"


def test_a_file_as_a_spreadsheet_saves_it(init, tmp_path):
    clean = init(write_csv(tmp_path / "tickets.csv", TICKETS)).read_text()
    assert "billing, tech" in clean and re.search(r"# Not used: .Ticket ID", clean)
    for options in ({"encoding": "utf-8-sig", "delimiter": ";"}, {"encoding": "utf-16", "delimiter": "\t"}):
        assert init(write_csv(tmp_path / "tickets.csv", TICKETS, **options)).read_text() == clean


def test_lengths_and_overrides(init):
    rows = [{"question": f"{i}", "answer": f"{i:070}"} for i in range(300)] + [{"question": "Q", "answer": "x" * 400}]
    config = init(rows, "--set", "trainer.epochs=7", "--set", "quantization.bits=4")
    keys = yaml.safe_load(config.read_text())
    assert keys["preprocessing"]["global_max_sequence_length"] == 256 and "1 will be cut" in config.read_text()
    assert (keys["trainer"]["epochs"], keys["quantization"]) == (7, {"bits": 4})


def test_a_columns_name_stays_text(init):
    name = "a\ntrainer: {epochs: 99}\x1b[2J\u2028b"
    text = init([{"question": "Q", "answer": "A", name: "x"}]).read_text()
    assert "\x1b" not in text and yaml.safe_load(text)["trainer"]["epochs"] == 3


def test_mistakes(finetune, chat_model, plain_model, tmp_path):
    def complaint(rows, *args, model=chat_model, code=3):
        data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        result = finetune("init", "--dataset", data, "--base_model", model, *args, code=code)
        assert not result.stdout
        return result.stderr

    tiny.assert_says(complaint([]), "rows.jsonl.*no rows")
    tiny.assert_says(complaint([{"a": "Q", "b": "A"}], "--target", "c"), "no column .c.*Choose from .a., .b")
    tiny.assert_says(complaint([{"messages": turns("Q", "A")}], model=plain_model), "chat template")
    tiny.assert_says(complaint(PAIRS, "--output", tmp_path / "rows.jsonl", code=2), "exists")
    tiny.assert_says(finetune("init", "--dataset", "x.csv", code=2).stderr, "--base_model")


def test_the_tutorial(programs, environment, chat_model, tmp_path):
    """Word for word: a folder of the model's name comes before the hub."""
    text = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
    (tmp_path / "HuggingFaceTB").mkdir()
    (tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct").symlink_to(chat_model)
    samples = list(csv.DictReader(re.search("```csv\n(.*?)```", text, re.DOTALL)[1].splitlines()))
    write_csv(
        tmp_path / "tickets.csv", [row | {"ticket": f"{row['ticket']} ({i})"} for i in range(15) for row in samples]
    )
    script = "".join(re.findall("```sh\n(.*?)```", text, re.DOTALL))
    variables = environment | {"PATH": f"{programs}:/usr/bin:/bin", "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=variables, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    assert result.returncode == 0, result.stderr
    for made in ("answers.csv", "comparison.html", "tickets-model/model.safetensors", "tickets.gguf", "Modelfile"):
        assert (tmp_path / made).exists()
