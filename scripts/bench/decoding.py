"""Greedy decoding on a GPU, with `dense`'s model and adapter: the time of a step that gives each row a token."""

import json
import random
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from counts import Figures
from program import train
from workloads import Workload

ROWS = (1, 64)
CACHED_TOKENS = 1000  # in a row, on average over the steps
STEPS = 256
WARM_UP_STEPS = 8  # one of these steps records the CUDA graph
POLL_SECONDS = 0.01


def make_prompts(rows: int, tokens: int) -> list[str]:
    """The random models have a token for `a` and one for `b`. Each prompt starts with its number, so none is shared."""
    chance = random.Random(0)
    numbers = (f"{row:06b}".replace("0", "a").replace("1", "b") for row in range(rows))
    return [number + "".join(chance.choices("ab", k=tokens - len(number))) for number in numbers]


def fetch(url: str, body: Figures | None = None) -> str:
    with build_opener(ProxyHandler({})).open(url, json.dumps(body).encode() if body else None) as response:
        return str(response.read().decode())


def read_metrics(url: str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^finetune_(\w+) (\d+)$", fetch(f"{url}/metrics"), re.M)}


def time_steps(url: str, prompts: list[str]) -> float:
    """Uses the server's token count while all rows run. The server prefills every prompt before decoding."""
    rows, samples = len(prompts), []
    warm = read_metrics(url)["generated_tokens_total"] + rows * WARM_UP_STEPS
    request = {"model": "run", "prompt": prompts, "max_tokens": STEPS, "temperature": 0}
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(fetch, f"{url}/v1/completions", request)
        while not answer.done():
            metrics = read_metrics(url)
            if metrics["answers_running"] == rows and metrics["generated_tokens_total"] >= warm:
                samples.append((time.perf_counter(), metrics["generated_tokens_total"] / rows))
            time.sleep(POLL_SECONDS)
        answer.result()
    if not samples or samples[0][1] == samples[-1][1]:
        raise RuntimeError(f"{rows} rows were not seen decoding together. The card may be too small for their cache.")
    (began, first_step), (ended, last_step) = samples[0], samples[-1]
    return 1000 * (ended - began) / (last_step - first_step)


def time_decoding(program: Path, workload: Workload, model: Path, prompt_tokens: int) -> Figures:
    """Uses `serve`, which loads the model once and reports progress. A failure keeps the earlier figures."""
    figures: Figures = {"cached_tokens": prompt_tokens + STEPS // 2}
    with tempfile.TemporaryDirectory() as folder:
        summary, _ = train(program, replace(workload, rows=1, length=16, steps=1), model, Path(folder))
        command = [program, "serve", "--model_path", summary["run_directory"], "--port", 0, "--nproc", 1, "--json"]
        command += ["--batch_size", max(ROWS), "--max_length", prompt_tokens + STEPS + 16]
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as server:
            try:
                if not server.stdout or not (started := server.stdout.readline()):
                    raise RuntimeError(f"`finetune serve` ended with exit code {server.wait()}; its log is above.")
                for rows in ROWS:
                    prompts = make_prompts(rows, prompt_tokens)
                    figures[f"ms_per_token_{rows}"] = time_steps(json.loads(started)["url"], prompts)
            except (OSError, RuntimeError) as error:
                figures["error"] = str(error)
            finally:
                server.kill()
    return figures
