"""The command line and config files, through `finetune validate`. PyYAML, which Ludwig uses, is the oracle."""

import json
import os
import subprocess
from pathlib import Path
from random import Random

import pytest
import yaml

CONFIG = """\
base_model: owner/model
input_features:
  - name: question
    type: text
output_features:
  - name: réponse
    type: text
prompt:
  template: |
    “{question}”

    Answer:
adapter:
  type: lora
trainer:
  learning_rate: 1e-4
"""


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(CONFIG, encoding="utf-8")
    return path


@pytest.fixture
def resolve(finetune, config):
    def run(*flags, **options):
        return json.loads(finetune("validate", "--config", config, "--json", *flags, **options).stdout)

    return run


def test_help_and_version(finetune):
    assert all(word in finetune("--help").stdout for word in ["validate", "doctor", "--run_directory"])
    assert "--rows" in finetune("preview", "--help").stdout
    assert "--rows" not in finetune("train", "--help").stdout
    assert finetune("--version").stdout.startswith("finetune 0.")


def test_the_printed_config_is_the_same_to_pyyaml_and_from_any_folder(finetune, config, resolve, tmp_path):
    flags = ["--dataset", "rows #1.csv", "--set", r'prompt.template="\e\x7f\N\_à: {question} "']
    printed = finetune("validate", "-c", config, *flags, cwd=tmp_path).stdout
    resolved = resolve(*flags, cwd=tmp_path)
    assert yaml.safe_load(printed) == resolved
    assert resolved["prompt"]["template"] == "\x1b\x7f\x85\xa0à: {question} "
    assert resolved["dataset"] == str(tmp_path.resolve() / "rows #1.csv")
    assert finetune("validate", "--config_str", printed, cwd="/").stdout == printed


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.encode("utf-8-sig"),
        CONFIG.replace("\n", "\r\n").encode("utf-16"),
        CONFIG.encode("utf-32"),
        CONFIG.replace("\n", "\r").encode(),
        CONFIG.replace(": ", ":\t").encode(),
        ("---\n" + CONFIG + "...\n").encode(),
        "".join("    " + line for line in CONFIG.splitlines(keepends=True)).encode(),
        yaml.safe_dump(yaml.safe_load(CONFIG)).encode(),
        json.dumps(yaml.safe_load(CONFIG), indent="\t").encode(),
    ],
    ids=lambda saved: str(len(saved)),
)
def test_files_as_people_save_them(config, resolve, saved):
    clean = resolve()
    config.write_bytes(saved)
    assert resolve() == clean


@pytest.mark.parametrize("style", ["|", "|-", "|+", ">", ">-", "|2", ""])
@pytest.mark.parametrize("end", ["", "\n", "\n\n", "\n\n# a comment\n"])
def test_templates_read_as_in_pyyaml(config, resolve, style, end):
    body = "\n    a {question}  \n    b\n\n      indented\n\n\n    c" + end
    text = CONFIG.split("prompt:")[0] + "adapter: lora\nprompt:\n  template: " + style + body
    config.write_text(text, encoding="utf-8")
    assert resolve()["prompt"]["template"] == yaml.safe_load(text)["prompt"]["template"]


def test_flags_set_their_keys(resolve, tmp_path):
    (tmp_path / "old/model/model_weights").mkdir(parents=True)
    resolved = resolve(
        "--random-seed=7", "-b", "fsdp", "--set", "adapter.r=2", "--training-set", "-", "-mlp", tmp_path / "old"
    )
    assert resolved["random_seed"] == 7
    assert resolved["backend"]["type"] == "fsdp"
    assert resolved["training_set"] == "-"
    assert resolved["adapter"]["alpha"] == 4
    assert resolved["adapter"]["pretrained_adapter_weights"] == str(tmp_path / "old/model/model_weights")


def test_flags_displace_the_files_keys(config, resolve):
    config.write_text(CONFIG + "  use_gpu: true\n  memory_limit: 1GiB\ntraining_set: a.csv\n", encoding="utf-8")
    resolved = resolve("--dataset", "/b.csv", "--device", "cpu", "-gml", "0.5")
    assert (resolved["dataset"], resolved["training_set"]) == ("/b.csv", None)
    assert [resolved["trainer"][key] for key in ["use_gpu", "memory_limit", "memory_fraction"]] == [None, None, 0.5]
    for limit in ["2GiB", "2048"]:
        assert resolve("--gpu_memory_limit", limit)["trainer"]["memory_limit"] == "2GiB"


def test_no_flag_is_ignored_in_silence(finetune, config):
    flags = ["validate", "-c", config, "-ssm", "--data_format", "csv", "--max_time", "2h", "--gpus", "0", "1"]
    notes = finetune(*flags).stderr
    assert all(f"note: {flag}: no effect" in notes for flag in ["--skip_save_model", "--data_format", "--max_time"])
    assert "--model_name: does not affect" in finetune(*flags, "--run_directory", "a", "--model_name", "b").stderr
    assert finetune(*flags, "--logging_level", "error").stderr == ""


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--datset", "x"], "Did you mean --dataset?"),
        (["stray"], "`stray` is not a flag"),
        (["--nproc", "0"], "--nproc: must be a whole number from 1"),
        (["--nproc"], "--nproc"),
        (["--device", "tpu"], "--device: must be one of"),
        (["--gpus", "0,0"], "twice"),
        (["--gpus", "0", "--device", "cpu"], "cannot be combined"),
        (["--max-time", "soon"], "--max_time: must be a time"),
        (["--set", "trainer.epochs"], "KEY=VALUE"),
        (["--resume"], "needs --run_directory"),
        (["--resume=false"], "takes no value"),
        (["--run_directory", "a", "-mrp", "b"], "differs"),
        (["--plan"], "not a flag of train"),
        (["--data_format", "excel"], "Save the data as"),
        (["-cs", "a: b"], "not both"),
    ],
)
def test_bad_flags_exit_2(finetune, config, flags, cause):
    result = finetune("--config", config, *flags, code=2)
    assert cause in result.stderr
    assert result.stdout == ""


def test_a_missing_command_or_config_exits_2(finetune):
    assert "Did you mean validate?" in finetune("valdate", code=2).stderr
    assert "--config FILE" in finetune(code=2).stderr
    assert "absent.yaml: cannot read" in finetune("validate", "-c", "absent.yaml", code=2).stderr


def test_output_that_cannot_be_written(programs, config):
    def validate(output):
        command = [programs / "finetune", "validate", "-c", config]
        return subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True, check=False)

    reader, writer = os.pipe()
    os.close(reader)
    closed = validate(writer)
    os.close(writer)
    assert closed.returncode == 141
    assert "error" not in closed.stderr
    with Path("/dev/full").open("w") as full:
        assert validate(full).returncode == 4


def test_download_takes_a_local_model_as_it_is(finetune, config, tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text("{}")
    result = finetune("download", "-c", config, "--set", f"base_model={model}", "--json", env={"HF_HUB_OFFLINE": "1"})
    assert json.loads(result.stdout) == {"model": str(model), "commit": None, "adapter": None, "data": []}


def test_ludwigs_own_configs(finetune, shared):
    refused = {
        "00": "already uses every GPU",
        "05": "--backend fsdp",
        "06": "layers_to_freeze_regex",
    }
    files = sorted((shared / "data/ludwig-configs").glob("*.yaml"))
    assert files
    for file in files:
        cause = refused.get(file.name[:2])
        if cause:
            assert cause in finetune("validate", "-c", file, code=2).stderr
        if not cause or file.name[:2] in ["00", "05"]:
            resolved = json.loads(finetune("validate", "-c", file, "--backend", "local", "--json").stdout)
            written = yaml.safe_load(file.read_text())
            assert resolved["prompt"]["template"] == written.get("prompt", {}).get("template")
            assert resolved["trainer"]["epochs"] == written["trainer"]["epochs"]


@pytest.mark.parametrize("style", ["'", '"', None])
def test_text_is_read_as_pyyaml_wrote_it(finetune, tmp_path, style):
    random = Random(0)
    pieces = ["\n", "\n", " ", "'", '"', "é", "\\", "word " * 9]
    texts = {f"v{i}": "x" + "".join(random.choices(pieces, k=8)) + "\n" * random.randrange(4) for i in range(200)}
    config = {"base_model": "a/é", "adapter": {"type": "lora"}, "prompt": {"chat": {"template_kwargs": texts}}}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config, default_style=style, allow_unicode=True))
    resolved = json.loads(finetune("validate", "-c", tmp_path / "c.yaml", "--json").stdout)
    assert resolved["prompt"]["chat"]["template_kwargs"] == texts


@pytest.mark.parametrize("indent", [None, 4])
def test_ludwigs_saved_config_is_read_without_its_vocabulary(finetune, tmp_path, indent):
    words = [f"word{number}" for number in range(128_000)]
    encoder = {"type": "passthrough", "vocab": words, "str2freq": dict.fromkeys(words, 1)}
    config = {"base_model": "a/b", "adapter": {"type": "lora"}, "backend": {"type": "local", "credentials": None}}
    config |= {"input_features": [{"name": "vocab", "encoder": encoder}], "output_features": [{"name": "a"}]}
    (tmp_path / "c.json").write_text(json.dumps(config, indent=indent))
    assert (
        json.loads(finetune("validate", "-c", tmp_path / "c.json", "--json").stdout)["input_features"][0]["name"]
        == "vocab"
    )
