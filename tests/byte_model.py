"""A tokenizer whose tokens are bytes, so that expected ids can be read off the text."""

import json

import numpy as np
import tiny
from tokenizers import Tokenizer, decoders, models, processors

BOS, EOS = 256, 257
CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]\n\n{{ m.content }}"
    "{% if m.tool_calls is defined %}{{ m.tool_calls[0].function.name }}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n\n{% endif %}"
)


def spell(ids):
    return b"".join({BOS: b"<s>", EOS: b"</s>"}.get(i) or bytes([i]) for i in ids).decode(errors="replace")


def write_byte_tokenizer(folder):
    # ASCII has tokens of its own, since one stray byte makes a whole run of fallback tokens unreadable.
    vocabulary = {chr(byte) if byte < 128 else f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(tokenizer.to_str())
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def write_byte_model(folder):
    write_byte_tokenizer(folder)
    return tiny.write_llama(folder, vocab_size=258, bos_token_id=BOS, eos_token_id=EOS)


def answered(prompt, answer):
    """Encodes the text as a row of input_ids and labels."""
    start, end = [BOS, *prompt.encode()], [*answer.encode(), EOS]
    return {"input_ids": start + end, "labels": [-100] * len(start) + end}


def make_pairs(count=20, seed=0):
    """The chosen answer repeats the prompt's last word. Some answers start alike, and some prompts too."""
    random = np.random.default_rng(seed)

    def word():
        return "".join(random.choice(list("abcde"), int(random.integers(2, 7))))

    rows = []
    for index in range(count):
        last = word()
        prompt = f"say {word() if index % 3 else 'the same'} {word()} {last}:"
        rows.append({"prompt": prompt, "chosen": f" {last}", "rejected": f" {last[: index % 2]}x{word()}"})
    return rows


def unseen(row):
    """Another row of the same kind, which a run that trained on this one may score."""
    return {
        key: "+" + value if key in ("prompt", "text") and isinstance(value, str) else value
        for key, value in row.items()
    }
