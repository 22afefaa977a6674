"""Runs with pictures on the simulated card and on a real one, against the CPU path."""

import pytest

pytest.importorskip("PIL", reason="a rented machine may lack Pillow")

from picture_rows import ROWS, json_lines, picture_config, write_pictures, write_rows
from vision_models import write_vision_model

GENTLE = {"trainer.learning_rate": 0.001, "trainer.optimizer.eps": 0.01, "trainer.effective_batch_size": 3}


def changes_for(name, folder):
    model = write_vision_model(folder / "model", name)
    return picture_config(model, write_rows(write_pictures(folder))) | GENTLE | {"quantization": {"bits": 4}}


@pytest.mark.parametrize(
    ("name", "model", "changes"),
    [
        ("h100", "gemma3", {"trainer.precision": "bfloat16"}),
        ("t4", "gemma4_two_way", {"trainer.recompute": "offload"}),
        ("t4", "qwen3_vl", {"trainer.precision": "float16"}),
        ("l4", "idefics3", {"trainer.precision": "bfloat16", "preprocessing.image_cache_size": "1KiB"}),
    ],
)
def test_each_card(card, train_on, assert_as_on_cpu, tmp_path, name, model, changes):
    changes = changes_for(model, tmp_path) | changes
    simulator = card(name, late="main")
    assert_as_on_cpu(train_on(simulator, changes), changes | {"trainer.share_prefix": False})
    if "preprocessing.image_cache_size" not in changes:
        assert {step["host_waits"] for step in simulator.steps()} == {1}


def test_a_decoding_graph_goes_on_after_a_picture(finetune, card, train, tmp_path):
    run = train(changes_for("qwen3_vl", tmp_path) | {"generation": {"max_new_tokens": 6, "do_sample": False}})
    predict = ["predict", "--model_path", run.directory, "--dataset", tmp_path / "rows.jsonl", "--json"]
    on_card = json_lines(finetune(*predict, env=card("l4").variables()))
    assert len(on_card) == len(ROWS) and on_card == json_lines(finetune(*predict, "--device", "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", ["qwen3_vl", "gemma3", "gemma4_two_way", "idefics3"])
def test_a_real_card(require_card, train, assert_as_on_cpu, tmp_path, model, precision):
    require_card(precision)
    changes = changes_for(model, tmp_path) | {"trainer.precision": precision}
    assert_as_on_cpu(train(changes), changes)
