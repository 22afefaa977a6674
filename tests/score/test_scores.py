"""lib/score, against sacreBLEU, rouge-score and SciPy."""

import json
import random
import subprocess

import numpy as np
import pytest

REASON = "its pinned version needs Python 3.11"
sacrebleu = pytest.importorskip("sacrebleu", reason=REASON)
rouge_scorer = pytest.importorskip("rouge_score.rouge_scorer", reason=REASON)
stats = pytest.importorskip("scipy.stats", reason=REASON)

PIECES = [
    "the",
    "The",
    "cat",
    "sat",
    "on",
    "42",
    "café",
    "İx",
    "\u212aey",
    "日本語",
    "мир",
    "😀",
    "it's",
    ",",
    "..",
    "a_b",
]
SPACES = [" ", " ", " ", "", "\n", "\t", "\u00a0", "\u3000", "\x1c", "\x85", "\u200b"]


@pytest.fixture(scope="module")
def ask(programs):
    return lambda calls: json.loads(
        subprocess.check_output([programs / "score_driver"], input=json.dumps(calls).encode())
    )


@pytest.fixture(scope="module")
def score(ask):
    return lambda expected, response: ask([{"expected": expected, "response": response}])[0]["scores"]


def test_text_scores_are_the_libraries_and_differences_keep_the_texts(ask):
    draw = random.Random(0)

    def text():
        return "".join(draw.choice(PIECES) + draw.choice(SPACES) for _ in range(draw.choice([0, 1, 2, 5, 30])))

    pairs = [{"expected": text(), "response": text()} for _ in range(600)]
    rouge = rouge_scorer.RougeScorer(["rougeL"])
    for pair, result in zip(pairs, ask(pairs), strict=True):
        expected, response = pair.values()
        chrf = sacrebleu.sentence_chrf(response, [expected]).score / 100
        assert result["scores"]["chrf"] == pytest.approx(chrf, abs=1e-12), pair
        assert result["scores"]["rouge_l"] == pytest.approx(rouge.score(expected, response)["rougeL"].fmeasure), pair
        assert ["".join(text for text, _ in side) for side in result["difference"]] == [expected, response]
        assert len({"".join(text for text, differs in side if not differs) for side in result["difference"]}) == 1


def test_a_difference_marks_whole_words(ask):
    [result] = ask([{"expected": '{"day": "Friday", "n": 16}', "response": '{"day": "Monday", "n": 16} ok'}])
    assert [[text for text, differs in side if differs] for side in result["difference"]] == [
        ["Friday"],
        ["Monday", " ok"],
    ]


EXPECTED = '{"a": 1, "b": {"c": [1, 2], "d": null}, "e": true}'


@pytest.mark.parametrize(
    ("response", "valid", "wrong"),
    [
        ('{\n "e":true,"b":{"d":null,"c":[1,2.0]},"a":1.0}\n', 1, []),
        ("<think>\n{\n</think>\n\n" + EXPECTED, 1, []),
        ('{"a": "1", "b": {"c": [2, 1]}, "e": 1}', 1, ["a", "b.c", "b.d", "e"]),
        ('{"a": 1, "b": 5, "e": true}', 1, ["b.c", "b.d"]),
        (f"```json\n{EXPECTED}\n```", 0, ["a", "b.c", "b.d", "e"]),
        (EXPECTED[:-1], 0, ["a", "b.c", "b.d", "e"]),
        ("[" * 5000, 0, ["a", "b.c", "b.d", "e"]),
    ],
    ids=range(7),
)
def test_json_is_compared_as_values(score, response, valid, wrong):
    scores = score(EXPECTED, response)
    assert (scores["json_valid"], scores["json_match"], scores["exact_match"]) == (valid, not wrong, 0)
    fields = {name.removeprefix("fields."): value for name, value in scores.items() if name.startswith("fields.")}
    assert fields == {name: name not in wrong for name in ["a", "b.c", "b.d", "e"]}


def test_the_expected_answer_picks_the_scores(score):
    assert set(score("42", "42")) == {"exact_match", "chrf", "rouge_l"}
    extra = score('{"a": 1}', '{"a": 1, "b": 2}')
    assert (extra["fields.a"], extra["json_match"]) == (1, 0)
    assert score('```json\n{"a": 1}\n```', '```\n{"a":1}\n```')["json_match"] == 1
    assert score('{"a": "\ufffd😀"}', r'{"a": "\ud83d\ud83d\ude00"}')["json_match"] == 1


def tagged(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("response", "name", "arguments"),
    [
        (tagged("g", {}) + "\n" + tagged("f", {"y": "s", "x": 1.0}), 1, 1),
        ('[TOOL_CALLS] [{"name": "f", "arguments": {"x": 1, "y": "s"}}, {"name": "g", "arguments": {}}]', 1, 1),
        ('<|tool_call|>[{"name": "f", "arguments": {"x": 1, "y": "s"}}, {"name": "g", "arguments": "{}"}]', 1, 1),
        ('[TOOL_CALLS]f[ARGS]{"x": 1, "y": "s"}[TOOL_CALLS]g[ARGS]{}', 1, 1),
        (tagged("f", {"x": 2, "y": "s"}) + tagged("g", {}), 1, 0),
        (tagged("f", {"x": 1, "y": "s"}), 0, 0),
        ("I would call f.", 0, 0),
    ],
)
def test_calls_are_compared_by_name_and_arguments(score, response, name, arguments):
    scores = score("Sure.\n" + tagged("f", {"x": 1, "y": "s"}) + "\n" + tagged("g", {}), response)
    assert (scores["tool_name_match"], scores["tool_arguments_match"]) == (name, arguments)


def test_integers_beyond_64_bits_keep_every_digit(score):
    calls = [tagged("f", {"ids": [10**25 + last]}) for last in (1, 2)]
    assert [score(calls[0], call)["tool_arguments_match"] for call in calls] == [1, 0]
    values = [f'{{"id": {10**25 + last}}}' for last in (1, 2)]
    assert [score(values[0], value)["json_match"] for value in values] == [1, 0]


def rows_of(values):
    return {"values": list(enumerate(map(float, values)))}


def test_intervals_and_p_values_are_scipys(ask):
    draw = np.random.default_rng(0)
    for right, count in [(7, 16), (0, 5), (9, 9), (1, 1), (880, 1000)]:
        [result] = ask([rows_of([1] * right + [0] * (count - right))])
        assert result["interval"] == pytest.approx(list(stats.binomtest(right, count).proportion_ci(method="wilson")))
    for count in [2, 3, 4, 17, 500]:
        values = draw.normal(0.2, 1, count)
        [result], expected = ask([rows_of(values)]), stats.ttest_1samp(values, 0)
        assert result["interval"] == pytest.approx(list(expected.confidence_interval()))
        assert result["p_value"] == pytest.approx(expected.pvalue)
    for gains, losses in [(6, 0), (5, 0), (3, 3), (2, 11), (1500, 1400)]:
        [result] = ask([rows_of([1] * gains + [-1] * losses + [0] * 20)])
        assert result["p_value"] == pytest.approx(stats.binomtest(gains, gains + losses).pvalue)
    assert ask([rows_of([0, 0])])[0]["p_value"] == 1


def test_a_rows_turns_do_not_count_as_independent(ask):
    alone = rows_of([1] * 7 + [0] * 9)
    once, repeated = ask([alone, {"values": alone["values"] * 5}])
    assert repeated["interval"] == pytest.approx(once["interval"])
    assert repeated["p_value"] == pytest.approx(once["p_value"])
