"""A long row loses the middle of its longest cells. The template's text and a short target stay whole."""

import random
import string

import pytest
from byte_model import answered
from tokenizers import Tokenizer

LETTERS = string.ascii_lowercase
CHAT = {"prompt": {"chat": {"column": "messages"}}}


def capped(length):
    return {"preprocessing": {"global_max_sequence_length": length}}


def turns(*texts):
    return [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("length", "expected", "reported"),
    [
        (12, ("<s>abcdef", "WXYZ</s>"), []),
        (11, ("<s>abcef", "WXYZ</s>"), ["prompt"]),
        (10, ("<s>abef", "WXYZ</s>"), ["prompt"]),
        (8, ("<s>abf", "WXYZ"), ["prompt", "target"]),
        (2, ("<s>", "W"), ["prompt", "target"]),
    ],
)
def test_the_target_keeps_up_to_half_and_the_cut_is_reported(data, length, expected, reported):
    loaded = data.rows([{"q": "abcdef", "a": "WXYZ"}], **capped(length))
    assert loaded.pairs() == [expected]
    assert [side for side in ("prompt", "target") if f"Truncated the {side} of 1 row" in loaded.log] == reported


def test_feature_caps_keep_the_start(data):
    side = {"max_sequence_length": 4, "lowercase": True}
    loaded = data.rows([{"q": "ÉBCD", "a": "WXYZ"}, {"q": "A", "a": "VWXYZ"}], prompt_side=side, target_side=side)
    assert loaded.pairs() == [("<s>éb", "wxyz</s>"), ("<s>a", "vwxy")]
    templated = data.rows(
        [{"q": "İBCDEF", "a": "a"}], prompt={"template": "<s>[{q}]"}, prompt_side=side | {"max_sequence_length": 6}
    )
    assert templated.pairs() == [("<s>[ibc]", "a</s>")]


def test_the_context_length_caps_a_row(data):
    data.describe_model(multimodal=True, max_position_embeddings=4)
    assert data.rows([{"q": "a", "a": "WXYZ"}], **capped(100)).pairs() == [("<s>a", "WX")]


def test_only_the_longest_cells_are_cut(data):
    rows = [{"x": LETTERS, "q": "why", "a": "A"}, {"x": LETTERS, "q": LETTERS.upper(), "a": "A"}]
    loaded = data.rows(rows, prompt={"template": "[{x}|{q}]"}, **capped(15))
    assert [prompt for prompt, _ in loaded.pairs()] == ["<s>[abcxyz|why]", "<s>[abcyz|ABYZ]"]


def test_random_rows_fit_and_keep_the_template_and_a_short_target(data):
    draw = random.Random(1)
    rows = [{key: key * draw.randrange(1, most) for key, most in [("x", 60), ("q", 60), ("a", 20)]} for _ in range(300)]
    loaded = data.rows(rows, prompt={"template": "[{x}|{q}]"}, **capped(40))
    for row, tokens, (prompt, target) in zip(rows, loaded.parts[0], loaded.pairs(), strict=True):
        assert len(tokens["input_ids"]) == min(40, sum(map(len, row.values())) + 5)
        assert (prompt.replace("x", "").replace("q", ""), target) == ("<s>[|]", row["a"] + "</s>")


def test_a_token_that_holds_template_text_stays(data, shared):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        data.write(f"model/{name}", (shared / "data/tokenizers/phi3" / name).read_bytes())
    data.describe_model(vocab_size=32064, max_position_embeddings=2048)
    [[row]] = data.rows(
        [{"q": "Start " + "and on " * 50 + "end.", "a": "yes"}], prompt={"template": 'Q: {q}" A:'}, **capped(12)
    ).parts
    text = Tokenizer.from_file(str(data.model / "tokenizer.json")).decode(row["input_ids"])
    assert len(row["input_ids"]) == 12 and text.startswith("Q: Start and") and text.endswith('end." A: yes')


def test_both_answers_of_a_pair_follow_one_prompt(data):
    pair = {"trainer": {"type": "dpo"}, "output_features": [{"name": "chosen"}]}
    rows = [{"q": LETTERS, "chosen": "A", "rejected": "BBB"}]
    assert data.rows(rows, **pair, **capped(9)).pairs() == [("<s>abyz", "A</s>"), ("<s>abyz", "BBB</s>")]
    chats = data.rows(rows, prompt={"chat": {"user": "{q}"}}, **pair, **capped(31)).pairs()
    assert chats == [("<s>[user]\n\nabyz</s>[assistant]\n\n", answer) for answer in ("A</s>", "BBB</s>")]
    ids = [{"prompt_ids": answered(LETTERS, "")["input_ids"][:-1], "chosen_ids": [65], "rejected_ids": [66, 66]}]
    assert data.rows(ids, **pair, **capped(8)).pairs() == [("<s>abxyz", "A"), ("<s>abxyz", "BB")]


@pytest.mark.parametrize("prompt", [None, {"chat": {"user": "{q}"}}])
def test_where_a_prompt_is_cut_says_nothing_of_its_class(data, prompt):
    rows = [{"q": LETTERS * 2, "a": label} for label in ("no", "certainly")]
    category = {"output_features": [{"name": "a", "type": "category"}]}
    (one, no), (other, certainly) = data.rows(rows, prompt=prompt, **category, **capped(40)).pairs()
    assert one == other and (no, certainly) == ("no</s>", "certainly</s>")


def test_a_conversation_keeps_its_short_answers(data):
    rows = [{"messages": [{"role": "system", "content": "S"}, *turns(LETTERS * 3, "one", "Q", "two")]}]
    [(read, learned)] = data.rows(rows, **CHAT, **capped(75)).pairs()
    assert learned == "one</s>two</s>"
    assert read == "<s>[system]\n\nS</s>[user]\n\nabcdewxyz</s>[assistant]\n\n[user]\n\nQ</s>[assistant]\n\n"


def test_a_long_conversation_ends_after_a_whole_answer(data):
    rows = [{"messages": turns("Q", "one", "Q", "two", "Q", "three")}]
    assert [data.rows(rows, **CHAT, **capped(cap)).pairs()[0][1] for cap in (54, 55)] == ["one</s>", "one</s>two</s>"]
