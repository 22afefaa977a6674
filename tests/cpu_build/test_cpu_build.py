"""Without LibTorch's CUDA half, merely making one of its objects is an error, which a CUDA build does not show."""

import functools
import json
import subprocess

import pytest
import tiny


@pytest.fixture
def cpu_build(finetune):
    return functools.partial(finetune, program="finetune_for_cpu")


def test_it_has_no_cuda_and_says_so(programs, cpu_build):
    assert "libtorch_cuda" not in subprocess.check_output(["ldd", programs / "finetune_for_cpu"], text=True)
    assert "this build has no CUDA" in cpu_build("doctor").stdout


@pytest.mark.parametrize(("backend", "ranks"), [("local", 1), ("fsdp", 2), ("pipeline", 2)])
def test_it_trains_alike_and_the_result_can_be_used(cpu_build, prepare, train, tmp_path, backend, ranks):
    changes = {"trainer.recompute": "offload"}
    arguments, directory = prepare(changes, ranks)
    run = tiny.Run(directory, cpu_build(*arguments, "--backend", backend).stderr)
    tiny.assert_close(run.column("loss"), train(changes, "--device", "cpu").column("loss"), 1e-4)
    scores = json.loads(cpu_build("evaluate", "--model_path", directory, "--json").stdout)
    assert scores["adapter"]["loss"] == pytest.approx(min(run.column("loss", "evaluation")), rel=1e-4)
    cpu_build("export", "--model_path", directory, "--format", "merged", "--output", tmp_path / "merged")
    assert (tmp_path / "merged/config.json").exists()
