"""A config from the data alone."""

import csv
import os
import pty
import re
import shlex
import subprocess
from pathlib import Path

import byte_model
import pytest
import reference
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
        ({"en.text {1}": "Q", "[fr]: reply": "A"}, "Q", "finetune"),
        ({"agentReply": "A", "message": "Q", "Created": "1/30/2024 17:19", "minutes": 4.5}, "Q", "finetune"),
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
        ({"prompt": "Q", "completion": "A", "label": 0}, "Q", "kto"),
        ({"messages": turns("Q", "A"), "label": False}, "Q", "kto"),
        ({"query": "Q", "response": "A", "label": False}, "Q", "kto"),
        ({"instruction": "Q", "input": "", "output": "A", "kto_tag": False}, "Q", "kto"),
        ({"prompt": "Q", "chosen": turns("Q", "A"), "rejected": turns("Q", "B"), "judge": "x"}, "Q", "dpo"),
        ({"chosen_messages": turns("Q", "A"), "rejected_messages": turns("Q", "B")}, "Q", "dpo"),
        ({"messages": turns("Q", "A"), "rejected_response": "B"}, "Q", "dpo"),
        ({"query": "Q", "response": "A", "rejected_response": "B"}, "Q", "dpo"),
        ({"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "B"}}, "Q", "dpo"),
        (
            {
                "input": {"messages": turns("Q"), "tools": []},
                "preferred_output": turns("A", first=1),
                "non_preferred_output": turns("B", first=1),
            },
            "Q",
            "dpo",
        ),
    ],
)
def test_layouts(init, first_row, row, prompt, objective):
    config = init([row])
    assert first_row(config) == (f"{USER}{prompt}{ANSWER}A</s>", "A</s>")
    assert yaml.safe_load(config.read_text())["trainer"].get("type", "finetune") == objective


def test_a_mixture_of_experts_trains_with_no_edit(finetune, init, tmp_path):
    ids = {"vocab_size": byte_model.EOS + 1, "bos_token_id": byte_model.BOS, "eos_token_id": byte_model.EOS}
    model = reference.write_family(tmp_path / "model", "granitemoe", num_local_experts=20, **ids)
    byte_model.write_byte_tokenizer(model)
    config = init([{"question": f"Q{index}", "answer": "A"} for index in range(20)], model=model)
    assert yaml.safe_load(config.read_text())["adapter"]["r"] == 4
    run = tiny.Run(tmp_path / "run", finetune("--config", config, "--run_directory", tmp_path / "run").stderr)
    assert run.column("loss")[-1] < run.column("loss")[0] and any("experts" in key for key in run.adapter)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "gemma4-small", "lfm2"])
def test_a_hybrid_trains_with_no_edit(finetune, init, tmp_path, name):
    ids = {"vocab_size": byte_model.EOS + 1, "bos_token_id": byte_model.BOS, "eos_token_id": byte_model.EOS}
    model = reference.write_family(tmp_path / "model", name, **ids)
    byte_model.write_byte_tokenizer(model)
    config = init([{"question": f"Q{index}", "answer": "A"} for index in range(20)], model=model)
    run = tiny.Run(tmp_path / "run", finetune("--config", config, "--run_directory", tmp_path / "run").stderr)
    assert run.column("loss")[-1] < run.column("loss")[0]


def test_other_rows(init, first_row, plain_model):
    assert first_row(init([{"question": "Q", "answer": "A"}], model=plain_model)) == (
        "<s>question: Q\nanswer:\nA</s>",
        "A</s>",
    )
    assert first_row(init([{"id": 1, "story": "Once"}]))[0] == "<s>Once</s>"
    assert first_row(init([byte_model.answered("Q", "A")])) == ("<s>QA</s>", "A</s>")
    assert first_row(init([{"fr": "A", "en": "Q"}], "--target", "FR"))[1] == "A</s>"
    assert first_row(init([{"meta": {"q": "Q"}, "a": "A"}], "--input", "meta.q"))[0] == f"{USER}Q{ANSWER}A</s>"
    whole = init([{"chosen": "Human: Q\nAssistant: A", "rejected": "Human: Q\nAssistant: B"}])
    assert first_row(whole)[1] == " A</s>" and yaml.safe_load(whole.read_text())["trainer"]["type"] == "dpo"
    alpaca = [{"instruction": "Q", "input": given, "output": "A"} for given in ("", "I")]
    assert first_row(init(alpaca))[0] == f"{USER}Q{ANSWER}A</s>"


CELLS = {
    "id": lambda i: f"T-{i}",
    "Created": lambda i: f"1/{i % 28 + 1}/2024 17:{i % 60:02}",
    "team": lambda i: ["billing", "tech"][i % 2],
    "status": lambda i: ["Open", "Closed", "Pending"][i % 3],
    "label": lambda i: i % 2,
    "notes": lambda i: "" if i % 4 else "escalated",
    "price": lambda i: i * 1.5,
}


def tickets(columns):
    return [{name: CELLS[name](i) if name in CELLS else f"{name} no. {i}" for name in columns} for i in range(40)]


@pytest.mark.parametrize(
    "columns",
    [
        ["id", "Created", "customer_text", "team", "agent_reply", "notes"],
        ["id", "ticket", "reply", "notes"],
        ["customer_message", "agent_response", "status"],
        ["id", "question", "details", "answer"],
        ["ticket", "team", "status"],
        ["ticket", "notes"],
        ["reply", "team"],
        ["text", "label", "status"],
        ["prompt", "response", "label"],
        ["prompt", "response_a", "response_b", "status"],
        ["description", "price"],
        ["en", "fr"],
    ],
)
def test_columns_with_several_readings_are_not_guessed(finetune, chat_model, tmp_path, columns):
    data = write_csv(tmp_path / "my tickets.csv", tickets(columns))
    result = finetune("init", "--dataset", data, "--base_model", chat_model, code=2, stdin=subprocess.DEVNULL)
    assert not result.stdout
    for name, sample in tickets(columns)[0].items():
        tiny.assert_says(result.stderr, f"'{name}' +'{sample}'")
    command = shlex.split(result.stderr.splitlines()[-1])
    assert command[1:] == [*map(str, result.args[1:]), "--input", "COLUMN", "--target", "COLUMN"]


def test_the_reply_stays_out_of_a_classifiers_prompt(finetune, init, first_row, chat_model, tmp_path):
    data = write_csv(tmp_path / "tickets.csv", tickets(["Created", "subject", "ticket", "team", "agent_reply"]))
    command = ["init", "--dataset", data, "--base_model", chat_model]
    refusal = finetune(*command, "--target", "team", code=2, stdin=subprocess.DEVNULL).stderr
    assert refusal.endswith("--target team --input COLUMN\n")
    config = init(data, "--input", "subject", "--input", "Ticket", "--target", "team")
    text = first_row(config)[0]
    assert text.endswith(f"subject: subject no. 0\nticket: ticket no. 0{ANSWER}billing</s>") and "reply" not in text

    for typed, code in [(b"9\nteam\n2, 4\n2 ticket\n", 0), (b"4\n\x04", 2)]:
        ours, theirs = pty.openpty()
        os.write(ours, typed)
        asked = subprocess.run(
            finetune("--version").args[:1] + command, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, timeout=60
        )
        assert asked.returncode == code and b"'agent_reply no. 0'" in os.read(ours, 10_000)
        assert asked.stdout.decode() == ("" if code else config.read_text())
        os.close(ours), os.close(theirs)


def test_labels_are_listed_as_they_are_trained(finetune, init, chat_model, tmp_path):
    def rows(*labels):
        return [{"text": f"row {i}", "label": labels[i % len(labels)]} for i in range(40)]

    assert "one of: 0, 1." in init(rows(0, 1.0, 1, 0.0)).read_text()
    assert (
        "one of: no, yes."
        in init(rows("yes", "yes", "Yes", "no"), "--set=preprocessing.similar_labels=merge").read_text()
    )
    refusal = finetune("init", "--dataset", tmp_path / "rows.jsonl", "--base_model", chat_model, code=3)
    assert "similar_labels" in refusal.stderr


def test_rewards(finetune, init, tmp_path):
    config = init([{"question": f"{i} + 1?", "answer": i + 1} for i in range(4)], "--set", "trainer.type=grpo")
    keys = yaml.safe_load(config.read_text())
    assert keys["generation"] == {"max_new_tokens": 256} and keys["trainer"]["rewards"] == [{"type": "number"}]
    assert keys["preprocessing"]["global_max_sequence_length"] > 256
    short = ["--set=trainer.max_updates=1", "--set=generation.max_new_tokens=2"]
    finetune("--config", config, "--run_directory", tmp_path / "run", *short)


def test_paths_hold_wherever_the_config_is_saved(init, first_row, tmp_path):
    (tmp_path / "own.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    config = init([{"question": "Q", "answer": "A"}], "--set", "prompt.chat.template_file=own.jinja")
    assert first_row(config)[0] == "user:Q</s>assistant:A</s>"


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
    text = init([{"question": "Q", "answer": "A", name: "x"}], "--input=question", "--target=answer").read_text()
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


@pytest.mark.parametrize(
    ("change", "cause", "left"),
    [({"team": ""}, "'team' is empty in every row", "ticket"), ({"ticket": None}, "'team' holds labels", "team")],
)
def test_half_of_a_table_is_not_taken_for_documents(finetune, init, chat_model, tmp_path, change, cause, left):
    rows = [{name: cell for name, cell in (row | change).items() if cell is not None} for row in TICKETS]
    data = write_csv(tmp_path / "tickets.csv", rows)
    message = finetune("init", "--dataset", data, "--base_model", chat_model, code=3).stderr
    assert cause in message and f"--set prompt.text.column={left}" in message
    config = yaml.safe_load(init(data, "--set", f"prompt.text.column={left}").read_text())
    assert config["prompt"] == {"text": {"column": left}}


def test_documents_may_have_empty_bookkeeping(init, tmp_path):
    data = write_csv(tmp_path / "pages.csv", [{"page": row["ticket"], "url": "", "": ""} for row in TICKETS])
    assert yaml.safe_load(init(data).read_text())["prompt"] == {"text": {"column": "page"}}
