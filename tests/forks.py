"""Runs a program without loading LibTorch each time, which is most of what a tiny run costs.

The program is started once, with tests/fork_server preloaded, and forks before any of its own code has run. Each run
is thus a process of the real executable, with its own arguments, environment, directory and pipes.
"""

import contextlib
import io
import os
import select
import signal
import socket
import subprocess
import time

# Variables that no library reads as it loads. Runs that differ in any other variable need different servers.
READ_LATER = ("FINETUNE_", "HF_", "MLFLOW_", "PYTEST_", "SIMULATED_GPU")
MOST_SERVERS = 4


class ForkServer:
    def __init__(self, program, library, variables):
        preloaded = {"LD_PRELOAD": f"{library} {variables.get('LD_PRELOAD', '')}"}
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
            self.process = subprocess.Popen([program], env=variables | preloaded, **streams)
        assert (said := self.reply()) == b"ready", f"{program} did not load in silence: {said}"

    def reply(self):
        return self.socket.recv(4096)

    def fork(self, command, env, cwd, outputs):
        changes = [f"{name}={value}" for name, value in env.items() if name.startswith((*READ_LATER, "LD_PRELOAD"))]
        words = [str(len(command)), *command, "LD_PRELOAD", *changes]  # the program's own children load no server
        directory = os.open(cwd or ".", os.O_PATH)
        try:
            socket.send_fds(self.socket, [b"\0".join(map(os.fsencode, [*words, ""]))], [0, *outputs, directory])
        finally:
            for descriptor in (*outputs, directory):
                os.close(descriptor)
        return int(self.reply())

    def run(self, command, env, timeout, cwd=None):
        pipes, their_ends = zip(os.pipe(), os.pipe(), strict=True)
        with os.fdopen(pipes[0], "rb", 0) as stdout, os.fdopen(pipes[1], "rb", 0) as stderr:
            pid = self.fork(command, env, cwd, their_ends)
            outputs = {stdout: io.BytesIO(), stderr: io.BytesIO()}
            awaited, deadline = {stdout, stderr, self.socket}, time.monotonic() + timeout
            try:
                while awaited:
                    if not (ready := select.select(awaited, [], [], max(deadline - time.monotonic(), 0))[0]):
                        raise subprocess.TimeoutExpired(command, timeout)
                    if (source := ready[0]) is self.socket:
                        awaited.remove(source)
                        code = os.waitstatus_to_exitcode(int(self.reply()))
                    elif outputs[source].write(source.read(1 << 16)) == 0:
                        awaited.remove(source)
            finally:
                if self.socket in awaited:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                    self.reply()
        texts = [io.TextIOWrapper(io.BytesIO(output.getvalue())).read() for output in outputs.values()]
        return subprocess.CompletedProcess(command, code, *texts)

    def close(self):
        self.socket.close()
        self.process.wait()


class Forks:
    def __init__(self, library):
        self.library = library
        self.servers = {}  # the most recently used is last

    def run(self, command, env, timeout, **options):
        """As subprocess.run, with the output captured as text. Any option but `cwd` needs a fresh process."""
        if not self.library or options.keys() - {"cwd"}:
            return subprocess.run(command, capture_output=True, text=True, env=env, timeout=timeout, **options)
        early = {name: value for name, value in env.items() if not name.startswith(READ_LATER)}
        key = (command[0], frozenset(early.items()))
        self.servers[key] = self.servers.pop(key, None) or ForkServer(command[0], self.library, early)
        if len(self.servers) > MOST_SERVERS:
            self.servers.pop(next(iter(self.servers))).close()
        return self.servers[key].run(command, env, timeout, **options)

    def close(self):
        for server in self.servers.values():
            server.close()
