"""A GGUF file's tokenizer, against the original and against llama.cpp's."""

import json

import converter
import numpy as np
import pytest
import sentencepiece
import tokenizer_samples as samples
from text_driver import Driver, assert_same
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers
from transformers import AutoTokenizer

MARKERS = ("<s>", "</s>", "<think>")
TEXTS = samples.awkward_texts(300, MARKERS)
# llama.cpp's expressions approximate letters' cases and Unicode's rarer classes, so it gets ordinary text.
WORDS = [text for text in samples.corpus()[:40] if "ि" not in text]
LONG_TEXT = "".join(text + MARKERS[index % 3] * (index % 2) for index, text in enumerate(WORDS))

UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
REST = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "llama-bpe": samples.LLAMA3_WORDS,
    "dbrx": samples.LLAMA3_WORDS,
    "qwen2": samples.QWEN_WORDS,
    "qwen35": samples.QWEN_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}"),
    "tekken": rf"{UPPER}*{LOWER}+|{UPPER}+{LOWER}*|\p{{N}}{REST}",
    "gpt-4o": rf"{UPPER}*{LOWER}+{ENDINGS}?|{UPPER}+{LOWER}*{ENDINGS}?|\p{{N}}{{1,3}}{REST}",
}


def original(pre):
    if pre == "gemma4":
        lines = pre_tokenizers.Split("\n", "isolated")  # no token of Gemma's joins a newline with other text
        tokenizer = samples.byte_fallback(normalizers.Replace(" ", "▁"), lines, strip=0)
        tokenizer.pre_tokenizer = None
    elif pre in PATTERNS:
        tokenizer = samples.byte_level(samples.split_bytes(PATTERNS[pre]), ignore_merges=pre in ("llama-bpe", "tekken"))
    else:
        digits = [pre_tokenizers.Digits(individual_digits=True)] if pre in ("smollm", "refact") else []
        tokenizer = samples.byte_level(pre_tokenizers.Sequence([*digits, samples.GPT2]))
    tokenizer.add_tokens([AddedToken(text, special=text != "<think>", normalized=False) for text in MARKERS])
    if pre in ("llama-bpe", "tekken", "gemma4"):
        tokenizer.post_processor = samples.starts_with("<s>", tokenizer.token_to_id("<s>"))
    return tokenizer


@pytest.fixture
def with_tokenizer(converted, tmp_path):
    def write(keys, name="qwen3"):
        source, size = converted(name), len(keys["tokenizer.ggml.tokens"])
        others = {key: None for key in source.keys if key.startswith("tokenizer.")}
        matrices = dict.fromkeys(["token_embd.weight", "output.weight"], np.zeros((size, 64), np.float32))
        return source.changed(tmp_path / "model.gguf", others | keys, matrices)

    return write


@pytest.fixture
def assert_as_llama_cpp(llama, tmp_path):
    def check(driver, path, text):
        (tmp_path / "text").write_bytes(text.encode())
        printed = llama("tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape", "--log-disable")
        assert driver("encode", texts=[text], specials=True)[0] == json.loads(printed)

    return check


@pytest.mark.parametrize("pre", [*PATTERNS, "smollm", "refact", "gpt-2", "olmo", "gemma4"])
def test_bpe(programs, described, with_tokenizer, assert_as_llama_cpp, pre):
    """The file does not say whether BOS is added, so llama.cpp's default applies."""
    tokenizer = original(pre)
    keys = converter.bpe_keys(tokenizer, tokenizer.get_vocab_size() + 5, pre, "gemma4" if pre == "gemma4" else "gpt2")
    path = with_tokenizer(keys | {"tokenizer.ggml.add_bos_token": None})
    folder, expected = described(path), [encoding.ids for encoding in tokenizer.encode_batch(TEXTS)]
    with Driver(programs, folder) as driver:
        assert_same(driver("encode", texts=TEXTS, specials=True), expected, TEXTS)
        assert_same(driver("decode", ids=expected, skip_special=True), tokenizer.decode_batch(expected), TEXTS)
        assert_as_llama_cpp(driver, path, LONG_TEXT)
    loaded = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert [encoding.ids for encoding in loaded.encode_batch(TEXTS)] == expected


@pytest.mark.parametrize("adds_space", [None, False])
def test_sentencepiece(programs, described, with_tokenizer, assert_as_llama_cpp, adds_space):
    serialised = samples.sentencepiece_model(add_dummy_prefix=adds_space is None)
    model = sentencepiece.SentencePieceProcessor(model_proto=serialised)
    keys = converter.sentencepiece_keys(serialised, len(model) + 5)
    path = with_tokenizer(keys | {"tokenizer.ggml.add_space_prefix": adds_space})
    texts = [text for text in samples.awkward_texts(300, markers=()) if "<s>" not in text]
    with Driver(programs, described(path)) as driver:
        assert_same(driver("encode", texts=texts, specials=True), model.encode(texts, add_bos=True), texts)
        assert_as_llama_cpp(driver, path, LONG_TEXT)


def test_sentencepiece_without_scores(programs, described, with_tokenizer):
    model = sentencepiece.SentencePieceProcessor(model_proto=samples.sentencepiece_model())
    keys = converter.sentencepiece_keys(samples.sentencepiece_model(), len(model))
    with Driver(programs, described(with_tokenizer(keys | {"tokenizer.ggml.scores": [-1e3] * len(model)}))) as driver:
        assert_same(driver("encode", texts=WORDS), model.encode(WORDS), WORDS)


def test_phi_3s_tokens_swallow_the_space_after_them(programs, described, with_tokenizer, assert_as_llama_cpp):
    keys = converter.sentencepiece_keys(samples.sentencepiece_model(), 422)
    keys["tokenizer.ggml.tokens"][-2:] = ["<|endoftext|>", "<|user|>"]
    keys["tokenizer.ggml.token_type"][-2:] = [3, 3]
    path = with_tokenizer(keys | {"general.name": "Phi-3 Mini"}, "phi3")
    with Driver(programs, described(path)) as driver:
        assert_as_llama_cpp(driver, path, "<|user|>\n the<|endoftext|>\n of</s>  a")
        swallowed, plain = driver("encode", texts=["<|user|>\n the", "<|user|>the"])
        assert swallowed == plain


def test_transformers_reads_the_template_and_the_special_tokens(described, converted, tmp_path):
    source = converted("qwen3")
    end = source.tokenizer.token_to_id("<|left|>")
    keys = {"tokenizer.ggml.eot_token_id": end, "tokenizer.chat_template.tool_use": "tools: {{ tools | length }}"}
    folder = described(source.changed(tmp_path / "model.gguf", keys))
    tokenizer, turns = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "hi"}]
    assert tokenizer.apply_chat_template(turns, tokenize=False) == "<s>user\nhi</s>"
    assert tokenizer.apply_chat_template(turns, tools=[{"name": "f"}], tokenize=False) == "tools: 1"
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<s>", "</s>")
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [tokenizer.eos_token_id, end]
