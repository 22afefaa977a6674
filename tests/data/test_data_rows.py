"""How a row becomes tokens and labels."""

import json

import pytest

CHAT = {"prompt": {"chat": {"column": "messages"}}, "input_features": None, "output_features": None}


def capped(length):
    return {"preprocessing": {"global_max_sequence_length": length}}


def test_a_row_is_bos_prompt_target_eos_with_labels_by_position(data):
    assert data.rows([{"q": "a</s>", "a": "b"}]).parts == [
        [{"input_ids": [256, 97, 257, 98, 257], "labels": [-100, -100, -100, 98, 257]}]
    ]


@pytest.mark.parametrize(
    "template",
    [
        "{{{q}}} {q} }}",
        "{x:.2f}|{x:f}|{x:+.0f}|{x:012.1f}|{x:*>12.1f}",
        "{x:,.2f} {y:,.0f} {y:+,.1f}",
        "é {two words}\n",
    ],
)
def test_templates_render_as_python_formats_them(data, template):
    row = {"q": "{a}", "x": 1234567.125, "y": -999.5, "two words": "日本", "a": "b"}
    assert data.rows([row], prompt={"template": template}).pairs() == [("<s>" + template.format(**row), "b</s>")]


def test_a_task_alone_selects_ludwigs_template_and_escapes_the_sample(data):
    text = 'é\n"😀"\x7f.'
    [(prompt, _)] = data.rows([{"q": text, "a": "b"}], prompt={"task": "Say {it}"}).pairs()
    sample = json.dumps(text)[1:-1]
    assert prompt == f"<s>SAMPLE INPUT: {sample}\n\nUSER: Complete the following task: Say {{it}}\n\nASSISTANT:\n"


def test_a_missing_cell_renders_as_nothing(data):
    rows = [{"q": None, "x": None, "a": "b"}, {"a": "c"}, {"q": float("nan"), "a": "d"}]
    loaded = data.rows([row | {"z": "z"} for row in rows], prompt={"template": "[{q}{x:.1f}]{z}"})
    assert [prompt for prompt, _ in loaded.pairs()] == ["<s>[]z"] * 3
    assert "'q' is missing in 3 rows" in loaded.log


def test_templates_that_do_not_suit_the_data_are_refused(data):
    rows = [{"q": "1", "a": "b"}, {"q": "one", "a": "b"}]
    assert "data.jsonl, line 2" in data.rows(rows, prompt={"template": "{q:.1f}"}, code=3).log
    assert "Its columns are 'a', 'q'" in data.rows(rows, prompt={"template": "{z}"}, code=3).log
    assert "11 tokens of its own" in data.rows(rows, prompt={"template": "0123456789{q}"}, **capped(8), code=2).log


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("drop_row", "xyy"),
        ("fill_with_const", "?x?yy?"),
        ("fill_with_mode", "yxyyyy"),
        ("ffill", "xxxyyy"),
        ("bfill", "xxyyyy"),
    ],
)
def test_missing_value_strategies(data, strategy, expected):
    rows = [{"q": "q", "a": a} for a in (None, "x", None, "y", "y", None)]
    loaded = data.rows(rows, target_side={"missing_value_strategy": strategy, "fill_value": "?"})
    assert "".join(target[0] for _, target in loaded.pairs()) == expected
    assert "3 rows (the first at" in loaded.log


@pytest.mark.parametrize("prompt", [None, {"template": "Q: {q}"}, {"chat": {"user": "Q: {q}"}}])
def test_by_default_a_row_with_no_input_or_no_answer_is_dropped(data, prompt):
    rows = [{"q": q, "a": a} for q, a in [(None, "x"), ("", "x"), (" ", "x"), ("y", None), ("y", ""), ("z", "kept")]]
    loaded = data.rows(rows, prompt=prompt)
    assert [target for _, target in loaded.pairs()] == ["kept</s>"]
    assert "with no input" in loaded.log and "line 5) with an empty answer" in loaded.log


def test_a_strategy_that_the_config_names_fills_the_input_and_keeps_an_empty_answer(data):
    fills = {"missing_value_strategy": "fill_with_const"}
    loaded = data.rows([{"q": None, "a": "x"}, {"q": "z", "a": ""}], prompt_side=fills, target_side=fills)
    assert loaded.pairs() == [("<s><UNK>", "x</s>"), ("<s>z", "</s>")]


def test_tokenised_rows_need_no_tokenizer(data):
    (data.model / "tokenizer.json").unlink()
    rows = [
        {"input_ids": [1, 2, 3]},
        {"input_ids": [4, 5], "labels": [-100, 5]},
        {"input_ids": [6, 7], "labels": [6, -100]},
        {"input_ids": [0, 8, 9], "attention_mask": [0, 1, 1]},
    ]
    loaded = data.rows(rows)
    assert [(row["input_ids"], row["labels"]) for row in loaded.parts[0]] == [
        ([1, 2, 3], [1, 2, 3]),
        ([4, 5], [-100, 5]),
        ([8, 9], [8, 9]),
    ]
    assert "Dropped 1 row" in loaded.log
    assert "tokenizer" in data.rows([{"q": "a", "a": "b"}], code=3).log


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, 258]}, "input_ids has the token 258"),
        ({"input_ids": [1, -100]}, "input_ids has the token -100"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "labels has the token -1"),
        ({"input_ids": [1, 2], "labels": [1]}, "input_ids has 2 tokens but labels has 1"),
        ({"input_ids": [1, 2.5]}, "input_ids holds '2.5'"),
        ({"input_ids": [1, 2**32 + 1]}, "input_ids holds '4294967297'"),
    ],
)
def test_bad_tokens_are_named_by_line(data, row, cause):
    assert f"data.jsonl, line 2: {cause}" in data.rows([{"input_ids": [1, 2]}, row], code=3).log


def test_text_wins_over_ids_beside_it(data):
    loaded = data.rows([{"q": "a", "a": "b", "input_ids": [1, 2]}])
    assert loaded.pairs() == [("<s>a", "b</s>")]
    assert "input_ids is not used" in loaded.log


def test_conversations_learn_only_the_assistant(data):
    openai = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    sharegpt = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]
    rows = [{"messages": m} for m in (openai, sharegpt, json.dumps(openai), openai[:1], None)]
    loaded = data.rows(rows, **CHAT)
    assert loaded.pairs() == [("<s>[user]\n\nhi</s>[assistant]\n\n", "yo</s>")] * 3
    assert "line 4) with nothing to learn" in loaded.log
    assert "line 5) with nothing in 'messages'" in loaded.log
    assert "truncation left nothing to learn" in data.rows(rows[:1], **CHAT, **capped(5)).log
    assert "data.jsonl, line 2: " in data.rows([rows[0], {"messages": [7]}], **CHAT, code=3).log


def test_what_the_template_leaves_out_is_said_of_cached_data_too(data):
    data.write("model/chat_template.jinja", "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}")
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    config = data.config([{"messages": [turns[0] | {"mood": "glad"}, turns[1]]}] * 20, **CHAT)
    for _ in range(2):
        assert data.run("splits", config).log.count('Nothing reads the key "mood"') == 1


def test_tools_reach_the_template(data):
    tools = [{"type": "function", "function": {"name": "f"}}]
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    [(prompt, target)] = data.rows(
        [{"messages": [{"role": "user", "content": "hi"}, call], "tools": tools}], **CHAT
    ).pairs()
    assert prompt.startswith("<s>" + json.dumps(tools))
    assert target == "f</s>"
