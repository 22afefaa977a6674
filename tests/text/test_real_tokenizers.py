"""Real vocabularies on real data, against the libraries and llama.cpp's vectors."""

import json

import pytest
import tokenizer_samples as samples
from sentencepiece import SentencePieceProcessor
from text_driver import Driver, assert_same
from tokenizers import Tokenizer, normalizers


def strings_in(value):
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from strings_in(part)
    elif isinstance(value, str):
        yield value


@pytest.fixture(scope="module")
def texts(shared):
    """Every distinct string of every dataset, and awkward ones."""
    rows = []
    for path in sorted((shared / "data/datasets").iterdir()):
        content = path.read_bytes()
        rows += map(json.loads, content.splitlines()) if path.suffix == ".jsonl" else json.loads(content)
    return list(dict.fromkeys(strings_in(rows))) + samples.awkward_texts(1000, markers=())


def assert_passes_vectors(ours, shared, name):
    stem = shared / f"data/vectors/ggml-vocab-{name}.gguf"
    cases = stem.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in stem.with_suffix(".gguf.out").read_text().splitlines()]
    assert cases
    assert_same(ours("encode", texts=cases), expected, cases)


def real_tokenizer(folder):
    if folder.name == "llama3":
        return samples.from_tiktoken(folder / "tokenizer.tiktoken", samples.LLAMA3_WORDS, ignore_merges=True)
    if folder.name == "qwen2":
        return samples.from_tiktoken(folder / "qwen.tiktoken", samples.QWEN_WORDS, normalizers.NFC())
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("name", "vectors"), [("llama3", "llama-bpe"), ("qwen2", "qwen2"), ("phi3", "phi-3"), ("phi2", None)]
)
def test_tokenizer_json(programs, shared, tmp_path, texts, name, vectors):
    folder = shared / "data/tokenizers" / name
    theirs = real_tokenizer(folder)
    if not (folder / "tokenizer.json").exists():
        folder = tmp_path
        theirs.save(str(folder / "tokenizer.json"), pretty=False)
    rows = [encoding.ids for encoding in theirs.encode_batch_fast(texts)]
    with Driver(programs, folder) as ours:
        assert_same(ours("encode", texts=texts, specials=True), rows, texts)
        sample = rows[::20]
        assert_same(ours("decode", ids=sample, skip_special=False), theirs.decode_batch(sample, False), sample)
        if vectors:
            assert_passes_vectors(ours, shared, vectors)


def test_tokenizer_model(programs, shared, texts):
    folder = shared / "data/tokenizers/llama2"
    theirs = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    with Driver(programs, folder) as ours:
        assert_same(ours("encode", texts=texts, specials=True), theirs.encode(texts, add_bos=True), texts)
        assert_passes_vectors(ours, shared, "llama-spm")
