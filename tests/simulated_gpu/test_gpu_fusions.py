"""The kernels fused with LoRA's work, in whole runs. By the simulated clock, each is faster than its separate ops."""

import pytest
import tiny

BFLOAT16 = {"trainer.precision": "bfloat16"}


def fused_launches(simulator):
    """The self-check takes a step too, so the first two counts include its launches."""
    return [step["fused_launches"] for step in simulator.steps()[2:]]


@pytest.mark.parametrize(
    ("name", "model", "precision", "changes"),
    [
        ("h100", "llama3-tied", "bfloat16", {"adapter.dropout": 0, "adapter.r": 20}),
        ("h100", "llama3-tied", "fp8", {"trainer.recompute": "partial"}),
        ("l4", "mistral", "fp8", {"trainer.recompute": "full", "adapter.target_modules": ["k_proj", "up_proj"]}),
        ("t4", "llama3-tied", "float16", {"trainer.recompute": "offload", "trainer.pass_tokens": 48}),
        ("t4", "linear-biases", "float16", {"adapter.use_dora": True}),
        ("l4", "qwen3", "float16", {}),
        ("l4", "gemma2", "float16", {}),
        ("a100", "granite", "float16", {"quantization": None}),
        ("a100", "olmo2", "float16", {}),  # in 8 bits, the CPU's own two paths differ by 0.5% on this model
        ("a100", "phi3", "float16", {"quantization.bits": 8}),
    ],
)
def test_fused_runs_have_the_cpus_losses(checked, assert_as_on_cpu, family, name, model, precision, changes):
    # Four whole steps: in FP8, the gradient of a step with two rows differs by 5% between the CPU's own two paths.
    changes = changes | family(model) | {"trainer.precision": precision, "trainer.effective_batch_size": 5}
    run, simulator = checked(name, changes)
    assert "warning" not in run.log and min(fused_launches(simulator)) > 0
    assert_as_on_cpu(run, changes)


def test_a_faulty_fusion_is_dropped_and_the_others_stay(checked, assert_as_on_cpu):
    found, h100 = checked(faults="fused_glu_backward_kernel")
    tiny.assert_says(found.log, r"warning: self-check: fused GLU's gradient.* is off by .* It is not used")
    assert "fused RMSNorm" not in found.log and min(fused_launches(h100)) > 0
    assert_as_on_cpu(found, BFLOAT16)
    cached, _ = checked(faults="fused_glu_backward_kernel")
    assert "self-check" not in cached.log and cached.adapter_file.read_bytes() == found.adapter_file.read_bytes()


def test_slower_fusions_are_not_used(checked):
    run, h100 = checked(faults="slow-fused_")
    tiny.assert_says(run.log, r"; 0 of [1-9]\d* fusions are faster")
    assert "warning" not in run.log and max(fused_launches(h100)) == 0


@pytest.mark.parametrize("precision", ["bfloat16", "fp8"])
def test_layers_that_stay_dequantised_change_no_result(card, train_on, precision):
    changes = {"trainer.precision": precision, "trainer.pass_tokens": 64, "trainer.checkpoints_per_epoch": 2}
    kept, replayed = train_on(card(), changes), train_on(card(), changes | {"trainer.recompute": "full"})
    assert [run.summary["plan"]["stages"][0]["dequantised_layers"] for run in (kept, replayed)] == [3, 0]
    assert kept.adapter_file.read_bytes() == replayed.adapter_file.read_bytes()
