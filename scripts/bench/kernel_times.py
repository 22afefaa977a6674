"""Prints GPU time by op, for a training step of `dense` and of `dense-fp8`, and for a decoding step."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import decoding
from program import run, train
from workloads import GPU_WORKLOADS, TINY_PROMPT_TOKENS, model_folder, shrunk

STEPS = 3  # the program keeps the last step's times, and the earlier steps warm up


def table(title: str, profile: str) -> str:
    """Formats FINETUNE_PROFILE's lines, which come longest first."""
    ops = list(map(json.loads, profile.splitlines()))
    total, width = sum(op["ms"] for op in ops), max(len(op["op"]) for op in ops)
    lines = [f"{title}: {total:,.2f} ms", f"{'op':{width}}   calls         ms   share  us a call"]
    for op in ops:
        share, each = op["ms"] / total if total else 0, 1000 * op["ms"] / op["calls"]
        lines.append(f"{op['op']:{width}} {op['calls']:7,} {op['ms']:10,.3f} {share:7.1%} {each:10,.1f}")
    return "\n".join(lines) + "\n"


def show(title: str, start: Callable[..., object]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder) / "profile.jsonl"
        try:
            start(variables={"FINETUNE_PROFILE": str(profile)})
            if not profile.exists() or not profile.read_text():
                raise RuntimeError("the program wrote no profile. It does so only on a GPU; see `finetune doctor`.")
        except RuntimeError as error:
            print(f"{title}: failed: {error}\n", file=sys.stderr)
            return False
        print(table(title, profile.read_text()), flush=True)
        return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="rehearse on a tiny model, whose times mean nothing")
    parser.add_argument("--program", type=Path, required=True)
    parser.add_argument("--folder", type=Path, required=True, help="for the random model")
    arguments = parser.parse_args()

    def show_training(name: str, folder: Path) -> bool:
        workload = replace(shrunk(GPU_WORKLOADS[name]) if arguments.tiny else GPU_WORKLOADS[name], steps=STEPS)
        model = model_folder(workload.model, arguments.folder, with_weights=True)
        return show(f"{name}, a training step", partial(train, arguments.program, workload, model, folder))

    def show_decoding(rows: int, run_directory: Path) -> bool:
        prompts = decoding.make_prompts(rows, TINY_PROMPT_TOKENS if arguments.tiny else decoding.CACHED_TOKENS)
        command = [arguments.program, "predict", "--model_path", run_directory, "--nproc", 1]
        command += [f"--set=generation.max_new_tokens={1 + STEPS}", "--set=generation.do_sample=false"]
        command += [f"--prompt={prompt}" for prompt in prompts]
        return show(f"decoding, a step with a batch of {rows}", partial(run, *command))

    with tempfile.TemporaryDirectory() as dense, tempfile.TemporaryDirectory() as fp8:
        shown = [show_training("dense", Path(dense)), show_training("dense-fp8", Path(fp8))]
        shown += [show_decoding(rows, Path(dense) / "run") for rows in decoding.ROWS]
    return 0 if all(shown) else 1


if __name__ == "__main__":
    raise SystemExit(main())
