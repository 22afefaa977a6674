"""Prints one line of JSON for each workload. A rate is the median over whole updates, after the first.

The last loss and gradient norm are printed too, so that a fast run that learns nothing shows.
Workloads named simulated-* need no GPU, and give counts in place of times.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import chart
import objectives
import serving
import torch
from counts import COMPUTED, SIMULATED, Counts, Figures
from generation import Generation
from peer import time_peer
from simulator import library_beside
from workloads import CPU_WORKLOADS, GPU_WORKLOADS, SMOL, Workload, model_folder, write_config

GENERATE, GRPO, SERVE = "cpu-generate", "cpu-grpo", "serve"


def run(*command: Any) -> tuple[dict[str, Any], str]:
    result = subprocess.run([*map(str, command), "--json"], capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(result.stderr)
    return json.loads(result.stdout), result.stderr


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def time_ours(program: Path, workload: Workload, model: Path) -> Figures:
    with tempfile.TemporaryDirectory() as folder, busy_processes(len(os.sched_getaffinity(0)) if workload.busy else 0):
        directory, config = Path(folder) / "run", write_config(workload, model, Path(folder))
        summary, log = run(program, "--config", config, "--run_directory", directory, "--nproc", 1)
        events = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
    updates = [event for event in events if event["event"] == "update"]
    return {
        "tokens_per_s": statistics.median(update["tokens_per_s"] for update in updates[1:]),
        "peak_gib": summary["peak_memory_gib"],
        "planned_gib": summary["plan"]["peak_memory_gib"],
        "recompute": summary["plan"]["stages"][0]["recompute"],
        "computed_share": summary["computed_tokens"] / summary["tokens"],
        "ready_s": float(re.findall(r"ready to train after (\S+) s", log)[0]),
        "loss": updates[-1]["loss"],
        "grad_norm": updates[-1]["grad_norm"],
    }


def alternate(
    ours: Callable[[], Figures], others: dict[str, Callable[[], Figures]], rounds: int, rate: str = "tokens_per_s"
) -> Figures:
    """Each one's median run. A machine's speed drifts, so each ratio of our rate to another is taken within a round."""
    runs = [{name: time() for name, time in ({"ours": ours} | others).items()} for _ in range(rounds)]

    def median_run(name: str) -> Figures:
        return sorted((each[name] for each in runs), key=lambda figures: figures[rate])[rounds // 2]

    def ratios(name: str) -> list[float]:
        return [each["ours"][rate] / each[name][rate] for each in runs]

    return median_run("ours") | {name: median_run(name) | {"ratios": ratios(name)} for name in others}


def measure(workload: Workload, arguments: argparse.Namespace) -> Figures:
    model = model_folder(workload.model, arguments.folder, with_weights=not arguments.plan)
    if arguments.plan:
        with tempfile.TemporaryDirectory() as folder:
            config = write_config(workload.under(**{"memory_limit": "78GiB"} | workload.trainer), model, Path(folder))
            return run(arguments.program, "validate", "--plan", "--config", config)[0]
    ours = partial(time_ours, arguments.program, model=model)
    others: dict[str, Callable[[], Figures]] = {}
    if workload.questions:
        others["unshared"] = partial(ours, workload.under(share_prefix=False))
    elif workload.busy:
        others["idle"] = partial(ours, replace(workload, busy=False))
    elif arguments.peer:
        others["peer"] = partial(time_peer, workload, model)
    return alternate(partial(ours, workload), others, arguments.rounds)


def measure_generation(arguments: argparse.Namespace) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        generation = Generation(arguments.program, model_folder(SMOL, arguments.folder, True), Path(folder))
        others: dict[str, Callable[[], Figures]] = {"batch_of_8": partial(generation.time_ours, 8)}
        if arguments.peer:
            others["peer"] = generation.time_llama_cpp
        return alternate(partial(generation.time_ours, 1), others, arguments.rounds)


def measure_pairs(workload: Workload, arguments: argparse.Namespace) -> Figures:
    model = model_folder(workload.model, arguments.folder, True)
    peer = partial(objectives.time_trl_pairs, workload, model)
    others: dict[str, Callable[[], Figures]] = {
        "peer": partial(peer, True),
        "peer_without_checkpointing": partial(peer, False),
    }
    ours = partial(objectives.time_our_pairs, arguments.program, workload, model)
    return alternate(ours, others if arguments.peer else {}, arguments.rounds, "pairs_per_s")


def measure_grpo(arguments: argparse.Namespace) -> Figures:
    model = model_folder(SMOL, arguments.folder, True)
    others: dict[str, Callable[[], Figures]] = (
        {"peer": partial(objectives.time_trl_grpo, model)} if arguments.peer else {}
    )
    return alternate(
        partial(objectives.time_our_grpo, arguments.program, model), others, arguments.rounds, "samples_per_s"
    )


def measure_serving(arguments: argparse.Namespace) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        Generation(arguments.program, model_folder(SMOL, arguments.folder, True), Path(folder))
        return serving.soak(arguments.program, Path(folder) / "run", arguments.seconds)


OTHERS: dict[str, Callable[[argparse.Namespace], Figures]] = {
    GENERATE: measure_generation,
    GRPO: measure_grpo,
    SERVE: measure_serving,
}
OTHERS |= {name: partial(measure_pairs, workload) for name, workload in objectives.PAIRS.items()}


def count(name: str, program: Path) -> dict[str, Any]:
    if not library_beside(program).exists():
        raise RuntimeError("the simulated GPU was not built. It needs the CUDA 13 toolkit; see docs/simulated-gpu.md.")
    with tempfile.TemporaryDirectory() as folder:
        return (SIMULATED | COMPUTED)[name](Counts(program, Path(folder)))


def default_names(arguments: argparse.Namespace) -> list[str]:
    if arguments.simulate:
        return list(SIMULATED)
    if torch.cuda.is_available() or arguments.plan:
        return [*GPU_WORKLOADS, *([] if arguments.plan else ["pairs"])]
    return [
        *CPU_WORKLOADS,
        GENERATE,
        "cpu-pairs",
        GRPO,
        *(SIMULATED if library_beside(arguments.program).exists() else []),
    ]


def main() -> int:
    workloads = GPU_WORKLOADS | CPU_WORKLOADS
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*workloads, *OTHERS, *SIMULATED, *COMPUTED]
    parser.add_argument("names", nargs="*", help=f"of {', '.join(names)}; by default all that suit this machine")
    parser.add_argument("--peer", action="store_true", help="time Transformers with PEFT, TRL or llama.cpp beside each")
    parser.add_argument("--rounds", type=int, default=1, help="how often each takes turns with what it is compared to")
    parser.add_argument("--seconds", type=float, default=300, help=f"how long `{SERVE}` keeps its clients busy")
    parser.add_argument("--plan", action="store_true", help="only print the memory plans, which needs no GPU")
    parser.add_argument("--simulate", action="store_true", help="only print the simulated GPU's counts")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw speed against memory in")
    parser.add_argument("--program", type=Path, required=True)
    parser.add_argument("--folder", type=Path, required=True, help="for the random models, which take 33 GiB")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no such workload: {', '.join(unknown)}")
    failures, results = 0, {}
    for name in arguments.names or default_names(arguments):
        try:
            if name in OTHERS:
                figures = OTHERS[name](arguments)
            elif name not in workloads:
                figures = count(name, arguments.program)
            else:
                figures = results[name] = measure(workloads[name], arguments)
        except RuntimeError as error:
            figures, failures = {"error": str(error)}, failures + 1
        rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3))
        print(json.dumps({"workload": name} | rounded), flush=True)
    if arguments.chart and results and not arguments.plan:
        arguments.chart.write_text(chart.draw(results))
    return min(failures, 1)


if __name__ == "__main__":
    raise SystemExit(main())
