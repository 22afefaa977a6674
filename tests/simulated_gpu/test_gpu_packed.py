"""Bases that come quantised, on the simulated card, against the CPU's reference implementations."""

import packers
import pytest
import reference
import tiny

GENTLE = {"quantization": None, "adapter.dropout": 0, "trainer.learning_rate": 0.001, "trainer.optimizer.eps": 0.01}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    llama = tiny.write_llama(folder / "llama", intermediate_size=96, num_hidden_layers=2)
    gpt_oss = reference.write_family(folder / "gpt_oss", "gpt_oss", intermediate_size=64, num_hidden_layers=2)
    return {
        "gptq": packers.write_packed(llama, folder / "gptq", "gptq")[0],
        "nvfp4": packers.write_packed(llama, folder / "nvfp4", "nvfp4", r"(_proj|lm_head)\.weight")[0],
        "gpt_oss": packers.write_mxfp4_experts(gpt_oss, folder / "mxfp4")[0],
    }


@pytest.mark.parametrize(
    ("name", "base", "precision"), [("t4", "gptq", "float16"), ("l4", "nvfp4", "bfloat16"), ("h100", "gpt_oss", "bfloat16")]
)
def test_training_with_the_self_check(checked, assert_as_on_cpu, bases, name, base, precision):
    changes = GENTLE | {"base_model": bases[base], "trainer.precision": precision}
    run, _ = checked(name, changes)
    assert "the kernels agree with their reference implementations" in run.log and "warning" not in run.log
    assert_as_on_cpu(run, changes)
