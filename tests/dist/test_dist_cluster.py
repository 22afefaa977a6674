"""Two machines, and ranks that another launcher starts."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass

import pytest
from jobs import alive, free_port, listening_addresses, wait_until


@dataclass
class Network:
    prefixes: list  # that run a command on each node
    address: str  # of node 0
    port: int


@pytest.fixture
def network():
    """Two network namespaces joined by a cable, or loopback where they cannot be made."""
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode != 0:
        yield Network([[], []], "127.0.0.1", free_port())
        return
    # The namespaces have no names, and go with the last process in them.
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    holders = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
    for holder in holders:
        holder.stdout.readline()
    prefixes = [["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders]
    cable = f"ip link add cable type veth peer name cable netns {holders[1].pid}"
    if subprocess.run([*prefixes[0], *cable.split()], capture_output=True).returncode == 0:
        for node, prefix in enumerate(prefixes):
            script = f"ip address add 192.0.2.{node + 1}/24 dev cable && ip link set cable up && ip link set lo up"
            subprocess.run([*prefix, "sh", "-c", script], check=True)
        yield Network(prefixes, "192.0.2.1", 29500)
    else:
        yield Network([[], []], "127.0.0.1", free_port())
    for holder in holders:
        holder.communicate()


@pytest.fixture
def start_node(start, network):
    def start_one(node, **settings):
        place = {"nnodes": 2, "node_rank": node, "master_addr": network.address, "master_port": network.port}
        return start("train", network.prefixes[node], **place | settings)

    return start_one


def test_two_nodes_restart_together_and_stop_together(start_node):
    nodes = [start_node(node, nproc=2, max_restarts=1, faulty=3, fault="kill") for node in (1, 0)][::-1]
    for node in nodes:
        node.await_events("world", 4)
        wait_until(lambda node=node: sum(alive(event["pid"]) for event in node.events("ready")) == 2)
    os.kill(nodes[1].pid, signal.SIGTERM)
    assert [node.expect(143).ranks("saved") for node in nodes] == [[0, 1], [2, 3]]
    for node in nodes:
        [error] = node.errors
        assert error.startswith("error: rank 3 ")
        assert [world["restart_count"] for world in node.events("world")] == [0, 0, 1, 1]


def test_rank_0_listens_only_on_the_masters_address(start_node, network):
    nodes = [start_node(node) for node in (0, 1)]
    own = socket.inet_aton(network.address)[::-1].hex().upper()
    assert listening_addresses(nodes[0].ready(1)[0]) == {own}


def test_an_error_on_one_node_is_every_nodes_exit_code(start_node):
    nodes = [start_node(node, max_restarts=1, faulty=1, fault="input") for node in (0, 1)]
    assert [node.expect(3).log for node in nodes] == ["error: rank 1: a bad row\n"] * 2


def test_a_node_whose_launcher_was_killed_can_be_replaced(start_node):
    first, second = (start_node(node, max_restarts=1, computing=1) for node in (0, 1))
    first.ready(1)
    os.kill(second.pid, signal.SIGKILL)
    assert "was lost" in wait_until(lambda: first.errors, 10)[0]
    replacement = start_node(1, max_restarts=1, computing=1)
    assert replacement.await_events("world", 1)[0]["restart_count"] == 1  # so it resumes, like the rest


def test_a_cut_cable_ends_both_nodes(start_node, network):
    if not network.prefixes[0]:
        pytest.skip("network namespaces cannot be made here")
    nodes = [start_node(node) for node in (0, 1)]
    for node in nodes:
        node.ready(1)
    subprocess.run([*network.prefixes[1], "ip", "link", "set", "cable", "down"], check=True)
    wait_until(lambda: all(node.process.poll() is not None for node in nodes), 10)
    for node, other in zip(nodes, (1, 0), strict=True):
        assert node.expect(4).log.startswith(f"error: rank {other} ")


def test_nodes_that_disagree_on_the_size_are_refused(start_node):
    for node in [start_node(0), start_node(1, nnodes=3)]:
        assert "expects 3 ranks, but rank 0 expects 2" in node.expect(2).errors[0]


def test_kubeflows_variables(start, network):
    shared = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1", "WORLD_SIZE": "2"}
    shared |= {"PET_MASTER_ADDR": network.address, "PET_MASTER_PORT": str(network.port)}
    pods = [
        start("train", prefix, shared | {"PET_NODE_RANK": str(pod), "RANK": str(pod)}, updates=2)
        for pod, prefix in enumerate(network.prefixes)
    ]
    assert [pod.expect(0).ranks("ready") for pod in pods] == [[0], [1]]


def test_sruns_tasks_need_no_launcher_and_ignore_strangers(start):
    port = free_port()
    shared = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "3", "SLURM_STEP_NODELIST": "n[1]"}

    def start_task(rank):
        return start("train", env=shared | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}, master_port=port)

    tasks = [start_task(0)]
    with socket.socket() as stranger:
        wait_until(lambda: stranger.connect_ex(("127.0.0.1", port)) == 0)
        stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert stranger.recv(1) == b""
    tasks += [start_task(1), start_task(2)]
    os.kill(tasks[0].ready(1)[0], signal.SIGKILL)
    [error] = "".join(task.expect(4, within=10).log for task in tasks[1:]).splitlines()
    assert error.startswith("error: rank 0 was lost")


# As srun starts a task: the leader of a session, with a terminal only under --pty.
SRUNS_TASK = """
import fcntl, os, subprocess, sys, termios
terminal, how, *command = sys.argv[1:]
os.environ["SLURM_TASK_PID"] = str(os.getpid())
if terminal == "pty":
    ends = os.openpty()
    os.set_inheritable(ends[0], True)
    fcntl.ioctl(ends[1], termios.TIOCSCTTY, 0)
if how == "exec":
    os.execv(command[0], command)
sys.exit(subprocess.call(command, stdin=subprocess.DEVNULL, start_new_session=how == "setsid"))
"""


@pytest.mark.parametrize(
    ("terminal", "how", "ranks"), [("pty", "nohup", 1), ("pty", "setsid", 1), ("pty", "exec", 2), ("none", "nohup", 2)]
)
def test_a_run_in_a_shell_from_srun_pty_is_alone_but_sruns_own_tasks_are_ranks(start, terminal, how, ranks):
    shared = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_PTY_PORT": "40000"}
    prefixes = [[sys.executable, "-c", SRUNS_TASK, kind, how] for kind in (terminal, "none")]
    port = free_port()
    tasks = [
        start(
            "train",
            prefix,
            shared | dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID"], str(rank)),
            master_port=port,
            updates=1,
        )
        for rank, prefix in enumerate(prefixes[:ranks])
    ]
    assert [world["size"] for task in tasks for world in task.expect(0).events("world")] == [ranks] * ranks


def test_real_torchrun_restarts_despite_stale_keys_and_takes_its_workers_along(start):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2", "--max-restarts=1"]
    job = start(
        "train",
        [*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"],
        faulty=1,
        fault="disk",
    )
    wait_until(lambda: job.errors or job.process.poll() is not None)
    job.await_events("world", 4)
    wait_until(lambda: sum(alive(event["pid"]) for event in job.events("ready")) == 2)
    assert job.errors == ["error: rank 1: a full disk"]
    assert [world["restart_count"] for world in job.events("world")] == [0, 0, 1, 1]
    os.kill(job.pid, signal.SIGKILL)
    job.expect(-signal.SIGKILL)
