"""The matmul limit: a model's arithmetic at the best library's rate on this processor.

Only a process of `own_process` imports this.
"""

import json
import time
from pathlib import Path
from typing import Any

import torch
from simulator import mixing_shapes
from workloads import Workload

SIZE = 2048
SECONDS = 2


def best_rate(square: Any) -> float:
    """In operations a second, over the fastest of many products."""
    times: list[float] = []
    while sum(times) < SECONDS:
        started = time.perf_counter()
        _ = square @ square
        times.append(time.perf_counter() - started)
    return 2 * SIZE**3 / min(times)


def operations_per_token(workload: Workload, config: dict[str, Any]) -> float:
    """Forward and backward: 4 for each active frozen weight, 6 for each of LoRA's, 12 for a key's channel, and 18 for
    each value in the delta rule's state, which a token reads twice and writes once."""
    hidden, chosen = config["hidden_size"], config.get("num_experts_per_tok", 1)
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    total = 4.0 * hidden * config["vocab_size"]
    for index in range(config["num_hidden_layers"]):
        mixing = mixing_shapes(config, index)
        matrices = [shape for shape in mixing.values() if len(shape) == 2]
        matrices += chosen * [[2 * inner, hidden], [hidden, inner]]
        total += sum(4 * ins * outs + 6 * workload.rank * (ins + outs) for outs, ins in matrices)
        total += 4 * hidden * config.get("num_local_experts", config.get("num_experts", 0))
        if output := mixing.get("self_attn.o_proj.weight"):
            total += 12 * output[1] * (workload.length or 0) / 2
        else:
            total += 18 * config["linear_key_head_dim"] * mixing["linear_attn.out_proj.weight"][1]
    return float(total)


def measure(workload: Workload, folder: Path) -> dict[str, float]:
    """For a model with every projection adapted. In float32, NumPy's OpenBLAS may beat PyTorch's MKL."""
    square = torch.randn(SIZE, SIZE).to(getattr(torch, workload.trainer.get("precision", "float32")))
    libraries = [square] if square.dtype != torch.float32 else [square, square.numpy()]
    rate = max(map(best_rate, libraries))
    operations = operations_per_token(workload, json.loads((folder / "config.json").read_text()))
    return {"tokens_per_s": rate / operations, "gflops": rate / 1e9}
