"""A base model's special tokens that pretraining never used are trained automatically."""

import json
import shutil

import pytest
import reference
import tiny
from text_runs import ROWS
from tokenizers import Tokenizer


@pytest.fixture(scope="module", params=["llama3-tied", "qwen3"])
def raw(request, text_model, tmp_path_factory):
    """The changes to the tiny config for a base whose EOS has decayed to nothing, and that token."""
    folder = shutil.copytree(text_model(request.param), tmp_path_factory.mktemp("raw") / "model")
    eos = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("</s>")
    tensors = tiny.load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][eos] *= 1e-10
    tiny.save_file(tensors, folder / "model.safetensors")
    rows = tiny.write_rows(folder.parent / "rows.jsonl", ROWS)
    return {"base_model": folder, "training_set": rows, "validation_set": None, "quantization": None}, eos


def test_they_are_trained_as_if_named_and_the_run_resumes(finetune, train, raw):
    changes, eos = raw
    named = train(changes | {"adapter.trainable_token_indices": [eos]})
    part = train(changes | {"trainer.epochs": 1}, nproc=2)
    assert "never trained, so the adapter trains their rows too: </s>." in part.log and "never trained" not in named.log
    run = train(changes, "--resume", directory=part.directory)
    tiny.assert_close(run.column("loss"), named.column("loss"), 1e-4)
    assert run.adapter.keys() == named.adapter.keys()
    losses = [
        json.loads(finetune("evaluate", "-m", path, "--split", "train", "--json").stdout)["loss"]
        for path in (run.checkpoints[-1], named.directory)
    ]
    tiny.assert_close(losses[:1], losses[1:], 1e-4)


@pytest.mark.parametrize("earlier", [{}, {"trainable_token_indices": [9]}])
def test_an_adapter_from_peft_gains_their_rows(finetune, train, raw, tmp_path, earlier):
    changes, _ = raw
    before = reference.with_random_adapter(reference.load_base(changes["base_model"]), tmp_path / "start", **earlier)
    run = train(changes | reference.pretrained(tmp_path / "start") | {"trainer.effective_batch_size": len(ROWS)})
    shown = finetune("preview", "-c", run.directory / "config.yaml", "--rows", "all", "--json").stdout
    rows = [json.loads(line) for line in shown.splitlines()]
    after = reference.with_saved_adapter(reference.load_base(changes["base_model"]), run.summary["adapter"])
    last = json.loads(finetune("evaluate", "-m", run.directory, "--split", "train", "--json").stdout)["loss"]
    expected = [reference.loss_and_logits(model, rows)[0].item() for model in (before, after)]
    tiny.assert_close([run.column("loss")[0], last], expected, 1e-4)
    assert {len(rows) for key, rows in run.adapter.items() if "embed_tokens.token" in key} == {1 + len(earlier)}


def test_an_adapter_that_cannot_take_their_rows_is_refused(train, raw):
    changes, _ = raw
    assert "never trained: </s>" in train(changes | {"adapter.modules_to_save": ["lm_head"]}, code=2).log
    assert "never trained" not in train(changes | {"adapter.modules_to_save": ["embed_tokens", "lm_head"]}).log
