"""Replicas on the simulated NCCL, where each rank has two communicators."""

import pytest
from jobs import Job


@pytest.mark.parametrize(("backend", "late"), [("fsdp", "side"), ("fsdp", "main"), ("pipeline", "side")])
def test_two_replicas_of_two_ranks(card, train_on, assert_as_on_cpu, backend, late):
    cards = card("l4", cards=4, late=late)
    assert_as_on_cpu(train_on(cards, {"backend.type": backend, "backend.replicas": 2, "trainer.pass_tokens": 48}))
    assert cards.totals()["communicators"] == 2


def test_an_all_reduce_waits_for_a_replicas_unfinished_gather(card, programs, tmp_path):
    variables = card("l4", cards=4).variables()
    job = Job([programs / "dist_worker", "subgroups", "nproc=4", "device=cuda:0"], tmp_path, variables)
    assert job.expect(0).ranks("done") == [0, 1, 2, 3]
