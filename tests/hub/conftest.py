import os
import random
import subprocess
from pathlib import Path

import pytest


class Client:
    """Runs hub_driver with a home of its own, and no hub but the fake one."""

    def __init__(self, program, hub, folder):
        self.program, self.folder = program, folder
        self.cache = folder / "home/.cache/huggingface/hub"
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(folder / "home"), "HF_ENDPOINT": hub.url}

    def start(self, *args, **variables):
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([self.program, *args], cwd=self.folder, env=environment, **pipes)

    def finish(self, process, code=0):
        output, self.log = process.communicate(timeout=120)
        assert process.returncode == code, self.log
        return output.splitlines()

    def __call__(self, *args, **variables):
        return self.finish(self.start(*args, **variables))

    def files(self, *args, **variables):
        """What the fetched folder holds."""
        return {file.name: file.read_bytes() for file in Path(self(*args, **variables)[0]).iterdir()}

    def error(self, code, *args, **variables):
        self.finish(self.start(*args, **variables), code)
        return self.log


@pytest.fixture
def fetch(programs, hub, tmp_path):
    return Client(programs / "hub_driver", hub, tmp_path)


@pytest.fixture
def model(hub):
    """The files of org/model."""
    files = {"config.json": b"{}", "tokenizer.json": b"[1]", "tokenizer_config.json": b"[2]"}
    files["model.safetensors"] = random.Random(0).randbytes(100_000)
    hub.publish("org/model", files)
    return files
