"""Qwen3.5, Gemma 4 and LFM2 on the simulated card, against the CPU path."""

import pytest
import tiny

GENTLE = {"trainer.learning_rate": 0.001, "trainer.optimizer.eps": 0.01}


@pytest.mark.parametrize(
    ("name", "model", "late", "changes"),
    [
        ("t4", "qwen3_5", "side", {"trainer.precision": "float16", "trainer.recompute": "offload"}),
        ("h100", "qwen3_5", "main", {"trainer.precision": "bfloat16", "adapter.dropout": 0}),
        ("l4", "lfm2", "main", {"trainer.precision": "fp8", "trainer.recompute": "full"}),
        ("t4", "gemma4-small", "side", {"trainer.recompute": "offload"}),
        ("h100", "gemma4-large", "main", {"trainer.precision": "bfloat16"}),
        ("l4", "gemma4-experts", "side", {"adapter.dropout": 0}),
    ],
)
def test_each_card(card, train_on, assert_as_on_cpu, family, tmp_path, name, model, late, changes):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_tree_rows(stretch=2)[:8])
    changes = GENTLE | family(model) | {"training_set": rows, "trainer.effective_batch_size": 4} | changes
    simulator = card(name, late=late)
    assert_as_on_cpu(train_on(simulator, changes), changes | {"trainer.share_prefix": False})
    assert {step["host_waits"] for step in simulator.steps()} == {1}


def test_shared_keys_cross_the_stages(card, train_on, assert_as_on_cpu, family):
    changes = GENTLE | family("gemma4-small") | {"trainer.pass_tokens": 48}
    assert_as_on_cpu(train_on(card("l4", cards=2), changes | {"backend.type": "pipeline"}), changes)


@pytest.mark.parametrize("model", ["qwen3_5", "gemma4-small", "lfm2"])
def test_the_self_check_passes_a_healthy_card(checked, family, model):
    run, _ = checked(changes=family(model) | {"trainer.precision": "bfloat16", "trainer.pass_tokens": 80})
    assert "the kernels agree with their reference implementations" in run.log and "warning" not in run.log
