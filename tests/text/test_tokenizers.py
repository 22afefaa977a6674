"""The tokenizers against the tokenizers and SentencePiece libraries, on small vocabularies."""

import json
import random
import unicodedata

import pytest
import tokenizer_samples as samples
from sentencepiece import SentencePieceProcessor
from text_driver import Driver, RefusedError, assert_same
from tokenizers import Regex, normalizers, pre_tokenizers


@pytest.fixture
def ours(programs, tmp_path):
    """Reads the files in tmp_path at its first call."""
    with Driver(programs, tmp_path) as driver:
        yield driver


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def assert_same_ids(ours, theirs, texts, specials=False):
    expected = [encoding.ids for encoding in theirs.encode_batch_fast(texts, add_special_tokens=specials)]
    assert_same(ours("encode", texts=texts, specials=specials), expected, texts)
    return expected


@pytest.mark.parametrize("name", samples.FAMILIES)
def test_ids_and_decoded_text_equal_the_library(ours, tmp_path, name):
    theirs = samples.family(name)
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(ours, theirs, samples.awkward_texts(50, seed=1))
    rows = assert_same_ids(ours, theirs, samples.awkward_texts(600), specials=True)
    generator = random.Random(0)
    rows = rows[:150] + [generator.choices(range(theirs.get_vocab_size() + 20), k=6) for _ in range(150)]
    for skip in (False, True):
        assert_same(ours("decode", ids=rows, skip_special=skip), theirs.decode_batch(rows, skip), rows)


@pytest.mark.parametrize("behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"])
@pytest.mark.parametrize("invert", [False, True])
def test_split_behaviors(ours, tmp_path, behavior, invert):
    theirs = samples.family("mistral")
    split = pre_tokenizers.Split(Regex(r"[\se]|\d*x"), behavior, invert)
    theirs.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.Metaspace(prepend_scheme="first")])
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(ours, theirs, samples.awkward_texts(150))


def test_character_classes_equal_oniguruma(ours, tmp_path):
    theirs = samples.family("gemma")
    classes = {r"\p{L}": "a", r"\p{N}": "7", r"\s": "_", r"[^a7_]": "."}
    theirs.normalizer = normalizers.Sequence([normalizers.Replace(Regex(k), v) for k, v in classes.items()])
    theirs.save(str(tmp_path / "tokenizer.json"))
    known = [
        chr(code) for code in range(0x20000) if unicodedata.ucd_3_2_0.category(chr(code)) not in ("Cn", "Cs", "Co")
    ]
    assert_same_ids(ours, theirs, ["".join(known[start : start + 64]) for start in range(0, len(known), 64)])


@pytest.mark.parametrize("name", ["llama2", "qwen"])
def test_long_runs(ours, tmp_path, name):
    theirs = samples.family(name)
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(ours, theirs, [run * 12_000 + "x" for run in (" ", "\n ", "the", "\u0301\u0323")])


@pytest.mark.parametrize("regex", [r"\w+", r"\d{1,3}+", "[a-z&&[^e]]+", r"\b", r"\h{,2}", "^.|.$"])
def test_oniguruma_s_own_syntax_equals_the_library(ours, tmp_path, regex):
    theirs = samples.family("llama3")
    theirs.pre_tokenizer = samples.split_bytes(regex)
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(ours, theirs, samples.awkward_texts(100))


def test_a_runaway_regular_expression_is_stopped(ours, tmp_path):
    theirs = samples.family("llama3")
    theirs.pre_tokenizer = samples.split_bytes(r"(?:a|aa)+$")
    theirs.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(RefusedError, match=r"regular expression .* failed on this text"):
        ours("encode", texts=["a" * 200 + "!"])


def test_a_regular_expression_may_match_a_long_text(ours, tmp_path):
    theirs = samples.family("llama3")
    theirs.pre_tokenizer = samples.split_bytes(r"(?:a|th?e)+")
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(ours, theirs, ["the" * 10_000 + "!"])


@pytest.mark.parametrize("name", ["llama2", "mistral", "gemma", "llama3", "smollm2"])
def test_spans_equal_the_library_s_offsets(ours, tmp_path, name):
    theirs = samples.family(name)
    theirs.save(str(tmp_path / "tokenizer.json"))
    generator = random.Random(0)
    for text in samples.awkward_texts(150, markers=["<s>"])[2:]:
        text = f"a{text}b"
        begin, end = sorted(generator.sample(range(len(text) + 1), 2))
        offsets = theirs.encode(text, add_special_tokens=False).offsets
        inside = [index for index, (first, last) in enumerate(offsets) if first < end and last > begin]
        found = ours("locate", text=text, begin=len(text[:begin].encode()), end=len(text[:end].encode()))
        assert found == [inside[0], inside[-1] + 1], ascii((text, begin, end))


def split_on(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"}


@pytest.mark.parametrize(
    ("part", "change", "named"),
    [
        ("normalizer", {"type": "BertNormalizer"}, "BertNormalizer"),
        ("pre_tokenizer", {"type": "Whitespace"}, "Whitespace"),
        ("pre_tokenizer", split_on("(a"), "not valid"),
        ("post_processor", {"type": "RobertaProcessing"}, "RobertaProcessing"),
        ("decoder", {"type": "CTC"}, "CTC"),
        ("model", {"type": "Unigram"}, "Unigram"),
        ("model", {"dropout": 0.1}, "dropout"),
        ("model", {"merges": ["no such"]}, "vocabulary lacks"),
        ("model", {"vocab": {"a": 2**40}}, "out of range"),
        ("model", {"vocab": []}, "not a tokenizer"),
    ],
)
def test_what_is_unknown_is_refused_by_name(ours, tmp_path, part, change, named):
    file = json.loads(samples.family_json("qwen"))
    write(tmp_path, tokenizer=file | {part: file[part] | change})
    with pytest.raises(RefusedError, match=r"tokenizer\.json") as refusal:
        ours("describe")
    assert named in str(refusal.value)


def test_missing_and_foreign_files_are_named(ours, tmp_path):
    with pytest.raises(RefusedError, match="neither"):
        ours("describe")
    (tmp_path / "tokenizer.model").write_text("IQ== 0\n")
    with pytest.raises(RefusedError, match="not a SentencePiece model"):
        ours("describe")


def test_where_eos_comes_from(programs, tmp_path):
    theirs = samples.family("qwen")
    theirs.save(str(tmp_path / "tokenizer.json"))
    listed = {"eos_token": "<new>", "added_tokens_decoder": {"900": {"content": "<new>", "special": True}}}
    fingerprints = set()
    for files, expected in [
        ({}, -1),
        ({"config": {"eos_token_id": [5, 6]}}, 5),
        ({"special_tokens_map": {"eos_token": {"content": "<s>"}}}, theirs.token_to_id("<s>")),
        ({"tokenizer_config": {"eos_token": "</s>"}}, theirs.token_to_id("</s>")),
        ({"tokenizer_config": listed}, 900),
    ]:
        write(tmp_path, **files)
        with Driver(programs, tmp_path) as ours:
            assert ours("describe")["eos"] == expected
            fingerprints.add(ours("describe")["fingerprint"])
    assert len(fingerprints) == 5
    write(tmp_path, tokenizer_config={"eos_token": "<absent>"})
    with Driver(programs, tmp_path) as ours, pytest.raises(RefusedError, match="<absent>"):
        ours("describe")


@pytest.fixture
def pieces(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(samples.sentencepiece_model())
    return SentencePieceProcessor(model_proto=samples.sentencepiece_model())


def test_sentencepiece_equals_the_library(ours, pieces):
    texts = [text for text in samples.awkward_texts(300, markers=()) if "<s>" not in text]
    rows = pieces.encode(texts, add_bos=True)
    assert_same(ours("encode", texts=texts, specials=True), rows, texts)
    assert_same(ours("decode", ids=rows, skip_special=True), pieces.decode(rows), rows)
    assert ours("describe")["eos"] == pieces.eos_id()


@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece_obeys_the_settings(ours, tmp_path, pieces, legacy):
    added = {"420": {"content": "<|user|>", "special": True, "rstrip": True}}
    settings = {"add_bos_token": False, "add_eos_token": True, "legacy": legacy, "added_tokens_decoder": added}
    write(tmp_path, tokenizer_config=settings)
    last = "the merge" if legacy else " the merge"  # only the legacy form puts a space after an added token
    expected = [*pieces.encode("a token"), 420, pieces.bos_id(), *pieces.encode("the merge"), pieces.eos_id()]
    assert ours("encode", texts=[f"a token<|user|>\n <s>{last}"], specials=True) == [expected]
    assert ours("decode", ids=[[*expected, 999]], skip_special=False) == [f"a token<|user|><s>{last}</s>"]


def test_sentencepiece_reads_added_tokens_json(ours, tmp_path, pieces):
    write(tmp_path, added_tokens={"<|end|>": 420, "<word>": 421}, special_tokens_map={"eos_token": "<|end|>"})
    assert ours("encode", texts=["<word><|end|>"], specials=True) == [[pieces.bos_id(), 421, 420]]
    assert ours("decode", ids=[[421, 420]], skip_special=True) == ["<word>"]
    assert ours("describe")["eos"] == 420
