"""What each version of the stored formats left must still open. Add folders for each new version.

stored/ has finished runs, and interrupted/ a run and a sweep that a signal stopped, by their checkpoints' version.
Release a5c61e3 wrote version 3, and former_defaults/. Their paths start with /data.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

import former_run
import numpy as np
import pytest
import tiny
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM

STORED = sorted((Path(__file__).parent / "stored").iterdir())
INTERRUPTED = sorted((Path(__file__).parent / "interrupted").iterdir())
CHANGES = {"adapter.r": 1, "adapter.target_modules": ["v_proj"]}  # to the tiny config, with which one epoch was trained


@pytest.fixture
def assert_goes_on(train):
    """A resumed run takes the same steps as a new run that is given the stored checkpoint's tensors."""

    def check(resumed, stored, changes):
        done = stored.summary["updates"]
        today = train(changes | {"trainer.max_updates": done})
        transplant(stored.checkpoints[-1], today.checkpoints[-1])
        today = train(changes, "--resume", directory=today.directory)
        assert resumed.summary["resumed_from_update"] == done < resumed.summary["updates"]
        assert resumed.column("loss")[:done] == stored.column("loss")
        for key in ("loss", "grad_norm", "tokens"):
            np.testing.assert_allclose(resumed.column(key)[done:], today.column(key)[done:], 1e-4, equal_nan=False)

    return check


def transplant(source, checkpoint):
    """Copies the source's tensors into the checkpoint, by the documented format."""
    content = checkpoint.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8:end]), bytearray(content[end:])
    for key, tensor in tiny.load_file(source).items():
        data[slice(*header[key]["data_offsets"])] = tensor.tobytes()

    def with_metadata(metadata):
        text = json.dumps(header | {"__metadata__": metadata}, separators=(",", ":"), sort_keys=True).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text + data

    checksum = hashlib.sha256(with_metadata({"state": header["__metadata__"]["state"]})).hexdigest()
    checkpoint.write_bytes(with_metadata(header["__metadata__"] | {"sha256": checksum}))


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_stored_run_is_evaluated_and_resumed(finetune, train, tiny_config, assert_goes_on, tmp_path, folder):
    stored = tiny.Run(shutil.copytree(folder, tmp_path / "run"))
    moved = ["--set", f"base_model={tiny_config['base_model']}", "--dataset", tiny_config["validation_set"]]
    result = finetune("evaluate", "--model_path", stored.directory, *moved, "--json")
    tiny.assert_close([json.loads(result.stdout)["loss"]], [stored.summary["validation_loss"]], 1e-5)
    assert "stored no hashes of its training rows" in result.stderr

    assert_goes_on(train(CHANGES, "--resume", directory=stored.directory), tiny.Run(folder), CHANGES)


def restore(folder, target, tiny_config):
    """A copy whose paths lead to the tiny model and rows."""
    shutil.copytree(folder, target)
    for file in [*target.rglob("*.json"), *target.rglob("*.yaml")]:
        file.write_text(file.read_text().replace('"/data/', f'"{Path(tiny_config["base_model"]).parent}/'))
    return target


@pytest.mark.parametrize("folder", INTERRUPTED, ids=lambda folder: folder.name)
def test_an_interrupted_run_is_resumed(train, tiny_config, assert_goes_on, tmp_path, folder):
    resumed = train(CHANGES, "--resume", directory=restore(folder / "run", tmp_path / "run", tiny_config))
    assert_goes_on(resumed, tiny.Run(folder / "run"), CHANGES)
    assert "warning" not in resumed.log


@pytest.mark.parametrize("folder", INTERRUPTED, ids=lambda folder: folder.name)
def test_an_interrupted_sweep_is_resumed(finetune, prepare, train, tiny_config, assert_goes_on, tmp_path, folder):
    arguments, sweep = prepare(CHANGES, directory=restore(folder / "sweep", tmp_path / "sweep", tiny_config))
    finished = tiny.Run(sweep / "trial_0").adapter_file.read_bytes()
    for _ in range(2):  # and in today's version
        finetune("sweep", *arguments, "--grid", "adapter.alpha=8,4,2", "--resume")
    trials = [tiny.Run(sweep / f"trial_{index}") for index in range(3)]
    assert trials[0].adapter_file.read_bytes() == finished
    assert json.loads((sweep / "hyperopt_statistics.json").read_text())["hyperopt_config"]["ranked"]
    assert "type: random" in (sweep / "trial_2/config.yaml").read_text()
    assert_goes_on(trials[1], tiny.Run(folder / "sweep/trial_1"), CHANGES | {"adapter.alpha": 4})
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


def test_a_run_with_no_hash_of_its_rows_goes_by_the_files_time(train, tiny_config, tmp_path):
    """The first release passed over a completion_mask, so these rows gave the tokens that the run has a hash of."""
    directory = restore(INTERRUPTED[0] / "run", tmp_path / "run", tiny_config)
    masked = [row | {"completion_mask": [1] * (len(row["labels"]) - 1) + [0]} for row in tiny.make_rows(20)]
    file = tiny.write_rows(tmp_path / "rows.jsonl", masked)
    sets = {"training_set": file, "validation_set": shutil.copy(tiny_config["validation_set"], tmp_path)}
    started = json.loads((directory / "description.json").read_text())["started"]

    def resume(modified, code=0):
        for path in sets.values():
            os.utime(path, (modified, modified))
        return train(CHANGES | sets, "--resume", directory=directory, code=code)

    assert "the data has changed" in resume(started + 60, code=3).log
    assert "the files are unchanged, but this release makes other tokens" in resume(started - 60).log
    tiny.write_rows(file, masked[1:])
    assert "the data has changed" in resume(started - 60, code=3).log  # now its rows are known


def test_a_run_keeps_the_rows_that_former_defaults_gave_it(finetune, tmp_path):
    """That release held out 20, 7, 10, 14, 19 and 6 for testing, and 18 and two trained rows for validation."""
    config = former_run.write_inputs(tmp_path)
    run = tiny.Run(restore(Path(__file__).parent / "former_defaults", tmp_path / "run", config))
    stored, record = run.summary, (run.directory / "evaluation.json").read_text()
    encoding = ["--set", "preprocessing.encoding=CP1252"]

    def scored(split):
        flags = ["--split", split, "--generate", "--output", tmp_path / "out.jsonl", "--overwrite", "--json"]
        loss = json.loads(finetune("evaluate", "-m", run.directory, *encoding, *flags).stdout)["loss"]
        return [int(json.loads(line)["expected"]) for line in (tmp_path / "out.jsonl").read_text().splitlines()], loss

    assert scored("test") == ([20, 7, 10, 14, 19, 6], pytest.approx(stored["test_loss"], rel=1e-5))
    rows, loss = scored("validation")
    assert rows == [18] and (run.directory / "evaluation.json").read_text() == record

    resume = [
        "--config",
        tiny.write_config(tmp_path / "config.yaml", config),
        "--run_directory",
        run.directory,
        "--resume",
    ]
    assert "preprocessing.encoding" in finetune(*resume, code=3).stderr
    adapter = run.adapter_file.read_bytes()
    finetune(*resume, *encoding)  # which has nothing left to do, but scores the kept adapter anew
    assert run.adapter_file.read_bytes() == adapter and run.summary["rows_left_out"]["validation"] == 2
    tiny.assert_close([run.summary["validation_loss"], run.summary["test_loss"]], [loss, stored["test_loss"]], 1e-5)
    finetune(*resume, *encoding, "--set", "trainer.epochs=2")
    assert run.summary["updates"] == 8 and scored("test")[0] == [20, 7, 10, 14, 19, 6]


def test_a_newer_version_is_refused(finetune, train, tmp_path):
    run = tiny.Run(shutil.copytree(STORED[0], tmp_path / "run"))
    for file in (run.checkpoints[0], run.directory / "description.json"):
        file.write_bytes(
            file.read_bytes().replace(b'version":"1"', b'version":"9"').replace(b'version": 1', b'version": 9')
        )
    assert "newer finetune" in train(CHANGES, "--resume", directory=run.directory, code=2).log
    assert "newer finetune" in finetune("evaluate", "--model_path", run.directory, code=3).stderr
