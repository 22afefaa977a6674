"""Prints one line of JSON for each workload. A rate is the median over whole steps, after the first.

The last loss and gradient norm are printed too, so that a fast run that learns nothing shows.
Workloads named simulated-* need no GPU, and give counts in place of times.
"""

import argparse
import json
import logging
import math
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
import decoding
import objectives
import own_process
import pictures
import processor
import serving
from counts import COMPUTED, SIMULATED, Counts, Figures
from generation import Generation
from peers import estimate_unsloth, peers_of, time_peer
from program import read_steps, run, train
from schemas import Schemas
from simulator import library_beside
from workloads import (
    CPU_WORKLOADS,
    DENSE,
    GPU_WORKLOADS,
    GRANITE,
    SMOL,
    TINY_PROMPT_TOKENS,
    Workload,
    model_folder,
    shrunk,
    write_config,
)

DECODE, GENERATE, GRPO, SERVE, VISION = "decode", "cpu-generate", "cpu-grpo", "serve", "cpu-vision"
LEAST_STREAMED_RATIO = 0.85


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
    with tempfile.TemporaryDirectory() as folder, busy_processes(processor.count_cores() if workload.busy else 0):
        summary, log = train(program, workload, model, Path(folder))
        steps = read_steps(Path(folder) / "run")
    return {
        "tokens_per_s": statistics.median(step["tokens_per_s"] for step in steps[1:]),
        "peak_gib": summary["peak_memory_gib"],
        "planned_gib": summary["plan"]["peak_memory_gib"],
        "recompute": summary["plan"]["stages"][0]["recompute"],
        "computed_share": summary["computed_tokens"] / summary["tokens"],
        "ready_s": float(re.findall(r"ready to train after (\S+) s", log)[0]),
        "first_loss": steps[0]["loss"],
        "loss": steps[-1]["loss"],
        "grad_norm": steps[-1]["grad_norm"],
    }


def attempt(time: Callable[[], Figures]) -> Figures:
    try:
        return time()
    except RuntimeError as error:
        return {"error": str(error)}


def has_error(figures: Figures) -> bool:
    return "error" in figures or any(isinstance(each, dict) and "error" in each for each in figures.values())


def alternate(
    ours: Callable[[], Figures], others: dict[str, Callable[[], Figures]], rounds: int, rate: str = "tokens_per_s"
) -> Figures:
    """Each one's median run. A machine's speed drifts, so each ratio of our rate to another is taken within a round.

    Another's failure is its figure, and does not cost ours.
    """
    runs = [{"ours": ours()} | {name: attempt(time) for name, time in others.items()} for _ in range(rounds)]

    def median_run(name: str) -> Figures:
        return sorted((each[name] for each in runs), key=lambda figures: figures[rate])[rounds // 2]

    def compared(name: str) -> Figures:
        if failed := [each[name] for each in runs if "error" in each[name]]:
            return failed[0]
        return median_run(name) | {"ratios": [each["ours"][rate] / each[name][rate] for each in runs]}

    return median_run("ours") | {name: compared(name) for name in others}


def prepare(workload: Workload, arguments: argparse.Namespace) -> tuple[Workload, Path]:
    """Returns the workload at the requested size, and its model's folder."""
    workload = shrunk(workload) if arguments.tiny else workload
    if workload.model == GRANITE and not processor.has("avx512_bf16"):
        workload = workload.under(precision="float32")
    return workload, model_folder(workload.model, arguments.folder, with_weights=not arguments.plan)


def measure(workload: Workload, arguments: argparse.Namespace) -> Figures:
    is_dense = workload == DENSE
    workload, model = prepare(workload, arguments)
    if arguments.plan:
        with tempfile.TemporaryDirectory() as folder:
            config = write_config(workload.under(**{"memory_limit": "78GiB"} | workload.trainer), model, Path(folder))
            return dict(json.loads(run(arguments.program, "validate", "--plan", "--config", config, "--json")[0]))
    ours = partial(time_ours, arguments.program, model=model)
    others: dict[str, Callable[[], Figures]] = {}
    if workload.questions:
        others["unshared"] = partial(ours, workload.under(share_prefix=False))
    elif workload.busy:
        others["idle"] = partial(ours, replace(workload, busy=False))
    elif arguments.peer:
        others = peers_of(workload, model)
    figures = alternate(partial(ours, workload), others, arguments.rounds)
    if ratios := figures.get("matmul_limit", {}).get("ratios"):
        figures["share_of_limit"] = statistics.median(ratios)
    if is_dense and (unsloth := estimate_unsloth(figures)):
        figures["unsloth_estimate"] = unsloth | {"ratio": figures["tokens_per_s"] / unsloth["tokens_per_s"]}
    return figures


def measure_peer(name: str, arguments: argparse.Namespace) -> Figures:
    return time_peer(name, *prepare(DENSE, arguments))


def measure_decoding(arguments: argparse.Namespace) -> Figures:
    prompt_tokens = TINY_PROMPT_TOKENS if arguments.tiny else decoding.CACHED_TOKENS - decoding.STEPS // 2
    return decoding.time_decoding(arguments.program, *prepare(DENSE, arguments), prompt_tokens)


def measure_streaming(arguments: argparse.Namespace) -> Figures:
    """`dense` with every layer streamed, against `dense` itself, both at 8,192 tokens a micro-batch."""
    workload, model = prepare(DENSE.under(pass_tokens=8192), arguments)
    streamed, resident = (
        partial(time_ours, arguments.program, workload.under(offload_base=streams), model) for streams in (True, False)
    )
    figures = alternate(streamed, {"resident": resident}, arguments.rounds)
    if has_error(figures):
        return figures
    ratio = statistics.median(figures["resident"]["ratios"])
    if not math.isclose(figures["loss"], figures["resident"]["loss"], rel_tol=1e-2):
        return figures | {"error": "streaming changed the loss"}
    if ratio < LEAST_STREAMED_RATIO and not arguments.tiny:
        return figures | {"error": f"streaming kept {ratio:.2f} of the rate, and should keep {LEAST_STREAMED_RATIO}"}
    return figures


def measure_generation(arguments: argparse.Namespace) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        generation = Generation(arguments.program, model_folder(SMOL, arguments.folder, True), Path(folder))
        others: dict[str, Callable[[], Figures]] = {"batch_of_8": partial(generation.time_ours, 8)}
        if arguments.peer:
            others["peer"] = partial(generation.time_llama_cpp, arguments.folder)
        return alternate(partial(generation.time_ours, 1), others, arguments.rounds)


def measure_pairs(workload: Workload, arguments: argparse.Namespace) -> Figures:
    workload, model = prepare(workload, arguments)
    peer = partial(own_process.call, "trl_peer:time_pairs", workload, model)
    others: dict[str, Callable[[], Figures]] = {
        "peer": partial(peer, True),
        "peer_without_checkpointing": partial(peer, False),
    }
    ours = partial(objectives.time_our_pairs, arguments.program, workload, model)
    return alternate(ours, others if arguments.peer else {}, arguments.rounds, "pairs_per_s")


def measure_grpo(arguments: argparse.Namespace) -> Figures:
    model = model_folder(SMOL, arguments.folder, True)
    others: dict[str, Callable[[], Figures]] = (
        {"peer": partial(own_process.call, "trl_peer:time_grpo", model)} if arguments.peer else {}
    )
    return alternate(
        partial(objectives.time_our_grpo, arguments.program, model), others, arguments.rounds, "samples_per_s"
    )


def measure_vision(arguments: argparse.Namespace) -> Figures:
    workload = pictures.VISION
    model = model_folder(workload.model, arguments.folder, True)
    with tempfile.TemporaryDirectory() as folder:
        task = workload, model, pictures.draw_rows(workload, Path(folder))
        others: dict[str, Callable[[], Figures]] = (
            {"peer": partial(own_process.call, "trl_peer:time_pictures", *task)} if arguments.peer else {}
        )
        return alternate(partial(pictures.time_ours, arguments.program, *task), others, arguments.rounds, "rows_per_s")


def measure_serving(arguments: argparse.Namespace) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        Generation(arguments.program, model_folder(SMOL, arguments.folder, True), Path(folder))
        return serving.soak(arguments.program, Path(folder) / "run", arguments.seconds)


def measure_schemas(arguments: argparse.Namespace) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        schemas = Schemas(arguments.program, model_folder(SMOL, arguments.folder, True), Path(folder))
        rates = alternate(partial(schemas.time, True), {"free": partial(schemas.time, False)}, arguments.rounds)
        return rates | schemas.count_valid()


OTHERS: dict[str, Callable[[argparse.Namespace], Figures]] = {
    "dense-peft": partial(measure_peer, "peft"),
    "dense-liger": partial(measure_peer, "liger"),
    DECODE: measure_decoding,
    "streaming": measure_streaming,
    GENERATE: measure_generation,
    GRPO: measure_grpo,
    VISION: measure_vision,
    SERVE: measure_serving,
    "schema": measure_schemas,
}
OTHERS |= {name: partial(measure_pairs, workload) for name, workload in objectives.PAIRS.items()}


def count(name: str, program: Path) -> dict[str, Any]:
    if not library_beside(program).exists():
        raise RuntimeError("the simulated GPU was not built. It needs the CUDA 13 toolkit; see docs/simulated-gpu.md.")
    with tempfile.TemporaryDirectory() as folder:
        return (SIMULATED | COMPUTED)[name](Counts(program, Path(folder)))


def default_names(arguments: argparse.Namespace) -> list[str]:
    import torch  # slow to import, and only needed here

    if arguments.simulate:
        return list(SIMULATED)
    if torch.cuda.is_available() or arguments.plan:
        return [*GPU_WORKLOADS, *([] if arguments.plan else [DECODE, "pairs", "streaming"])]
    return [
        *CPU_WORKLOADS,
        GENERATE,
        "cpu-pairs",
        GRPO,
        VISION,
        *(SIMULATED if library_beside(arguments.program).exists() else []),
    ]


def main() -> int:
    workloads = GPU_WORKLOADS | CPU_WORKLOADS
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*workloads, *OTHERS, *SIMULATED, *COMPUTED]
    parser.add_argument("names", nargs="*", help=f"of {', '.join(names)}; by default all that suit this machine")
    parser.add_argument("--peer", action="store_true", help="time PEFT, Liger, TRL or llama.cpp beside each")
    parser.add_argument("--rounds", type=int, default=1, help="how often each takes turns with what it is compared to")
    parser.add_argument("--avx2", action="store_true", help="keep us, the peers and the limit from using AVX-512")
    parser.add_argument("--seconds", type=float, default=300, help=f"how long `{SERVE}` keeps its clients busy")
    parser.add_argument("--plan", action="store_true", help="only print the memory plans, which needs no GPU")
    parser.add_argument("--simulate", action="store_true", help="only print the simulated GPU's counts")
    parser.add_argument("--tiny", action="store_true", help="rehearse on a tiny model, whose figures mean nothing")
    parser.add_argument("--verbose", action="store_true", help="show the program's log as it runs")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw speed against memory in")
    parser.add_argument("--program", type=Path, required=True)
    parser.add_argument("--folder", type=Path, required=True, help="for the random models, which take 110 GiB")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no such workload: {', '.join(unknown)}")
    if arguments.avx2:
        if not processor.has("avx2"):
            parser.error("--avx2 needs a processor that has AVX2")
        processor.force_avx2()
    if arguments.verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("finetune").setLevel(logging.INFO)
    failures, results = 0, {}
    for name in arguments.names or default_names(arguments):
        if name in OTHERS:
            figures = attempt(partial(OTHERS[name], arguments))
        elif name not in workloads:
            figures = attempt(partial(count, name, arguments.program))
        elif "error" not in (figures := attempt(partial(measure, workloads[name], arguments))):
            results[name] = figures
        if name.startswith("cpu-"):
            figures = {"processor": processor.describe()} | figures
        failures += has_error(figures)
        rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3))
        print(json.dumps({"workload": name} | rounded | ({"tiny": True} if arguments.tiny else {})), flush=True)
    if arguments.chart and results and not arguments.plan:
        arguments.chart.write_text(chart.draw(results))
    return min(failures, 1)


if __name__ == "__main__":
    raise SystemExit(main())
