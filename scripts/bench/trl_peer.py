"""DPO, GRPO and pictures by TRL's trainers, which keep their defaults but for the precision and the batch.

Only a process of `own_process` imports this.
"""

import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset, Image, List
from objectives import GENERATIONS, GRPO, make_pairs, make_prompts
from peft_peer import load_base, lora_for
from pictures import EPOCHS, PROCESSOR
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor, TrainerCallback
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from workloads import SMOL, Workload


def time_trainer(trainer: Any) -> float:
    """The median seconds of a step after the first."""
    ends: list[float] = []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *args: Any, **options: Any) -> None:
            if not trainer.args.use_cpu:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    trainer.callback_handler.callbacks = [
        each for each in trainer.callback_handler.callbacks if "Print" not in type(each).__name__
    ]
    trainer.add_callback(Clock())
    trainer.train()
    return statistics.median(after - before for before, after in pairwise(ends))


def trl_settings(workload: Workload, folder: str) -> dict[str, Any]:
    settings = {
        "output_dir": folder,
        "use_cpu": not workload.on_gpu,
        "bf16": workload.on_gpu,
        "max_steps": workload.steps,
        "learning_rate": 1e-4,
    }
    return settings | {"save_strategy": "no", "report_to": [], "disable_tqdm": True}


def time_pairs(workload: Workload, model: Path, checkpointing: bool) -> dict[str, Any]:
    class Trainer(trl.DPOTrainer):  # type: ignore[misc]
        def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
            return dataset  # already tokenised

    with tempfile.TemporaryDirectory() as folder:
        settings = trl_settings(workload, folder) | {"gradient_checkpointing": checkpointing, "max_length": None}
        trainer = Trainer(
            load_base(workload, model),
            args=trl.DPOConfig(per_device_train_batch_size=workload.rows, **settings),
            train_dataset=Dataset.from_list(make_pairs(workload)),
            processing_class=AutoTokenizer.from_pretrained(SMOL),
            peft_config=lora_for(workload),
        )
        return {"pairs_per_s": workload.rows / time_trainer(trainer)}


def time_grpo(model: Path) -> dict[str, Any]:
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
            "samples_per_s": GRPO.rows * GENERATIONS / time_trainer(trainer),
            "response_tokens": statistics.mean(lengths),
        }


def load_processor(model: Path) -> Any:
    """With Pillow's image processor, which AutoProcessor does not find without torchvision."""
    return Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(model, **PROCESSOR),
        AutoTokenizer.from_pretrained(model),
        json.loads((model / "processor_config.json").read_text())["image_seq_len"],
        **json.loads((model / "chat_template.json").read_text()),
    )


def time_pictures(workload: Workload, model: Path, rows: list[Any]) -> dict[str, Any]:
    """Times the training alone, and without gradient checkpointing, which would slow TRL."""
    lora = lora_for(workload)
    lora.target_modules = rf".*text_model.*\.({'|'.join(workload.targets)})"
    with tempfile.TemporaryDirectory() as folder:
        settings = trl_settings(workload, folder) | {"max_steps": EPOCHS * workload.steps, "logging_steps": 1}
        settings |= {"gradient_checkpointing": False, "max_length": None, "train_sampling_strategy": "sequential"}
        trainer = trl.SFTTrainer(
            AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32),
            trl.SFTConfig(per_device_train_batch_size=workload.rows, **settings),
            train_dataset=Dataset.from_list(rows).cast_column("images", List(Image())),
            processing_class=load_processor(model),
            peft_config=lora,
        )
        started = time.perf_counter()
        time_trainer(trainer)
        seconds = time.perf_counter() - started
    first, *_, last = (entry for entry in trainer.state.log_history if "loss" in entry)
    figures = {"rows_per_s": EPOCHS * len(rows) / seconds, "seconds": seconds}
    return figures | {"tokens": last["num_tokens"], "first_loss": first["loss"]}
