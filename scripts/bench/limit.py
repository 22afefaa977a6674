"""The matmul limit: a model's arithmetic at the best library's rate on this processor.

Only a process of `own_process` imports this.
"""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from simulator import mixing_shapes
from workloads import Workload

SIZE = 2048
SECONDS = 2


def best_rate(multiply: Callable[[], Any]) -> float:
    """In operations a second, over the fastest of many products."""
    times: list[float] = []
    while sum(times) < SECONDS:
        started = time.perf_counter()
        multiply()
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


def measure(workload: Workload, folder: Path) -> dict[str, Any]:
    """For a model with every projection adapted. Which library is fastest in float32 depends on the processor."""
    square = torch.randn(SIZE, SIZE).to(getattr(torch, workload.trainer.get("precision", "float32")))
    libraries = {"PyTorch": partial(torch.mm, square, square, out=torch.empty_like(square))}
    if square.dtype == torch.float32:
        libraries["oneDNN"] = partial(torch.nn.functional.linear, square.to_mkldnn(), square.to_mkldnn())
        libraries["OpenBLAS"] = partial(np.matmul, square.numpy(), square.numpy().copy(), square.numpy().copy())
    rate, library = max((best_rate(multiply), name) for name, multiply in libraries.items())
    operations = operations_per_token(workload, json.loads((folder / "config.json").read_text()))
    return {"tokens_per_s": rate / operations, "gflops": rate / 1e9, "library": library}
