"""Failures and signals on one machine."""

import os
import signal
import socket
import time

import pytest
from jobs import alive, listening_addresses, wait_until


def test_runs_side_by_side_listen_on_loopback_only(start):
    hearing_sighup = ["env", "--default-signal=HUP"]  # even if the tests run under nohup
    jobs = [start("train", nproc=2), start("train", hearing_sighup, nproc=2), start("train")]
    for job, size, addresses in zip(jobs, [2, 2, 1], [{"0100007F"}, {"0100007F"}, set()], strict=True):
        assert set().union(*map(listening_addresses, [job.pid, *job.ready(size).values()])) == addresses
    assert [world["note"] for world in jobs[0].events("world")] == ["from the launcher"] * 2

    for job, size, stop in zip(jobs, [2, 2, 1], [signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM], strict=True):
        os.kill(job.pid, stop)
        assert job.expect(128 + stop).ranks("saved") == list(range(size))


def test_a_port_in_use_is_named(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = start("train", nproc=2, master_port=taken.getsockname()[1]).expect(4)
    assert "--master_port" in job.errors[0]


@pytest.mark.parametrize(("victim", "state"), [(0, {}), (2, {"computing": 1})])
def test_a_killed_rank_ends_the_run_with_one_error(start, victim, state):
    job = start("train", nproc=3, **state)
    os.kill(job.ready(3)[victim], signal.SIGKILL)
    job.expect(4, within=10)
    assert job.log.startswith(f"error: rank {victim} was killed by SIGKILL")
    assert len(job.log.splitlines()) == 1


def test_no_worker_outlives_a_killed_launcher(start):
    job = start("train", nproc=2, computing=1)
    ranks = job.ready(2)
    os.kill(ranks[1], signal.SIGSTOP)
    os.kill(job.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(alive, ranks.values())), 5)


def test_a_stopped_rank_is_named(start):
    jobs = [start("train", nproc=2, stall_timeout=2) for _ in range(2)]
    for victim, job in enumerate(jobs):
        os.kill(job.ready(2)[victim], signal.SIGSTOP)
    for victim, job in enumerate(jobs):
        [error] = job.expect(4, within=15).errors
        assert error.startswith(f"error: rank {victim} ")
        assert "stalled" in error


def test_a_rank_that_never_arrives_is_named_and_not_those_that_wait_for_it(start):
    in_collective = start("train", nproc=2, stall_timeout=2, faulty=0, fault="hang")
    in_chain = start("train", nproc=3, stall_timeout=2, faulty=2, fault="hang", chain=1)
    assert in_collective.expect(4).log.startswith("error: rank 0 stalled")
    assert in_chain.expect(4).log.startswith("error: rank 2 stalled")


def test_a_stalled_rank_is_named_though_replicas_run_at_their_own_pace(start):
    job = start("train", nproc=4, replica_ranks=2, stall_timeout=2, faulty=3, fault="hang")
    assert job.expect(4).log.startswith("error: rank 3 stalled")


def test_neither_a_download_nor_a_suspended_job_is_a_stall(start):
    downloading = start("train", nproc=2, stall_timeout=2, faulty=0, fault="download", updates=1)
    suspended = start("train", nproc=2, stall_timeout=2, updates=50)
    suspended.ready(2)
    os.killpg(suspended.pid, signal.SIGSTOP)
    time.sleep(3)
    os.killpg(suspended.pid, signal.SIGCONT)
    assert downloading.expect(0).log == suspended.expect(0).log == ""


@pytest.mark.parametrize(
    ("fault", "code", "message"),
    [
        ("config", 2, "rank 1: a bad setting"),
        ("diverged", 5, "rank 1: a loss of nan"),
        ("bug", 1, "rank 1: this is a bug: broken invariant: two and two make four"),
        ("return", 1, "rank 1 finished while rank 0 still waits for it."),
    ],
)
def test_an_error_is_shown_once_and_not_retried(start, fault, code, message):
    job = start("train", nproc=2, faulty=1, fault=fault, max_restarts=1).expect(code)
    assert job.log == f"error: {message}\n"


def test_machine_failures_are_retried_as_often_as_allowed(start):
    cured = start("train", nproc=2, faulty=0, fault="kill", attempts=2, max_restarts=2, updates=2)
    incurable = start("train", faulty=0, fault="memory", attempts=9, max_restarts=1)
    assert [world["restart_count"] for world in cured.expect(0).events("world")] == [0, 0, 1, 1, 2, 2]
    assert len(incurable.expect(4).errors) == len(incurable.events("world")) == 2
    assert "out of host memory" in incurable.errors[0]


def test_a_failure_during_a_stop_is_not_retried(start):
    job = start("train", nproc=2, max_restarts=1, save_fails=1)
    os.kill(job.ready(2)[1], signal.SIGTERM)  # neither the launcher nor rank 0 gets it from us
    assert job.expect(4).log == "error: rank 0: a full disk\n"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_while_loading_ends_the_run_at_once(start, ranks):
    job = start("train", nproc=ranks, loading=1, max_restarts=ranks - 1)
    os.kill(job.ready(ranks)[ranks - 1], signal.SIGTERM)
    assert not job.expect(143, within=10).errors


@pytest.mark.parametrize(("stop", "times"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_that_arrives_by_two_routes_counts_once(start, stop, times):
    job = start("train", nproc=2, save_ms=500)
    job.ready(2)
    for _ in range(times):
        os.killpg(job.pid, stop)
        job.await_events("saving", 2)
    assert job.expect(128 + stop).ranks("saved") == [0, 1]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_ctrl_c_exits_at_once(start, ranks):
    job = start("train", nproc=ranks, save_ms=60_000)
    job.ready(ranks)
    os.killpg(job.pid, signal.SIGINT)
    job.await_events("saving", ranks)
    time.sleep(0.2)
    os.killpg(job.pid, signal.SIGINT)
    assert not job.expect(130, within=10).events("saved")
