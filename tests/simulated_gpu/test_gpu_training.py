"""Whole runs of the CUDA build, against the CPU path."""

import json

import numpy as np
import pytest
import reference
import tiny
from jobs import Job, free_port

OFFLOADED = {"trainer.recompute": "offload", "trainer.pass_tokens": 48}
TABLES = {"adapter.modules_to_save": ["embed_tokens", "lm_head"]}
# A card rounds in an order of its own. A step of two rows would magnify that, as would Adam with a tiny eps.
STEADY = {"trainer.effective_batch_size": 5, "trainer.optimizer.eps": 0.01}


@pytest.mark.parametrize(
    ("name", "precision", "late", "changes"),
    [
        ("t4", "float32", "side", {}),
        ("t4", "float16", "main", OFFLOADED),
        ("t4", "float32", "main", {"quantization.bits": 8, "adapter.use_dora": True}),
        ("l4", "bfloat16", "side", OFFLOADED),
        ("l4", "fp8", "main", {"adapter.target_modules": ["q_proj", "v_proj"]}),
        ("l4", "float32", "side", {"quantization": None, "model_parameters.neftune_noise_alpha": 5} | TABLES),
        ("h100", "float16", "side", {"adapter.dropout": 0, "trainer.deterministic": True}),
        ("h100", "bfloat16", "main", {"adapter.dropout": 0}),
        ("h100", "fp8", "side", {"adapter.target_modules": ["q_proj", "v_proj"]}),
        ("h100", "fp8", "main", OFFLOADED),
    ],
)
def test_each_card_and_precision(card, train_on, assert_as_on_cpu, name, precision, late, changes):
    changes = changes | {"trainer.precision": precision}
    assert_as_on_cpu(train_on(card(name, late=late), changes), changes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("h100", {"trainer.type": "dpo", "trainer.precision": "bfloat16"}),
        ("t4", {"trainer.type": "reward", "trainer.precision": "float16"}),
        ("l4", {"trainer.type": "kto", "trainer.precision": "fp8"}),
        ("l4", {"trainer.type": "orpo", "trainer.pass_tokens": 1} | TABLES),
    ],
)
def test_preferences(card, train_on, assert_as_on_cpu, tmp_path, name, changes):
    ids = [row["input_ids"] for row in tiny.make_rows(24)]
    pairs = [{"prompt_ids": row[:8], "chosen_ids": row[8:], "rejected_ids": row[:6:-1]} for row in ids]
    rows, held_out = (tiny.write_rows(tmp_path / f"{first}.jsonl", pairs[first : first + 12]) for first in (0, 12))
    changes = changes | {"training_set": rows, "validation_set": held_out, "trainer.learning_rate": 0.001}
    assert_as_on_cpu(train_on(card(name), changes), changes)


@pytest.mark.parametrize(("name", "model"), [("t4", "mistral"), ("h100", "gemma2"), ("l4", "gemma3")])
def test_windows_and_soft_caps_over_a_shared_prefix(card, train_on, assert_as_on_cpu, family, name, model):
    run = train_on(card(name), family(model))
    assert run.summary["computed_tokens"] < 0.9 * run.summary["tokens"]
    assert_as_on_cpu(run, family(model))


@pytest.mark.parametrize(
    ("name", "model", "changes"),
    [
        ("h100", "granite", {"adapter.trainable_token_indices": [1, 5, 9], "trainer.precision": "bfloat16"}),
        ("t4", "olmo3", {"adapter.target_modules": ["q_proj", "down_proj", "lm_head"]} | OFFLOADED),
        ("l4", "ministral3", {}),
    ],
)
def test_other_families_and_trained_embeddings(card, train_on, assert_as_on_cpu, family, name, model, changes):
    changes = changes | family(model)
    assert_as_on_cpu(train_on(card(name), changes), changes)


@pytest.mark.parametrize(
    ("name", "model", "changes"),
    [
        ("h100", None, {"trainer.precision": "bfloat16"}),  # flash
        ("t4", None, {"trainer.deterministic": True} | OFFLOADED),  # memory-efficient
        ("l4", "gemma2", {}),  # plain
        ("l4", "mistral", {"trainer.precision": "float16"}),  # flash, and plain where the window cuts
    ],
)
def test_prefix_trees(card, train_on, assert_as_on_cpu, family, tmp_path, name, model, changes):
    changes = changes | (family(model) if model else {})
    changes |= {"training_set": tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_tree_rows())}
    changes |= {"trainer.effective_batch_size": 12}
    run = train_on(card(name), changes)
    assert run.summary["computed_tokens"] < 0.7 * run.summary["tokens"]
    assert_as_on_cpu(run, changes | {"trainer.share_prefix": False})


def test_equal_rows_go_to_cudnn(card, train_on, assert_as_on_cpu, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(3, prefix=0, shortest=256, longest=256))
    changes = {"training_set": rows, "trainer.effective_batch_size": 2, "trainer.precision": "bfloat16"}
    h100 = card()
    assert_as_on_cpu(train_on(h100, changes), changes)
    assert h100.totals()["cudnn_attention_calls"] == 2 * 2 * 3  # steps, directions, layers


@pytest.mark.parametrize("late", ["side", "main"])
@pytest.mark.parametrize("backend", ["local", "fsdp", "pipeline"])
def test_each_backend_on_two_ranks(card, train_on, assert_as_on_cpu, backend, late):
    assert_as_on_cpu(train_on(card("l4", cards=2, late=late), OFFLOADED, "--backend", backend))


def test_a_middle_stage_keeps_one_order_of_transfers(card, train_on, assert_as_on_cpu):
    cards = card("t4", cards=3)
    assert_as_on_cpu(train_on(cards, {"trainer.pass_tokens": 40}, "--backend", "pipeline"))
    assert cards.totals()["communicators"] == 1


def test_the_simulator_shows_a_missing_wait_in_either_direction(card, train_on, assert_as_on_cpu):
    assert "diverged" in train_on(card(late="side", faults="main-waits"), OFFLOADED, code=5).log
    run = train_on(card(late="main", faults="side-waits"), OFFLOADED)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_as_on_cpu(run)


def test_gemma_3_avoids_float16(card, train_on, family):
    log = train_on(card("t4"), family("gemma3") | {"trainer.precision": "auto"}).log
    assert "this model overflows float16" in log and "Tesla T4; float32" in log
    assert "Tesla T4; float16" in train_on(card("t4", computes=False), {"trainer.precision": "auto"}).log


def test_the_adapter_stays_on_the_device_yet_survives_divergence(card, train_on):
    t4 = card("t4")
    good = train_on(t4, {"trainer.effective_batch_size": 2})
    assert max(step["bytes_to_host"] for step in t4.steps()) < 100
    optimizer = {"type": "adamw", "weight_decay": 1e9}  # multiplies the adapter until it overflows
    ruined = train_on(card("t4"), {"trainer.optimizer": optimizer, "trainer.effective_batch_size": 2}, code=5)
    assert ruined.adapter.keys() == good.adapter.keys()
    assert all(np.isfinite(values).all() for values in ruined.adapter.values())


def test_free_memory_is_measured_after_nccl_has_its_buffers(card, train_on):
    def limit(mib):
        cards = card("t4", cards=2, computes=False)
        run = train_on(cards, {}, "--backend", "fsdp", env={"SIMULATED_GPU_NCCL_MIB": str(mib)})
        return run.summary["plan"]["stages"][0]["limit_gib"]

    assert limit(0) - limit(1024) == pytest.approx(2)  # the all-reduce's and the all-gather's


def test_slurm_tasks_with_a_gpu_each_plan_for_all_of_it(card, program, prepare, environment, tmp_path):
    arguments, directory = prepare({"trainer.epochs": 1}, nproc=None)
    command = list(map(str, [program, *arguments, "--master_addr", "127.0.0.1", "--master_port", free_port()]))
    variables = environment | card("t4", computes=False).variables()
    variables |= {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "n[1]"}
    tasks = []
    for rank in "01":
        (tmp_path / rank).mkdir()
        own = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "CUDA_VISIBLE_DEVICES": rank}
        tasks.append(Job(command, tmp_path / rank, variables | own))
    for task in tasks:
        task.expect(0)
    assert tiny.Run(directory).summary["plan"]["stages"][0]["limit_gib"] > 13


@pytest.mark.parametrize("cards", [1, 2])
def test_a_fatal_error_is_the_machines(card, train_on, cards):
    log = train_on(card(cards=cards, computes=False, faults="illegal-access-2"), code=4).log
    assert "the GPU failed: an illegal memory access" in log and "a bug" not in log


def test_a_failure_of_cublaslt_is_named(card, train_on):
    assert "CUBLAS_STATUS_INTERNAL_ERROR" in train_on(card(computes=False, faults="heuristic"), code=4).log


def test_a_sweep_replaces_a_worker_whose_gpu_has_failed(card, finetune, prepare):
    """Each trial has 4 steps, and a process fails after its sixth."""
    arguments, _ = prepare({"trainer.epochs": 1})
    variables = card(computes=False, faults="illegal-access-6").variables()
    lines = finetune("sweep", *arguments, "--json", "--grid", "adapter.r=1,2,3", env=variables).stdout.splitlines()
    errors = [trial.get("error") for trial in map(json.loads, lines)]
    assert errors[0] is None and "the GPU failed" in errors[1] and errors[2] is None


@pytest.mark.parametrize(("workers", "keeps_layers"), [(1, True), (2, False)])
def test_workers_that_share_a_card_leave_its_idle_memory(card, finetune, prepare, workers, keeps_layers):
    arguments, _ = prepare({"trainer.epochs": 1, "quantization": {"bits": 4}}, workers)
    variables = card(computes=False).variables()
    lines = finetune("sweep", *arguments, "--json", "--grid", "adapter.r=1,2", env=variables).stdout.splitlines()
    kept = [json.loads(line)["plan"]["stages"][0]["dequantised_layers"] > 0 for line in lines]
    assert kept == [keeps_layers] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16", "fp8"])
@pytest.mark.parametrize(
    "model", ["llama3-tied", "mistral", "gemma2", "qwen2_moe", "gpt_oss", "qwen3_5", "gemma4-small", "lfm2"]
)
def test_a_real_card(require_card, train, assert_as_on_cpu, family, model, precision):
    require_card(precision)
    # In 16 bits, rounding flips near ties of the router, and the gradient jumps. So there a token takes all 6 experts.
    has_experts = model in reference.MIXTURES
    settings = {"num_experts_per_tok": 6} if has_experts and precision != "float32" else {}
    if model == "qwen3_5":  # FP8 needs the gates' projections to have 16 outputs, as in the published models
        settings = {"linear_num_value_heads": 16, "linear_value_head_dim": 8}
    changes = family(model, **settings) | {"trainer.precision": precision} | STEADY
    if has_experts or model == "qwen3_5":
        changes |= {"adapter.dropout": 0, "trainer.learning_rate": 0.001}
    assert_as_on_cpu(train({"trainer.epochs": 1} | changes), changes)
