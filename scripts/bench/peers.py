"""Which peers a workload is timed beside, and what they imply for Unsloth."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import own_process
from counts import Figures
from workloads import Workload

# Unsloth's rate on `dense` over each peer's, all without checkpointing. Measured on an H100 80GB with torch 2.11.0,
# Unsloth 2026.8.19, Liger 0.8.2 and PEFT 0.21. Unsloth itself needs an older Transformers than the other peers.
UNSLOTH_OVER = {"liger": 1.09, "peft": 1.36}


def time_peer(name: str, workload: Workload, model: Path) -> Figures:
    """The peer uses gradient checkpointing if the workload has a memory limit, or would not otherwise fit."""
    time = partial(own_process.call, "peft_peer:time_steps", workload, model, name == "liger")
    if "memory_limit" not in workload.trainer:
        try:
            return time(False)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
    return time(True)


def peers_of(workload: Workload, model: Path) -> dict[str, Callable[[], Figures]]:
    names = ["peft", "liger"] if workload.on_gpu else ["peft"]
    peers: dict[str, Callable[[], Figures]] = {name: partial(time_peer, name, workload, model) for name in names}
    if not workload.on_gpu and workload.length:
        peers["matmul_limit"] = partial(own_process.call, "limit:measure", workload, model)
    return peers


def estimate_unsloth(dense: dict[str, Figures]) -> Figures | None:
    """Estimates Unsloth's rate from the peers' figures for `dense`, given by name."""
    for name, factor in UNSLOTH_OVER.items():
        if "tokens_per_s" in (peer := dense.get(name, {})) and not peer["recompute"]:
            return {"tokens_per_s": factor * peer["tokens_per_s"], "basis": f"{factor} times {name}'s rate"}
    return None
