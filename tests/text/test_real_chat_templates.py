"""Real models' chat templates against Transformers' apply_chat_template."""

import json
import re

import pytest
import tokenizer_samples as samples
from jinja2 import TemplateError
from text_driver import Driver, RefusedError, learned_runs

LLAMA = "<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"
CHATML = "<|im_start|>assistant\n", "<|im_end|>"
PHI = "<|assistant|>\n", "<|end|>"
GEMMA = "<start_of_turn>model\n", "<end_of_turn>"
MARKERS = {"llama": LLAMA, "qwen": CHATML, "smollm": CHATML, "phi": PHI, "gemma": GEMMA}


def real_templates(data):
    yield from ((path.stem, path.read_text()) for path in data.glob("chat_templates/*.jinja"))
    yield from ((path.parent.name, path.read_text()) for path in data.glob("tokenizers/*/chat_template.jinja"))
    for path in data.glob("tokenizers/*/tokenizer_config.json"):
        if source := json.loads(path.read_text()).get("chat_template"):
            yield path.parent.name, source


def conversations(data):
    def rows(name):
        return [json.loads(line) for line in (data / "datasets" / name).read_text().splitlines()]

    def turn(role, content, **more):
        return {"role": role, "content": content, **more}

    yield from ((row["messages"], None) for row in rows("messages_toy_chat.jsonl"))
    yield from ((row["messages"], row["functions"]) for row in rows("messages_function_calls.jsonl")[::10])
    sharegpt = json.loads((data / "datasets/sharegpt_dummy_conversation.json").read_text())
    yield from ((row["conversations"], None) for row in sharegpt[::50])
    yield [turn("assistant", "Hello."), turn("user", "Where?"), turn("assistant", "Here.")], None
    yield [turn("system", "Be brief. /no_think"), turn("user", " é\n"), turn("assistant", "Yes. ")], None
    yield [turn("user", "Why?"), turn("assistant", "<think>\nHm.\n</think>\n\nSo.")] * 2, None
    yield [turn("user", "Why?"), turn("assistant", "So.", reasoning_content="Hm."), turn("user", "And?")], None
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"z": 1.0, "a": ["é<", null]}'}}
    for count in (1, 2):
        calling = [turn("assistant", None, tool_calls=[call] * count), *[turn("tool", '{"a": 1}')] * count]
        yield [turn("user", "Call."), *calling, turn("assistant", "Done.")], [{"name": "f", "description": "it's"}]


def compare_text(ours, theirs, messages, tools, prompt):
    """The text on which both agree, or None if Transformers refuses or loses the tools, and we refuse."""
    call = "prompt" if prompt else "render"
    try:
        text = theirs.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=prompt)
    except TemplateError as error:
        refusal = re.escape(str(error)) + "|takes no system prompt"
    else:
        lost = tools and text == theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        refusal = lost and "leaves out the list of tools"
    if refusal:
        with pytest.raises(RefusedError, match=refusal):
            ours(call, messages=messages, tools=tools)
        return None
    assert ours(call, messages=messages, tools=tools) == text
    return text


def compare_labels(ours, theirs, name, messages, tools, text):
    if "tool_calls" not in theirs.chat_template and any("tool_calls" in message for message in messages):
        with pytest.raises(RefusedError, match='leaves out "tool_calls"'):
            ours("label", messages=messages, tools=tools)
        return
    ids, labels = ours("label", messages=messages, tools=tools)
    assert ids == theirs.apply_chat_template(messages, tools=tools, return_dict=False)
    header, end = next(markers for family, markers in MARKERS.items() if name.startswith(family))
    if name == "smollm3" and "Mode: /no_think" in text:
        header += "<think>\n\n</think>\n"  # its generation prompt supplies this
    expected = re.findall(f"{re.escape(header)}(.*?{re.escape(end)})", text, re.DOTALL)
    assert len(expected) == sum(message["role"] == "assistant" for message in messages)
    assert [theirs.decode(run) for run in learned_runs(ids, labels)] == expected
    assert ours("end_of_turn") == theirs.convert_tokens_to_ids(end)


def test_text_and_labels(programs, shared, tmp_path, subtests):
    from transformers import PreTrainedTokenizerFast

    tokenizer = samples.family("llama3")
    tokenizer.add_special_tokens(re.findall("<[^>]+>", str(list(MARKERS.values()))))
    theirs = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    rows = list(conversations(shared / "data"))
    for name, source in real_templates(shared / "data"):
        theirs.chat_template = source
        theirs.save_pretrained(tmp_path)
        with subtests.test(name), Driver(programs, tmp_path) as ours:
            for turns, given_tools in rows:
                messages, tools = ours("read", messages=turns, tools=given_tools)
                compare_text(ours, theirs, messages, tools, prompt=True)
                if text := compare_text(ours, theirs, messages, tools, prompt=False):
                    compare_labels(ours, theirs, name, messages, tools, text)
