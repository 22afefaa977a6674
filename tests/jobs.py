"""Starts a program in the background and watches what it does."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

LAUNCHER_PREFIXES = ("SLURM_", "PET_", "TORCHELASTIC_", "MASTER_", "LOCAL_", "RANK", "WORLD_SIZE", "OMP_")


def wait_until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def children_of(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return [int(child) for task in tasks for child in (task / "children").read_text().split()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listening_addresses(pid):
    """As the kernel writes them: 0100007F is 127.0.0.1."""
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.add(str(descriptor.readlink()))
    rows = [line.split() for table in Path(f"/proc/{pid}/net").glob("tcp*") for line in table.read_text().splitlines()]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held}


class Job:
    """A command in a process group of its own, as a shell would start it."""

    def __init__(self, command, folder, env):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_PREFIXES)}
        self._out, self._err = folder / "out", folder / "err"
        with self._out.open("a") as out, self._err.open("a") as err:
            self.process = subprocess.Popen(
                command, stdout=out, stderr=err, env=inherited | env, start_new_session=True
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self._err.read_text()

    @property
    def errors(self):
        return [line for line in self.log.splitlines() if line.startswith("error: ")]

    def events(self, kind):
        events = map(json.loads, self._out.read_text().split("\n")[:-1])
        return [event for event in events if event.get("event") == kind]

    def ranks(self, kind):
        return sorted(event["rank"] for event in self.events(kind))

    def await_events(self, kind, count):
        wait_until(lambda: len(self.events(kind)) >= count or self.process.poll() is not None)
        assert len(self.events(kind)) >= count, self.log
        return self.events(kind)

    def ready(self, count):
        """The process of each rank, once that many have begun."""
        return {event["rank"]: event["pid"] for event in self.await_events("ready", count)}

    def expect(self, code, within=40):
        """Waits for that exit code, and for no rank to be left."""
        assert self.process.wait(within) == code, self.log
        wait_until(lambda: not any(alive(event["pid"]) for event in self.events("ready")), 5)
        return self

    def close(self):
        if self.process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
