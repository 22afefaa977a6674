"""Axolotl's and LLaMA-Factory's configs."""

import json
import shutil

import byte_model
import pytest
import tiny
import torch
import transformers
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
    "sequence_len": 256,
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
    "train_on_inputs": False,
    "wandb_project": None,
    "special_tokens": {"pad_token": "</s>", "eos_token": "</s>"},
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
    "cutoff_len": 256,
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
    tiny.write_rows(tmp_path / "data/plain.jsonl", [row | {"input": "I" * (i % 2)} for i, row in enumerate(ALPACA)])
    entries = {
        "ranked.v2": entry,
        "plain": {"file_name": "plain.jsonl"},
        "five": {"file_name": "plain.jsonl", "num_samples": 5},
        "remote": {"hf_hub_url": "org/set", "folder": "en"},
        "remote_test": {"hf_hub_url": "org/set", "folder": "en", "split": "test"},
    }
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(entries))

    def run(theirs, *args, code=0):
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
            code=code,
        )
        if code:
            return result.stderr
        lost = json.loads(result.stdout)["not_carried"]
        for key in lost:
            assert key in result.stderr and f"# - {key}: " in (tmp_path / "ours.yaml").read_text()
        return json.loads(finetune("validate", "--config", tmp_path / "ours.yaml", "--json").stdout), lost

    return run


def test_axolotl(finetune, translate, tmp_path):
    config, lost = translate(AXOLOTL)
    assert set(lost) == {"output_dir", "sample_packing"}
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
    assert set(lost) == set()
    assert config["trainer"].items() >= {"sft_weight": 0.5, "sft_average": "answer"}.items()
    assert config["adapter"].items() >= {"r": 4, "alpha": 8, "target_modules": ["q_proj", "v_proj"]}.items()
    assert config["trainer"].items() >= {"type": "dpo", "dpo_beta": 0.2, "epochs": 1, "learning_rate": 5e-6}.items()
    prompt, chosen, _ = byte_model.make_pairs()[0].values()
    header = "<|start_header_id|>{}<|end_header_id|>\n\n".format
    text = f"<s>{header('user')}{prompt}<|eot_id|>{header('assistant')}{chosen}<|eot_id|>"
    assert first_row(tmp_path / "ours.yaml") == (text, chosen + "<|eot_id|>")
    summary = json.loads(
        finetune("--config", tmp_path / "ours.yaml", "--run_directory", tmp_path / "run", "--json").stdout
    )
    assert summary["updates"] == 5
    assert "dataset (absent)" in translate(FACTORY | {"dataset": "absent"}, code=2)


def test_datasets(translate, first_row, tmp_path):
    own = {"field_instruction": "input", "field_output": "instruction", "format": "[{instruction}]"}
    translate(AXOLOTL | {"datasets": [{"path": "alpaca.jsonl", "type": own}]})
    assert first_row(tmp_path / "ours.yaml") == ("<s>[I]Q0</s>", "Q0</s>")
    hub = {"path": "org/chats", "type": "chat_template", "field_messages": "turns", "split": "train[:5%]"}
    config, lost = translate(
        AXOLOTL | {"datasets": [hub, {"path": "alpaca.jsonl", "type": "completion", "field": "output"}]}
    )
    first, second = config["datasets"]
    assert (first["path"], first["prompt"]["chat"]["column"]) == ("hf://org/chats#train[:5%]", "turns")
    assert second["prompt"]["text"]["column"] == "output" and "datasets.0.split" not in lost


def test_a_value_that_we_cannot_take_is_listed(translate):
    config, lost = translate(
        AXOLOTL | {"num_epochs": 1.5, "optimizer": "adafactor", "lr_scheduler": "rex", "adapter": None}
    )
    assert {"num_epochs", "optimizer", "lr_scheduler", "adapter"} <= set(lost) and "whole number" in lost["num_epochs"]
    assert config["trainer"]["epochs"] == 2


BARE_AXOLOTL = {"adapter": "lora", "learning_rate": 0.01, "datasets": [{"path": "alpaca.jsonl", "type": "alpaca"}]}
BARE_FACTORY = {"stage": "sft", "dataset": "plain", "learning_rate": 0.01, "per_device_train_batch_size": 1}


@pytest.fixture
def shown(finetune, tmp_path):
    """The texts of the translated config's examples."""

    def show():
        lines = finetune("preview", "--config", tmp_path / "ours.yaml", "--rows", "all", "--json").stdout.splitlines()
        return [byte_model.spell(json.loads(line)["input_ids"]) for line in lines]

    return show


@pytest.mark.parametrize(
    ("theirs", "name", "warmup", "settings"),
    [
        (BARE_FACTORY | {"warmup_ratio": 0.1}, "linear", 3, {}),
        (BARE_FACTORY | {"warmup_steps": 0.1}, "inverse_sqrt", 3, {}),
        (BARE_FACTORY, "inverse_sqrt", 0, {}),
        (BARE_FACTORY | {"warmup_steps": 7, "warmup_ratio": 0.9}, "cosine", 7, {}),
        (BARE_FACTORY | {"warmup_steps": 4}, "constant", 4, {}),
        (BARE_FACTORY | {"warmup_steps": 4}, "constant_with_warmup", 4, {}),
        (BARE_FACTORY | {"warmup_steps": 4}, "polynomial", 4, {"power": 2}),
        (BARE_FACTORY | {"warmup_steps": 4}, "cosine_with_min_lr", 4, {"min_lr_rate": 0.1}),
        (BARE_AXOLOTL | {"warmup_ratio": 0.2}, "linear", 4, {}),
        (BARE_AXOLOTL | {"warmup_ratio": 0.05}, "cosine", 2, {}),
    ],
)
def test_the_rate_at_each_step_is_transformers(finetune, translate, tmp_path, theirs, name, warmup, settings):
    key = "lr_scheduler_type" if "stage" in theirs else "lr_scheduler"
    translate(theirs | {key: name, "lr_scheduler_kwargs": settings, "max_steps": 23})
    finetune("--config", tmp_path / "ours.yaml", "--run_directory", tmp_path / "run")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    scheduler, rates = transformers.get_scheduler(name, optimizer, warmup, 23, settings), []
    for _ in range(23):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    tiny.assert_close(tiny.Run(tmp_path / "run").column("learning_rate"), rates, 1e-9)


def test_absent_keys_have_their_tools_defaults(translate, shown, tmp_path):
    tiny.write_rows(
        tmp_path / "alpaca.jsonl", [ALPACA[0] | {"input": ""}, ALPACA[1] | {"output": "A" * 512}, ALPACA[2]]
    )
    config, _ = translate(BARE_AXOLOTL | {"lora_target_linear": True, "lora_target_modules": ["q_proj", "lm_head"]})
    assert config["adapter"]["target_modules"] == ["all-linear", "lm_head"]
    warmup = {"warmup_fraction": 0.03, "max_warmup_updates": 100, "warmup_rounding": "down"}
    assert config["trainer"]["learning_rate_scheduler"].items() >= warmup.items()
    short, full = shown()
    assert short.endswith("request.\n\n### Instruction:\nQ0\n\n### Response:\nA</s>") and "input" not in short
    assert full.endswith("\nQ2\n\n### Input:\nI\n\n### Response:\nA</s>")

    pairs = [{"path": "data/pairs.jsonl", "type": "chatml.prompt_pairs"}]
    trainer = translate(BARE_AXOLOTL | {"rl": "simpo", "datasets": pairs})[0]["trainer"]
    assert trainer.items() >= {"simpo_beta": 0.1, "sft_weight": 1, "sft_average": "token"}.items()
    ranked = BARE_FACTORY | {"stage": "dpo", "dataset": "ranked.v2"}
    trainer = translate(ranked | {"pref_loss": "simpo"})[0]["trainer"]
    assert trainer.items() >= {"simpo_beta": 0.1, "sft_weight": 0}.items()
    assert translate(ranked | {"adapter_name_or_path": "data"})[0]["trainer"]["reference"] == "base"


def test_the_rows_are_llama_factorys(finetune, translate, shown, tmp_path):
    config, _ = translate(BARE_FACTORY | {"max_samples": 2, "enable_thinking": False})
    assert shown() == [f"<s>[user]\n\n{prompt}</s>[assistant]\n\nA</s>" for prompt in ("Q0", "Q1\nI")]
    assert config["prompt"]["chat"]["template_kwargs"] == {"enable_thinking": False}
    translate(BARE_FACTORY | {"dataset": "five,plain", "max_samples": 7, "num_train_epochs": 1})
    finetune("--config", tmp_path / "ours.yaml", "--run_directory", tmp_path / "run")
    assert tiny.Run(tmp_path / "run").summary["updates"] == 5 + 7
    config, _ = translate(BARE_FACTORY | {"dataset": "remote", "eval_dataset": "remote_test"})
    assert (config["dataset"], config["validation_set"]) == ("hf://org/set/en#train", "hf://org/set/en#test")


def test_axolotls_pairs(translate, shown, tmp_path):
    asked = [{"role": "user", "content": "Q"}]
    row = {side: [*asked, {"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    tiny.write_rows(tmp_path / "ultra.jsonl", [row | {"prompt": "Q"}])
    translate(BARE_AXOLOTL | {"rl": "dpo", "datasets": [{"path": "ultra.jsonl", "type": "chatml.ultra"}]})
    assert shown() == [f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{side}<|im_end|>\n" for side in row]
    tiny.write_rows(tmp_path / "scored.jsonl", [{"system": "S", "input": "Q", "chosen": "A", "rejected": "B"}])
    scored = {"path": "scored.jsonl", "type": "bradley_terry.chat_template"}
    translate(BARE_AXOLOTL | {"reward_model": True, "datasets": [scored]})
    assert shown()[1] == "<s>[system]\n\nS</s>[user]\n\nQ</s>[assistant]\n\nB</s>"


CHATS = {"path": "chats.jsonl", "type": "chat_template"}


@pytest.mark.parametrize(
    ("theirs", "key"),
    [
        (BARE_AXOLOTL | {"train_on_inputs": True}, "train_on_inputs"),
        (BARE_AXOLOTL | {"datasets": [CHATS | {"train_on_eos": "none"}]}, "datasets.0.train_on_eos"),
        (BARE_AXOLOTL | {"datasets": [CHATS], "chat_template": "gemma"}, "chat_template"),
        (BARE_AXOLOTL | {"datasets": [CHATS | {"type": "jeopardy"}]}, "datasets.0.type"),
        (BARE_AXOLOTL | {"special_tokens": {"eos_token": "<end>"}}, "special_tokens.eos_token"),
        (BARE_AXOLOTL | {"val_set_size": 100}, "val_set_size"),
        (BARE_AXOLOTL | {"rl": "grpo"}, "rl"),
        (BARE_FACTORY | {"mask_history": True}, "mask_history"),
        (BARE_FACTORY | {"mix_strategy": "interleave_under"}, "mix_strategy"),
        (FACTORY | {"pref_loss": "hinge"}, "pref_loss"),
    ],
)
def test_a_key_that_shapes_the_data_or_the_loss_is_never_just_dropped(translate, tmp_path, theirs, key):
    assert f"\n  {key}: " in translate(theirs, code=2) and not (tmp_path / "ours.yaml").exists()
    assert key in translate(theirs, "--allow_unknown_keys")[1]


def test_a_chat_format_is_the_models_own_by_its_name_or_by_its_template(translate, chat_model, tmp_path):
    theirs = BARE_AXOLOTL | {"datasets": [CHATS], "chat_template": "qwen_25"}
    named = shutil.copytree(chat_model, tmp_path / "Qwen2.5-tiny")
    marked = shutil.copytree(chat_model, tmp_path / "base")
    (marked / "chat_template.jinja").write_text(
        "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}</s>{% endfor %}"
    )
    for model in (named, marked):
        assert "own chat template" in translate(theirs | {"base_model": str(model)})[1]["chat_template"]
    assert "`qwen_25` is neither" in translate(theirs, code=2)
    assert "`gemma` is neither" in translate(theirs | {"base_model": str(marked), "chat_template": "gemma"}, code=2)


@pytest.mark.parametrize(("theirs", "tool"), [(AXOLOTL, "Axolotl"), (FACTORY, "LLaMA-Factory")])
def test_train_points_to_init(finetune, tmp_path, theirs, tool):
    (tmp_path / "theirs.yml").write_text(yaml.safe_dump(theirs))
    [line] = finetune("--config", "theirs.yml", cwd=tmp_path, code=2).stderr.splitlines()
    assert tool in line and "finetune init --from theirs.yml" in line
