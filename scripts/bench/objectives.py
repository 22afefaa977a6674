"""DPO and GRPO: their workloads, and our rates."""

import json
import random
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from program import read_steps, run
from workloads import CPU, DENSE, Workload, write_config

QUICKSTART_ROWS = Path(__file__).parents[2] / "configs" / "quickstart.jsonl"
# The prompt is two thirds of a row.
PAIRS = {
    "pairs": replace(DENSE, prefix=1365, length=683, steps=6),
    "cpu-pairs": replace(CPU, prefix=85, length=43, steps=4),
}
GRPO = replace(CPU, length=32, steps=4)  # rows: prompts per step; length: the most tokens in an answer
GENERATIONS = 8
TEMPLATE = "Write the request as JSON, with guests, day and time.\nRequest: {request}\nJSON:\n"


def make_pairs(workload: Workload) -> list[dict[str, list[int]]]:
    chance = random.Random(0)
    lengths = {"prompt_ids": workload.prefix, "chosen_ids": workload.length, "rejected_ids": workload.length}
    return [
        {key: chance.choices(range(3, 32000), k=length or 0) for key, length in lengths.items()}
        for _ in range(workload.rows * workload.steps)
    ]


def make_prompts() -> list[dict[str, str]]:
    lines = QUICKSTART_ROWS.read_text().splitlines()[: GRPO.rows * GRPO.steps]
    return [{"prompt": TEMPLATE.format(**json.loads(line))} for line in lines]


def time_ours(
    program: Path, workload: Workload, model: Path, rows: list[Any], settings: list[str]
) -> list[dict[str, Any]]:
    """The steps after the first, each with its seconds."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = write_config(workload, model, folder)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = ["--config", config, "--run_directory", folder / "run", "--nproc", 1]
        run(program, *flags, *(f"--set={each}" for each in settings))
        steps = read_steps(folder / "run")
    return [step | {"seconds": step["tokens"] / step["tokens_per_s"]} for step in steps[1:]]


def time_our_pairs(program: Path, workload: Workload, model: Path) -> dict[str, Any]:
    steps = time_ours(program, workload, model, make_pairs(workload), ["trainer.type=dpo"])
    return {
        "pairs_per_s": workload.rows / statistics.median(step["seconds"] for step in steps),
        "loss": steps[-1]["loss"],
    }


def time_our_grpo(program: Path, model: Path) -> dict[str, Any]:
    settings = [
        "trainer.type=grpo",
        f"trainer.grpo_num_generations={GENERATIONS}",
        f"generation.max_new_tokens={GRPO.length}",
    ]
    steps = time_ours(
        program, GRPO, model, make_prompts(), [*settings, "trainer.rewards=[{type: regex, pattern: guests}]"]
    )
    seconds = statistics.median(step["seconds"] for step in steps)
    return {
        "samples_per_s": GRPO.rows * GENERATIONS / seconds,
        "response_tokens": statistics.mean(step["response_tokens"] for step in steps),
    }
