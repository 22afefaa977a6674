"""The benchmark's models, rows and settings. GPU workloads have random weights of a real model's shape."""

import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA |= {"max_position_embeddings": 32768, "rms_norm_eps": 1e-5}
SHAPES: dict[str, dict[str, Any]] = {
    "llama3-8b": LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256},
    "llama2-7b": LLAMA | {"intermediate_size": 11008, "num_key_value_heads": 32, "vocab_size": 32000},
}
EVERY_PROJECTION = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TEMPLATE_TOKENS = 37  # that an Alpaca template starts every row with


@dataclass(frozen=True)
class Workload:
    model: str
    rows: int  # in an update
    length: int | None  # all learned; without one, rows are like Code Alpaca's: 141 tokens on average
    updates: int
    batch: int  # the peer's rows at once
    rank: int = 16
    dropout: float = 0
    targets: list[str] = field(default_factory=lambda: EVERY_PROJECTION)
    quantised: bool = True
    trainer: dict[str, Any] = field(default_factory=dict)

    def under(self, **trainer: Any) -> "Workload":
        return replace(self, trainer=self.trainer | trainer)


DENSE = Workload("llama3-8b", rows=4, length=2048, updates=8, batch=4)
SHORT = Workload("llama2-7b", 128, None, 5, batch=8, rank=8, dropout=0.05, targets=["q_proj", "v_proj"])
CPU = Workload(SMOL, rows=4, length=128, updates=6, batch=4, rank=8, trainer={"use_gpu": False})
GPU_WORKLOADS = {
    "dense": DENSE,
    "dense-fp8": DENSE.under(precision="fp8"),
    "dense-10GiB": DENSE.under(memory_limit="10GiB"),
    "dense-8GiB": DENSE.under(memory_limit="8GiB"),
    "short": SHORT,
    "short-t4": SHORT.under(precision="float16", portable_attention=True, memory_limit="14GiB"),
    "long": Workload("llama3-8b", rows=1, length=32768, updates=4, batch=1).under(memory_limit="12GiB"),
}
CPU_WORKLOADS = {
    "cpu-dense": CPU,
    "cpu-300MiB": CPU.under(memory_limit="300MiB"),
    "cpu-float32": replace(CPU, quantised=False),
    "cpu-short": replace(CPU, rows=8, batch=8, length=None, updates=4, dropout=0.05),
}


def make_rows(workload: Workload) -> list[dict[str, list[int]]]:
    chance = random.Random(0)

    def tokens(count: float) -> list[int]:
        return chance.choices(range(3, 32000), k=int(count))

    template, rows = tokens(TEMPLATE_TOKENS), []
    for _ in range(workload.rows * workload.updates):
        prompt = [] if workload.length else template + tokens(8 + chance.gammavariate(3, 10))
        answer = tokens(workload.length or 3 + chance.gammavariate(1.3, 49))
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return rows


def model_folder(name: str, cache: Path, with_weights: bool) -> Path:
    if name not in SHAPES:
        return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"]))
    folder = cache / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[name]))
    if with_weights and not (folder / "model.safetensors.index.json").exists():
        write_random_weights(SHAPES[name], folder)
    return folder


def write_random_weights(shape: dict[str, Any], folder: Path) -> None:
    hidden, inner, vocabulary = shape["hidden_size"], shape["intermediate_size"], shape["vocab_size"]
    keys = hidden // shape["num_attention_heads"] * shape["num_key_value_heads"]
    layer = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden], "mlp.down_proj": [hidden, inner]}
    layer |= {f"self_attn.{name}_proj": [hidden if name in "qo" else keys, hidden] for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": [inner, hidden] for name in ("gate", "up")}
    shards = [{"model.embed_tokens": [vocabulary, hidden], "lm_head": [vocabulary, hidden], "model.norm": [hidden]}]
    for index in range(shape["num_hidden_layers"]):
        shards.append({f"model.layers.{index}.{name}": size for name, size in layer.items()})

    def draw(size: list[int]) -> torch.Tensor:
        values = torch.empty(size, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
        return values.normal_(mean=len(size) == 1, std=0.02).cpu()

    torch.manual_seed(0)
    places: dict[str, str] = {}
    for index, shard in enumerate(shards):
        file = f"model-{index:05}.safetensors"
        save_file({f"{name}.weight": draw(size) for name, size in shard.items()}, folder / file, {"format": "pt"})
        places |= {f"{name}.weight": file for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
