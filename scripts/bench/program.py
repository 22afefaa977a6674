"""Runs `finetune` for the benchmark."""

import json
import logging
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from workloads import Workload, write_config


def run(*command: Any, variables: dict[str, str] | None = None) -> tuple[str, str]:
    """Returns the command's output and log. The log is also streamed, to show where a run hangs."""
    lines = []
    with tempfile.TemporaryFile("w+") as output:
        words, environment = list(map(str, command)), os.environ | (variables or {})
        with subprocess.Popen(words, stdout=output, stderr=subprocess.PIPE, text=True, env=environment) as process:
            for line in process.stderr or ():
                logging.getLogger("finetune").info(line.rstrip())
                lines.append(line)
        if process.returncode != 0:
            raise RuntimeError(f"{''.join(lines)}finetune ended with exit code {process.returncode}")
        output.seek(0)
        return output.read(), "".join(lines)


def train(
    program: Path, workload: Workload, model: Path, folder: Path, variables: dict[str, str] | None = None
) -> tuple[dict[str, Any], str]:
    """Trains on one rank, into `folder`/run. Returns the summary and the log."""
    flags = ["--config", write_config(workload, model, folder), "--run_directory", folder / "run", "--nproc", 1]
    summary, log = run(program, *flags, "--json", variables=variables)
    return json.loads(summary), log


def read_steps(run_directory: Path) -> list[dict[str, Any]]:
    events = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return [event for event in events if event["event"] == "update"]
