"""Counts a GPU's work (launches, host waits and bytes) on the simulated GPU, which cannot measure times."""

import json
import os
import statistics
import subprocess
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from simulator import Simulator, write_hollow_model
from workloads import DENSE, GPU_WORKLOADS, LARGE, SHAPES, Workload, write_config

Figures = dict[str, Any]


class Counts:
    """Runs workloads at their real sizes, and writes their files to `folder`."""

    def __init__(self, program: Path, folder: Path) -> None:
        self.program, self.folder = program, folder

    def run(self, card: str, *arguments: Any) -> tuple[Simulator, str]:
        simulator = Simulator(self.program, Path(mkdtemp(dir=self.folder)), card, computes=False)
        command = list(map(str, [self.program, *arguments]))
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | simulator.variables())
        if result.returncode != 0 or simulator.violations():
            raise RuntimeError("\n".join([result.stderr, *simulator.violations()]))
        return simulator, result.stdout

    def train(self, workload: Workload, card: str, *flags: str) -> tuple[Simulator, Figures]:
        folder = Path(mkdtemp(dir=self.folder))
        config = write_config(workload, write_hollow_model(SHAPES[workload.model], folder / "model"), folder)
        simulator, summary = self.run(card, "--config", config, "--run_directory", folder / "run", "--json", *flags)
        for checkpoint in folder.glob("run/model/training_checkpoints/*"):
            checkpoint.unlink()
        return simulator, json.loads(summary)

    def training_step(self, workload: Workload, card: str = "h100") -> Figures:
        """The median counts of a training step, leaving out the first step."""
        simulator, summary = self.train(workload, card)
        names = ["launches", "host_waits", "heuristic_queries", "bytes_to_host", "bytes_to_device", "matrix_bytes"]
        figures = {name: statistics.median_low(step[name] for step in simulator.steps()) for name in names}
        peaks = {
            "peak_gib": simulator.totals()["peak_bytes"] / 2**30,
            "planned_gib": summary["plan"]["peak_memory_gib"],
        }
        return {"card": card} | figures | peaks

    def dropout(self) -> Figures:
        """The bytes that dropout adds to a layer, compared with writing and reading a masked copy twice per module."""
        shape = SHAPES[DENSE.model]
        fixed = replace(DENSE, steps=2).under(recompute="partial")
        without, dropped = (self.training_step(replace(fixed, dropout=rate))["matrix_bytes"] for rate in (0, 0.05))
        copies = 4 * 2 * DENSE.rows * 2048 * (6 * shape["hidden_size"] + shape["intermediate_size"])
        added = (dropped - without) / shape["num_hidden_layers"]
        return {"added_mib": added / 2**20, "copies_mib": copies / 2**20, "share": added / copies}

    def fp8(self) -> Figures:
        """Launches per step under the same memory plan, with and without cuBLASLt's row scales."""
        workload = replace(DENSE, steps=2).under(precision="fp8", memory_limit="20GiB")
        return {f"{card}_launches": self.training_step(workload, card)["launches"] for card in ("h100", "l4")}

    def grpo(self) -> Figures:
        """Eight answers to a prompt, in 16 GiB less the CUDA context. A counting-only card never samples EOS."""
        trainer = {"type": "grpo", "grpo_num_generations": 8, "rewards": [{"type": "json"}], "memory_limit": "14.5GiB"}
        workload = replace(DENSE, rows=1, length=1, prefix=256, steps=1).under(**trainer)
        simulator, summary = self.train(workload, "t4", "--set=generation.max_new_tokens=2048")
        plan = {
            "planned_gib": summary["plan"]["peak_memory_gib"],
            "kv_cache_tokens": summary["plan"]["kv_cache_tokens"],
        }
        return {"tokens": summary["tokens"], "peak_gib": simulator.totals()["peak_bytes"] / 2**30} | plan

    def decode(self) -> Figures:
        """The counts per decoding step, by batch size: the difference between a shorter and a longer answer."""
        summary = self.train(replace(DENSE, rows=1, length=16, steps=1), "h100")[1]

        def step(rows: int) -> Figures:
            command = ["predict", "--model_path", summary["run_directory"], *["--prompt=ab"] * rows]
            short, long = (self.run("h100", *command, f"--set=generation.max_new_tokens={n}")[0] for n in (4, 14))
            added = long.totals() - short.totals()
            return {name: added[name] / 10 for name in ("launches", "graph_launches", "host_waits", "matrix_bytes")}

        return {f"rows_{rows}": step(rows) for rows in (1, 32)}


def quickstart(counts: Counts, card: str, precision: str) -> Figures:
    """The quickstart's first steps, computed by the kernels' host build and by the CPU path."""
    config = Path(__file__).parents[2] / "configs/quickstart.yaml"
    few = ["preprocessing.sample_size=25", "trainer.sample_answers=0", "trainer.checkpoints_per_epoch=1"]
    few.append(f"trainer.precision={precision}")
    command = [str(counts.program), "--config", str(config), *(word for change in few for word in ("--set", change))]

    def losses(device: str, variables: dict[str, str]) -> list[float]:
        run = counts.folder / device
        arguments = [*command, "--device", device, "--run_directory", str(run)]
        result = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | variables)
        if result.returncode != 0:
            raise RuntimeError(result.stderr)
        events = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return [event["loss"] for event in events if event["event"] in ("update", "evaluation")]

    simulator = Simulator(counts.program, counts.folder / "card", card, self_check=True)
    on_card, on_cpu = losses("cuda", simulator.variables()), losses("cpu", {})
    difference = max(abs(ours / theirs - 1) for ours, theirs in zip(on_card, on_cpu, strict=True))
    return {
        "losses": on_card,
        "on_cpu": on_cpu,
        "largest_difference": f"{difference:.1e}",
        "fused_launches": simulator.steps()[-1]["fused_launches"],
        "violations": simulator.violations(),
    }


def of_workload(name: str, card: str = "h100") -> Callable[[Counts], Figures]:
    return lambda counts: counts.training_step(GPU_WORKLOADS[name], card)


SIMULATED: dict[str, Callable[[Counts], Figures]] = {
    "simulated-dense": of_workload("dense"),
    "simulated-dense-fp8": of_workload("dense-fp8"),
    "simulated-short": of_workload("short"),
    "simulated-long": of_workload("long"),
    "simulated-prefixed": of_workload("prefixed", "l4"),
    "simulated-documents": of_workload("documents"),
    "simulated-gemma2": of_workload("gemma2"),
    "simulated-experts": of_workload("experts"),
    "simulated-experts-24GB": of_workload("experts-24GB", "l4"),
    "simulated-hybrid": of_workload("hybrid"),
    "simulated-hybrid-l4": of_workload("hybrid", "l4"),
    "simulated-hybrid-t4": of_workload("hybrid", "t4"),
    "simulated-dense-4GiB": of_workload("dense-4GiB", "l4"),
    "simulated-70b": lambda counts: counts.training_step(LARGE, "l4"),
    "simulated-dropout": Counts.dropout,
    "simulated-fp8": Counts.fp8,
    "simulated-decode": Counts.decode,
    "simulated-grpo": Counts.grpo,
}
# These workloads compute real results and take minutes each, so they run only when named.
COMPUTED: dict[str, Callable[[Counts], Figures]] = {
    "simulated-quickstart-float32": partial(quickstart, card="h100", precision="float32"),
    "simulated-quickstart-bfloat16": partial(quickstart, card="h100", precision="bfloat16"),
    "simulated-quickstart-l4": partial(quickstart, card="l4", precision="bfloat16"),
    "simulated-quickstart-t4": partial(quickstart, card="t4", precision="float16"),
}
