"""Micro-batching, sharding and gradient checkpointing change only rounding. All runs are in float32, with dropout."""

import os
import sys

import pytest
import tiny
from jobs import free_port

SMALL_MICRO_BATCHES = {"trainer.pass_tokens": 40}
CUTTINGS = {
    "batches of 1": {"trainer.batch_size": 1, "trainer.gradient_accumulation_steps": 6},
    "batches of 3": {"trainer.batch_size": 3, "trainer.effective_batch_size": None}
    | {"trainer.gradient_accumulation_steps": 2},
    "small micro-batches": SMALL_MICRO_BATCHES,
    "no shared prefix": {"trainer.share_prefix": False},
    "partial": {"trainer.recompute": "partial"},
    "full": {"trainer.recompute": "full", "trainer.pass_tokens": 70},
    "offload": {"trainer.recompute": "offload", "trainer.share_prefix": False, "trainer.pass_tokens": 70},
    "portable attention": {"trainer.portable_attention": True},
    "plain ops": {"trainer.kernels": "plain"},
}


@pytest.fixture(scope="module")
def single(train):
    run = train()
    assert run.summary["computed_tokens"] < run.summary["tokens"]
    return run


def assert_same_adapter(run, reference):
    assert run.adapter.keys() == reference.adapter.keys()
    for name, values in reference.adapter.items():
        tiny.assert_close(run.adapter[name], values, 2e-3, name)


@pytest.mark.parametrize("name", CUTTINGS)
def test_micro_batching_and_gradient_checkpointing(train, single, name):
    run = train(CUTTINGS[name])
    tiny.assert_same_training(run, single)
    assert_same_adapter(run, single)
    assert run.summary["plan"]["recompute"] == CUTTINGS[name].get("trainer.recompute", run.summary["plan"]["recompute"])


@pytest.mark.parametrize(
    ("backend", "nproc", "changes"),
    [
        ("local", 2, {}),
        ("local", 3, SMALL_MICRO_BATCHES),  # the last step of an epoch has fewer rows than ranks
        ("fsdp", 2, {"trainer.recompute": "full"}),
        ("fsdp", 3, SMALL_MICRO_BATCHES),
        ("pipeline", 2, {"backend.device_map": {0: "0-1", 1: 2}, "trainer.recompute": "offload"}),
        ("pipeline", 3, SMALL_MICRO_BATCHES),
    ],
)
def test_backends(train, single, backend, nproc, changes):
    run = train(changes | {"backend.type": backend}, nproc=nproc)
    tiny.assert_same_training(run, single)
    assert_same_adapter(run, single)
    ranks = run.summary["ranks"]
    assert [rank["rank"] for rank in ranks] == list(range(nproc))
    assert sum(rank["rows"] for rank in ranks) == 40
    assert len({rank["adapter_sha256"] for rank in ranks}) == 1


@pytest.mark.parametrize("backend", ["fsdp", "pipeline"])
def test_a_tied_unquantised_base_is_divided(train, tmp_path, backend):
    model = tiny.write_llama(tmp_path, tie_word_embeddings=True, num_hidden_layers=12, intermediate_size=512)
    changes = {"base_model": model, "quantization": None, "trainer.epochs": 1, "trainer.recompute": "full"}
    whole, divided = (
        train(changes | SMALL_MICRO_BATCHES),
        train(changes | SMALL_MICRO_BATCHES, "--backend", backend, nproc=3),
    )
    tiny.assert_same_training(divided, whole)
    [alone] = whole.summary["ranks"]
    for rank in divided.summary["ranks"]:
        assert rank["weight_bytes"] < 0.4 * alone["weight_bytes"]
        assert rank["device"] != "cpu" or rank["peak_memory_gib"] < 0.8 * alone["peak_memory_gib"]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_number_of_threads_changes_no_bit(train, tmp_path, precision):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(12, shortest=100, longest=200))
    changes = {"training_set": rows, "trainer.precision": precision, "trainer.epochs": 1, "trainer.pass_tokens": 900}
    runs = [train(changes, "--device", "cpu", env={"OMP_NUM_THREADS": threads}) for threads in "12"]
    assert f"{min(len(os.sched_getaffinity(0)), 2)} thread" in runs[1].log
    assert runs[0].adapter_file.read_bytes() == runs[1].adapter_file.read_bytes()


def test_long_rows_are_chunked(train, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(2, shortest=1100, longest=1300))
    changes = {"training_set": rows, "trainer.recompute": "full"}
    whole = train(changes | {"trainer.pass_tokens": 2600, "trainer.recompute": "none"})
    refusal = train(changes | {"trainer.memory_limit": "1MiB"}, code=4).log
    chunked = train(changes | {"trainer.memory_limit": tiny.suggested_limit(refusal)})
    # On a GPU, the least limit is that of the self-check, in which so small a model needs no chunks.
    assert chunked.summary["plan"]["chunk_tokens"] < 1100 or chunked.summary["ranks"][0]["device"] != "cpu"
    tiny.assert_same_training(chunked, whole)


def test_real_torchrun(prepare, background, single):
    arguments, directory = prepare(nproc=None)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    background(*arguments, prefix=torchrun + rendezvous).expect(0, within=120)
    assert len(tiny.Run(directory).summary["ranks"]) == 2
    tiny.assert_same_training(tiny.Run(directory), single)


def start_nodes(prepare, background, second_changes):
    """Each has a run directory of its own, as without a shared file system."""
    meeting = ["--nnodes", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    nodes = [prepare(changes) for changes in ({}, second_changes)]
    jobs = [background(*arguments, *meeting, "--node_rank", node) for node, (arguments, _) in enumerate(nodes)]
    return jobs, [directory for _, directory in nodes]


def test_two_nodes(prepare, background, single):
    jobs, directories = start_nodes(prepare, background, {})
    for job in jobs:
        job.expect(0)
    tiny.assert_same_training(tiny.Run(directories[0]), single)
    assert not directories[1].exists()


@pytest.mark.parametrize("what", ["trainer.learning_rate", "the data", "the model"])
def test_nodes_that_differ_refuse_to_start(prepare, background, tmp_path, what):
    changes = {
        "trainer.learning_rate": {"trainer.learning_rate": 0.02},
        "the data": {"training_set": tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(20, seed=5))},
        "the model": {"base_model": tiny.write_llama(tmp_path / "model", seed=1)},
    }
    jobs, directories = start_nodes(prepare, background, changes[what])
    for job in jobs:
        assert what in job.expect(3 if what.startswith("the") else 2).log.partition("error: ")[2]
    assert not (directories[0] / "metrics.jsonl").exists()
