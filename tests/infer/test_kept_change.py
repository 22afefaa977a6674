"""How much of a small change an export keeps, as PyTorch, bitsandbytes and the gguf library measure it in the file."""

import json
import shutil

import bitsandbytes.functional as bnb
import gguf
import pytest
import reference
import torch
from safetensors.torch import load_file, save_file

SMALL_CHANGE = {"trainer.epochs": 1, "trainer.learning_rate": 2e-5, "validation_set": None}


@pytest.fixture
def exported(finetune, tmp_path):
    def export(run, kind, *flags, **options):
        output = tmp_path / str(len(list(tmp_path.iterdir())))
        result = finetune(
            "export", "-m", run.directory, "--format", kind, "--output", output, "--json", *flags, **options
        )
        return output, json.loads(result.stdout or "null"), result.stderr

    return export


@pytest.fixture(scope="module")
def half_run(text_run, text_model, tmp_path_factory):
    """On a base in bfloat16, as published models are."""
    folder = shutil.copytree(text_model("qwen3"), tmp_path_factory.mktemp("half") / "model")
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    def make(**changes):
        return text_run("qwen3", json.dumps(SMALL_CHANGE | {"base_model": str(folder), "quantization": None} | changes))

    return make, tensors


def changes_of(run):
    adapter = load_file(run.adapter_file)
    return {
        key.removeprefix("base_model.model.").replace("lora_B.", ""): 2 * b @ adapter[key.replace("lora_B", "lora_A")]
        for key, b in adapter.items()
        if "lora_B" in key
    }


def share_kept(run, stored_change):
    changes = changes_of(run)
    kept = sum((stored_change(name).double() * change).sum() for name, change in changes.items())
    return (kept / sum(change.square().sum() for change in changes.values())).item()


def test_merged_takes_float32_where_bfloat16_loses_the_change(exported, half_run):
    make, base = half_run
    run = make()

    def kept_in(folder):
        tensors = load_file(folder / "model.safetensors")
        return share_kept(run, lambda name: tensors[name].float() - base[name].float())

    folder, result, _ = exported(run, "merged")
    assert result["dtype"] == "float32" and kept_in(folder) > 0.99 and result["change_kept"] > 0.99
    folder, result, log = exported(run, "merged", "--dtype", "bfloat16")
    assert result["change_kept"] == pytest.approx(kept_in(folder), abs=1e-3) and result["change_kept"] < 0.5
    assert f"warning: the export keeps {100 * result['change_kept']:.0f}%" in log

    large = make(**{"trainer.learning_rate": 0.01})
    assert exported(large, "merged")[1]["dtype"] == "bfloat16"
    in_place = make(**{"adapter.postprocessor.merge_adapter_into_base_model": True})
    assert kept_in(in_place.directory / "model/model_weights") > 0.99


def test_trained_rows_of_the_embedding_count_too(exported, half_run):
    run = half_run[0](**{"adapter.modules_to_save": ["embed_tokens"], "adapter.loraplus_lr_ratio": 1000})
    assert exported(run, "merged")[1]["dtype"] == "float32"


def test_gguf_takes_float32_where_float16_loses_the_change(exported, half_run):
    make, _ = half_run
    assert exported(make(**{"trainer.learning_rate": 0.01}), "gguf")[1]["dtype"] == "float16"
    assert exported(make(**{"trainer.learning_rate": 1e-6}), "gguf")[1]["dtype"] == "float32"
    assert exported(make(), "gguf-adapter")[1]["dtype"] == "float16"
    assert exported(make(**{"trainer.learning_rate": 1e-9}), "gguf-adapter")[1]["dtype"] == "float32"


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
def test_a_quantised_gguf_is_measured_as_stored(exported, text_run, llama_cpp_programs, dtype):
    """A Llama's q and k are stored in another order."""
    run, path = text_run("llama3-tied", '{"quantization": null}'), {"PATH": str(llama_cpp_programs)}

    def matrices(*flags):
        file, result, _ = exported(run, "gguf", *flags, env=path)
        tensors = [
            tensor
            for tensor in gguf.GGUFReader(file).tensors
            if tensor.name.startswith("blk") and len(tensor.shape) == 2
        ]
        return torch.cat(
            [
                torch.tensor(gguf.dequantize(t.data, t.tensor_type)).flatten()
                for t in sorted(tensors, key=lambda t: t.name)
            ]
        ), result

    base, merged = matrices("--no_adapter", "--dtype", "f32")[0], matrices("--dtype", "f32")[0]
    stored, result = matrices("--dtype", dtype)
    before = matrices("--no_adapter", "--dtype", dtype)[0] if dtype == "q8_0" else base
    kept = (stored - before).dot(merged - base) / (merged - base).square().sum()
    assert result["dtype"] == dtype and result["change_kept"] == pytest.approx(min(kept.item(), 1), abs=1e-3)


def test_nf4_merges_into_the_original_weights_or_refuses(exported, text_run, text_model):
    run = text_run("qwen3", json.dumps(SMALL_CHANGE | {"trainer.learning_rate": 5e-4}))
    folder, result, _ = exported(run, "nf4")

    def dequantised(model, name):
        weight = model.get_parameter(name)
        return bnb.dequantize_4bit(weight.data, weight.quant_state).float()

    base, model = reference.load_base(text_model("qwen3"), {"bits": 4}), reference.load_base(folder)
    assert result["merge_into"] == "original"
    assert share_kept(run, lambda name: dequantised(model, name) - dequantised(base, name)) > 0.9

    output, _, log = exported(run, "nf4", "--merge_into", "trained", code=2)
    assert "nothing is written" in log and not output.exists()


def test_a_quantised_gguf_merges_into_the_original_weights_where_that_keeps_more(
    exported, text_run, llama_cpp_programs
):
    run = text_run("qwen3", json.dumps(SMALL_CHANGE | {"trainer.learning_rate": 2e-3}))
    chosen, trained, original = (
        exported(run, "gguf", "--dtype", "iq4_nl", *flags, env={"PATH": str(llama_cpp_programs)})
        for flags in ([], ["--merge_into", "trained"], ["--merge_into", "original"])
    )
    assert trained[1]["change_kept"] < 0.9 <= chosen[1]["change_kept"]
    assert chosen[0].read_bytes() == original[0].read_bytes()
