"""Every objective trains a mixture of experts, with the same losses on one rank and on several."""

import pytest
import reference
import tiny
from byte_model import BOS, EOS, make_pairs, write_byte_tokenizer

SAMPLING = {"trainer.rewards": [{"type": "regex", "pattern": "[a-m]"}], "generation": {"max_new_tokens": 7}}


@pytest.fixture(scope="module")
def byte_mixture(tmp_path_factory):
    ids = {"vocab_size": EOS + 1, "bos_token_id": BOS, "eos_token_id": EOS}
    folder = reference.write_family(tmp_path_factory.mktemp("mixture"), "gpt_oss", **ids)
    write_byte_tokenizer(folder)
    return folder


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
def test_objectives(learn, byte_mixture, kind, backend):
    rows = make_pairs(8)
    changes = {"base_model": byte_mixture, "quantization": {"bits": 4}, "trainer.type": kind}
    changes |= {"trainer.router_aux_loss_coef": 0.1, "trainer.learning_rate": 0.001}
    if kind in ("grpo", "ppo"):
        rows, changes = [{"prompt": row["prompt"]} for row in rows], changes | SAMPLING | {"output_features": None}
    alone = learn(rows, changes)
    tiny.assert_same_training(learn(rows, changes | {"backend.type": backend}, nproc=2), alone, 1e-3)
    assert all(abs(values).max() > 0 for key, values in alone.adapter.items() if "experts.lora_B" in key)
    assert min(alone.column("router_aux_loss")) > 1.9
