"""What each version of the stored formats left must still open. Add a folder to stored/ for each new version."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

STORED = sorted((Path(__file__).parent / "stored").iterdir())
CHANGES = {"adapter.r": 1, "adapter.target_modules": ["v_proj"]}  # to the tiny config, with which one epoch was trained


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_stored_run_is_evaluated_and_resumed(finetune, train, tiny_config, tmp_path, folder):
    stored = tiny.Run(shutil.copytree(folder, tmp_path / "run"))
    moved = ["--set", f"base_model={tiny_config['base_model']}", "--dataset", tiny_config["validation_set"]]
    scores = json.loads(finetune("evaluate", "--model_path", stored.directory, *moved, "--json").stdout)
    tiny.assert_close([scores["loss"]], [stored.summary["validation_loss"]], 1e-5)

    resumed = train(CHANGES, "--resume", directory=stored.directory)
    assert resumed.summary["resumed_from_update"] == 4
    tiny.assert_same_training(resumed, train(CHANGES))


def test_a_newer_version_is_refused(finetune, train, tmp_path):
    run = tiny.Run(shutil.copytree(STORED[0], tmp_path / "run"))
    for file in (run.checkpoints[0], run.directory / "description.json"):
        file.write_bytes(
            file.read_bytes().replace(b'version":"1"', b'version":"9"').replace(b'version": 1', b'version": 9')
        )
    assert "newer finetune" in train(CHANGES, "--resume", directory=run.directory, code=2).log
    assert "newer finetune" in finetune("evaluate", "--model_path", run.directory, code=3).stderr
