"""Bases that come quantised, on the simulated card, against the CPU's reference implementations."""

import json

import packers
import pytest
import reference
import tiny
from byte_model import BOS, EOS, make_pairs, write_byte_tokenizer

GENTLE = {"quantization": None, "adapter.dropout": 0, "trainer.learning_rate": 0.001, "trainer.optimizer.eps": 0.01}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    llama = tiny.write_llama(folder / "llama", intermediate_size=96, num_hidden_layers=2)
    mixtral = reference.write_family(folder / "mixtral", "mixtral", intermediate_size=64, num_hidden_layers=2)
    return {
        "gptq": packers.write_packed(llama, folder / "gptq", "gptq")[0],
        "nvfp4": packers.write_packed(llama, folder / "nvfp4", "nvfp4", r"(_proj|lm_head)\.weight")[0],
        "mixtral": packers.write_packed(mixtral, folder / "mxfp4", "mxfp4")[0],
    }


@pytest.mark.parametrize(
    ("name", "base", "precision"),
    [("t4", "gptq", "float16"), ("l4", "nvfp4", "bfloat16"), ("h100", "mixtral", "float16")],
)
def test_training_with_the_self_check(checked, assert_as_on_cpu, bases, name, base, precision):
    changes = GENTLE | {"base_model": bases[base], "trainer.precision": precision}
    run, _ = checked(name, changes)
    assert "the kernels agree with their reference implementations" in run.log and "warning" not in run.log
    assert_as_on_cpu(run, changes)


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_decoding_gives_the_dequantised_models_answers(card, train, finetune, tmp_path, family):
    """From the codes, on the CPU and by graphs."""
    settings = {
        "vocab_size": EOS + 1,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "intermediate_size": 64,
        "head_dim": 16,
    }
    source = reference.write_family(tmp_path / "source", family, **settings)
    write_byte_tokenizer(source)
    packed, plain = (
        packers.write_mxfp4_experts(source, tmp_path)
        if family == "gpt_oss"
        else packers.write_packed(source, tmp_path, "gptq")
    )
    rows = [{"prompt": pair["prompt"], "answer": pair["chosen"]} for pair in make_pairs(5)]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    changes = GENTLE | {"training_set": rows, "validation_set": None, "trainer.epochs": 1}
    changes |= {"generation": {"do_sample": False, "max_new_tokens": 6}}

    def predict(run, *flags, **options):
        return finetune("predict", "--model_path", run.directory, "--dataset", rows, "--json", *flags, **options).stdout

    expected = predict(train(changes | {"base_model": plain}, "--device", "cpu"), "--device", "cpu")
    run, simulator = train(changes | {"base_model": packed}, "--device", "cpu"), card("l4", self_check=True)
    assert predict(run, "--device", "cpu") == predict(run, env=simulator.variables()) == expected
    assert simulator.totals()["graph_launches"] > 0 and json.loads(expected.splitlines()[0])["response"]
