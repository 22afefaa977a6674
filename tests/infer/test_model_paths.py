"""What --model_path takes besides a run."""

import json
import shutil

import pytest
import reference
import tiny
from safetensors.torch import load_file
from text_runs import HELD_OUT, ROWS, TEMPLATE, answers, responses

LAYOUT = [
    *("--set", "input_features=[{name: prompt}]", "--set", "output_features=[{name: answer}]"),
    *("--set", f'prompt.template="{TEMPLATE}"', "--set", "generation={do_sample: false, max_new_tokens: 16}"),
    *("--set", "trainer.precision=float32"),  # as in the reference; a GPU's default differs
]


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", ROWS[:4])


@pytest.fixture
def scores(finetune):
    return lambda path, *args: json.loads(finetune("evaluate", "-m", path, "--json", *args).stdout)


def test_a_base_model(finetune, scores, text_model, text_run, rows, tmp_path):
    base, run = text_model("llama3-tied"), text_run("llama3-tied", '{"quantization": null}')
    expected = answers(reference.load_base(base), run)
    assert responses(finetune("predict", "-m", base, "--dataset", rows, "--json", *LAYOUT)) == expected
    alone = scores(base, "--dataset", tiny.write_rows(tmp_path / "held.jsonl", HELD_OUT), *LAYOUT)
    assert "adapter" not in alone
    tiny.assert_close([alone["loss"]], [scores(run.directory)["base"]["loss"]], 1e-5)

    guessed = finetune("evaluate", "-m", base, "--dataset", rows)
    tiny.assert_says(guessed.stderr, "layout is guessed.*prompt is .prompt.*answer is .answer")
    assert (
        len(
            responses(
                finetune("predict", "-m", base, "--prompt", "the", "--json", "--set", "generation.max_new_tokens=2")
            )
        )
        == 1
    )
    finetune("export", "-m", base, "--format", "merged", "--output", tmp_path / "copy")
    theirs, ours = load_file(base / "model.safetensors"), load_file(tmp_path / "copy/model.safetensors")
    assert theirs.keys() == ours.keys() and all((theirs[name] == ours[name]).all() for name in theirs)
    finetune("export", "-m", base, "--format", "gguf", "--output", tmp_path / "base.gguf")
    finetune("export", "-m", base, "--format", "merged", "--output", base, "--overwrite", code=2)


def test_an_adapter_from_peft(finetune, scores, text_model, text_run, rows, tmp_path):
    model = reference.with_random_adapter(reference.load_base(text_model("llama3-tied")), tmp_path / "adapter")
    expected = answers(model, text_run())
    assert responses(finetune("predict", "-m", tmp_path / "adapter", "--dataset", rows, "--json", *LAYOUT)) == expected
    both = scores(tmp_path / "adapter", "--dataset", rows, *LAYOUT)
    assert abs(both["adapter"]["loss"] - both["base"]["loss"]) > 1e-3
    finetune("export", "-m", tmp_path / "adapter", "--format", "merged", "--output", tmp_path / "merged")
    assert answers(reference.load_base(tmp_path / "merged"), text_run()) == expected


@pytest.mark.parametrize("changes", [{}, {"prompt": {"chat": {"system": "the token", "user": "in the {prompt} is"}}}])
def test_a_runs_adapter_alone_with_its_config(scores, text_run, tmp_path, changes):
    run = text_run("llama3-tied", json.dumps(changes))
    shutil.copytree(run.summary["adapter"], tmp_path / "adapter")
    loss = scores(tmp_path / "adapter", "--config", run.directory / "config.yaml")["loss"]
    tiny.assert_close([loss], [run.summary["validation_loss"]], 1e-5)


def test_a_checkpoint(scores, train):
    run = train({"trainer.epochs": 4})
    losses = {event["update"]: event["loss"] for event in run.events("evaluation") if event["split"] == "validation"}
    assert len(run.checkpoints) > 1
    for checkpoint in run.checkpoints:
        step = int("".join(filter(str.isdigit, checkpoint.stem)))
        tiny.assert_close([scores(checkpoint)["loss"]], [losses[step]], 1e-5)
    assert not (run.directory / "evaluation.json").exists()


def test_mistakes(finetune, text_run, tmp_path):
    run = text_run()
    tiny.assert_says(
        finetune("predict", "-m", "results/typo", "--prompt", "a", cwd=tmp_path, code=3).stderr, "not a run"
    )
    tiny.assert_says(
        finetune("evaluate", "-m", run.directory, "-c", run.directory / "config.yaml", code=2).stderr, "--set"
    )
    result = finetune("evaluate", "-m", run.directory, "--dataset", "tatsu-lab/alpaca", cwd=tmp_path, code=3)
    assert "hf://tatsu-lab/alpaca" in result.stderr
