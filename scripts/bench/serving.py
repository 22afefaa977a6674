"""Runs many clients at once, some of which disconnect early. Each must get the same answer as when alone."""

import json
import random
import re
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

CLIENTS = 64
DISTINCT_REQUESTS = 48
LEAVING_SHARE = 0.15
SYSTEM_PROMPTS = ["You take bookings for a restaurant. Be brief, and be polite to every guest.", "Answer as a poet."]
SAMPLINGS: list[dict[str, float]] = [{"temperature": 0}, {"temperature": 1}, {"top_k": 40, "top_p": 0.9}]


def make_request(index: int) -> dict[str, Any]:
    system = SYSTEM_PROMPTS[index % len(SYSTEM_PROMPTS)]
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": f"Is there a table for {index} on Friday?"},
    ]
    request = {"model": "base", "messages": messages, "seed": index, "max_tokens": 8 + index % 32, "stream": True}
    return request | SAMPLINGS[index % len(SAMPLINGS)]


def ask(url: str, request: dict[str, Any], leaves: bool = False) -> str | None:
    text = ""
    with urlopen(Request(f"{url}/v1/chat/completions", json.dumps(request).encode())) as response:
        for line in response:
            if leaves:
                return None
            if line.startswith(b"data: {"):
                text += json.loads(line[6:])["choices"][0]["delta"]["content"]
    return text


def resident_mib(pid: int) -> int:
    return int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) // 1024


def soak(program: Path, run: Path, seconds: float) -> dict[str, Any]:
    command = [str(program), "serve", "--model_path", str(run), "--port", "0", "--json", "--logging_level", "error"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        assert server.stdout
        url = json.loads(server.stdout.readline())["url"]
        try:
            requests = list(map(make_request, range(DISTINCT_REQUESTS)))
            alone = [ask(url, request) for request in requests]
            end = time.monotonic() + seconds

            def client(seed: int) -> Counter[str]:
                chance, outcomes = random.Random(seed), Counter[str]()
                while time.monotonic() < end:
                    index = chance.randrange(len(requests))
                    answer = ask(url, requests[index], chance.random() < LEAVING_SHARE)
                    outcomes["left" if answer is None else "same" if answer == alone[index] else "different"] += 1
                return outcomes

            def generated() -> int:
                return int(re.findall(rb"\nfinetune_generated_tokens_total (\d+)", urlopen(f"{url}/metrics").read())[0])

            before, resident = generated(), []
            with ThreadPoolExecutor(CLIENTS) as pool:
                outcomes = pool.map(client, range(CLIENTS))
                for _ in range(5):
                    time.sleep(seconds / 5)
                    resident.append(resident_mib(server.pid))
                rate = (generated() - before) / seconds
            return {"different": 0, **sum(outcomes, Counter[str]()), "tokens_per_s": rate, "resident_mib": resident}
        finally:
            server.terminate()
