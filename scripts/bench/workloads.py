"""The benchmark's models, rows and settings. GPU workloads have random weights of a real model's shape."""

import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from random_model import write_random_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODEL_FILES = ["config.json", "model*.safetensors*", "tokenizer.json", "tokenizer_config.json"]
MODEL_FILES += ["*processor_config.json", "chat_template.json"]
LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA |= {"max_position_embeddings": 32768, "rms_norm_eps": 1e-5}
GEMMA2 = {"model_type": "gemma2", "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
GEMMA2 |= {"vocab_size": 256000, "tie_word_embeddings": True, "query_pre_attn_scalar": 256, "sliding_window": 4096}
GEMMA2 |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "max_position_embeddings": 8192}
QWEN3_MOE = {"model_type": "qwen3_moe", "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "moe_intermediate_size": 768}
QWEN3_MOE |= {"vocab_size": 151936, "max_position_embeddings": 40960, "intermediate_size": 6144}
QWEN3_5 = {"model_type": "qwen3_5_text", "head_dim": 256, "vocab_size": 248320, "max_position_embeddings": 262144}
QWEN3_5 |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
QWEN3_5_9B = QWEN3_5 | {"num_attention_heads": 16, "num_key_value_heads": 4, "linear_num_value_heads": 32}
QWEN3_5_08B = QWEN3_5 | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
QWEN3_5_08B |= {"tie_word_embeddings": True}
SHAPES: dict[str, dict[str, Any]] = {
    "llama3-8b": LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256},
    "llama2-7b": LLAMA | {"intermediate_size": 11008, "num_key_value_heads": 32, "vocab_size": 32000},
    "gemma2-2b": GEMMA2 | {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
    "qwen3-30b-a3b": QWEN3_MOE | {"hidden_size": 2048, "num_hidden_layers": 48},
    "qwen3.5-9b": QWEN3_5_9B | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32},
    "qwen3.5-0.8b": QWEN3_5_08B | {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24},
}
SHAPES["llama3-70b"] = SHAPES["llama3-8b"] | {"hidden_size": 8192, "intermediate_size": 28672}
SHAPES["llama3-70b"] |= {"num_hidden_layers": 80, "num_attention_heads": 64}
TINY = LLAMA | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 32000}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TINY_EXPERTS = (
    QWEN3_MOE | TINY | {"model_type": "qwen3_moe", "head_dim": 32, "num_experts": 12, "moe_intermediate_size": 32}
)
TINY_PROMPT_TOKENS = 8
EVERY_PROJECTION = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EVERY_EXPERT = ["experts.gate_up_proj", "experts.down_proj"]
DELTA_RULE = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
TEMPLATE_TOKENS = 37  # the start of every row under an Alpaca template


@dataclass(frozen=True)
class Workload:
    model: str
    rows: int  # per step
    length: int | None  # labelled tokens per row; if None, rows are like Code Alpaca's, 141 tokens on average
    steps: int
    batch: int  # rows in the peer's micro-batch
    shortest: int | None = None  # if set, lengths are drawn uniformly from here up to `length`
    prefix: int = 0  # further tokens, without labels, at the start of every row
    questions: int | None = None  # if set, each prefix is a separate document that this many rows share
    rank: int = 16
    dropout: float = 0
    targets: list[str] = field(default_factory=lambda: EVERY_PROJECTION)
    parameters: list[str] | None = None  # target_parameters
    quantised: bool = True
    busy: bool = False  # run beside one busy process per core
    trainer: dict[str, Any] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return bool(self.trainer.get("use_gpu", True))

    def under(self, **trainer: Any) -> "Workload":
        return replace(self, trainer=self.trainer | trainer)


DENSE = Workload("llama3-8b", rows=4, length=2048, steps=8, batch=4)
LARGE = replace(DENSE, model="llama3-70b", steps=2)  # only simulated: its random weights would take 131 GiB
SHORT = Workload("llama2-7b", 128, None, 5, batch=8, rank=8, dropout=0.05, targets=["q_proj", "v_proj"])
CPU = Workload(SMOL, rows=4, length=128, steps=6, batch=4, rank=8, trainer={"use_gpu": False})
EXPERTS = replace(DENSE, model="qwen3-30b-a3b", targets=EVERY_PROJECTION[:4], parameters=EVERY_EXPERT)
CPU_EXPERTS = replace(CPU, model=GRANITE, length=512, steps=4, targets=EXPERTS.targets, parameters=EVERY_EXPERT)
CPU_EXPERTS = CPU_EXPERTS.under(precision="bfloat16")  # or float32, where the processor cannot multiply in bfloat16
HYBRID = replace(DENSE, model="qwen3.5-9b", targets=EVERY_PROJECTION + DELTA_RULE)
CPU_HYBRID = replace(CPU, model="qwen3.5-0.8b", rows=2, batch=2, length=512, steps=3, targets=HYBRID.targets)
GPU_WORKLOADS = {
    "dense": DENSE,
    "dense-dropout": replace(DENSE, dropout=0.05),
    "dense-fp8": DENSE.under(precision="fp8"),
    "dense-10GiB": DENSE.under(memory_limit="10GiB"),
    "dense-8GiB": DENSE.under(memory_limit="8GiB"),
    "dense-4GiB": DENSE.under(memory_limit="4GiB"),
    "short": SHORT,
    "short-t4": SHORT.under(precision="float16", portable_attention=True, memory_limit="14GiB"),
    "long": Workload("llama3-8b", rows=1, length=32768, steps=4, batch=1).under(memory_limit="12GiB"),
    "prefixed": Workload("llama3-8b", 64, 60, 11, batch=4, shortest=3, prefix=1000, dropout=0.05),
    "documents": Workload("llama3-8b", 32, 102, 6, batch=4, prefix=922, questions=8),
    "gemma2": Workload("gemma2-2b", 16, 1988, 11, batch=2, shortest=40, prefix=60, dropout=0.05),
    "experts": EXPERTS,
    "experts-24GB": replace(EXPERTS, rank=4).under(memory_limit="21GiB"),
    "hybrid": HYBRID,
}
CPU_WORKLOADS = {
    "cpu-dense": CPU,
    "cpu-bfloat16": CPU.under(precision="bfloat16"),
    "cpu-busy": replace(CPU, busy=True),
    "cpu-documents": replace(CPU, rows=32, length=26, steps=3, prefix=230, questions=8),
    "cpu-300MiB": CPU.under(memory_limit="300MiB"),
    "cpu-float32": replace(CPU, quantised=False),
    "cpu-short": replace(CPU, rows=8, batch=8, length=None, steps=4, dropout=0.05),
    "cpu-experts": CPU_EXPERTS,
    "cpu-experts-short": replace(CPU_EXPERTS, length=128),
    "cpu-experts-unquantised": replace(CPU_EXPERTS, quantised=False),
    "cpu-experts-float32": replace(CPU_EXPERTS, length=128, quantised=False).under(precision="float32"),
    "cpu-hybrid": CPU_HYBRID,
    "cpu-hybrid-bfloat16": CPU_HYBRID.under(precision="bfloat16"),
}


def shrunk(workload: Workload) -> Workload:
    """A tiny version of the workload for a rehearsal, which runs the same code in seconds."""
    model = "tiny-experts" if workload.parameters else "tiny"
    workload = replace(workload, targets=[name for name in workload.targets if name not in DELTA_RULE])
    return replace(workload, model=model, length=16, shortest=None, prefix=min(workload.prefix, 16), steps=3)


def make_rows(workload: Workload) -> list[dict[str, list[int]]]:
    chance = random.Random(0)

    def tokens(count: float) -> list[int]:
        return chance.choices(range(3, 32000), k=int(count))

    template, prefix, rows = tokens(TEMPLATE_TOKENS), tokens(workload.prefix), []
    for row in range(workload.rows * workload.steps):
        if workload.questions and row % workload.questions == 0:
            prefix = tokens(workload.prefix)
        prompt = prefix if workload.length else template + tokens(8 + chance.gammavariate(3, 10))
        length = chance.randint(workload.shortest, workload.length or 0) if workload.shortest else workload.length
        answer = tokens(length or 3 + chance.gammavariate(1.3, 49))
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return rows


def write_config(workload: Workload, model: Path, folder: Path) -> Path:
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in make_rows(workload)))
    trainer = {"epochs": 1, "effective_batch_size": workload.rows, "should_shuffle": False, "learning_rate": 1e-4}
    config = {
        "base_model": str(model),
        "training_set": "rows.jsonl",
        "input_features": [{"name": "prompt"}],
        "output_features": [{"name": "answer"}],
        "quantization": {"bits": 4} if workload.quantised else None,
        "adapter": {
            "r": workload.rank,
            "dropout": workload.dropout,
            "target_modules": workload.targets,
            "target_parameters": workload.parameters,
        },
        "trainer": trainer | {"optimizer": {"type": "adamw"}} | workload.trainer,
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


def model_folder(name: str, cache: Path, with_weights: bool) -> Path:
    shape = (SHAPES | {"tiny": TINY, "tiny-experts": TINY_EXPERTS}).get(name)
    if not shape:
        return Path(snapshot_download(name, allow_patterns=MODEL_FILES))
    folder = cache / name
    if with_weights and not (folder / "model.safetensors").exists():
        write_random_model(shape, folder)
    elif not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(shape))
    return folder
