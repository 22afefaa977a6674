"""Mixtures of experts after training: their answers, and their exports in the programs that those are meant for."""

import json
import re

import bitsandbytes.functional as bnb
import gguf
import pytest
import reference
import tiny
import torch
from safetensors.torch import load_file
from servers import starter
from text_runs import ROWS, TEMPLATE, answers, base_of, logits, tuned

FAMILIES = ["qwen3_moe", "qwen2_moe", "mixtral", "olmoe", "granitemoe", "gpt_oss"]


@pytest.fixture
def mixture_run(text_run):
    def make(name):
        router = "router.weight" if name in ("granitemoe", "gpt_oss") else "gate.weight"
        changes = {"adapter.target_parameters": [router], "adapter.rank_pattern": {"experts.down_proj": 2}}
        return text_run(name, json.dumps(changes | {"trainer.epochs": 15}))

    return make


@pytest.mark.parametrize("name", FAMILIES)
def test_answers_here_and_in_llama_cpp(assert_answers_agree, mixture_run, name):
    assert_answers_agree(mixture_run(name), batch_size=1)


@pytest.mark.parametrize("name", FAMILIES)
def test_merged_and_nf4_load_in_transformers(export, mixture_run, name):
    run = mixture_run(name)
    merged = export(run, "merged")
    tiny.assert_close(logits(reference.load_base(merged), run), logits(tuned(run), run), 1e-4)
    packed = dict(reference.load_base(export(run, "nf4")).named_parameters())
    for key, weight in reference.load_base(merged).named_parameters():
        if re.search(r"(self_attn|shared_expert)\.\w+_proj\.weight", key):
            assert (
                torch.dist(bnb.dequantize_4bit(packed[key].data, packed[key].quant_state), weight) < 0.1 * weight.norm()
            )
        else:
            assert torch.equal(packed[key], weight), key


def test_an_nf4_export_is_a_base_again(export, mixture_run, train):
    changes = {"adapter.dropout": 0, "trainer.epochs": 1}
    folder = export(mixture_run("qwen2_moe"), "nf4")
    summary = train(changes | {"base_model": folder}).summary
    loaded = reference.with_saved_adapter(reference.load_base(folder), summary["adapter"])
    tiny.assert_close([summary["validation_loss"]], [reference.validation_loss(loaded)], 1e-3)


def test_llama_quantize_takes_the_stacks(finetune, llama_cpp_programs, mixture_run, tmp_path):
    arguments = ["-m", mixture_run("olmoe").directory, "--format", "gguf", "--dtype", "q4_0", "--json"]
    result = finetune("export", *arguments, "--output", tmp_path / "model.gguf", env={"PATH": str(llama_cpp_programs)})
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert (types["blk.1.ffn_up_exps.weight"], types["blk.1.ffn_gate_inp.weight"]) == ("Q4_0", "F32")
    assert json.loads(result.stdout)["change_kept"] > 0.8


def test_what_llama_cpp_would_compute_otherwise_is_refused(finetune, text_run, tmp_path):
    run = text_run("qwen3_moe-odd", json.dumps({"trainer.epochs": 1}))
    result = finetune("export", "-m", run.directory, "--format", "gguf", "--output", tmp_path / "model.gguf", code=2)
    assert "cannot follow this model's norm_topk_prob" in result.stderr


# vLLM 0.36's names: the block, and then an expert's gate, up and down. The router is always `gate`.
VLLM = {
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    "granitemoe": ("block_sparse_moe", "gate_proj", "up_proj", "down_proj"),
}


@pytest.mark.parametrize("name", VLLM)
def test_vllms_layout_has_each_experts_change(export, mixture_run, name):
    """vLLM adds lora_alpha / r times B A to the module that a key names."""
    run = mixture_run(name)
    folder = export(run, "vllm-adapter")
    config, tensors = (
        json.loads((folder / "adapter_config.json").read_text()),
        load_file(folder / "adapter_model.safetensors"),
    )
    assert config["r"] == max(len(a) for key, a in tensors.items() if "lora_A" in key)
    model = base_of(run, quantised=False)
    block, gate, up, down = VLLM[name]
    for key in [key for key in tensors if "lora_A" in key]:
        change = config["lora_alpha"] / config["r"] * tensors[key.replace("lora_A", "lora_B")] @ tensors[key]
        index, path = re.fullmatch(r"base_model\.model\.model\.layers\.(\d)\.(.*)\.lora_A\.weight", key).groups()
        layer = model.model.layers[int(index)]
        mixture = layer.block_sparse_moe if name == "granitemoe" else layer.mlp
        if expert := re.fullmatch(rf"{block}\.experts\.(\d)\.(\w+)", path):
            halves = mixture.experts.gate_up_proj.data[int(expert[1])].chunk(2)
            weight = {gate: halves[0], up: halves[1], down: mixture.experts.down_proj.data[int(expert[1])]}[expert[2]]
        elif path == f"{block}.gate":
            weight = (mixture.router if name == "granitemoe" else mixture.gate).weight.data
        else:
            weight = layer.get_submodule(path).weight.data
        weight += change
    expected = reference.with_saved_adapter(base_of(run, quantised=False), run.summary["adapter"])
    tiny.assert_close(logits(model, run), logits(expected, run), 1e-4)


def test_vllm_takes_gpt_oss_stacked(export, mixture_run):
    run = mixture_run("gpt_oss")
    tensors = load_file(export(run, "vllm-adapter") / "adapter_model.safetensors")
    assert tensors.keys() == run.adapter.keys()
    for key, values in run.adapter.items():  # the run's adapter has one scale, 2
        assert torch.equal(tensors[key], torch.from_numpy(values) * (2 if "lora_B" in key else 1)), key


def test_vllms_layout_replaces_only_itself_and_needs_both_projections(export, mixture_run, text_run):
    run = mixture_run("mixtral")
    folder = export(run, "vllm-adapter")
    export(run, "vllm-adapter", "--overwrite")
    (folder / "adapter_model.safetensors").write_bytes(run.adapter_file.read_bytes())
    export(run, "vllm-adapter", "--overwrite", code=2)
    one = text_run("mixtral", json.dumps({"adapter.target_modules": ["w2"], "trainer.epochs": 1}))
    export(one, "vllm-adapter", name="one", code=2)


def test_serving(mixture_run, programs, environment, tmp_path_factory):
    run = mixture_run("gpt_oss")
    with starter(programs, environment, tmp_path_factory, run.directory)() as server:
        model = server.client.models.list().data[0].id
        answer = server.client.completions.create(
            model=model, prompt=TEMPLATE.format(**ROWS[0]), temperature=0, max_tokens=8
        )
    assert answer.choices[0].text == answers(tuned(run), run, ROWS[:1], max_new_tokens=8)[0]
