"""The collectives. dist_worker compares their results with what it works out alone, and exits 1 if they differ."""

import os
import shutil
import signal
import subprocess

import pytest
from jobs import listening_addresses


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_collectives(start, ranks):
    job = start("collectives", nproc=ranks).expect(0)
    assert job.ranks("done") == list(range(ranks))
    assert len(job.log.splitlines()) == job.log.count(f"All-reduce of 1.0 MiB across {ranks} ranks") == (ranks > 1)
    assert all(1 <= world["threads"] <= max(len(os.sched_getaffinity(0)) // ranks, 1) for world in job.events("world"))


def test_subgroups_have_collectives_of_their_own(start):
    assert start("subgroups", nproc=4).expect(0).ranks("done") == [0, 1, 2, 3]


def test_the_store_keeps_nothing(start):
    job = start("traffic", nproc=2).expect(0)
    assert max(event["growth"] for event in job.events("memory")) < 50 << 20  # 300 MiB pass through it


def test_ranks_that_differ_refuse_to_start(start):
    job = start("train", nproc=3, faulty=1, fault="differ").expect(3)
    assert len(job.errors) == 1
    assert "  data: d0 on ranks 0, 2; d1 on rank 1\n  model: m1 on rank 1; nothing on ranks 0, 2\n" in job.log
    assert "config:" not in job.log
    assert not job.events("ready")


@pytest.mark.gpu
def test_two_nccl_ranks_on_one_gpu(start):
    if not shutil.which("nvidia-smi") or subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode != 0:
        pytest.skip("there is no GPU")
    if b"Exclusive" in subprocess.check_output(["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]):
        pytest.skip("the GPU takes one process at a time")
    assert start("collectives", nproc=2, device="cuda:0").expect(0).ranks("done") == [0, 1]
    assert start("gpus", ids="first").expect(0).events("gpu")[0]["usage"][2] > 1 << 30

    job = start("train", nproc=2, device="cuda:0")
    ranks = job.ready(2)
    assert listening_addresses(ranks[0]) | listening_addresses(ranks[1]) <= {"0100007F", "00" * 12 + "01000000"}
    os.kill(ranks[1], signal.SIGKILL)
    assert "rank 1 was killed" in job.expect(4, within=10).errors[0]
