"""Runs the CUDA build on the simulated GPU of tests/simulated_gpu, and reads the simulator's counts."""

import json
import math
import struct
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models


def library_beside(program: Path) -> Path:
    return program.parent.parent / "tests/simulated_gpu/libcuda.so.1"


@dataclass
class Simulator:
    """One run's card. docs/simulated-gpu.md explains the settings."""

    program: Path
    folder: Path
    card: str = "h100"
    cards: int = 1
    computes: bool = True
    self_check: bool = False
    late: str = "side"
    faults: str = ""
    host_gib: float = 256  # without computing, pinned memory is never touched

    def variables(self) -> dict[str, str]:
        library = library_beside(self.program)
        self.folder.mkdir(parents=True, exist_ok=True)
        return {
            "LD_PRELOAD": str(library),
            "LD_LIBRARY_PATH": str(library.parent),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(self.cards))),
            "SIMULATED_GPU": self.card,
            "SIMULATED_GPU_FOLDER": str(self.folder),
            "SIMULATED_GPU_COMPUTES": str(int(self.computes)),
            "SIMULATED_GPU_LATE": self.late,
            "SIMULATED_GPU_FAULTS": self.faults,
            "SIMULATED_GPU_HOST_MIB": str(int(1024 * self.host_gib)),
            "FINETUNE_SKIP_SELF_CHECK": str(int(not self.self_check)),
        }

    def events(self, kind: str) -> list[dict[str, Any]]:
        log = self.folder / "log.jsonl"
        events = map(json.loads, log.read_text().splitlines() if log.exists() else [])
        return [event for event in events if event.pop("event") == kind]

    def violations(self) -> list[str]:
        """Calls that a real library would have refused."""
        return [event["what"] for event in self.events("violation")]

    def totals(self) -> Counter[str]:
        """The counts of the process that ended last."""
        return Counter(self.events("exit")[-1])

    def steps(self) -> list[Counter[str]]:
        """What each step after the first added, for a run of one rank."""
        return [Counter(after) - Counter(before) for before, after in pairwise(self.events("update"))]


def mixing_shapes(config: dict[str, Any], index: int) -> dict[str, list[int]]:
    """A layer's attention. Three in four of Qwen3.5's layers have the delta rule instead."""
    hidden, is_hybrid = config["hidden_size"], "linear_num_key_heads" in config
    if is_hybrid and (index + 1) % 4 != 0:
        heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        convolved = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
        outputs = {"qkv": convolved, "z": heads * size, "b": heads, "a": heads}
        shapes = {f"in_proj_{name}.weight": [count, hidden] for name, count in outputs.items()}
        shapes |= {"out_proj.weight": [hidden, heads * size], "norm.weight": [size]}
        shapes |= {"conv1d.weight": [convolved, 1, 4], "A_log": [heads], "dt_bias": [heads]}
        return {f"linear_attn.{name}": shape for name, shape in shapes.items()}
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"q_proj": [queries * (1 + is_hybrid), hidden], "k_proj": [keys, hidden], "v_proj": [keys, hidden]}
    shapes |= {"o_proj": [hidden, queries]}
    if config["model_type"].startswith("qwen3"):
        shapes |= {"q_norm": [head], "k_norm": [head]}
    return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}


def tensor_shapes(config: dict[str, Any]) -> list[dict[str, list[int]]]:
    """For the benchmark's families: the tensors outside the layers, and then each layer's."""
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    norms = ["input", "post_attention"] + ["pre_feedforward", "post_feedforward"] * (config["model_type"] == "gemma2")
    rest = {f"{name}_layernorm.weight": [hidden] for name in norms}
    mlps = ["mlp"]
    if experts := config.get("num_experts"):
        mlps, inner = [f"mlp.experts.{index}" for index in range(experts)], config["moe_intermediate_size"]
        rest["mlp.gate.weight"] = [experts, hidden]
    for mlp in mlps:
        rest |= {f"{mlp}.{name}_proj.weight": [inner, hidden] for name in ("gate", "up")}
        rest[f"{mlp}.down_proj.weight"] = [hidden, inner]
    tables = ["model.embed_tokens"] + ["lm_head"] * (not config.get("tie_word_embeddings"))
    groups = [{f"{name}.weight": [vocabulary, hidden] for name in tables} | {"model.norm.weight": [hidden]}]
    for index in range(config["num_hidden_layers"]):
        groups.append(
            {f"model.layers.{index}.{name}": size for name, size in (mixing_shapes(config, index) | rest).items()}
        )
    return groups


def write_hollow_model(config: dict[str, Any], folder: Path) -> Path:
    """For a card that only counts: the weights are a sparse file, which takes no disk."""
    header: dict[str, Any] = {}
    end = 0
    for group in tensor_shapes(config):
        for name, shape in group.items():
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 2}))
    Tokenizer(models.BPE({"a": 0, "b": 1, "</s>": 2}, [])).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    return folder
