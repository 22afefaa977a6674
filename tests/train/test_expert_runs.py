"""What holds for a dense model holds for a mixture of experts: cutting a step changes only rounding."""

import functools

import pytest
import reference
import tiny

BALANCED = {"trainer.router_aux_loss_coef": 0.5}
SMALL = {"trainer.pass_tokens": 40}


@pytest.fixture(scope="module")
def mixture(train, tmp_path_factory):
    """Trains the experts and the router, on rows that share prefixes."""
    rows = tiny.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", tiny.make_tree_rows()[:20])
    folder_of = functools.cache(lambda name: reference.write_family(tmp_path_factory.mktemp(name), name))

    def run(name, changes, *args, **options):
        router = "router.weight" if name == "gpt_oss" else "gate.weight"
        settings = {"base_model": folder_of(name), "training_set": rows, "trainer.learning_rate": 0.002}
        settings |= {"adapter.dropout": 0, "adapter.target_parameters": [router]}
        return train(settings | changes, *args, **options)

    return run


@pytest.fixture(scope="module")
def whole(mixture):
    return functools.cache(lambda name, balanced: mixture(name, BALANCED if balanced else {}))


@pytest.mark.parametrize(
    ("name", "balanced", "backend", "nproc", "changes"),
    [
        ("gpt_oss", False, "local", 1, {"trainer.share_prefix": False, "trainer.recompute": "none"}),
        ("gpt_oss", False, "fsdp", 2, SMALL | {"trainer.recompute": "full"}),
        ("gpt_oss", False, "pipeline", 2, {"trainer.recompute": "offload"}),
        ("qwen2_moe", True, "local", 3, {"trainer.share_prefix": False}),
        ("qwen2_moe", True, "fsdp", 3, SMALL),
        ("qwen2_moe", True, "pipeline", 3, SMALL | {"trainer.recompute": "full"}),
    ],
)
def test_backends_and_micro_batches(mixture, whole, name, balanced, backend, nproc, changes):
    run = mixture(name, changes | {"backend.type": backend} | (BALANCED if balanced else {}), nproc=nproc)
    expected = whole(name, balanced)
    tiny.assert_same_training(run, expected)
    for key in ["expert_imbalance", *(["router_aux_loss"] if balanced else [])]:
        tiny.assert_close(run.column(key), expected.column(key), 1e-4, key)
    assert run.column("idle_experts") == expected.column("idle_experts")


def test_the_auxiliary_loss_counts_under_the_steps_dropout_and_noise(mixture):
    """The counting pass must choose the same experts as the training pass, or the gradient has the wrong counts."""
    noisy = BALANCED | {"adapter.target_parameters": None, "adapter.target_modules": ["v_proj", "up_proj"]}
    noisy |= {"adapter.dropout": 0.3, "model_parameters.neftune_noise_alpha": 20}
    tiny.assert_same_training(mixture("qwen2_moe", noisy | SMALL, nproc=2), mixture("qwen2_moe", noisy))


def test_the_auxiliary_loss_evens_out_the_experts(mixture):
    changes = {"trainer.epochs": 6, "trainer.learning_rate": 0.01}
    last = [mixture("mixtral", changes | more).column("expert_imbalance")[-4:] for more in ({}, BALANCED)]
    assert sum(last[1]) < 0.9 * sum(last[0])


def test_resuming_is_exact(mixture, whole):
    first = mixture("gpt_oss", {"trainer.epochs": 1})
    resumed = mixture("gpt_oss", {}, "--resume", directory=first.directory)
    assert resumed.column("loss") == whole("gpt_oss", False).column("loss")
    assert resumed.adapter_file.read_bytes() == whole("gpt_oss", False).adapter_file.read_bytes()


def test_chunks_of_a_long_micro_batch(mixture, tmp_path):
    """The tightest plan cuts a micro-batch into chunks, each of which is sorted by itself."""
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(2, shortest=1100, longest=1200))
    changes = {"training_set": rows, "trainer.epochs": 1, "trainer.recompute": "partial"}
    limit = tiny.suggested_limit(mixture("qwen2_moe", changes | {"trainer.memory_limit": "1MiB"}, code=4).log)
    run = mixture("qwen2_moe", changes | {"trainer.memory_limit": limit})
    assert run.summary["plan"]["chunk_tokens"] < 1000
    tiny.assert_same_training(run, mixture("qwen2_moe", changes))


@pytest.mark.parametrize("changes", [{}, {"trainer.precision": "bfloat16"} | BALANCED, {"trainer.kernels": "plain"}])
def test_the_predicted_peak_is_near_and_never_below(train, tmp_path, changes):
    shape = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 6, "num_experts": 16}
    changes = changes | {"base_model": reference.write_family(tmp_path / "model", "qwen3_moe", **shape)}
    changes |= {"training_set": tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(6, shortest=100, longest=200))}
    summary = train(changes | {"adapter.dropout": 0, "trainer.epochs": 1}).summary
    measured, predicted = summary["peak_memory_gib"], summary["plan"]["peak_memory_gib"]
    assert measured <= predicted
    bounded_loosely = summary["ranks"][0]["device"] != "cpu" or "trainer.kernels" in changes  # libraries' temporaries
    assert bounded_loosely or predicted <= 1.1 * measured
