"""The tiny models that GGUF can describe, and their losses in PEFT."""

import converter
import reference
import tiny
import tokenizer_samples
import torch

CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# GGUF has no key for these, so they are as in the published models.
AS_PUBLISHED = {
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3": {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "sliding_window_pattern": 6},
    "smollm3": {"no_rope_layer_interval": 4, "num_hidden_layers": 4},
    "gemma4-large": {"global_head_dim": 32},
}
NAMES = [name for name in reference.MODELS if not name.endswith(("-odd", "lfm2-biases", "unified"))]
EXPERTS = {"target_parameters": reference.STACKS}
PLAIN = {"quantization": None, "trainer.epochs": 1}


class Converted:
    """A model in Transformers' format, and in a float32 GGUF file. Its rows are whole blocks of 32 weights."""

    def __init__(self, folder, name, **changes):
        self.name, self.tokenizer = name, tokenizer_samples.family("smollm2")
        own, size = reference.MODELS[name][1], self.tokenizer.get_vocab_size() + 3
        sizes = {"intermediate_size": 64 if "num_experts_per_tok" in own else 96, "vocab_size": size}
        sizes |= {key: 32 for key in ("moe_intermediate_size", "shared_expert_intermediate_size") if key in own}
        sizes |= {"head_dim": 32} if own.get("head_dim") == 24 else {}
        sizes |= {"vocab_size_per_layer_input": size} if "vocab_size_per_layer_input" in own else {}
        self.folder = reference.write_family(folder / "original", name, **sizes | AS_PUBLISHED.get(name, {}) | changes)
        text = converter.bpe_keys(self.tokenizer, size, "smollm") | {"tokenizer.chat_template": CHAT_TEMPLATE}
        self.keys, self.tensors = converter.convert(reference.load_base(self.folder), text)
        self.path = converter.write(folder / f"{name}.gguf", self.keys, self.tensors)

    def changed(self, path, keys=None, tensors=None):
        return converter.write(path, self.keys | (keys or {}), self.tensors | (tensors or {}))

    def base(self, path):
        """In Transformers, with the values of that file."""
        return converter.load_dequantised(reference.load_base(self.folder), path)

    def adapted(self, path, folder):
        """With a random adapter on every linear module, and on the experts."""
        base = self.base(path)
        linear = [name for name, module in base.model.layers.named_modules() if isinstance(module, torch.nn.Linear)]
        targets = {"target_modules": sorted({name.split(".")[-1] for name in linear if "shared" not in name})}
        experts = any(name.endswith(reference.STACKS[0]) for name, _ in base.named_parameters())
        return reference.with_random_adapter(base, folder, **targets | (EXPERTS if experts else {}))


def assert_first_step_matches(train, model, base, adapter, **options):
    """One step on all the rows: its loss, and its gradient's norm."""
    rows = tiny.write_rows(adapter.with_name("rows.jsonl"), reference.ROWS)
    settings = {"base_model": base, "training_set": rows, "validation_set": None} | reference.pretrained(adapter)
    run = train(PLAIN | settings, **options)
    model.zero_grad()
    loss, _ = reference.loss_and_logits(model, reference.ROWS)
    loss.backward()
    norm = torch.cat([value.grad.flatten() for value in reference.trained(model).values()]).norm()
    tiny.assert_close(run.column("loss"), [loss.item()], 1e-5, "loss")
    tiny.assert_close(run.column("grad_norm"), [norm.item()], 1e-4, "grad_norm")
    return run
