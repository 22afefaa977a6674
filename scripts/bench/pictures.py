"""SmolVLM for three epochs, with one question about each picture: the workload, and our rate."""

import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from program import read_steps, run
from workloads import CPU, Workload, write_config

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EPOCHS = 3
DRAWING = Path(__file__).parents[1] / "make_vision_data.py"
VISION = replace(CPU, model=SMOLVLM, rows=4, steps=4, quantised=False)  # steps: of one epoch
PROCESSOR = {"do_image_splitting": False}  # one view of a picture, and not 17, so that a round takes minutes


def draw_rows(workload: Workload, folder: Path) -> list[dict[str, Any]]:
    """In TRL's layout, with the pictures' paths."""
    run(sys.executable, DRAWING, folder)
    lines = (folder / "training.jsonl").read_text().splitlines()
    by_picture = {row["picture"]: row for row in map(json.loads, lines)}
    return [
        {
            "images": [str(folder / row["picture"])],
            "prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}],
            "completion": [{"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]}],
        }
        for row in list(by_picture.values())[: workload.rows * workload.steps]
    ]


def time_ours(program: Path, workload: Workload, model: Path, rows: list[Any]) -> dict[str, Any]:
    """Times the whole command, from an empty cache: loading, the tower, training and saving."""
    settings = ["prompt.chat.column=prompt", "prompt.chat.completion_column=completion", f"trainer.epochs={EPOCHS}"]
    settings += [f"preprocessing.image_processor_kwargs={json.dumps(PROCESSOR)}"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = write_config(workload, model, folder)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = ["--config", config, "--run_directory", folder / "run", "--nproc", 1]
        started = time.perf_counter()
        run(program, *flags, *(f"--set={each}" for each in settings), variables={"FINETUNE_CACHE": f"{name}/cache"})
        seconds = time.perf_counter() - started
        steps = read_steps(folder / "run")
    return {
        "rows_per_s": EPOCHS * len(rows) / seconds,
        "seconds": seconds,
        "tokens": sum(step["tokens"] for step in steps),
        "first_loss": steps[0]["loss"],
    }
