"""The memory plan, against the memory that runs really use."""

import json

import pytest
import tiny

LLAMA3 = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
LLAMA3_8B = LLAMA3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA3_8B |= {"num_attention_heads": 32}
LLAMA3_70B = LLAMA3 | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA3_70B |= {"num_attention_heads": 64}


@pytest.fixture(scope="module")
def medium(tmp_path_factory):
    """Large enough for activations to matter."""
    folder = tmp_path_factory.mktemp("medium")
    shape = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8, "vocab_size": 4000}
    return {
        "base_model": tiny.write_llama(folder / "model", **shape),
        "training_set": tiny.write_rows(folder / "rows.jsonl", tiny.make_rows(6, shortest=100, longest=200)),
        "trainer.epochs": 1,
    }


@pytest.fixture
def plan(finetune, tiny_config, tmp_path):
    """Plans for a GPU, from a config.json without weights."""

    def make(shape, rows, length, limit, *args, code=0):
        (tmp_path / "config.json").write_text(json.dumps(tiny.LLAMA | shape))
        data = tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [row + 3] * length} for row in range(rows)])
        changes = {"base_model": tmp_path, "training_set": data, "validation_set": None, "adapter.r": 16}
        changes |= {"adapter.dropout": 0, "trainer.effective_batch_size": rows, "trainer.precision": "bfloat16"}
        config = tiny.write_config(tmp_path / "plan.yaml", tiny.changed(tiny_config, changes))
        arguments = ["--config", config, "--json", "--set", f"trainer.memory_limit={limit}GiB", *args]
        result = finetune("validate", "--plan", *arguments, code=code, env={"CUDA_VISIBLE_DEVICES": ""})
        return result.stderr if code else json.loads(result.stdout)

    return make


@pytest.mark.parametrize(
    ("changes", "nproc"),
    [
        ({"trainer.recompute": "none"}, 1),
        ({"trainer.recompute": "partial", "quantization": None}, 1),
        ({"trainer.enable_gradient_checkpointing": True}, 1),
        ({"trainer.precision": "bfloat16"}, 1),
        ({"backend.type": "fsdp"}, 2),
        ({"backend.type": "pipeline"}, 2),
    ],
)
def test_the_predicted_peak_is_near_and_never_below(train, medium, changes, nproc):
    summary = train(medium | changes, nproc=nproc).summary
    measured, predicted = summary["peak_memory_gib"], summary["plan"]["peak_memory_gib"]
    assert measured <= predicted
    # On a GPU the libraries' allowances outweigh so small a model; the benchmark compares the two there.
    assert summary["ranks"][0]["device"] != "cpu" or predicted <= 1.1 * measured
    assert "trainer.enable_gradient_checkpointing" not in changes or summary["plan"]["recompute"] == "full"


def test_a_run_that_cannot_fit_says_what_would(train, medium):
    refused = train(medium, "--gpu_memory_limit", "2MiB", code=4)
    assert "does not fit" in refused.log and not (refused.directory / "metrics.jsonl").exists()
    limit = tiny.suggested_limit(refused.log)
    run = train(medium | {"trainer.memory_limit": limit})
    assert run.summary["peak_memory_gib"] * 1024 <= int(limit.removesuffix("MiB"))
    tiny.assert_same_training(run, train(medium))


def test_spare_memory_is_spent_on_speed(plan):
    plans = {limit: plan(LLAMA3_8B, 4, 2048, limit) for limit in (78, 40, 16, 10, 8)}
    assert all(chosen["peak_memory_gib"] <= limit for limit, chosen in plans.items())
    dequantised = {limit: chosen["stages"][0]["dequantised_layers"] for limit, chosen in plans.items()}
    assert plans[78]["recompute"] == "none" and dequantised[78] == 32
    assert 0 == dequantised[8] == dequantised[10] < dequantised[16] < dequantised[40] < 32
    assert plans[8]["recompute"] in ("full", "offload")


@pytest.mark.parametrize(
    ("rows", "length", "limit", "peak"), [(4, 2048, 10, 9.0), (4, 2048, 8, 7.9), (1, 32768, 12, 11.9)]
)
def test_plans_under_a_tight_limit_stay_lean(plan, rows, length, limit, peak):
    assert round(plan(LLAMA3_8B, rows, length, limit)["peak_memory_gib"], 1) <= peak


def test_a_long_row_is_offloaded_and_chunked(plan):
    chosen = plan(LLAMA3_8B, 1, 32768, 12)
    assert chosen["recompute"] == "offload" and chosen["chunk_tokens"] < chosen["pass_tokens"] == 32768
    assert "global_max_sequence_length" in plan(LLAMA3_8B, 1, 32768, 8, code=4)


def test_70b_fits_four_24_gib_cards_when_sharded(plan):
    """The context and NCCL take the rest of each card."""
    assert plan(LLAMA3_70B, 4, 2048, 22, "--backend", "fsdp", "--nproc", 4)["peak_memory_gib"] <= 22
    assert "--backend fsdp" in plan(
        LLAMA3_70B, 4, 2048, 22, "--nproc", 4, "--set", "trainer.offload_base=false", code=4
    )


def test_layers_stream_only_where_that_is_needed_or_clearly_faster(plan):
    def streamed(*args):
        chosen = plan(*args)
        assert ("streaming" in chosen) == (chosen["stages"][0]["streamed_layers"] > 0)
        return chosen["stages"][0]["streamed_layers"], chosen["recompute"]

    assert streamed(LLAMA3_8B, 4, 2048, 4)[0] == 32
    assert streamed(LLAMA3_8B, 4, 2048, 10) == (0, "offload")  # an H100 would wait for the copies
    layers, recompute = streamed(LLAMA3_8B, 4, 2048, 10, "--gpu", "RTX-3090")
    assert layers > 0 and recompute == "partial"
    assert streamed(LLAMA3_8B, 4, 2048, 22, "--gpu", "RTX-3090")[0] == 0


def test_streaming_takes_micro_batches_that_hide_the_copies_and_says_if_none_can(plan):
    many, few = (plan(LLAMA3_70B, rows, 512, 22, "--gpu", "RTX-4090") for rows in (32, 1))
    assert many["pass_tokens"] >= 2048 and many["streaming"]["estimated_slowdown"] < 1.05
    assert few["streaming"]["estimated_slowdown"] > 1.2
    assert few["streaming"]["copy_s_per_pass"] == pytest.approx(few["stages"][0]["streamed_gib"] * 2**30 / 20e9)


def test_max_memory_moves_layers(plan):
    caps = "backend.max_memory={0: 4GiB, 1: 20GiB}"
    first, second = plan(LLAMA3_8B, 4, 512, 20, "--backend", "pipeline", "--nproc", 2, "--set", caps)["stages"]
    assert first["peak_memory_gib"] <= 4 and first["layers"][1] < 16
    assert (first["passes_in_flight"], second["passes_in_flight"]) == (2, 1)


def test_fsdp_takes_large_micro_batches_since_each_gathers_the_whole_model(plan):
    """Over PCIe, an H100 computes some 12,000 tokens in the time of one micro-batch's all-gathers."""
    sharded = plan(LLAMA3_8B, 64, 512, 12, "--backend", "fsdp", "--nproc", 4)
    whole = plan(LLAMA3_8B, 64, 512, 16, "--nproc", 4)  # with as much to spare
    assert sharded["pass_tokens"] >= 16 * 512 > whole["pass_tokens"]
