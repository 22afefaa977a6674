"""Small tokenizers with each family's pipeline, and awkward text to try them on."""

import base64
import functools
import io
import json
import random

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_WORDS = LLAMA3_WORDS.replace("{1,3}", "")

WORDS = ["the", "a", "of", "in", "token", "tokens", "merge", "merges", "is", "it's", "WE'LL", "don't", "x_1", "def"]
WORDS += ["return", "7", "42", "2024", "3.14", "<b>", "</b>", "...", "=="]
FOREIGN = ["café", "naïve", "Straße", "привет", "мир", "日本語", "한국어", "γειά", "مرحبا", "हिन्दी"]
SPACES = [" ", " ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", " \n "]
RARE = [
    *"\0\x04\x0b\x1c\x7f\x85\xa0\xad\u1680\u180e\u2003\u200b\u200d\u2028\u3000\ufeff\ufffd\U0010ffff",
    *"\u2581\u0120\u0301\u0323\u0307\u212b\u212a\ufb01\u00b2\u00bd\u0663\u2167\u24b6\u0130\u1100\u1161\u11a8\U0001f999",
    *["'\u017f", "\U0001f469\u200d\U0001f4bb", "<0x41>", "<s", "> </"],
]
ADDED = [
    AddedToken("<s>", special=True, normalized=False),
    AddedToken("</s>", special=True, normalized=False),
    AddedToken("<s>>", normalized=False),
    AddedToken("<|right|>", special=True, normalized=False, rstrip=True),
    AddedToken("<|left|>", special=True, normalized=False, lstrip=True),
    AddedToken("alone", single_word=True, normalized=False),
    AddedToken("two words", normalized=True),
    AddedToken("[both]", normalized=True, lstrip=True, rstrip=True),
    AddedToken("\t\t", normalized=True),
]


def awkward_texts(count, markers=tuple(token.content for token in ADDED), seed=0):
    generator = random.Random(seed)
    kinds = [WORDS, SPACES, SPACES, FOREIGN, RARE, markers or WORDS]

    def text():
        return "".join(generator.choice(generator.choice(kinds)) for _ in range(generator.randrange(14)))

    return ["", " ", *(text() for _ in range(count))]


def corpus():
    generator = random.Random(1)
    return ["".join(generator.choice(WORDS + FOREIGN) + generator.choice(SPACES) for _ in range(6)) for _ in range(300)]


def starts_with(token, index):
    return processors.TemplateProcessing(single=f"{token} $A", special_tokens=[(token, index)])


def split_bytes(pattern):
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def trained(normalizer, pre_tokenizer, decoder, alphabet=(), reserved=(), **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, pre_tokenizer, decoder
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=list(alphabet), special_tokens=list(reserved), show_progress=False
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    # Training makes added tokens of the reserved ones, which in real files are plain entries of the vocabulary.
    return Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []}))


def byte_level(pre_tokenizer, normalizer=None, **options):
    return trained(normalizer, pre_tokenizer, decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet(), **options)


def byte_fallback(normalizer, pre_tokenizer, strip=1, known_bytes=256):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=strip)]
    reserved = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(known_bytes))]
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    return trained(normalizer, pre_tokenizer, decoders.Sequence(steps), reserved=reserved, **options)


def metaspace(scheme, **options):
    parts = pre_tokenizers.Metaspace(prepend_scheme=scheme), decoders.Metaspace(prepend_scheme=scheme)
    return trained(normalizers.NFKC(), *parts, **options)


LEGACY = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
FAMILIES = {
    "llama2": lambda: byte_fallback(LEGACY, None),
    "mistral": lambda: byte_fallback(None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "gemma": lambda: byte_fallback(normalizers.Replace(" ", "▁"), pre_tokenizers.Split(" ", "merged_with_previous"), 0),
    "llama3": lambda: byte_level(split_bytes(LLAMA3_WORDS), ignore_merges=True),
    "qwen": lambda: byte_level(split_bytes(QWEN_WORDS), normalizers.NFC()),
    "smollm2": lambda: byte_level(pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT2])),
    "prefix_space": lambda: byte_level(pre_tokenizers.ByteLevel(add_prefix_space=True), normalizers.NFD()),
    "some_bytes": lambda: byte_fallback(LEGACY, pre_tokenizers.Digits(), known_bytes=200),
    "unknown": lambda: metaspace("always", reserved=["<unk>"], unk_token="<unk>"),
    "no_unknown": lambda: metaspace("never"),
}


@functools.cache
def family_json(name):
    tokenizer = FAMILIES[name]()
    tokenizer.add_tokens(ADDED)
    bos = starts_with("<s>", tokenizer.token_to_id("<s>"))
    steps = [processors.ByteLevel(trim_offsets=False), bos]
    tokenizer.post_processor = processors.Sequence(steps) if name == "llama3" else bos
    return tokenizer.to_str()


def family(name):
    return Tokenizer.from_str(family_json(name))


@functools.cache
def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=model,
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def from_tiktoken(path, pattern, normalizer=None, ignore_merges=False):
    """A tiktoken rank file as a tokenizer.json: one merge for each split of a token into two."""
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, path.read_bytes().splitlines())}
    hidden = [byte for byte in range(256) if not (33 <= byte <= 126 or (byte >= 161 and byte != 173))]
    visible = {byte: 256 + index for index, byte in enumerate(hidden)}
    vocabulary = {token.decode("latin-1").translate(visible): rank for token, rank in ranks.items()}
    merges = sorted(
        (rank, vocabulary[left], vocabulary[right], left, right)
        for token, rank in vocabulary.items()
        for cut in range(1, len(token))
        if (left := token[:cut]) in vocabulary and (right := token[cut:]) in vocabulary
    )
    tokenizer = Tokenizer(models.BPE(vocabulary, [merge[3:] for merge in merges], ignore_merges=ignore_merges))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = split_bytes(pattern)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
