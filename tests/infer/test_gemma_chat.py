"""Gemma 4's answers, with the published template, which TRL ships."""

import importlib.util
import json
from pathlib import Path

import byte_model
import reference
import tiny
from servers import starter, user
from tokenizers import Tokenizer

MARKERS = '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F."}}]
ARGUMENTS = {"a": {"b": [1, True]}, "c": 'x:"y'}
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}]}
CALLED = [*user("Use f"), CALL, {"role": "tool", "content": "2"}]
REASONED = "<think>\nHm.\n</think>\n\nSo."
ROWS = [
    {"messages": [*user("Why?"), {"role": "assistant", "content": REASONED}]},
    {"messages": [*CALLED, {"role": "assistant", "content": "Two."}], "tools": TOOLS},
]


def write_model(folder):
    byte_model.write_byte_tokenizer(folder)
    source = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates/gemma4.jinja"
    (folder / "chat_template.jinja").write_text(source.read_text())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS.split())
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": byte_model.EOS}
    return reference.write_family(folder, "gemma4_unified", **ids, sliding_window=64, final_logit_softcapping=30.0)


def test_answers_come_in_the_usual_form(train, finetune, programs, environment, tmp_path_factory, tmp_path):
    changes = {"base_model": write_model(tmp_path / "model"), "prompt.chat.column": "messages"}
    changes |= {"training_set": tiny.write_rows(tmp_path / "rows.jsonl", ROWS), "validation_set": None}
    changes |= {"input_features": None, "output_features": None, "preprocessing.split.probabilities": [1, 0, 0]}
    changes |= {"adapter.dropout": 0, "adapter.r": 16, "adapter.alpha": 32, "trainer.learning_rate": 0.004}
    changes |= {"trainer.epochs": 150, "trainer.steps_per_checkpoint": 150}
    run = train(changes | {"generation": {"do_sample": False, "max_new_tokens": 80}})
    assert finetune("predict", "-m", run.directory, "--prompt", "Why?").stdout.strip() == REASONED
    with starter(programs, environment, tmp_path_factory, run.directory)() as server:
        chat, name = server.client.chat.completions.create, server.client.models.list().data[0].id
        (choice,) = chat(model=name, messages=user("Use f"), tools=TOOLS).choices
        assert chat(model=name, messages=CALLED, tools=TOOLS).choices[0].message.content == "Two."
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("f", ARGUMENTS)
    assert not choice.message.content and choice.finish_reason == "tool_calls"
