"""Every objective trains a mixture of experts and a hybrid, with the same losses on one rank and on several."""

import functools

import pytest
import reference
import tiny
from byte_model import BOS, EOS, make_pairs, write_byte_tokenizer

SAMPLING = {"trainer.rewards": [{"type": "regex", "pattern": "[a-m]"}], "generation": {"max_new_tokens": 7}}


@pytest.fixture(scope="module")
def alone_as_on_two_ranks(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        ids = {"vocab_size": EOS + 1, "bos_token_id": BOS, "eos_token_id": EOS}
        folder = reference.write_family(tmp_path_factory.mktemp(name), name, **ids)
        write_byte_tokenizer(folder)
        return folder

    def run(learn, name, kind, backend, changes):
        rows = make_pairs(8)
        changes = changes | {"base_model": folder_of(name), "quantization": {"bits": 4}, "trainer.type": kind}
        changes |= {"trainer.learning_rate": 0.001}
        if kind in ("grpo", "ppo"):
            rows, changes = [{"prompt": row["prompt"]} for row in rows], changes | SAMPLING | {"output_features": None}
        alone = learn(rows, changes)
        tiny.assert_same_training(learn(rows, changes | {"backend.type": backend}, nproc=2), alone, 1e-3)
        return alone

    return run


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("dpo", "pipeline"),
        ("simpo", "local"),
        ("orpo", "fsdp"),
        ("kto", "local"),
        ("reward", "fsdp"),
        ("grpo", "fsdp"),
        ("ppo", "pipeline"),
    ],
)
def test_a_mixture(learn, alone_as_on_two_ranks, kind, backend):
    alone = alone_as_on_two_ranks(learn, "gpt_oss", kind, backend, {"trainer.router_aux_loss_coef": 0.1})
    assert all(abs(values).max() > 0 for key, values in alone.adapter.items() if "experts.lora_B" in key)
    assert min(alone.column("router_aux_loss")) > 1.9


@pytest.mark.parametrize(
    ("name", "kind", "backend"),
    [
        ("qwen3_5", "dpo", "pipeline"),
        ("qwen3_5", "grpo", "fsdp"),
        ("qwen3_5", "ppo", "pipeline"),
        ("lfm2", "simpo", "local"),
        ("lfm2", "reward", "fsdp"),
        ("gemma4-small", "orpo", "fsdp"),
        ("gemma4-small", "kto", "pipeline"),
        ("gemma4-small", "grpo", "pipeline"),
    ],
)
def test_a_hybrid(learn, alone_as_on_two_ranks, name, kind, backend):
    alone = alone_as_on_two_ranks(learn, name, kind, backend, {})
    assert all(abs(values).max() > 0 for key, values in alone.adapter.items() if "lora_B" in key)
