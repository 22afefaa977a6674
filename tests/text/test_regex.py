"""Users' regular expressions, against Python's `re`, which PEFT runs them with."""

import re

import pytest
from text_driver import Driver, RefusedError

TEXTS = ["", "a", "ab ab", "A\n", "a\nb", "café", "CAFÉ", "cafe\u0301", "m²", "ß", "ss", "٣", "a‿b", "😀", "\\h", "[&]"]
PATHS = ["model.layers.0.self_attn.q_proj", "model.layers.12.mlp.up_proj", "lm_head", "K"]

CODES = [r"\xe9", r"caf[\xc0-\xff]", r"(?i)\xe9", r"\351", r"\u00e9", r"\U0001F600", r"\101\x0a", r"\\xe9", r"\\h"]
CLASSES = [r"^\w+$", r"^[\w]+$", r"\W", r"[^\W\d]$", r"cafe\b", r"m\B", r"(?<=\bab) ", r"^\d$", r"\s", r"[]\&]{3}"]
GROUPS = [r"(?P<x>\w+) (?P=x)", r"(s)\1", r"(c)?(?(1)a|^s)", r"(?>a+)b", r"s++s", r"s{1,2}+s", r"(?<!c)a(?=b)"]
FLAGS = [r"(?i)^ss$", r"(?i)ß", r"(?i:A)b", r"a.b", r"(?s)a.b", r"^b", r"(?m)^b", r"A$", r"(?x) a\ ? b  # a comment"]


@pytest.fixture
def ours(programs, tmp_path):
    with Driver(programs, tmp_path) as driver:
        yield lambda pattern, texts, whole=False: driver("regex", pattern=pattern, texts=texts, whole=whole)


def test_searches_equal_python_s(ours):
    for pattern in CODES + CLASSES + GROUPS + FLAGS:
        assert ours(pattern, TEXTS) == [bool(re.search(pattern, text)) for text in TEXTS], pattern


def test_module_patterns_equal_python_s(ours):
    for pattern in [r".*\.(q|v)_proj", r".*\.\d{2}\..*", r"lm\x5fhead\Z", r"\w+", r"q_proj|lm_head", r"(?i)[^\W]"]:
        assert ours(pattern, PATHS, whole=True) == [bool(re.fullmatch(pattern, path)) for path in PATHS], pattern


def test_unicode_categories_work_in_braces(ours):
    assert ours(r"^\p{Lu}\P{N}+\x{c9}\z", ["CAFÉ", "cAFÉ", "C1É", "CAFÉ\n"]) == [True, False, False, False]


def test_syntax_that_engines_read_differently_is_refused_by_name(ours):
    for part in [r"\h", r"\H", r"\v", r"\V", r"\Z", r"\N", r"\y", r"\Q", r"\x", r"\p{Han}", "{,2}"]:
        with pytest.raises(RefusedError, match=re.escape(f"has `{part}`")):
            ours("a" + part, [])
    for pattern, words in [(r"\pL", "in braces"), ("[[:punct:]]", "List the"), (r"(?i)[\p{Lu}]", "ignores case")]:
        for whole in (False, True):
            with pytest.raises(RefusedError, match=words):
                ours(pattern, [], whole)


def test_oniguruma_s_own_groups_are_refused(ours):
    for pattern in ["(?~a)", "a(*SKIP)", "(?{a})", "(?a)a"]:
        with pytest.raises(RefusedError, match="not a regular expression"):
            ours(pattern, [])
