"""Conversations: how they are read, which template renders them and which tokens are learned."""

import itertools
import json

import jinja_reference
import pytest
import tokenizer_samples as samples
from text_driver import Driver, RefusedError, learned_runs
from tokenizers import Tokenizer

TURNS = [
    {"role": "user", "content": "the question"},
    {"role": "assistant", "content": "café"},
    {"role": "user", "content": "café<end>"},
    {"role": "assistant", "content": "42 🦙"},
]
CALL = {"name": "f", "arguments": {"z": 1, "a": "é"}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"


def loop(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def by_role(assistant):
    user = "<turn>{{ m.role }}\n{{ m.content }}<end>\n"
    return loop("{% if m.role == 'assistant' %}" + assistant + "{% else %}" + user + "{% endif %}")


PLAIN = loop("<turn>{{ m.role }}\n{{ m.content }}<end>\n")
BOTH = ["café<end>", "42 🦙<end>"]
TEMPLATES = {
    "plain": (PLAIN + PROMPT, BOTH),
    "default system prompt in the loop": (
        loop("{{ '<turn>system\nHelp.<end>\n' if loop.first }}<turn>{{ m.role }}\n{{ m.content }}<end>\n") + PROMPT,
        BOTH,
    ),
    "no generation prompt": (PLAIN, BOTH),
    "EOS after all turns": (PLAIN + PROMPT + "{{ eos_token if not add_generation_prompt }}", BOTH),
    "last turn differs": (
        by_role("<turn>assistant\n{{ '(hm)' if loop.last }}{{ m.content }}<end>\n") + PROMPT,
        ["café<end>", "(hm)42 🦙<end>"],
    ),
    "start depends on the length": ("{{ messages | length }}" + PLAIN + PROMPT, BOTH),
    "header in the user's turn": (
        loop("{{ '[Q] ' + m.content + '[/Q]' if m.role == 'user' else ' ' + m.content + eos_token }}"),
        [" café</s>", " 42 🦙</s>"],
    ),
    "end in the next turn": (
        loop("{{ '<end>' if not loop.first }}<turn>{{ m.role }}\n{{ m.content }}") + "<end>",
        BOTH,
    ),
    "no end token": (loop("{{ m.role }}:\n{{ m.content }};"), ["café;", "42 🦙;"]),
    "built in a variable": (
        "{% set text %}" + PLAIN + "{% endset %}{{ text }}" + PROMPT,
        BOTH,
    ),
    "marks": (by_role("<turn>assistant\n{% generation %}{{ m.content }}<end>\n{% endgeneration %}") + PROMPT, BOTH),
    "marks with header": (
        by_role("{% generation %}<turn>assistant\n{{ m.content }}<end>\n{% endgeneration %}") + PROMPT,
        BOTH,
    ),
    "marks without end": (by_role("<turn>assistant\n{% generation %}{{ m.content }}{% endgeneration %}<end>"), BOTH),
}


@pytest.fixture
def model(tmp_path):
    def make(family="llama3", **config):
        tokenizer = samples.family(family)
        tokenizer.add_special_tokens(["<turn>", "<end>"])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"} | config))
        return tokenizer

    return make


@pytest.fixture
def ours(programs, tmp_path):
    """Reads the files in tmp_path at its first call."""
    with Driver(programs, tmp_path) as driver:
        yield driver


def learned(ours, tokenizer: Tokenizer, messages):
    return [tokenizer.decode(run, skip_special_tokens=False) for run in learned_runs(*ours("label", messages=messages))]


@pytest.mark.parametrize(("name", "family"), list(itertools.product(TEMPLATES, ["llama3", "gemma"])))
def test_only_answers_and_their_end_are_learned(ours, model, name, family):
    source, expected = TEMPLATES[name]
    tokenizer = model(family, chat_template=source)
    unmarked = source.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    for call, prompt in [("prompt", True), ("render", False)]:
        text = jinja_reference.render(unmarked, messages=TURNS, eos_token="</s>", add_generation_prompt=prompt)
        assert ours(call, messages=TURNS) == text
    assert ours("label", messages=TURNS)[0] == tokenizer.encode(text, add_special_tokens=False).ids
    assert learned(ours, tokenizer, TURNS) == expected
    assert learned(ours, tokenizer, [TURNS[0], TURNS[1] | {"weight": 0}, *TURNS[2:]]) == expected[1:]
    assert learned(ours, tokenizer, TURNS[1:]) == expected
    assert learned(ours, tokenizer, TURNS[:1]) == []
    ends = [tokenizer.token_to_id(end) for end in ("<end>", "</s>") if expected[0].endswith(end)]
    assert [ours("end_of_turn")] == (ends or [-1])


def test_labels_with_sentencepiece(ours, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(samples.sentencepiece_model())
    (tmp_path / "chat_template.jinja").write_text(
        TEMPLATES["header in the user's turn"][0].replace("eos_token", "'</s>'")
    )
    runs = learned_runs(*ours("label", messages=TURNS))
    assert ours("decode", ids=runs, skip_special=False) == ["café</s>", "42 🦙</s>"]


def test_turns_that_cannot_be_found_are_refused(ours, model):
    model(chat_template="{{ messages | length }}{{ messages | join(attribute='content') }}")
    with pytest.raises(RefusedError, match=r"cannot tell where turn 2 is.*generation"):
        ours("label", messages=TURNS)


def test_calls_that_a_template_cannot_write_are_refused(ours, model):
    model(chat_template=PLAIN)
    with pytest.raises(RefusedError, match=r'turn 2: .* leaves out "tool_calls"'):
        ours("label", messages=[TURNS[0], CALLING])


def test_where_the_template_comes_from(ours, model, tmp_path):
    def renders(**options):
        fingerprints.add(ours("template", **options))
        return [ours("render", messages=TURNS, tools=tools).partition("[")[0] for tools in (None, [CALL])]

    fingerprints, listing = set(), "{{ tools or '' }}"
    model()
    with pytest.raises(RefusedError, match="no chat template"):
        ours("template")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "older" + listing}))
    assert renders() == ["older", "older"]
    model(
        chat_template=[{"name": "tool_use", "template": "tools" + listing}, {"name": "default", "template": "listed"}]
    )
    assert renders() == ["listed", "tools"]
    (tmp_path / "chat_template.jinja").write_text("file{{ eos_token }}{{ bos_token }}" + listing)
    assert renders() == ["file</s>", "file</s>"]
    (tmp_path / "mine.jinja").write_text("{{ strftime_now('%Y') }}" + listing)
    assert renders(file=str(tmp_path / "mine.jinja"), now=10**9) == ["2001", "2001"]
    assert renders(file=str(tmp_path / "mine.jinja"), now=10**8) == ["1973", "1973"]
    assert len(fingerprints) == 5


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"from": "human", "value": "007"}, {"role": "user", "content": "007"}),
        ({"from": "gpt", "value": 7, "role": None}, {"role": "assistant", "content": "7"}),
        ({"from": "observation", "value": "ok"}, {"role": "tool", "content": "ok"}),
        ({"role": "narrator", "content": "a", "tool_calls": []}, {"role": "narrator", "content": "a"}),
        ({"role": "User", "content": [{"type": "text", "text": "a"}, "b"]}, {"role": "user", "content": "a\nb"}),
        ({"role": "function", "content": {"b": 1}}, {"role": "tool", "content": {"b": 1}}),
        *[({"role": "tool", "content": hits},) * 2 for hits in ([{"image": "a.png"}], [{"type": "image", "url": "a"}])],
        ({"from": "function_call", "value": json.dumps(CALL)}, CALLING),
        ({"role": "assistant", "function_call": CALL | {"arguments": json.dumps(CALL["arguments"])}}, CALLING),
        (CALLING | {"content": None}, CALLING),
    ],
)
def test_turns_are_brought_to_one_form(ours, given, expected):
    assert ours("read", messages=[given]) == [[expected], None]
    assert ours("read", messages=json.dumps([given]), tools="") == [[expected], None]


def test_keys_keep_their_order(ours, model):
    model(chat_template="{{ tools | tojson }} {{ messages[0].tool_calls[0].function.arguments }}")
    expected = """[{"type": "function", "function": {"name": "f", "about": 1}}] {'z': 1, 'a': 'é'}"""
    assert ours("render", messages=json.dumps([CALLING]), tools='[{"name": "f", "about": 1}]') == expected


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ("text", "not an object"),
        ({"content": "a"}, "neither a `role` nor a `from`"),
        ({"from": "robot", "value": "a"}, '"robot" is unknown'),
        ({"role": "user"}, "no content"),
        ({"role": "user", "content": [{"type": "video"}]}, "neither text nor a picture"),
        ({"role": "assistant", "content": "a", "weight": 0.5}, "weight is 0.5"),
        ({"role": "assistant", "tool_calls": [{"id": 1}]}, "no function name"),
        ({"role": "assistant", "function_call": {"name": "f", "arguments": "{"}}, "arguments: not valid JSON"),
    ],
)
def test_a_bad_turn_is_named(ours, turn, message):
    with pytest.raises(RefusedError, match=f"turn 2: .*{message}"):
        ours("read", messages=[TURNS[0], turn])
