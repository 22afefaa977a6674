"""The rows of the tiny text runs, and their models in Transformers."""

import json

import reference
import torch
import yaml
from tokenizers import Tokenizer

WORDS = ["the token", "a merge of tokens", "café 42", "def x_1 return", "日本語 is", "2024 in the", "it's a", "мир"]
ROWS = [{"prompt": word * (1 + index % 3), "answer": " " + word} for index, word in enumerate(WORDS * 2)]
HELD_OUT = ROWS[2:4]  # the validation rows that the runs are not trained on too
TEMPLATE = "in the {prompt} is"
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<|left|>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# With the parts that llama.cpp has no key for as they are in the published models.
GEMMA = reference.GEMMA | {"query_pre_attn_scalar": 24}
PUBLISHED = {
    "usual-gemma2": ("gemma2", reference.FAMILIES["gemma2"][1] | GEMMA),
    "usual-gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6}),
    "usual-smollm3": ("smollm3", {"num_hidden_layers": 4}),
}
TOKENIZERS = {
    "llama3-tied": "llama3",
    "linear-biases": "llama2",
    "whole-mistral": "llama2",
    "whole-qwen2": "qwen",
    "qwen3": "qwen",
}


def config_of(run):
    return yaml.safe_load((run.directory / "config.yaml").read_text())


def tokenizer_of(run):
    return Tokenizer.from_file(f"{config_of(run)['base_model']}/tokenizer.json")


def base_of(run, quantised=True):
    return reference.load_base(config_of(run)["base_model"], config_of(run).get("quantization") if quantised else None)


def tuned(run):
    return reference.with_saved_adapter(base_of(run), run.summary["adapter"])


def prompt_ids(run, row):
    return tokenizer_of(run).encode(TEMPLATE.format(**row)).ids


def logits(model, run):
    return model(input_ids=torch.tensor([prompt_ids(run, ROWS[1])])).logits.detach()


def generate(model, run, ids, max_new_tokens=16, **settings):
    """Decodes greedily, with no KV cache."""
    tokens = model.generate(
        input_ids=torch.tensor([ids]), max_new_tokens=max_new_tokens, do_sample=False, use_cache=False, **settings
    )
    return tokenizer_of(run).decode(tokens[0, len(ids) :].tolist())


def answers(model, run, rows=ROWS[:4], **settings):
    return [generate(model, run, prompt_ids(run, row), **settings) for row in rows]


def responses(result):
    lines = [json.loads(line) for line in result.stdout.split("\n")[:-1]]
    assert [line["row"] for line in lines] == list(range(len(lines)))
    return [line["response"] for line in lines]
