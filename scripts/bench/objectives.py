"""DPO and GRPO beside TRL's trainers, which keep their defaults but for the precision and the batch."""

import json
import random
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from peer import load_base, lora_for
from transformers import AutoTokenizer, TrainerCallback
from workloads import CPU, DENSE, SMOL, Workload, write_config

QUICKSTART_ROWS = Path(__file__).parents[2] / "configs" / "quickstart.jsonl"
# The prompt is two thirds of a row.
PAIRS = {
    "pairs": replace(DENSE, prefix=1365, length=683, updates=6),
    "cpu-pairs": replace(CPU, prefix=85, length=43, updates=4),
}
GRPO = replace(CPU, length=32, updates=4)  # prompts in an update, and the most tokens in an answer
GENERATIONS = 8
TEMPLATE = "Write the request as JSON, with guests, day and time.\nRequest: {request}\nJSON:\n"


def make_pairs(workload: Workload) -> list[dict[str, list[int]]]:
    chance = random.Random(0)
    lengths = {"prompt_ids": workload.prefix, "chosen_ids": workload.length, "rejected_ids": workload.length}
    return [
        {key: chance.choices(range(3, 32000), k=length or 0) for key, length in lengths.items()}
        for _ in range(workload.rows * workload.updates)
    ]


def make_prompts() -> list[dict[str, str]]:
    lines = QUICKSTART_ROWS.read_text().splitlines()[: GRPO.rows * GRPO.updates]
    return [{"prompt": TEMPLATE.format(**json.loads(line))} for line in lines]


def time_ours(
    program: Path, workload: Workload, model: Path, rows: list[Any], settings: list[str]
) -> list[dict[str, Any]]:
    """The updates after the first, each with its seconds."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = write_config(workload, model, folder)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = [
            "--config",
            config,
            "--run_directory",
            folder / "run",
            "--nproc",
            1,
            *(f"--set={each}" for each in settings),
        ]
        result = subprocess.run([program, *map(str, flags)], capture_output=True, text=True)
        if result.returncode != 0:
            raise RuntimeError(result.stderr)
        events = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    return [
        event | {"seconds": event["tokens"] / event["tokens_per_s"]} for event in events if event["event"] == "update"
    ][1:]


def time_trl(trainer: Any) -> float:
    """The median seconds of an update after the first."""
    ends: list[float] = []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *args: Any, **options: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    trainer.callback_handler.callbacks = [
        each for each in trainer.callback_handler.callbacks if "Print" not in type(each).__name__
    ]
    trainer.add_callback(Clock())
    trainer.train()
    return statistics.median(after - before for before, after in pairwise(ends))


def trl_settings(workload: Workload, folder: str) -> dict[str, Any]:
    gpu = workload.trainer.get("use_gpu", True)
    settings = {
        "output_dir": folder,
        "use_cpu": not gpu,
        "bf16": gpu,
        "max_steps": workload.updates,
        "learning_rate": 1e-4,
    }
    return settings | {"save_strategy": "no", "report_to": [], "disable_tqdm": True}


def time_our_pairs(program: Path, workload: Workload, model: Path) -> dict[str, Any]:
    updates = time_ours(program, workload, model, make_pairs(workload), ["trainer.type=dpo"])
    return {
        "pairs_per_s": workload.rows / statistics.median(update["seconds"] for update in updates),
        "loss": updates[-1]["loss"],
    }


def time_trl_pairs(workload: Workload, model: Path, checkpointing: bool) -> dict[str, Any]:
    import trl
    from datasets import Dataset

    class Trainer(trl.DPOTrainer):  # type: ignore[misc]
        def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
            return dataset  # which is tokenised already

    with tempfile.TemporaryDirectory() as folder:
        settings = trl_settings(workload, folder) | {"gradient_checkpointing": checkpointing, "max_length": None}
        trainer = Trainer(
            load_base(workload, model),
            args=trl.DPOConfig(per_device_train_batch_size=workload.rows, **settings),
            train_dataset=Dataset.from_list(make_pairs(workload)),
            processing_class=AutoTokenizer.from_pretrained(SMOL),
            peft_config=lora_for(workload),
        )
        return {"pairs_per_s": workload.rows / time_trl(trainer)}


def time_our_grpo(program: Path, model: Path) -> dict[str, Any]:
    settings = [
        "trainer.type=grpo",
        f"trainer.grpo_num_generations={GENERATIONS}",
        f"generation.max_new_tokens={GRPO.length}",
    ]
    updates = time_ours(
        program, GRPO, model, make_prompts(), [*settings, "trainer.rewards=[{type: regex, pattern: guests}]"]
    )
    seconds = statistics.median(update["seconds"] for update in updates)
    return {
        "samples_per_s": GRPO.rows * GENERATIONS / seconds,
        "response_tokens": statistics.mean(update["response_tokens"] for update in updates),
    }


def time_trl_grpo(model: Path) -> dict[str, Any]:
    import trl
    from datasets import Dataset

    lengths: list[int] = []

    def reward(completions: list[str], completion_ids: list[list[int]], **others: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [float("guests" in completion) for completion in completions]

    with tempfile.TemporaryDirectory() as folder:
        sampling = {"num_generations": GENERATIONS, "max_completion_length": GRPO.length, "beta": 0.04}
        trainer = trl.GRPOTrainer(
            load_base(GRPO, model),
            reward,
            trl.GRPOConfig(
                per_device_train_batch_size=GRPO.rows * GENERATIONS, **sampling | trl_settings(GRPO, folder)
            ),
            Dataset.from_list(make_prompts()),
            processing_class=AutoTokenizer.from_pretrained(SMOL, padding_side="left"),
            peft_config=lora_for(GRPO),
        )
        return {
            "samples_per_s": GRPO.rows * GENERATIONS / time_trl(trainer),
            "response_tokens": statistics.mean(lengths),
        }
