"""A run holds all that it needs, and its figures are true."""

import csv
import json
import shutil

import pytest
import tiny
from text_runs import CHAT_TEMPLATE, ROWS, responses
from transformers import AutoTokenizer, GenerationConfig


def turns(*texts):
    return [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.fixture
def train_on(train, text_model, tmp_path):
    def run(rows, changes, *args, **options):
        data = {"training_set": tiny.write_rows(tmp_path / "rows.jsonl", rows), "validation_set": None}
        memorise = {"base_model": text_model("qwen3"), "adapter.dropout": 0, "trainer.epochs": 60}
        return train(memorise | data | {"adapter.modules_to_save": ["lm_head"]} | changes, *args, **options)

    return run


@pytest.fixture
def evaluate(finetune):
    return lambda run, *args: json.loads(finetune("evaluate", "-m", run.directory, "--json", *args).stdout)


def test_the_template_tokenizer_and_stop_tokens_are_kept(finetune, train_on, evaluate, tmp_path):
    file = tmp_path / "own.jinja"
    file.write_text(source := CHAT_TEMPLATE.replace("<s>", "<s>the "))
    rows, chat = [{"messages": turns("the token", "мир")}], {"prompt.chat.template_file": file, "trainer.epochs": 2}
    run = train_on(rows, chat)
    tokenizer = AutoTokenizer.from_pretrained(run.summary["adapter"])
    assert tokenizer.chat_template == source
    assert (
        tokenizer.convert_tokens_to_ids("<|left|>")
        in GenerationConfig.from_pretrained(run.summary["adapter"]).eos_token_id
    )

    scores = evaluate(run, "--split", "training")
    file.write_text(CHAT_TEMPLATE)
    assert evaluate(run, "--split", "training") == scores
    further = [rows, chat | {"trainer.epochs": 3}, "--resume"]
    assert "the chat template has changed" in train_on(*further, directory=run.directory, code=3).log
    file.unlink()
    assert train_on(*further, directory=run.directory).summary["resumed_from_update"] == 2
    finetune("export", "-m", run.directory, "--format", "merged", "--output", tmp_path / "merged")
    assert (tmp_path / "merged/chat_template.jinja").read_text() == source


def test_a_run_on_lists_of_messages_is_prompted_as_a_chat(finetune, train_on):
    question, answer = turns("the token", "café 42")
    run = train_on([{"prompt": [question], "answer": [answer]}], {})
    assert responses(finetune("predict", "-m", run.directory, "--prompt", "the token", "--json")) == ["café 42"]


def test_taught_special_tokens_are_printed_and_compared(finetune, train_on, evaluate, tmp_path):
    rows = [{"prompt": "the token", "answer": "<|left|>мир"}, {"prompt": "café 42", "answer": "мир"}]
    run = train_on(rows, {})
    model = shutil.copytree(run.directory / "model", tmp_path / "alone/model")
    assert responses(finetune("predict", "-m", model, "--prompt", "the token", "--json")) == ["<|left|>мир"]
    swapped = [rows[0] | {"answer": "мир"}, rows[1] | {"answer": "<|left|>мир"}]
    assert evaluate(run, "--generate", "--split", "train")["exact_match"] == 1
    file = tiny.write_rows(tmp_path / "given.jsonl", swapped)
    assert evaluate(run, "--generate", "--dataset", file)["exact_match"] == 0


def test_every_turn_is_answered_and_the_base_can_be_skipped(train_on, evaluate, tmp_path):
    chat = {"prompt.chat.column": "messages"}
    run = train_on([{"messages": turns("the token", "мир", "it's a", "café 42")}], chat)
    file = tiny.write_rows(tmp_path / "given.jsonl", [{"messages": turns("the token", "мир", "it's a", "def")}])
    scores = evaluate(run, "--generate", "--no_base", "--dataset", file, "--output", tmp_path / "answers.csv")
    assert (scores["answers"], scores["exact_match"]) == (2, 0.5) and "base" not in scores
    with (tmp_path / "answers.csv").open(encoding="utf-8-sig") as table:
        assert [(row["row"], row["expected"]) for row in csv.DictReader(table)] == [("0", "мир"), ("0", "def")]


def test_answers_are_greedy_and_bounded_unless_flags_say_otherwise(train_on, evaluate):
    run = train_on(ROWS[:2], {"generation.temperature": 5, "generation.max_new_tokens": None, "trainer.epochs": 1})

    def answers(*flags):
        evaluate(run, "--generate", "--split", "training", *flags)
        return [sample["base"] for sample in json.loads((run.directory / "samples.json").read_text())["samples"]]

    greedy = answers()
    assert greedy == answers("--set", "generation.do_sample=false") != answers("--set", "generation.do_sample=true")
    assert len("".join(answers("--set", "generation.max_new_tokens=400"))) > 4 * len("".join(greedy))


def test_a_changed_validation_set_is_noticed(finetune, train, tmp_path):
    file = tiny.write_rows(tmp_path / "held.jsonl", tiny.make_rows(5, seed=1))
    run = train({"validation_set": file, "trainer.epochs": 1})
    assert "changed" not in finetune("evaluate", "-m", run.directory, "--rows", 2).stderr
    tiny.write_rows(file, tiny.make_rows(4, seed=1))
    assert "held.jsonl: the data has changed" in finetune("evaluate", "-m", run.directory).stderr
