"""The same steps by Transformers and PEFT: with bitsandbytes on a GPU, and unquantised on a CPU.

Only a process of `own_process` imports this.
"""

import statistics
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from workloads import Workload, make_rows


def padded(rows: list[dict[str, list[int]]], device: str) -> dict[str, torch.Tensor]:
    def stack(lists: list[list[int]], filler: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), True, filler).to(device)

    ids = stack([row["input_ids"] for row in rows], 0)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": stack([row["labels"] for row in rows], -100)}


def device_of(workload: Workload) -> str:
    return "cuda" if workload.on_gpu else "cpu"


def lora_for(workload: Workload) -> LoraConfig:
    rank, dropout, targets = workload.rank, workload.dropout, workload.targets
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        lora_dropout=dropout,
        target_modules=targets,
        target_parameters=workload.parameters,
    )


def load_base(workload: Workload, folder: Path) -> Any:
    device = device_of(workload)
    options: dict[str, Any] = {"dtype": workload.trainer.get("precision", "float32"), "device_map": device}
    if device == "cuda":
        form = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
        options |= {"dtype": torch.bfloat16, "quantization_config": BitsAndBytesConfig(load_in_4bit=True, **form)}
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def apply_liger(folder: Path) -> None:
    """Liger patches Transformers' classes, so this call must come before the model is made."""
    import liger_kernel.transformers as liger

    getattr(liger, f"apply_liger_kernel_to_{AutoConfig.from_pretrained(folder).model_type}")()


def time_steps(workload: Workload, folder: Path, liger: bool, recompute: bool) -> dict[str, Any]:
    if liger:
        apply_liger(folder)
    device, base = device_of(workload), load_base(workload, folder)
    if recompute:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(base, lora_for(workload)).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-4, weight_decay=0, fused=True)
    if workload.on_gpu:  # measure the peak of training rather than of loading
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    rows, rates, losses = make_rows(workload), [], []
    for first in range(0, len(rows), workload.rows):
        step_rows, started = rows[first : first + workload.rows], time.perf_counter()
        labels = sum(label != -100 for row in step_rows for label in row["labels"][1:])
        loss = torch.zeros((), device=device)
        for start in range(0, len(step_rows), workload.batch):
            batch = padded(step_rows[start : start + workload.batch], device)
            # Trainer uses autocast on a GPU too. Otherwise PEFT multiplies, and saves each input, in float32.
            with torch.autocast(device, torch.bfloat16, enabled=workload.on_gpu):
                part = model(**batch, use_cache=False, num_items_in_batch=labels).loss
            part.backward()
            loss += part.detach()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # which waits for the device
        figures = {"first_loss": losses[0], "loss": losses[-1], "grad_norm": norm.item()}
        rates.append(sum(len(row["input_ids"]) for row in step_rows) / (time.perf_counter() - started))
    memory = {"peak_gib": torch.cuda.max_memory_reserved() / 2**30} if device == "cuda" else {}
    return {"tokens_per_s": statistics.median(rates[1:]), "recompute": recompute} | memory | figures
