"""Axolotl's and LLaMA-Factory's configs."""

import json

import byte_model
import pytest
import tiny
import yaml

ALPACA = [{"instruction": f"Q{i}", "input": "I", "output": "A"} for i in range(30)]
AXOLOTL = {
    "load_in_4bit": True,
    "load_in_8bit": False,
    "adapter": "qlora",
    "datasets": [{"path": "alpaca.jsonl", "type": "alpaca", "ds_type": "json"}],
    "val_set_size": 0.1,
    "output_dir": "./out",
    "lora_model_dir": None,
    "sequence_len": 128,
    "sample_packing": True,
    "lora_r": 4,
    "lora_alpha": 12,
    "lora_target_linear": True,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "num_epochs": 2,
    "optimizer": "paged_adamw_8bit",
    "lr_scheduler": "cosine",
    "learning_rate": "2e-4",
    "warmup_ratio": 0.1,
    "bf16": "auto",
    "flash_attention": True,
    "train_on_inputs": True,
    "wandb_project": None,
    "special_tokens": {"pad_token": "</s>", "eos_token": "<end>"},
}
FACTORY = {
    "stage": "dpo",
    "do_train": True,
    "finetuning_type": "lora",
    "lora_rank": 4,
    "lora_target": "q_proj,v_proj",
    "pref_beta": 0.2,
    "pref_loss": "sigmoid",
    "dataset": "ranked.v2",
    "template": "llama3",
    "cutoff_len": 128,
    "per_device_train_batch_size": 4,
    "learning_rate": 5.0e-6,
    "num_train_epochs": 1.0,
    "lr_scheduler_type": "cosine",
    "report_to": "none",
    "pref_ftx": 0.5,
}


@pytest.fixture
def translate(finetune, chat_model, tmp_path):
    tiny.write_rows(tmp_path / "alpaca.jsonl", ALPACA)
    (tmp_path / "data").mkdir()
    tiny.write_rows(tmp_path / "data/pairs.jsonl", byte_model.make_pairs())
    entry = {
        "file_name": "pairs.jsonl",
        "ranking": True,
        "columns": {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"},
    }
    (tmp_path / "data/dataset_info.json").write_text(json.dumps({"ranked.v2": entry}))

    def run(theirs, *args):
        model = {"model_name_or_path" if "stage" in theirs else "base_model": str(chat_model)}
        (tmp_path / "theirs.yml").write_text(yaml.safe_dump(model | theirs))
        result = finetune(
            "init",
            "--from",
            tmp_path / "theirs.yml",
            "--output",
            tmp_path / "ours.yaml",
            "--overwrite",
            "--json",
            *args,
        )
        lost = json.loads(result.stdout)["not_carried"]
        for key in lost:
            assert key in result.stderr and f"# - {key}: " in (tmp_path / "ours.yaml").read_text()
        return json.loads(finetune("validate", "--config", tmp_path / "ours.yaml", "--json").stdout), lost

    return run


def test_axolotl(finetune, translate, tmp_path):
    config, lost = translate(AXOLOTL)
    assert set(lost) == {"output_dir", "sample_packing", "train_on_inputs", "special_tokens.eos_token"}
    adapter = config["adapter"]
    assert [adapter[key] for key in ("r", "alpha", "dropout", "target_modules")] == [4, 12, 0, ["all-linear"]]
    trainer = config["trainer"]
    assert (
        trainer.items()
        >= {"epochs": 2, "batch_size": 2, "gradient_accumulation_steps": 3, "learning_rate": 2e-4}.items()
    )
    assert (trainer["optimizer"]["type"], trainer["learning_rate_scheduler"]["decay"]) == ("adamw", "cosine_once")
    assert config["quantization"]["bits"] == 4 and config["preprocessing"]["split"]["probabilities"] == [0.9, 0.1, 0]
    assert "flash_attention" in (tmp_path / "ours.yaml").read_text()
    summary = json.loads(
        finetune("--config", tmp_path / "ours.yaml", "--run_directory", tmp_path / "run", "--json").stdout
    )
    assert summary["updates"] == 2 * 5


def test_llama_factory(finetune, translate, first_row, tmp_path):
    config, lost = translate(FACTORY)
    assert set(lost) == {"template", "pref_ftx"}
    assert config["adapter"].items() >= {"r": 4, "alpha": 8, "target_modules": ["q_proj", "v_proj"]}.items()
    assert config["trainer"].items() >= {"type": "dpo", "dpo_beta": 0.2, "epochs": 1, "learning_rate": 5e-6}.items()
    assert first_row(tmp_path / "ours.yaml")[1] == byte_model.make_pairs()[0]["chosen"] + "</s>"
    summary = json.loads(
        finetune("--config", tmp_path / "ours.yaml", "--run_directory", tmp_path / "run", "--json").stdout
    )
    assert summary["updates"] == 5
    assert "dataset (absent)" in translate(FACTORY | {"dataset": "absent"})[1]


def test_datasets(translate, first_row, tmp_path):
    own = {"field_instruction": "input", "field_output": "instruction", "format": "[{instruction}]"}
    translate(AXOLOTL | {"datasets": [{"path": "alpaca.jsonl", "type": own}]})
    assert first_row(tmp_path / "ours.yaml") == ("<s>[I]Q0</s>", "Q0</s>")
    hub = {"path": "org/chats", "type": "chat_template", "field_messages": "turns", "split": "train[:5%]"}
    config, lost = translate(
        AXOLOTL | {"datasets": [hub, {"path": "alpaca.jsonl", "type": "completion", "field": "output"}]}
    )
    first, second = config["datasets"]
    assert (first["path"], first["prompt"]["chat"]["column"]) == ("hf://org/chats", "turns")
    assert second["prompt"]["text"]["column"] == "output" and "datasets.0.split" in lost


def test_a_value_that_we_cannot_take_is_listed(translate):
    config, lost = translate(
        AXOLOTL | {"num_epochs": 1.5, "optimizer": "adafactor", "lr_scheduler": "rex", "adapter": None}
    )
    assert {"num_epochs", "optimizer", "lr_scheduler", "adapter"} <= set(lost) and "whole number" in lost["num_epochs"]
    assert config["trainer"]["epochs"] == 1


@pytest.mark.parametrize(("theirs", "tool"), [(AXOLOTL, "Axolotl"), (FACTORY, "LLaMA-Factory")])
def test_train_points_to_init(finetune, tmp_path, theirs, tool):
    (tmp_path / "theirs.yml").write_text(yaml.safe_dump(theirs))
    [line] = finetune("--config", "theirs.yml", cwd=tmp_path, code=2).stderr.splitlines()
    assert tool in line and "finetune init --from theirs.yml" in line
