"""Real models' sizes, on a card that only counts: the memory plan, and the host's work."""

import json
import os
import random
from dataclasses import replace

import pytest
import tiny
from counts import Counts
from simulator import write_hollow_model
from workloads import DELTA_RULE, GPU_WORKLOADS, SHAPES

LLAMA = SHAPES["llama3-8b"]
MODELS = {name: shape for name, shape in SHAPES.items() if not name.startswith(("qwen", "llama3-70b"))} | {
    "mistral-7b": LLAMA | {"model_type": "mistral", "vocab_size": 32000, "sliding_window": 1024},
    "heads-of-96": LLAMA
    | {"hidden_size": 3072, "intermediate_size": 8192, "num_key_value_heads": 32, "vocab_size": 32064},
    "llama3-1b": LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
}
PRECISIONS = {"t4": ["float16", "float32"], "l4": ["bfloat16", "fp8"], "h100": ["bfloat16", "fp8"]}
LENGTHS = {
    "skewed": lambda chance, row: min(2048, 20 + int(chance.lognormvariate(4.6, 1))),
    "outliers": lambda chance, row: 2047 if row % 40 == 0 else chance.randint(3, 90),
    "tiny": lambda chance, row: chance.randint(2, 9),
    "equal": lambda chance, row: 1001,
    "long": lambda chance, row: chance.choice([4099, 8000, 300]),
}


@pytest.fixture
def check_plan(card, finetune, tiny_config, tmp_path):
    """Trains two steps. Reserved memory must never exceed the plan, even in the self-check."""

    def check(name, model, lengths, prefix, changes, self_check=False, prefixes=1):
        rows = [
            {"input_ids": [3 + index % prefixes] * prefix + [4 + index % 99] * length}
            for index, length in enumerate(lengths)
        ]
        rows = [row | {"labels": [-100] * prefix + row["input_ids"][prefix:]} for row in rows]
        changes = changes | {"base_model": write_hollow_model(MODELS[model], tmp_path / "model"), "trainer.epochs": 1}
        changes |= {"training_set": tiny.write_rows(tmp_path / "rows.jsonl", rows), "validation_set": None}
        changes |= {"trainer.effective_batch_size": len(rows) // 2}
        config = tiny.write_config(tmp_path / "config.yaml", tiny.changed(tiny_config, changes))
        simulator = card(name, computes=False, self_check=self_check)
        arguments, variables = ["--config", config, "--json"], simulator.variables()
        if changes.get("trainer.memory_limit") == "least":  # the tightest plan there is
            limit = ["--set", "trainer.memory_limit=1MiB"]
            refusal = finetune("validate", "--plan", *arguments, *limit, env=variables, code=4).stderr
            arguments += ["--set", f"trainer.memory_limit={tiny.suggested_limit(refusal)}"]
        summary = json.loads(finetune(*arguments, "--run_directory", tmp_path / "run", env=variables).stdout)
        assert 0 < simulator.totals()["peak_bytes"] <= summary["plan"]["peak_memory_gib"] * 2**30, changes

    return check


@pytest.mark.parametrize("seed", range(int(os.environ.get("FINETUNE_PLAN_SEEDS", 15))))
def test_an_accepted_plan_never_reserves_more_than_it_said(check_plan, seed):
    chance = random.Random(seed)
    name, kind = list(PRECISIONS)[seed % 3], list(LENGTHS)[seed % 5]
    count = {"long": 6, "equal": 8}.get(kind, chance.choice([64, 128]))
    changes = {"trainer.precision": chance.choice(PRECISIONS[name]), "adapter.dropout": chance.choice([0, 0.05])}
    changes |= {"trainer.memory_limit": chance.choice([None, "least"]), "trainer.deterministic": chance.random() < 0.2}
    lengths = [LENGTHS[kind](chance, row) for row in range(count)]
    check_plan(
        name, chance.choice(list(MODELS)), lengths, chance.choice([0, 0, 37, 131]), changes, self_check=seed % 4 == 0
    )


@pytest.mark.parametrize(
    ("name", "model", "lengths", "changes"),
    [
        ("t4", "heads-of-96", [2048] + [30] * 63, {"trainer.precision": "float16"}),
        ("h100", "llama3-8b", [32000] * 2, {"trainer.precision": "bfloat16", "trainer.memory_limit": "least"}),
    ],
    ids=["one long row among short ones", "a row that cuDNN pads"],
)
def test_the_libraries_padding_is_planned(check_plan, name, model, lengths, changes):
    check_plan(name, model, lengths, 0, changes)


@pytest.mark.parametrize(
    ("name", "model", "precision"),
    [("h100", "llama3-8b", "bfloat16"), ("t4", "heads-of-96", "float16"), ("l4", "gemma2-2b", "bfloat16")],
)
def test_the_keys_of_many_prefixes_are_planned(check_plan, name, model, precision):
    check_plan(name, model, [20, 90] * 48, 900, {"trainer.precision": precision}, prefixes=13)


def test_a_mixture_of_experts_fits_its_plan_and_never_waits_for_the_router(counts):
    figures = counts.training_step(replace(GPU_WORKLOADS["experts-24GB"], steps=3), "l4")
    assert figures["peak_gib"] <= figures["planned_gib"] <= 21
    assert figures["launches"] <= 15000 and figures["host_waits"] == 1


@pytest.mark.parametrize("name", ["t4", "l4", "h100"])
def test_a_hybrid_fits_its_plan_and_waits_once(counts, name):
    figures = counts.training_step(replace(GPU_WORKLOADS["hybrid"], steps=2), name)
    assert figures["peak_gib"] <= figures["planned_gib"] and figures["host_waits"] == 1


def test_the_delta_rule_grows_in_line_with_a_row(counts, monkeypatch):
    """The first three layers have no attention. Memory is counted beyond that for 64 tokens, so tenfold is 10.3."""
    monkeypatch.setitem(SHAPES, "recurrent", SHAPES["qwen3.5-9b"] | {"num_hidden_layers": 3, "vocab_size": 32000})
    workload = replace(GPU_WORKLOADS["hybrid"], model="recurrent", targets=DELTA_RULE, rows=1, steps=2)
    least, short, long = (
        counts.training_step(replace(workload, length=length).under(recompute="none")) for length in (64, 2048, 20480)
    )
    assert 5 < long["matrix_bytes"] / short["matrix_bytes"] <= 10
    assert 5 < (long["peak_gib"] - least["peak_gib"]) / (short["peak_gib"] - least["peak_gib"]) <= 10.3


@pytest.mark.parametrize(("workload", "name", "most"), [("prefixed", "l4", 7000), ("gemma2", "h100", 12000)])
def test_launches_and_queries_in_a_step(counts, workload, name, most):
    figures = counts.training_step(GPU_WORKLOADS[workload], name)
    assert 1000 < figures["launches"] <= most
    assert (figures["heuristic_queries"], figures["host_waits"]) == (0, 1)


def test_dropout_adds_less_than_half_the_bytes_of_copies(counts):
    assert 0 < counts.dropout()["share"] <= 0.5


def test_fp8_takes_no_more_launches_without_scales_by_row(counts):
    figures = counts.fp8()
    assert 0.95 < figures["l4_launches"] / figures["h100_launches"] < 1.05


@pytest.mark.parametrize(("workload", "most_gb"), [("dense", 0.8 * 331), ("dense-fp8", 0.75 * 360)])
def test_the_bytes_that_a_step_moves(counts, workload, most_gb):
    figures = counts.training_step(replace(GPU_WORKLOADS[workload], steps=2))
    assert 150e9 < figures["matrix_bytes"] <= most_gb * 1e9 and figures["peak_gib"] <= figures["planned_gib"]


def test_a_decoded_token_is_one_graph_and_one_wait_and_reads_the_codes(counts):
    for figures in counts.decode().values():
        assert 4e9 < figures.pop("matrix_bytes") <= 0.35 * 30e9
        assert figures == {"launches": 0, "graph_launches": 1, "host_waits": 1}


def test_grpo_on_llama_3_fits_16_gib(program, tmp_path):
    figures = Counts(program, tmp_path).grpo()
    assert figures["tokens"] == 8 * (256 + 2048) and figures["kv_cache_tokens"] >= 256 + 8 * 2048
    assert figures["peak_gib"] <= figures["planned_gib"] <= 14.5
