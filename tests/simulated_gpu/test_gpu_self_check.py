"""The self-check and `doctor`, on healthy cards and on cards with a fault."""

import json

import pytest
import tiny
from byte_model import make_pairs, write_byte_model

BFLOAT16 = {"trainer.precision": "bfloat16"}
FP8 = {"trainer.precision": "fp8"}


@pytest.fixture(scope="module")
def with_text(tmp_path_factory):
    """The changes for a model that can predict. It is not quantised, so that decoding is by matmuls too."""
    folder = tmp_path_factory.mktemp("text")
    rows = [{"prompt": pair["prompt"], "answer": pair["chosen"]} for pair in make_pairs(12)]
    changes = {"base_model": write_byte_model(folder / "model"), "quantization": None, "validation_set": None}
    changes |= {"training_set": tiny.write_rows(folder / "rows.jsonl", rows)}
    return changes | {"generation": {"do_sample": False, "max_new_tokens": 3}}


def test_the_self_check_runs_once_changes_nothing_and_keeps_the_fastest(checked, card, train_on, tmp_path):
    first, _ = checked()
    assert (
        "the kernels agree with their reference implementations" in first.log
        and "flash attention, and cuDNN" in first.log
    )
    assert "warning" not in first.log
    again, h100 = checked()
    assert "self-check" not in again.log
    assert all(step["algorithm_6"] > 0 and step["algorithm_21"] == 0 for step in h100.steps())
    assert all(step["heuristic_queries"] == 0 for step in h100.steps())

    assert first.adapter_file.read_bytes() == again.adapter_file.read_bytes()

    # With nothing timed, the choices are the same too.
    untimed = BFLOAT16 | {"trainer.deterministic": True}
    skipped = train_on(card(), untimed)
    assert "FINETUNE_SKIP_SELF_CHECK is set" in skipped.log
    assert checked(changes=untimed)[0].adapter_file.read_bytes() == skipped.adapter_file.read_bytes()

    assert "self-check" in checked(env={"SIMULATED_GPU_DRIVER": "13010"})[0].log
    for record in (tmp_path / "cache/self-check").iterdir():
        record.write_text(record.read_text().replace("tokens", "tokenz"))
    assert "agree with their reference implementations" in checked()[0].log


@pytest.mark.parametrize(
    ("name", "backend", "changes"),
    [
        ("l4", "fsdp", {"trainer.precision": "fp8", "trainer.recompute": "offload"}),
        ("t4", "pipeline", {"trainer.precision": "float16", "quantization.bits": 8, "adapter.use_dora": True}),
    ],
)
def test_the_self_check_passes_on_two_ranks(checked, assert_as_on_cpu, name, backend, changes):
    run, _ = checked(name, changes, "--backend", backend, cards=2, late="main")
    assert "agree with their reference implementations" in run.log and "warning" not in run.log
    assert_as_on_cpu(run, changes)


def flash_microseconds(cache):
    (record,) = (cache / "self-check").iterdir()
    findings = json.loads(record.read_text())["findings"]
    (flash,) = [finding[0] for subject, finding in findings.items() if "methods" in subject]
    return flash["ragged_us"]


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    """A cache for the card without faults, which is thus checked only once."""
    return tmp_path_factory.mktemp("steady")


@pytest.mark.parametrize("fault", ["stalls", "slow-host", "cold-clock"])
def test_timing_is_not_misled(checked, steady, tmp_path, fault):
    checked(env={"FINETUNE_CACHE": str(steady)})
    _, h100 = checked(faults=fault)
    assert all(step["algorithm_6"] > 0 and step["algorithm_21"] == 0 for step in h100.steps())
    assert flash_microseconds(tmp_path / "cache") == flash_microseconds(steady)


def test_candidates_that_disagree_are_dropped(checked, assert_as_on_cpu):
    for _ in ("found", "cached"):
        run, h100 = checked(faults="flash,cudnn,algorithm-21")
        tiny.assert_says(run.log, r"warning: self-check: flash attention \(.*\) is off by")
        tiny.assert_says(run.log, r"warning: self-check: cuDNN attention \(.*\) is off by")
        assert all(step["flash_attention_calls"] == step["algorithm_21"] == 0 for step in h100.steps())
        assert_as_on_cpu(run, BFLOAT16)


@pytest.mark.parametrize("self_check", [False, True])
def test_if_all_suggestions_are_known_to_be_faulty_it_asks_again(
    card, train_on, assert_as_on_cpu, tmp_path, self_check
):
    h100 = card(faults="only-split-k", self_check=self_check)
    run = train_on(h100, env={"FINETUNE_CACHE": str(tmp_path)})
    assert "warning" not in run.log and h100.totals()["algorithm_66"] == 0
    assert_as_on_cpu(run)


@pytest.mark.parametrize("changes", [{}, {"trainer.deterministic": True}])
def test_a_ban_spares_the_rest_of_the_family(checked, assert_as_on_cpu, changes):
    """Long sums are offered only split forms of algorithm 21, which are wrong. Unsplit, it is the only sound one."""
    faults = "only-split-k,split-k,algorithm-6,algorithm-0"
    found, _ = checked("t4", changes, faults=faults)
    tiny.assert_says(found.log, r"warning: self-check: matmul \(.*algorithm 21 in configuration .*\) is off by")
    cached, _ = checked("t4", changes, faults=faults)
    assert "warning" not in cached.log and found.adapter_file.read_bytes() == cached.adapter_file.read_bytes()
    assert_as_on_cpu(found, changes)


@pytest.mark.parametrize(
    ("faults", "uses_reference"), [("algorithm-21", False), ("only-split-k,split-k,algorithm-6,algorithm-0", True)]
)
def test_an_unchecked_relative_of_a_ban_never_runs(checked, assert_as_on_cpu, tmp_path, faults, uses_reference):
    """A matmul of one token has a tile of its own, which training's check never meets."""
    one_label = [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}]
    changes = {"validation_set": tiny.write_rows(tmp_path / "rows.jsonl", one_label)}
    checked("t4", changes, faults=faults)
    run, _ = checked("t4", changes, faults=faults)
    assert run.log.count("run in float32 instead") == int(uses_reference)
    assert_as_on_cpu(run, changes)


def test_fp8_accumulates_fast_where_that_is_sound_and_faster(checked, assert_as_on_cpu):
    for _ in ("found", "cached"):
        run, h100 = checked("h100", FP8)
        assert "warning" not in run.log and all(step["fast_accumulations"] > 0 for step in h100.steps())
        assert_as_on_cpu(run, FP8)
    for run, h100 in (
        checked("h100", FP8 | {"trainer.deterministic": True}),
        checked("h100", FP8, env={"FINETUNE_SKIP_SELF_CHECK": "1"}),
    ):
        assert h100.totals()["fast_accumulations"] == 0, run.log


@pytest.mark.parametrize(("name", "faults"), [("l4", ""), ("h100", "fast-accumulation")])
def test_fast_accumulation_that_is_no_faster_or_is_off_is_dropped(checked, assert_as_on_cpu, name, faults):
    run, simulator = checked(name, FP8, faults=faults)
    assert simulator.totals()["fast_accumulations"] > 0 and "warning" not in run.log
    assert all(step["fast_accumulations"] == step["algorithm_21"] == 0 for step in simulator.steps())
    assert_as_on_cpu(run, FP8)


def test_cudnn_is_dropped_if_its_workspace_is_not_as_planned(checked):
    run, _ = checked(faults="cudnn-workspace")
    assert "cuDNN attention takes more memory than is planned" in run.log and "and cuDNN" not in run.log


def test_a_deterministic_run_keeps_the_first_suggestion(checked):
    run, t4 = checked("t4", {"trainer.deterministic": True})
    assert "agree with their reference implementations" in run.log
    assert all(step["algorithm_21"] > 0 and step["algorithm_6"] == 0 for step in t4.steps()[2:])


@pytest.mark.parametrize(
    ("faults", "op"),
    [
        ("rms_norm_backward_kernel", "RMSNorm's gradient"),
        ("a_gradient_kernel", "LoRA's gradient of A"),
        ("quantize_four_bit_kernel", "4-bit quantisation"),
        ("algorithm-21,algorithm-6,algorithm-0", "no sound algorithm for a matmul"),
        ("efficient,merge_attention_kernel", "memory-efficient attention"),
    ],
)
def test_if_nothing_agrees_the_op_is_named(checked, faults, op):
    run, _ = checked("t4", {}, faults=faults, code=4)
    assert op in run.log.partition("error: ")[2] and "trainer.kernels: plain" in run.log
    assert not (run.directory / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    "changes",
    [{}, {"trainer.precision": "fp8"}, {"quantization.bits": 8, "model_parameters.neftune_noise_alpha": 5}],
)
def test_plain_kernels_use_none_of_ours(checked, assert_as_on_cpu, changes):
    run, l4 = checked("l4", changes | {"trainer.kernels": "plain"})
    assert "trainer.kernels is plain" in run.log
    assert not any(total for name, total in l4.totals().items() if name.startswith(("own_", "algorithm_", "flash_")))
    assert_as_on_cpu(run, changes)


def doctor(finetune, simulator, *args, code=0):
    result = finetune("doctor", "--json", *args, env=simulator.variables(), code=code)
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def test_doctor_passes_a_healthy_card(finetune, card):
    checks, _ = doctor(finetune, card(), "--nproc", 1)
    assert all(check["ok"] for check in checks)
    tiny.assert_says(checks[-1]["detail"], r"sm_90.* (\d{3}) of \1 kernel checks")


def test_doctor_names_faulty_kernels_and_a_faulty_collective(finetune, card):
    kernels = {"rope_kernel": "rope", "fused_glu_kernel": "fused swiglu", "fused_glu_backward_kernel": "fused geglu"}
    kernels |= {"fused_rms_norm_kernel": "fused rms_norm", "fused_rope_backward_kernel": "fused rope"}
    kernels |= {"four_bit_projection_kernel": "4-bit projection", "lora_down_kernel": "lora down"}
    kernels |= {"merge_splits_kernel": "cached attention"}
    checks, log = doctor(finetune, card("t4", faults=",".join([*kernels, "all-gather"])), code=4)
    failed = {check["check"].partition(" (")[0] for check in checks if not check["ok"]}
    assert failed == {*kernels.values(), "GPU 0"}
    assert checks[-1]["check"] == "NCCL" and "an all-gather gave wrong values" in log


@pytest.mark.parametrize("variable", ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"])
def test_float32_is_never_tf32(checked, assert_as_on_cpu, finetune, card, with_text, variable):
    run, h100 = checked("h100", with_text, env={variable: "1"})
    assert "agree with their reference implementations" in run.log and "warning" not in run.log
    assert run.log.count(f"{variable} does not apply") == 1 and h100.totals()["tf32_matmuls"] == 0
    assert_as_on_cpu(run, with_text)

    predict = ["predict", "--model_path", run.directory, "--dataset", with_text["training_set"]]
    for command in (["doctor", "--nproc", 1], [*predict, "--set", "trainer.kernels=plain"]):
        a100 = card("a100")
        finetune(*command, env=a100.variables() | {variable: "1"})
        assert a100.totals()["tf32_matmuls"] == 0
