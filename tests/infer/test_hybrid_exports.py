"""Qwen3.5, Gemma 4 and LFM2 after training: their answers here, in Transformers and in llama.cpp."""

import json

import pytest
import reference
import tiny
from servers import starter
from text_runs import ROWS, TEMPLATE, answers, logits, tuned

NAMES = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "gemma4-small", "gemma4-experts", "lfm2"]


@pytest.fixture
def hybrid_run(text_run):
    def make(name):
        """PEFT reaches Qwen3-Next's shared expert only as parameters, which a 4-bit module lacks."""
        return text_run(name, json.dumps({"trainer.epochs": 15} | ({"quantization": None} if "next" in name else {})))

    return make


@pytest.mark.parametrize("name", NAMES)
def test_answers_here_and_in_llama_cpp(assert_answers_agree, llama_cpp, hybrid_run, name):
    """With two rows at a time, a row takes the place of another's state."""
    base, untuned = assert_answers_agree(hybrid_run(name), batch_size=2)
    assert llama_cpp(base, ROWS[2]) == untuned


@pytest.mark.parametrize("name", NAMES)
def test_merged_and_nf4_load_in_transformers(export, hybrid_run, name):
    run = hybrid_run(name)
    tiny.assert_close(logits(reference.load_base(export(run, "merged")), run), logits(tuned(run), run), 1e-4)
    assert logits(reference.load_base(export(run, "nf4")), run).isfinite().all()


def test_llama_quantize_keeps_the_change_in_reordered_heads(finetune, llama_cpp_programs, hybrid_run, tmp_path):
    arguments = ["-m", hybrid_run("qwen3_5").directory, "--format", "gguf", "--dtype", "q4_0", "--json"]
    result = finetune("export", *arguments, "--output", tmp_path / "model.gguf", env={"PATH": str(llama_cpp_programs)})
    assert 0.9 < json.loads(result.stdout)["change_kept"] < 1.1


@pytest.mark.parametrize(("name", "cause"), [("qwen3_5-odd", "biases"), ("lfm2-biases", "biases")])
def test_what_llama_cpp_would_compute_otherwise_is_refused(finetune, text_run, tmp_path, name, cause):
    run = text_run(name, json.dumps({"trainer.epochs": 1}))
    result = finetune("export", "-m", run.directory, "--format", "gguf", "--output", tmp_path / "model.gguf", code=2)
    assert f"cannot follow this model's {cause}" in result.stderr


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4-small"])
def test_serving(hybrid_run, programs, environment, tmp_path_factory, name):
    run = hybrid_run(name)
    with starter(programs, environment, tmp_path_factory, run.directory)() as server:
        model, prompts = server.client.models.list().data[0].id, [TEMPLATE.format(**row) for row in ROWS[:2]]
        answer = server.client.completions.create(model=model, prompt=prompts, n=2, temperature=0, max_tokens=8)
    expected = answers(tuned(run), run, ROWS[:2], max_new_tokens=8)
    assert [choice.text for choice in answer.choices] == [text for text in expected for _ in range(2)]
