"""What each version of the stored formats left must still open. Add folders for each new version.

stored/ has finished runs, and interrupted/ a run and a sweep that a signal stopped. Their paths start with /data.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM

STORED = sorted((Path(__file__).parent / "stored").iterdir())
INTERRUPTED = sorted((Path(__file__).parent / "interrupted").iterdir())
CHANGES = {"adapter.r": 1, "adapter.target_modules": ["v_proj"]}  # to the tiny config, with which one epoch was trained


def assert_as_its_release_would(resumed, folder, alpha):
    """uninterrupted.json has the metrics of whole runs under that release's dropout masks."""
    whole = json.loads((Path(__file__).parent / "uninterrupted.json").read_text())[folder.name][f"alpha {alpha}"]
    for name, expected in whole.items():
        kind, key = name.split()
        np.testing.assert_allclose(resumed.column(key, kind), expected, 1e-4, equal_nan=False)


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_stored_run_is_evaluated_and_resumed(finetune, train, tiny_config, tmp_path, folder):
    stored = tiny.Run(shutil.copytree(folder, tmp_path / "run"))
    moved = ["--set", f"base_model={tiny_config['base_model']}", "--dataset", tiny_config["validation_set"]]
    scores = json.loads(finetune("evaluate", "--model_path", stored.directory, *moved, "--json").stdout)
    tiny.assert_close([scores["loss"]], [stored.summary["validation_loss"]], 1e-5)

    resumed = train(CHANGES, "--resume", directory=stored.directory)
    assert resumed.summary["resumed_from_update"] == 4
    assert_as_its_release_would(resumed, folder, alpha=8)


def restore(folder, target, tiny_config):
    """A copy whose paths lead to the tiny model and rows."""
    shutil.copytree(folder, target)
    for file in [*target.rglob("*.json"), *target.rglob("*.yaml")]:
        file.write_text(file.read_text().replace('"/data/', f'"{Path(tiny_config["base_model"]).parent}/'))
    return target


@pytest.mark.parametrize("folder", INTERRUPTED, ids=lambda folder: folder.name)
def test_an_interrupted_run_is_resumed(train, tiny_config, tmp_path, folder):
    resumed = train(CHANGES, "--resume", directory=restore(folder / "run", tmp_path / "run", tiny_config))
    assert resumed.summary["resumed_from_update"] == 1
    assert "keeps the dropout masks that it began with" in resumed.log
    assert_as_its_release_would(resumed, folder, alpha=8)


@pytest.mark.parametrize("folder", INTERRUPTED, ids=lambda folder: folder.name)
def test_an_interrupted_sweep_is_resumed(finetune, prepare, train, tiny_config, tmp_path, folder):
    arguments, sweep = prepare(CHANGES, directory=restore(folder / "sweep", tmp_path / "sweep", tiny_config))
    finished = tiny.Run(sweep / "trial_0").adapter_file.read_bytes()
    finetune("sweep", *arguments, "--grid", "adapter.alpha=8,4,2", "--resume")
    trials = [tiny.Run(sweep / f"trial_{index}") for index in range(3)]
    assert [(trial.summary["resumed_from_update"], trial.summary["updates"]) for trial in trials] == [
        (0, 8),
        (1, 8),
        (0, 8),
    ]
    assert trials[0].adapter_file.read_bytes() == finished
    assert_as_its_release_would(trials[1], folder, alpha=4)
    tiny.assert_same_training(trials[2], train(CHANGES | {"adapter.alpha": 2}))


@pytest.mark.parametrize("folder", [*STORED, *(folder / "run" for folder in INTERRUPTED)])
def test_a_stored_run_answers_and_is_exported(finetune, tiny_config, tmp_path, folder):
    """The answer is the merged model's, in Transformers."""
    model = shutil.copytree(tiny_config["base_model"], tmp_path / "model")
    letters = {chr(0x100 + index): index for index in range(tiny.VOCABULARY)}
    Tokenizer(models.BPE(letters, [])).save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": chr(0x102)}))
    run = ["--model_path", shutil.copytree(folder, tmp_path / "run"), "--set", f"base_model={model}"]
    greedy = ["--set", "generation={do_sample: false, max_new_tokens: 4}"]
    answer = json.loads(finetune("predict", *run, *greedy, "--prompt", chr(0x110) + chr(0x120), "--json").stdout)
    finetune("export", *run, "--format", "merged", "--output", tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    expected = merged.generate(torch.tensor([[0x10, 0x20]]), do_sample=False, max_new_tokens=4)[0, 2:].tolist()
    assert [letters[letter] for letter in answer["response"].replace(" ", "")] == expected


def test_a_correction_to_the_rows_of_a_first_release_run_is_warned_of(train, tiny_config, tmp_path):
    """That release passed over a completion_mask, so these rows gave the tokens that the run has a hash of."""

    def resume(rows, name, code=0):
        directory = tmp_path / name
        if not directory.exists():
            restore(INTERRUPTED[0] / "run", directory, tiny_config)
        changes = CHANGES | {"training_set": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
        return train(changes, "--resume", directory=directory, code=code)

    masked = [row | {"completion_mask": [1] * (len(row["labels"]) - 1) + [0]} for row in tiny.make_rows(20)]
    run = resume(masked, "corrected")
    assert run.summary["resumed_from_update"] == 1
    tiny.assert_says(run.log, "warning: resuming with other tokens.*`completion_mask`")
    assert "the data has changed" in resume(masked[1:], "corrected", code=3).log  # now its rows are known
    assert "the data has changed" in resume(tiny.make_rows(19), "edited", code=3).log


def test_a_first_release_run_is_told_of_a_corrected_schedule_and_template(train, tiny_config, tmp_path):
    directory = restore(INTERRUPTED[0] / "run", tmp_path / "run", tiny_config)
    stored = {"prompt.template": "{prompt}\n", "trainer.learning_rate_scheduler.decay": "polynomial"}
    stored |= {"trainer.learning_rate_scheduler.warmup_fraction": 0.25}
    store_settings(tiny.Run(directory).checkpoints[-1], stored)
    changes = CHANGES | stored | {"prompt.template": "{prompt}\n\n"}
    log = train(changes, "--resume", directory=directory).log
    assert "`polynomial` schedule gives lower rates" in log and "prompt.template keeps all its final line breaks" in log
    assert "earlier release" not in train(changes | {"trainer.epochs": 3}, "--resume", directory=directory).log


def store_settings(checkpoint, settings):
    """By the format that docs/training.md gives."""
    content = checkpoint.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])

    def with_metadata(metadata):
        text = json.dumps(header | {"__metadata__": metadata}, separators=(",", ":"), sort_keys=True).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text + content[end:]

    state = json.loads(header["__metadata__"]["state"])
    state["identity"]["settings"] |= settings
    metadata = {"state": json.dumps(state)}
    checksum = hashlib.sha256(with_metadata(metadata)).hexdigest()
    checkpoint.write_bytes(with_metadata(metadata | {"format_version": "1", "sha256": checksum}))


def test_a_newer_version_is_refused(finetune, train, tmp_path):
    run = tiny.Run(shutil.copytree(STORED[0], tmp_path / "run"))
    for file in (run.checkpoints[0], run.directory / "description.json"):
        file.write_bytes(
            file.read_bytes().replace(b'version":"1"', b'version":"9"').replace(b'version": 1', b'version": 9')
        )
    assert "newer finetune" in train(CHANGES, "--resume", directory=run.directory, code=2).log
    assert "newer finetune" in finetune("evaluate", "--model_path", run.directory, code=3).stderr
