"""The matmul limit: a model's arithmetic at the best library's rate on this processor.

Only a process of `own_process` imports this.
"""

import json
import time
from pathlib import Path
from typing import Any

import torch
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
    """Forward and backward: 4 for each active frozen weight, 6 for each of LoRA's, and 12 for a key's channel."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim", hidden // heads)
    queries, keys = head * heads, head * config["num_key_value_heads"]
    inner, chosen = config.get("moe_intermediate_size", config["intermediate_size"]), config["num_experts_per_tok"]
    matrices = [(hidden, queries), (hidden, keys), (hidden, keys), (queries, hidden)]
    matrices += chosen * [(hidden, 2 * inner), (inner, hidden)]
    layer = sum(4 * ins * outs + 6 * workload.rank * (ins + outs) for ins, outs in matrices)
    layer += 4 * hidden * config.get("num_local_experts", config.get("num_experts"))
    layer += 12 * queries * (workload.length or 0) / 2
    return float(layer * config["num_hidden_layers"] + 4 * hidden * config["vocab_size"])


def measure(workload: Workload, folder: Path) -> dict[str, float]:
    """For a mixture of experts with every projection adapted. In float32, NumPy's OpenBLAS may beat PyTorch's MKL."""
    square = torch.randn(SIZE, SIZE).to(getattr(torch, workload.trainer.get("precision", "float32")))
    libraries = [square] if square.dtype != torch.float32 else [square, square.numpy()]
    rate = max(map(best_rate, libraries))
    operations = operations_per_token(workload, json.loads((folder / "config.json").read_text()))
    return {"tokens_per_s": rate / operations, "gflops": rate / 1e9}
