"""Trained rows of the embedding and LoRA on the head, against PEFT."""

import pytest
import reference
import tiny
from reference import FAMILIES, ROWS, SHAPE, assert_matches, pretrained

TOKENS = sorted({ROWS[0]["input_ids"][0], *ROWS[0]["labels"][-2:], ROWS[1]["labels"][-1], 99})
ON_HEAD = {"target_modules": ["q_proj", "lm_head"]}


def write(tmp_path, name):
    family, settings = FAMILIES[name]
    return reference.write_model(tmp_path / "model", family, **SHAPE | settings)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama3-tied", {"trainable_token_indices": TOKENS}),
        ("granite", {"trainable_token_indices": TOKENS}),
        ("qwen3", {"trainable_token_indices": TOKENS}),
        ("qwen3", {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS}}),
        ("qwen3", ON_HEAD),
        ("granite", ON_HEAD),
    ],
)
def test_gradients(probe, tmp_path, name, settings):
    folder = write(tmp_path, name)
    model = reference.with_random_adapter(reference.load_base(folder), tmp_path / "adapter", **settings)
    changes = pretrained(tmp_path / "adapter") | {"base_model": folder, "quantization": None}
    assert_matches(probe(changes), model, logits_too=False)


@pytest.mark.parametrize("name", ["llama3-tied", "qwen3"])
@pytest.mark.parametrize(
    "changes",
    [
        {"adapter.trainable_token_indices": TOKENS},
        {"adapter.target_modules": ["v_proj", "lm_head"], "adapter.dropout": 0.1},
    ],
)
def test_peft_loads_what_was_trained(train, tmp_path, name, changes):
    folder = write(tmp_path, name)
    run = train(changes | {"base_model": folder, "quantization": None})
    loaded = reference.with_saved_adapter(reference.load_base(folder), run.summary["adapter"])
    tiny.assert_close([run.summary["validation_loss"]], [reference.validation_loss(loaded)], 1e-5)
    for backend in ("local", "pipeline"):
        tiny.assert_same_training(
            train(changes | {"base_model": folder, "quantization": None, "backend.type": backend}, nproc=2), run
        )
