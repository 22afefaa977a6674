"""Recurrent state and shared keys: sharing prefixes and cutting a step change only rounding."""

import functools

import pytest
import reference
import tiny

SMALL = {"trainer.pass_tokens": 200}


@pytest.fixture(scope="module")
def hybrid(train, tmp_path_factory):
    rows = tiny.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", tiny.make_tree_rows(stretch=5)[:12])
    folder_of = functools.cache(lambda name: reference.write_family(tmp_path_factory.mktemp(name), name))

    def run(name, changes, *args, **options):
        settings = {"base_model": folder_of(name), "training_set": rows, "trainer.learning_rate": 0.001}
        settings |= {"trainer.optimizer.eps": 0.01} | ({"adapter.dropout": 0} if "experts" in name else {})
        return train(settings | changes, *args, **options)

    return run


@pytest.fixture(scope="module")
def unshared(hybrid):
    return functools.cache(lambda name: hybrid(name, {"trainer.share_prefix": False}))


@pytest.mark.parametrize(
    ("name", "backend", "nproc", "changes"),
    [
        ("qwen3_5", "local", 1, {}),
        ("qwen3_5", "fsdp", 2, {"trainer.recompute": "full"}),
        ("qwen3_5", "pipeline", 3, SMALL | {"trainer.recompute": "offload"}),
        ("lfm2", "local", 2, {}),
        ("lfm2", "pipeline", 2, SMALL),
        ("gemma4-small", "fsdp", 2, {"trainer.recompute": "full"}),
        ("gemma4-small", "pipeline", 2, SMALL | {"trainer.recompute": "none"}),
        ("gemma4-small", "pipeline", 4, SMALL | {"trainer.recompute": "offload"}),
        ("gemma4-experts", "pipeline", 2, {}),
    ],
)
def test_backends_and_sharing(hybrid, unshared, name, backend, nproc, changes):
    run = hybrid(name, changes | {"backend.type": backend}, nproc=nproc)
    assert run.summary["computed_tokens"] < 0.9 * run.summary["tokens"]
    tiny.assert_same_training(run, unshared(name))


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4-small", "gemma4-experts"])
def test_chunks_of_a_long_micro_batch(hybrid, tmp_path, name):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(2, shortest=1100, longest=1200))
    changes = {"training_set": rows, "trainer.epochs": 1, "trainer.recompute": "partial"}
    limit = tiny.suggested_limit(hybrid(name, changes | {"trainer.memory_limit": "1MiB"}, code=4).log)
    tiny.assert_same_training(hybrid(name, changes | {"trainer.memory_limit": limit}), hybrid(name, changes))


@pytest.mark.parametrize("changes", [{}, {"trainer.precision": "bfloat16", "trainer.recompute": "full"}])
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "gemma4-small", "gemma4-experts", "lfm2"])
def test_the_peak_is_never_above_the_plan(hybrid, name, changes):
    summary = hybrid(name, changes | {"trainer.epochs": 1, "adapter.dropout": 0}).summary
    assert summary["peak_memory_gib"] <= summary["plan"]["peak_memory_gib"]
