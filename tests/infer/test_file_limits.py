"""A file that should be small is refused by name, without being read whole."""

import shutil

import pytest


def make_huge(path):
    with path.open("w") as file:
        file.truncate(1 << 30)
    return path


@pytest.fixture
def base(text_model, tmp_path):
    return shutil.copytree(text_model("qwen3"), tmp_path / "base")


def test_tools(finetune, base, tmp_path):
    arguments = ["predict", "-m", base, "--prompt", "a", "--set=generation.max_new_tokens=1", "--tools"]
    huge = make_huge(tmp_path / "tools.json")
    assert f"{huge}: larger than 4 MiB" in finetune(*arguments, huge, code=3).stderr
    finetune(*arguments, "/dev/stdin", input="[]")  # a pipe can be read only once


def test_a_models_chat_template(finetune, base):
    huge = make_huge(base / "chat_template.jinja")
    result = finetune("predict", "-m", base, "--prompt", "a", "--set=prompt={chat: {column: messages}}", code=3)
    assert f"{huge}: larger than 1 MiB" in result.stderr


def test_a_tokenizers_file_that_is_only_copied(finetune, base, tmp_path):
    huge = make_huge(base / "merges.txt")
    result = finetune("export", "-m", base, "--format", "merged", "--output", tmp_path / "out", code=3)
    assert f"{huge}: larger than 256 MiB" in result.stderr


def test_an_adapters_config(train, tmp_path):
    adapter = shutil.copytree(train({"trainer.epochs": 1}).summary["adapter"], tmp_path / "adapter")
    huge = make_huge(adapter / "adapter_config.json")
    assert f"{huge}: larger than" in train({"adapter.pretrained_adapter_weights": adapter}, code=3).log


def test_another_file_called_modelfile_is_left_alone(export, text_run, tmp_path):
    huge = make_huge(tmp_path / "Modelfile")
    export(text_run(), "gguf", name="tuned.gguf")
    assert huge.stat().st_size == 1 << 30 and (tmp_path / "tuned.gguf.Modelfile").exists()
