"""gpt-oss's chat format, with the published template, which TRL ships."""

import importlib.util
import json
import re
from pathlib import Path

import byte_model
import pytest
import reference
import tiny
from servers import starter, user
from tokenizers import Tokenizer
from transformers import AutoTokenizer

MARKERS = ["<|return|>", "<|call|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "f", "description": "F.", "parameters": {"properties": {"a": {"type": "integer"}}}},
    }
]


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


CALL = answer(
    "", thinking="Ask f.", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]
)
ROWS = [
    {"messages": [*user("Why?"), answer("So.", thinking="Hm.")]},
    {"messages": [*user("Hi!"), answer("Yo."), *user("And?"), answer("No.")]},
    {"messages": [*user("Use f"), CALL], "tools": TOOLS},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Tokens are bytes. Long runs of the template's fixed text are tokens too, which keeps the rows short."""
    folder = tmp_path_factory.mktemp("harmony")
    byte_model.write_byte_tokenizer(folder)
    source = (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates/gptoss.jinja").read_text()
    source = source.replace('strftime_now("%Y-%m-%d")', '"2025-08-05"')  # or each day would train on other rows
    (folder / "chat_template.jinja").write_text(source)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = None
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.add_tokens(re.findall(r'"([A-Z#][\w #:,.]{30,})', source))
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"eos_token": "<|return|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    ids = {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": tokenizer.token_to_id("<|return|>")}
    return reference.write_family(folder, "gpt_oss", **ids, sliding_window=64, num_hidden_layers=2)


def settings(model, rows):
    changes = {"base_model": model, "training_set": rows, "validation_set": None, "prompt.chat.column": "messages"}
    changes |= {"input_features": None, "output_features": None, "adapter.dropout": 0}
    return changes | {"preprocessing.split.probabilities": [1, 0, 0]}


@pytest.fixture
def learned(finetune, prepare, model, tmp_path):
    """A conversation's text, its runs of learned text, and the log."""
    tokenizer = AutoTokenizer.from_pretrained(model)

    def preview(messages, tools=None, code=0):
        rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": messages, "tools": tools}])
        result = finetune("preview", *prepare(settings(model, rows))[0][:2], "--json", code=code)
        if code:
            return result.stderr
        row = json.loads(result.stdout.splitlines()[0])
        marked = tokenizer.decode([0 if label == -100 else label for label in row["labels"]])
        return tokenizer.decode(row["input_ids"]), re.findall("[^\0]+", marked), result.stderr

    return preview


def test_text_and_labels(learned, model):
    analysis, final = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
    called = ' to=functions.f<|channel|>commentary json<|message|>{"a": 1}<|call|>'
    result = [{"role": "tool", "content": "2"}, answer("Two.")]
    expected = [
        (ROWS[0], [f"{analysis}Hm.<|end|><|start|>assistant{final}So.<|return|>"]),
        (ROWS[1], [f"{final}Yo.", f"{final}No.<|return|>"]),  # <|end|> after an answer is not learned
        (ROWS[2], [f"{analysis}Ask f.<|end|><|start|>assistant{called}"]),
        (ROWS[2] | {"messages": ROWS[2]["messages"] + result}, [called, f"{final}Two.<|return|>"]),
    ]
    for row, runs in expected:
        theirs = AutoTokenizer.from_pretrained(model).apply_chat_template(
            row["messages"], row.get("tools"), tokenize=False
        )
        assert learned(row["messages"], row.get("tools"))[:2] == (theirs, runs)


@pytest.mark.parametrize("turn", [answer("So.", reasoning_content="Hm."), answer("<think>\nHm.\n</think>\n\nSo.")])
def test_reasoning_in_any_form_goes_to_its_channel(learned, turn):
    assert learned([*user("Why?"), turn])[:2] == learned(ROWS[0]["messages"])[:2]


def test_what_the_template_leaves_out_is_said(learned):
    text, _, log = learned(ROWS[0]["messages"] + ROWS[1]["messages"][2:])
    assert "Hm." not in text and "leaves out the reasoning of all but the last answer" in log
    twice = CALL | {"tool_calls": 2 * CALL["tool_calls"]}
    assert 'leaves out "tool_calls"' in learned([*user("Use f"), twice], TOOLS, code=3)


def test_answers_come_in_the_usual_form(
    train, finetune, export, model, programs, environment, tmp_path_factory, tmp_path
):
    changes = settings(model, tiny.write_rows(tmp_path / "rows.jsonl", ROWS)) | {"trainer.epochs": 150, "adapter.r": 16}
    changes |= {"adapter.target_modules": ["all-linear", "lm_head"], "trainer.learning_rate": 0.004}
    changes |= {"trainer.steps_per_checkpoint": 150, "generation": {"do_sample": False, "max_new_tokens": 80}}
    run = train(changes | {"adapter.alpha": 32})
    reasoned = "<think>\nHm.\n</think>\n\nSo."
    assert finetune("predict", "-m", run.directory, "--prompt", "Why?").stdout.strip() == reasoned
    with starter(programs, environment, tmp_path_factory, run.directory)() as server:
        name = server.client.models.list().data[0].id
        chunks = server.client.chat.completions.create(model=name, messages=user("Why?"), stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reasoned
        history = ROWS[1]["messages"][:-1]  # only the last answer's end is learned
        assert server.client.chat.completions.create(model=name, messages=history).choices[0].message.content == "No."
        (choice,) = server.client.chat.completions.create(model=name, messages=user("Use f"), tools=TOOLS).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"a": 1})
    assert (choice.message.content, choice.finish_reason) == ("<think>\nAsk f.\n</think>", "tool_calls")

    merged = export(run, "merged")
    tokenizer = AutoTokenizer.from_pretrained(merged)
    prompt = tokenizer.apply_chat_template(user("Why?"), add_generation_prompt=True, return_tensors="pt")
    tokens = reference.load_base(merged).generate(**prompt, do_sample=False, max_new_tokens=80)
    assert tokenizer.decode(tokens[0]).endswith("Hm.<|end|><|start|>assistant<|channel|>final<|message|>So.<|return|>")
