"""Mixtures of experts on the simulated card, against the CPU path."""

import pytest

# Rounding flips near ties of the router, which only short runs at a low rate do not magnify.
GENTLE = {"adapter.dropout": 0, "trainer.learning_rate": 0.001, "trainer.optimizer.eps": 0.01}
BALANCED = {"trainer.router_aux_loss_coef": 0.1}


@pytest.mark.parametrize(
    ("name", "model", "late", "changes"),
    [
        ("t4", "mixtral", "side", {"trainer.precision": "float16", "trainer.recompute": "offload"} | BALANCED),
        ("t4", "gpt_oss", "main", {"quantization.bits": 8, "adapter.target_parameters": ["router.weight"]}),
        ("l4", "qwen2_moe", "main", {"trainer.precision": "fp8", "trainer.recompute": "full"} | BALANCED),
        ("h100", "granitemoe", "side", {"trainer.precision": "bfloat16", "quantization": None}),
    ],
)
def test_each_card(card, train_on, assert_as_on_cpu, family, name, model, late, changes):
    changes = GENTLE | family(model) | changes
    simulator = card(name, late=late)
    assert_as_on_cpu(train_on(simulator, changes), changes)
    assert {step["host_waits"] for step in simulator.steps()} == {1}


@pytest.mark.parametrize("late", ["side", "main"])
def test_a_gather_never_overwrites_experts_in_use(card, train_on, assert_as_on_cpu, family, late):
    changes = GENTLE | family("olmoe") | BALANCED
    assert_as_on_cpu(train_on(card("l4", cards=2, late=late), changes | {"backend.type": "fsdp"}), changes)


def test_the_self_check_passes_a_healthy_card(checked, family):
    run, _ = checked(changes=GENTLE | family("gpt_oss") | {"trainer.precision": "bfloat16", "trainer.pass_tokens": 80})
    assert "the kernels agree with their reference implementations" in run.log and "warning" not in run.log


@pytest.mark.parametrize(
    ("kernel", "op"),
    [
        ("grouped_matmul_kernel", "the experts' matmul"),
        ("grouped_gradient_kernel", "the gradient of the experts' adapter"),
        ("route_backward_kernel", "the router's gradient"),
        ("count_choices_kernel", "counting the chosen experts"),
        ("sum_slots_kernel", "the sum over experts"),
        ("weighted_glu_kernel", "the experts' GLU"),
        ("add_sinks_kernel", "attention's sinks"),
        ("route_kernel", "the choice of experts"),
        ("sort_slots_kernel", "sorting by expert"),
    ],
)
def test_the_self_check_finds_a_faulty_kernel(checked, family, kernel, op):
    changes = GENTLE | family("gpt_oss") | {"trainer.precision": "bfloat16", "trainer.pass_tokens": 40}
    assert f"{op} (" in checked(changes=changes, faults=kernel, code=4)[0].log
