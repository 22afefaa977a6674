"""The published chat templates of Qwen3.5, Gemma 4 and LFM2, which TRL ships, against Transformers."""

import importlib.util
import re
from pathlib import Path

import pytest
import tokenizer_samples as samples
from text_driver import Driver, learned_runs
from transformers import PreTrainedTokenizerFast

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
MARKERS = "<|im_start|> <|im_end|> <|tool_call_start|> <|tool_call_end|> <|turn> <turn|> <|channel> <channel|>"
MARKERS += ' <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|> <think> </think>'
PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": PARAMETERS}}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": "ARGUMENT"}}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


CHAT = [turn("system", "SYSTEM"), turn("user", "ASK1"), turn("assistant", "SAY1")]
CHAT += [turn("user", "ASK2"), turn("assistant", "SAY2")]
CALLING = [turn("user", "ASK1"), turn("assistant", "", tool_calls=[CALL, CALL])]
CALLING += [turn("tool", "RESULT1", tool_call_id="1"), turn("tool", "RESULT2", tool_call_id="1")]
CALLING += [turn("assistant", "<b>SAY1"), turn("user", "ASK2"), turn("assistant", "SAY2")]


def named(*patterns):
    return sorted(path.stem for pattern in patterns for path in TEMPLATES.glob(f"{pattern}.jinja"))


@pytest.fixture
def chat(programs, tmp_path, name):
    """Gives a conversation's text by Transformers, our text, and our runs of learned text."""
    tokenizer = samples.family("llama3")
    tokenizer.add_special_tokens(MARKERS.split())
    theirs = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    theirs.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    theirs.save_pretrained(tmp_path)
    with Driver(programs, tmp_path) as ours:
        ours("template", keep_reasoning=True)

        def label(messages, tools=None):
            ids, labels = ours("label", messages=messages, tools=tools)
            runs = [theirs.decode(run) for run in learned_runs(ids, labels)]
            return theirs.apply_chat_template(messages, tools, tokenize=False), theirs.decode(ids), runs

        yield label


@pytest.mark.parametrize("name", named("qwen3_[568]*", "gemma4*", "lfm2*"))
def test_only_the_answers_are_learned(chat, name):
    end = "<turn|>" if name.startswith("gemma") else "<|im_end|>"
    theirs, ours, runs = chat(CHAT)
    assert ours == theirs
    assert [re.sub(r"^(<think>)?\s*</think>\s*", "", run) for run in runs] == [f"SAY1{end}", f"SAY2{end}"]


@pytest.mark.parametrize("name", named("qwen3_[568]*", "gemma4*", "lfm2_2_5_v[234]"))
def test_calls_are_learned_and_results_are_not(chat, name):
    theirs, ours, runs = chat(CALLING, TOOLS)
    assert ours == theirs and len(runs) == 3
    assert re.findall(r"(?:<b>)?[A-Z]{3,}\d?", " ".join(runs)) == ["ARGUMENT", "ARGUMENT", "<b>SAY1", "SAY2"]
    if name.startswith("gemma") and name not in ("gemma4_v2", "gemma4_v6"):  # which give results a turn of their own
        assert runs[0] == 2 * '<|tool_call>call:f{a:<|"|>ARGUMENT<|"|>}<tool_call|>' + "<|tool_response>"
        assert runs[1] == "<b>SAY1<turn|>"


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_8", "gemma4", "gemma4_v10", "lfm2_2_5_v4"])
@pytest.mark.parametrize(
    "answer", [turn("assistant", "SAY", reasoning_content="HM"), turn("assistant", "<think>\nHM\n</think>\n\nSAY")]
)
def test_reasoning_is_learned_in_the_models_own_form(chat, name, answer):
    runs = chat([turn("user", "ASK"), answer] * 2)[2]
    own = (
        r"<\|channel>thought\nHM\n<channel\|>SAY<turn\|>"
        if "gemma" in name
        else r"(<think>\s*)?HM\s*</think>\s*SAY<\|im_end\|>"
    )
    assert len(runs) == 2 and all(re.fullmatch(own, run) for run in runs), runs
