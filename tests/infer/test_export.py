"""Exports, loaded in the programs that they are meant for."""

import json
import resource
import shutil

import bitsandbytes.functional as bnb
import gguf
import pytest
import reference
import tiny
import torch
from safetensors.torch import load_file
from text_runs import PUBLISHED, ROWS, answers, base_of, logits, tuned
from transformers import AutoModelForCausalLM, AutoTokenizer

VARIED = {"adapter.use_rslora": True, "adapter.rank_pattern": {"k_proj": 2}}
WEIGHT = "model.layers.1.self_attn.k_proj.weight"


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama3-tied", VARIED),
        ("llama3-tied", {"adapter.use_dora": True, "adapter.modules_to_save": ["lm_head"]}),
        ("llama3-tied", {"adapter.target_modules": ["q_proj", "lm_head"]}),
        ("qwen3", {"adapter.trainable_token_indices": [5, 7, 300]}),
        ("phi3", {}),
        ("gemma2", {}),
    ],
)
def test_merged_is_the_model_that_was_trained(export, text_run, family, changes):
    run = text_run(family, json.dumps(changes))
    folder = export(run, "merged")
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    tiny.assert_close(logits(reference.load_base(folder), run), logits(tuned(run), run), 1e-4)
    assert AutoTokenizer.from_pretrained(folder).chat_template


def test_merging_into_the_original_weights(export, text_run, text_model):
    run = text_run("llama3-tied", json.dumps(VARIED))
    theirs = reference.with_saved_adapter(reference.load_base(text_model("llama3-tied")), run.summary["adapter"])
    ours = load_file(export(run, "merged", "--merge_into", "original", "--dtype", "bfloat16") / "model.safetensors")
    assert {tensor.dtype for tensor in ours.values()} == {torch.bfloat16}
    tiny.assert_close(ours[WEIGHT].float(), theirs.merge_and_unload().state_dict()[WEIGHT], 2**-8)


def test_nf4_is_the_merged_model_quantised(export, text_run):
    run = text_run("qwen3")
    model = reference.load_base(export(run, "nf4"))
    assert isinstance(model.get_parameter(WEIGHT).quant_state, bnb.QuantState)
    tiny.assert_close(logits(model, run), logits(reference.load_base(export(run, "merged"), {"bits": 4}), run), 1e-3)


def test_ludwigs_merge_setting(finetune, text_run):
    run = text_run("qwen3", json.dumps({"adapter.postprocessor.merge_adapter_into_base_model": True}))
    merged = reference.load_base(run.directory / "model" / "model_weights")
    tiny.assert_close(logits(merged, run), logits(tuned(run), run), 1e-4)
    loss = json.loads(finetune("evaluate", "-m", run.directory, "--json").stdout)["loss"]
    tiny.assert_close([loss], [run.summary["validation_loss"]], 1e-5)


def test_nothing_is_overwritten_unasked_or_left_half_written(export, text_run, tmp_path):
    run = text_run()
    for kind in ("merged", "gguf"):
        output = export(run, kind)
        stamp = output.stat().st_mtime_ns
        export(run, kind, code=2)
        export(
            run, kind, "--overwrite", code=4, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99999,) * 2)
        )
        assert output.stat().st_mtime_ns == stamp
        assert export(run, kind, "--overwrite").stat().st_mtime_ns > stamp
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Modelfile", "gguf", "merged"]
    for precious in (run.directory, run.adapter_file, tmp_path, run.checkpoints[0], run.directory / "summary.json"):
        export(run, "merged", "--overwrite", name=precious, code=2)
    export(text_run("gemma2"), "gguf", name="gemma", code=2)


def test_only_an_exported_model_is_overwritten(export, text_run, tmp_path):
    run = text_run()
    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.json").write_text('{"my": "app"}')
    (export(run, "merged") / "notes.txt").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    for kind, name in [("gguf", "project"), ("merged", "project"), ("gguf", "merged"), ("merged", "merged")]:
        export(run, kind, "--overwrite", name=name, code=2)
    assert sorted(tmp_path.rglob("*")) == before


def test_q8_0_as_the_gguf_library_makes_it(export, text_run):
    run = text_run("qwen3")
    merged = load_file(export(run, "merged") / "model.safetensors")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(export(run, "gguf", "--dtype", "q8_0")).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 3)
    assert len(tensors) == len(merged)
    for name, expected in merged.items():
        ours = tensors[names.get_name(name, try_suffixes=(".weight",))]
        assert ours.tensor_type.name == ("Q8_0" if expected.dim() == 2 else "F32")
        theirs = gguf.quantize(expected.numpy(), ours.tensor_type)
        assert (ours.data == theirs).all(), name


@pytest.mark.parametrize(
    "family",
    [
        "llama3-tied",
        "linear-biases",
        "yarn",
        "whole-mistral",
        "whole-qwen2",
        "qwen3",
        "phi3",
        "granite",
        "olmo2",
        "olmo3",
        "ministral3",
        *PUBLISHED,
    ],
)
def test_llama_cpp_gives_the_same_text(export, llama_cpp, text_run, family):
    run = text_run(family, json.dumps({} if family == "phi3" else VARIED))
    expected = [text.strip() for text in answers(tuned(run), run, ROWS[:2], max_new_tokens=8)]
    merged = export(run, "gguf")
    assert [llama_cpp(merged, row) for row in ROWS[:2]] == expected and any(expected)
    base = export(run, "gguf", "--no_adapter", "--dtype", "f32", name="base")
    assert llama_cpp(base, ROWS[0], "--lora", export(run, "gguf-adapter")) == expected[0]
    assert expected[0] != answers(base_of(run), run, ROWS[:1], max_new_tokens=8)[0].strip()


def test_other_types_are_left_to_llama_quantize(finetune, llama_cpp_programs, text_run, tmp_path):
    output = tmp_path / "model.gguf"
    arguments = ["export", "-m", text_run("qwen3").directory, "--format", "gguf", "--dtype", "q4_0", "--output", output]
    assert "llama-quantize, which is not on PATH" in finetune(*arguments, env={"PATH": ""}, code=4).stderr
    assert not any(tmp_path.iterdir())
    finetune(*arguments, env={"PATH": str(llama_cpp_programs)})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Modelfile", "model.gguf"]
    assert "Q4_0" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(output).tensors}


def test_a_llama_quantize_that_writes_nothing_is_a_failure(export, text_run, tmp_path):
    (tmp_path / "llama-quantize").symlink_to(shutil.which("true"))
    written = export(text_run("qwen3"), "gguf").read_bytes()
    output = export(text_run("qwen3"), "gguf", "--dtype", "q4_0", "--overwrite", env={"PATH": str(tmp_path)}, code=4)
    assert output.read_bytes() == written
