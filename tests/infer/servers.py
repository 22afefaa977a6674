"""Starts `finetune serve`, and talks to it below the level of a client library."""

import contextlib
import json
import socket
from pathlib import Path

import pytest
import requests
from jobs import Job, wait_until

openai = pytest.importorskip("openai", reason="its pinned version needs Python 3.11")

ENDLESS = {"model": "base", "prompt": "go on", "max_tokens": 4000, "temperature": 0}


def user(text):
    return [{"role": "user", "content": text}]


class Server(Job):
    def __init__(self, command, folder, env):
        super().__init__(list(map(str, command)), folder, env)
        try:
            wait_until(lambda: "serving" in self.log or self.process.poll() is not None)
            assert "serving" in self.log, self.log
        except BaseException:
            self.close()
            raise
        self.port = int(self.log.split(":")[-1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="secret", max_retries=0)

    def gauge(self, name):
        text = requests.get(f"{self.url}/metrics").text
        return int(next(line for line in text.splitlines() if line.startswith(f"finetune_{name} ")).split()[1])

    def wait_until_idle(self):
        wait_until(lambda: not any(map(self.gauge, ["requests", "answers_waiting", "answers_running"])))

    def status(self, key):
        """A number from the kernel's account of the process. Memory is in KiB."""
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))

    def send(self, text):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=40)
        connection.sendall(text.encode())
        return connection

    def hold(self, body, route="/v1/completions"):
        """A request whose answer is not read."""
        text = json.dumps(body)
        return self.send(f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n{text}")


def starter(programs, environment, tmp_path_factory, *models):
    def start(*args, env=None, prefix=()):
        paths = [word for model in models for word in ("--model_path", model)]
        command = [*prefix, programs / "finetune", "serve", *paths, "--port", 0, *args]
        return contextlib.closing(Server(command, tmp_path_factory.mktemp("server"), environment | (env or {})))

    return start
