"""Whatever a conversation holds is learned as meant, or reported."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

PROMPT = "{% if add_generation_prompt %}[assistant]\n{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
TIDE = {"name": "tide", "arguments": {"port": "Brest"}}
CALLED = 'tide{"port": "Brest"}</s>'
THOUGHT = "<think>\nHm.\n</think>\n\n"


def template(body="{{ m.content }}" + CALLS, before=""):
    return "<s>" + before + "{% for m in messages %}[{{ m.role }}]\n" + body + "</s>{% endfor %}" + PROMPT


def user(content="Q", **more):
    return {"role": "user", "content": content, **more}


def assistant(content="A", **more):
    return {"role": "assistant", "content": content, **more}


def warnings(loaded):
    return [line for line in loaded.log.splitlines() if line.startswith("warning")]


@pytest.fixture
def chat(data):
    def load(rows, source=None, code=0, **settings):
        """A row may be just its turns."""
        data.write("model/chat_template.jinja", source or template())
        if isinstance(rows, list):
            rows = [{"messages": row} if isinstance(row, list) else row for row in rows]
        return data.rows(rows, code, prompt={"chat": {"column": "messages"} | settings})

    return load


def learned(loaded):
    assert not warnings(loaded)
    return [target for _, target in loaded.pairs()]


@pytest.mark.parametrize(
    "turn",
    [
        assistant(None, tool_calls=[{"id": "1", "type": "function", "function": TIDE}]),
        *(assistant(None, tool_calls=[{"name": "tide", key: TIDE["arguments"]}]) for key in ("parameters", "args")),
        assistant(None, tool_calls=[TIDE | {"arguments": json.dumps(json.dumps(TIDE["arguments"]))}]),
        assistant([{"type": "tool_call", "value": json.dumps(TIDE)}]),
        assistant([{"type": "tool_use", "id": "1", "name": "tide", "input": TIDE["arguments"]}]),
        {"from": "function_call", "value": f"<tool_call>\n{json.dumps(TIDE)}\n</tool_call>"},
    ],
)
def test_every_form_of_a_call_teaches_the_same(chat, turn):
    assert learned(chat([[user(), turn]])) == [CALLED]


def test_a_thought_may_come_before_a_call(chat):
    said = "<think>Is {x} known?</think>"
    assert learned(chat([[user(), {"from": "function_call", "value": said + json.dumps(TIDE)}]])) == [said + CALLED]
    assert "holds no call" in chat([[user(), {"from": "function_call", "value": "Hm."}]], code=3).log


@pytest.mark.parametrize("number", [2**63, 9400111122223333444455, -(10**30)])
def test_long_integers_keep_every_digit(chat, number):
    arguments = {"parcel": [number]}
    rows = [
        [user(), assistant(None, tool_calls=[{"name": "f", "arguments": a}])]
        for a in (arguments, json.dumps(arguments))
    ]
    expected = [f"f{json.dumps(arguments)}</s>"] * 2 + [f"{number}</s>"]
    assert learned(chat([*rows, [user(), assistant(number)]])) == expected


def test_a_call_reaches_a_template_that_wants_null_content(chat):
    source = template("{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}")
    assert learned(chat([[user(), assistant(None, tool_calls=[TIDE])]], source)) == [CALLED]
    refusal = chat([[user("tide"), assistant("Wait.", tool_calls=[TIDE])]], source, code=3).log
    tiny.assert_says(refusal, 'line 1: turn 2: .* leaves out "tool_calls"')


def test_parts_of_content(chat):
    parts = [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "A"}]
    source = template("{{ m.reasoning_content }}{{ m.content }}")
    assert learned(chat([[user([{"type": "text", "value": "Q"}]), assistant(parts)]], source)) == ["Hm.A</s>"]
    sound = [{"type": "audio_url", "value": "a.wav"}]
    assert "neither text nor a picture" in chat([[user(sound), assistant()]], code=3).log


@pytest.mark.parametrize(
    "flag",
    [
        {"train": False},
        {"training": "False"},
        {"loss": False},
        {"masked": True},
        {"loss_weight": 0.0},
        {"weight": False},
    ],
)
def test_a_masked_turn_is_read_but_not_learned(chat, flag):
    kept = {key: key != "masked" for key in flag}
    loaded = chat([[user(**flag), assistant("5", **flag), user(), assistant("4", **kept)]])
    assert learned(loaded) == ["4</s>"] and "[assistant]\n5</s>" in loaded.pairs()[0][0]


def test_parts_of_a_turn_are_masked(chat):
    ranges = [{"begin_offset": 0, "end_offset": 3, "train": False}, {"begin_offset": 4, "end_offset": 6, "train": True}]
    parts = [{"type": "text", "text": "café", "train": False}, {"type": "text", "text": "tea"}]
    rows = [[user("tea"), assistant("cafétea", train_detail=ranges)], [user("tea"), assistant(parts)]]
    loaded = chat(rows)
    assert loaded.pairs() == [("<s>[user]\ntea</s>[assistant]\ncafé", "tea</s>")] * 2 and not warnings(loaded)


def test_the_system_column(chat):
    row = {"system": "Be brief.", "messages": [user(), assistant()]}
    loaded = chat([row, row | {"system": ""}])
    first, second = (prompt for prompt, _ in loaded.pairs())
    assert first == "<s>[system]\nBe brief.</s>" + second.removeprefix("<s>") and not warnings(loaded)
    both = row | {"messages": [{"role": "system", "content": "Be long."}, *row["messages"]]}
    assert '"system" is not used' in chat([both]).log
    refusing = template(before="{{ raise_exception('no') if messages[0].role == 'system' }}")
    assert "takes no system prompt" in chat([row], refusing, code=3).log
    silent = template("{{ m.content if m.role != 'system' }}")
    assert 'leaves out the content of "system" turns' in chat([row], silent, code=3).log


def test_tools_that_the_template_cannot_write_stop_the_run(chat):
    rows = [[user(), assistant()], {"messages": [user(), assistant()], "tools": [{"name": "tide"}]}]
    tiny.assert_says(chat(rows, code=3).log, "line 2: .* leaves out the list of tools.*prompt.chat.template_file")


def test_template_variables(chat):
    source = template(before="{{ 'quick' if enable_thinking is false else 'think' }} {{ [year] }}")
    row = {"messages": [user(), assistant()]}
    rows = [row, row | {"chat_template_kwargs": {"enable_thinking": True}}]
    loaded = chat(rows, source, template_kwargs={"enable_thinking": False, "year": "2001"})
    assert [prompt.split("[user]")[0] for prompt, _ in loaded.pairs()] == ["<s>quick ['2001']", "<s>think ['2001']"]
    [warning] = warnings(chat([row | {"chat_template_kwargs": '{"thinking": false}'}], source))
    assert 'no variable "thinking"' in warning


def test_a_prompt_and_a_completion_of_messages(data, chat):
    rows = [{"prompt": [user(), assistant("old"), user()], "completion": [assistant("new")]}]
    expected = chat([[*rows[0]["prompt"][:1], assistant("old", weight=0), user(), assistant("new")]]).pairs()
    features = {"input_features": [{"name": "prompt"}], "output_features": [{"name": "completion"}]}
    assert chat(rows).pairs() == data.rows(rows, **features).pairs() == expected
    for _ in range(2):  # and from the cache
        assert data.splits(rows, preprocessing={"split": {"probabilities": [1, 0, 0]}}, **features).pairs() == expected
    assert '"prompt" looks like a conversation' in data.rows([rows[0] | {"completion": "new"}], **features).log


def test_llama_factorys_history(chat, data):
    row = {"q": "Q", "a": "A", "system": "S", "history": [["P", "B"]]}
    whole = {"system": "S", "messages": [user("P"), assistant("B"), user(), assistant()]}
    assert chat([row], column="q", completion_column="a").pairs() == chat([whole]).pairs()
    for column in ("history", "system"):
        assert f'"{column}", in 1 row' in data.rows([{"q": "Q", "a": "A", column: row[column]}], code=3).log
    assert data.rows([row], preprocessing={"ignore_unread_columns": True}).pairs() == [("<s>Q", "A</s>")]


R1 = template("{{ m.content.split('</think>')[-1] }}")


@pytest.mark.parametrize(
    "turn",
    [assistant(THOUGHT + "A"), *(assistant(**{key: "Hm."}) for key in ("reasoning_content", "reasoning", "thinking"))],
)
def test_reasoning_is_kept_or_reported(chat, turn):
    rows = [[user(), assistant()], [user(), turn, user(), turn]]
    [warning] = warnings(chat(rows, R1, keep_reasoning=False))
    tiny.assert_says(warning, r"reasoning.* in 2 turns of 1 row \(.*line 2\).*keep_reasoning")
    assert learned(chat(rows, R1)) == ["A</s>", f"{THOUGHT}A</s>" * 2]


def test_qwen3_keeps_the_reasoning_of_every_turn(chat, shared):
    source = (shared / "data/chat_templates/qwen3.jinja").read_text().replace("<|im_end|>", "</s>")
    rows = [[user(), assistant(THOUGHT + "A"), user(), assistant("B", thinking="Hm.")]]
    [warning] = warnings(chat(rows, source, keep_reasoning=False))
    assert "in 1 turn of 1 row" in warning
    assert learned(chat(rows, source)) == [f"{THOUGHT}A</s>{THOUGHT}B</s>"]


def test_each_thing_that_is_left_out_gets_one_warning(chat):
    source = template("{% if m.tool_calls %}" + CALLS + "{% else %}{{ m.content | upper }}{% endif %}")
    clean = {
        "id": 1,
        "messages": [
            user(),
            assistant(None, tool_calls=[TIDE]),
            {"role": "tool", "name": "tide", "tool_call_id": "1", "content": {"a": 1}},
        ],
    }
    turns = [{"role": "system", "content": "Q"}, user(name="Ann"), assistant(), {"role": "asistant", "content": "A"}]
    turns += [user(train=True), assistant("Q", tool_calls=[TIDE | {"arg": 1}], mood="glad", loss_weight=0.5)]
    faulty = {"messages": turns, "context": "C"}
    found = warnings(chat([clean, faulty, faulty], source))
    names = ['"assistant" turns', '"name"', '"asistant"', '"user" turn is marked', '"arg"', '"mood"']
    names += ['"loss_weight"', '"context"']
    assert len(found) == len(names)
    for name in names:
        [warning] = [line for line in found if name in line]
        tiny.assert_says(warning, r"2 rows \(the first at .*data.jsonl, line 2\)")


def test_spaces_around_a_role_and_tokens_of_the_datas_own_change_nothing(chat):
    typed = [user("<s>Q"), {"role": " Assistant ", "content": "A</s>\n"}]
    first, second = chat([typed, [user(), assistant()]]).pairs()
    assert first == second


def test_json_columns_of_the_datasets_library(chat, data):
    def as_json(values):
        return pa.array(map(json.dumps, values), pa.string()).cast(pa.json_())

    turns, properties = [user(), assistant(None, tool_calls=[TIDE])], {"port": {"type": "string"}}
    parameters = pa.StructArray.from_arrays([as_json([properties])], ["properties"])
    tool = pa.StructArray.from_arrays([pa.array(["tide"]), parameters], ["name", "parameters"])
    columns = {
        "messages": pa.ListArray.from_arrays([0, 2], as_json(turns)),
        "tools": pa.ListArray.from_arrays([0, 1], tool),
    }
    pq.write_table(pa.table(columns), data.folder / "rows.parquet")
    source = template(before="{{ tools | tojson }}")
    plain = {"messages": turns, "tools": [{"name": "tide", "parameters": {"properties": properties}}]}
    assert chat(str(data.folder / "rows.parquet"), source).pairs() == chat([plain], source).pairs()


@pytest.mark.parametrize("gathers", [False, True])
def test_a_long_conversation_without_special_tokens(chat, data, gathers):
    """More turns than may each be rendered with all before them, in one stretch of text for the tokenizer."""
    data.describe_model(max_position_embeddings=100_000)
    source = "{% for m in messages %}{{ m.role }}:\n{{ m.content }};{% endfor %}"
    source = "{% set text %}" + source + "{% endset %}{{ text }}" if gathers else source
    turns = [turn for i in range(600) for turn in (user(f"é{i}?"), assistant(f"{i}é"))]
    loaded = chat([turns], source + "{{ 'assistant:\n' if add_generation_prompt }}")
    assert learned(loaded) == ["".join(f"{i}é;" for i in range(600))]


def test_a_template_that_refuses_the_markers_is_not_passed_unchecked(chat):
    [warning] = warnings(
        chat(
            [[user(), assistant()]], template("{{ m.content if m.content | length < 5 else raise_exception('long') }}")
        )
    )
    assert "cannot be checked" in warning
