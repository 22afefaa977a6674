"""Small models, rows and configs, made with NumPy alone."""

import copy
import json
import re

import numpy as np
from safetensors.numpy import load_file, save_file

VOCABULARY = 101
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_llama(folder, seed=0, **changes):
    config = LLAMA | changes
    random = np.random.default_rng(seed)
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (vocabulary, hidden)
    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    tensors = {
        f"{name}.weight": (len(shape) == 1) + random.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def make_rows(count, seed=0, prefix=6, shortest=5, longest=30):
    """A common prefix, a random prompt, and an answer in which each token follows from the one before."""
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        length = int(random.integers(shortest, longest + 1))
        prompt = [*(3 + i % 90 for i in range(prefix)), *random.integers(3, VOCABULARY, max(length // 3, 1)).tolist()]
        ids = list(prompt)
        while len(ids) < prefix + length:
            ids.append((ids[-1] * 7 + 3) % VOCABULARY)
        rows.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]})
    return rows


def make_tree_rows(seed=0, stretch=1):
    """24 rows. Each twelve have a system prompt and two documents; under each, in turn: two answers to one question,
    the first again, a conversation that goes on from it, the same with its history learned, and another question.
    `stretch` multiplies the lengths of the system prompts and the documents."""
    random = np.random.default_rng(seed)

    def tokens(count):
        return random.integers(3, VOCABULARY, count).tolist()

    rows = []
    for system in (tokens(7 * stretch), tokens(4 * stretch)):
        for document in (tokens(13 * stretch), tokens(9 * stretch)):
            start, answer, turn = system + document, tokens(4), tokens(6)
            asked = start + tokens(3)
            parts = [(asked, answer), (asked, tokens(1)), (asked, answer), (asked + answer, turn)]
            parts += [(start, asked[-3:] + answer + turn), (start + tokens(2), tokens(5))]
            rows += [{"input_ids": prompt + end, "labels": [-100] * len(prompt) + end} for prompt, end in parts]
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def base_config(model, training_set):
    return {
        "model_type": "llm",
        "base_model": str(model),
        "training_set": str(training_set),
        "input_features": [{"name": "prompt", "type": "text"}],
        "output_features": [{"name": "answer", "type": "text"}],
        "adapter": {"type": "lora", "r": 4, "alpha": 8, "dropout": 0.1, "target_modules": "all-linear"},
        "quantization": {"bits": 4},
        "trainer": {
            "type": "finetune",
            "precision": "float32",
            "learning_rate": 0.01,
            "epochs": 2,
            "effective_batch_size": 6,
            "early_stop": -1,
        },
    }


def changed(config, changes):
    """With dotted keys set, or removed by None."""
    config = copy.deepcopy(config)
    for key, value in changes.items():
        *path, last = key.split(".")
        section = config
        for part in path:
            section = section.setdefault(part, {})
        if value is None:
            section.pop(last, None)
        else:
            section[last] = copy.deepcopy(value)
    return config


def write_config(path, config):
    path.write_text(json.dumps(config, default=str))
    return path


class Run:
    """What a run left in its directory."""

    def __init__(self, directory, log=""):
        self.directory, self.log = directory, log
        self.adapter_file = directory / "model" / "model_weights" / "adapter_model.safetensors"

    @property
    def summary(self):
        return json.loads((self.directory / "summary.json").read_text())

    @property
    def adapter(self):
        return load_file(self.adapter_file)

    @property
    def checkpoints(self):
        return sorted((self.directory / "model" / "training_checkpoints").glob("*.safetensors"))

    def events(self, kind):
        lines = (self.directory / "metrics.jsonl").read_text().splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def column(self, key, kind="update"):
        return [event[key] for event in self.events(kind)]


def steps_logged(directory):
    metrics = directory / "metrics.jsonl"
    return metrics.read_text().count('"event":"update"') if metrics.exists() else 0


def assert_close(actual, expected, tolerance, name=""):
    """Relative to the largest expected value. NaN fails."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape and expected.size > 0, name
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    assert error <= tolerance, f"{name}: off by {error}"


def assert_same_training(run, reference, tolerance=1e-4):
    for key, kind in [("loss", "update"), ("grad_norm", "update"), ("loss", "evaluation")]:
        np.testing.assert_allclose(run.column(key, kind), reference.column(key, kind), tolerance, equal_nan=False)
    assert run.column("tokens") == reference.column("tokens")


def suggested_limit(refusal):
    return re.search(r"It would fit with a memory limit of (\d+) MiB", refusal)[1] + "MiB"


def assert_says(text, pattern):
    assert re.search(pattern, text), text
