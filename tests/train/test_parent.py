"""Going on from a run with --model_load_path, and teaching a base model to chat."""

import json
import math
import shutil

import pytest
import tiny
import yaml
from byte_model import write_byte_model
from tokenizers import Tokenizer

TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]}


def turn(role, content):
    return {"role": role, "content": content}


CHATS = [{"messages": [turn("user", f"go{i}"), CALL], "tools": TOOLS} for i in range(4)]
PAIRS = [
    {"prompt": [turn("user", f"hi{i}")], "chosen": [turn("assistant", "a")], "rejected": [turn("assistant", "b")]}
    for i in range(6)
]


def config_of(run):
    return yaml.safe_load((run.directory / "config.yaml").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lineage")


@pytest.fixture(scope="module")
def parent(train, folder):
    """A base with no chat template, which learns ChatML and one call."""
    base = write_byte_model(folder / "base")
    (base / "chat_template.jinja").unlink()
    changes = {
        "base_model": base,
        "training_set": tiny.write_rows(folder / "chats.jsonl", CHATS[1:]),
        "validation_set": tiny.write_rows(folder / "held_out.jsonl", CHATS[:1]),
        "prompt.chat": {"column": "messages", "template_from": "chatml"},
        "quantization.bnb_4bit_quant_type": "fp4",
        "adapter.r": 16,
        "adapter.dropout": 0,
        "trainer": {"epochs": 150, "learning_rate": 0.005, "effective_batch_size": 3, "steps_per_checkpoint": 150},
    }
    return train(changes, directory=folder / "parent")


@pytest.fixture(scope="module")
def go_on(finetune, parent, folder, tmp_path_factory):
    """Runs a command on a DPO config that leaves out all that the parent has."""
    config = {
        "training_set": tiny.write_rows(folder / "pairs.jsonl", PAIRS[2:]),
        "validation_set": tiny.write_rows(folder / "held_out_pairs.jsonl", PAIRS[:2]),
        "prompt": {"chat": {"column": "prompt"}},
        "output_features": [{"name": "chosen"}],
        "trainer": {"type": "dpo", "max_updates": 2, "learning_rate": 1e-5},
    }

    def run(changes=None, *args, command="train", directory=None, **options):
        own = tmp_path_factory.mktemp("child")
        arguments = ["--config", tiny.write_config(own / "config.yaml", tiny.changed(config, changes or {}))]
        arguments += ["--model_load_path", parent.directory, *args]
        if command != "train":
            return finetune(command, *arguments, **options)
        directory = directory or own / "run"
        return tiny.Run(directory, finetune(*arguments, "--run_directory", directory, **options).stderr)

    return run


def test_a_base_learns_chatml_with_its_tokens_and_stops(finetune, parent):
    assert config_of(parent)["model_parameters"]["new_tokens"] == ["<|im_start|>", "<|im_end|>"]
    shown = json.loads(finetune("preview", "--config", parent.directory / "config.yaml", "--rows", 1, "--json").stdout)
    text = Tokenizer.from_file(f"{parent.summary['adapter']}/tokenizer.json").decode(shown["input_ids"], False)
    call = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
    turns = [("system", f"<tools>\n{json.dumps(TOOLS[0])}\n</tools>"), ("user", "go1"), ("assistant", call)]
    assert text == "<s>" + "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    scores = json.loads(finetune("evaluate", "-m", parent.directory, "--generate", "--json").stdout)
    assert [scores[name] for name in ("exact_match", "tool_name_match", "tool_arguments_match")] == [1, 1, 1]


def test_a_template_comes_from_another_model(finetune, parent, tmp_path):
    def preview(source, code=0):
        changes = ["--set", f"prompt.chat.template_from={source}", "--set", "model_parameters=null"]
        return finetune("preview", "--config", parent.directory / "config.yaml", "--json", *changes, code=code)

    donor = shutil.copytree(parent.summary["adapter"], tmp_path / "donor")
    (donor / "adapter_config.json").rename(donor / "config.json")
    assert preview(donor).stdout == preview("chatml").stdout
    (donor / "chat_template.jinja").unlink()
    tiny.assert_says(preview(donor, code=2).stderr, "template_from: .*donor has no chat template")


IMPLIED_CHAT = {"prompt": None, "input_features": [{"name": "prompt"}]}


@pytest.mark.parametrize("changes", [{}, IMPLIED_CHAT], ids=["chat", "implied"])
def test_dpo_inherits_and_can_still_call_tools(finetune, go_on, parent, folder, changes):
    child = go_on(changes)
    own, theirs = config_of(child), config_of(parent)
    for key in ("base_model", "quantization", "model_parameters"):
        assert own[key] == theirs[key]
    assert [own["adapter"][key] for key in ("r", "alpha", "target_modules")] == [
        16,
        8,
        theirs["adapter"]["target_modules"],
    ]
    assert child.column("loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    (folder / "tools.json").write_text(json.dumps(TOOLS))
    arguments = ["--prompt", "go0", "--tools", folder / "tools.json", "--set", "generation.do_sample=false"]
    assert '{"name": "f", "arguments": {"x": 1}}' in finetune("predict", "-m", child.directory, *arguments).stdout
    assert yaml.safe_load(finetune("validate", "--config", child.directory / "config.yaml").stdout) == own


def test_evaluate_shows_the_parent_beside_the_base(finetune, go_on, parent, folder):
    supervised = {
        "trainer": {"max_updates": 3, "learning_rate": 0.02},
        "adapter.dropout": 0.25,
        "output_features": None,
    }
    supervised |= {"prompt.chat.column": "messages", "training_set": folder / "chats.jsonl", "validation_set": None}
    child = go_on(supervised)
    assert json.loads((child.adapter_file.parent / "adapter_config.json").read_text())["lora_dropout"] == 0.25
    rows = ["--dataset", folder / "held_out.jsonl"]
    own, theirs = (
        json.loads(finetune("evaluate", "-m", run.directory, *rows, "--generate", "--json").stdout)
        for run in (child, parent)
    )
    assert (own["base"], own["parent"]) == (theirs["base"], theirs["adapter"]) and own["adapter"] != own["parent"]
    tiny.assert_says(
        finetune("evaluate", "-m", go_on().directory).stdout, r"base +parent +adapter\nloss +0.6931 +0.6931 +0.6"
    )


@pytest.mark.parametrize(
    ("key", "value", "command"),
    [
        ("adapter.r", 8, "validate"),
        ("adapter.alpha", 64, "validate"),
        ("adapter.use_dora", True, "validate"),
        ("adapter.rank_pattern", {"q_proj": 2}, "validate"),
        ("adapter.init_lora_weights", "pissa", "validate"),
        ("adapter.trainable_token_indices", [5], "validate"),
        ("model_parameters.new_tokens", ["<|im_end|>", "<|im_start|>"], "validate"),
        ("adapter.target_modules", ["q_proj"], "train"),
    ],
)
def test_a_setting_that_the_adapter_cannot_obey_is_refused(go_on, key, value, command):
    result = go_on({key: value}, command=command, code=2)
    assert key in (result.log if command == "train" else result.stderr)


def test_given_settings_win(finetune, go_on):
    tokens = ["<|im_start|>", "<|im_end|>", "<new>"]
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    child = go_on(
        {"model_parameters.new_tokens": tokens, "adapter": {"r": 16, "target_modules": targets}},
        "--set",
        "quantization=null",
    )
    assert json.loads((child.directory / "description.json").read_text())["quantization"] == "not quantised"
    assert yaml.safe_load(finetune("validate", "--config", child.directory / "config.yaml").stdout) == config_of(child)
    assert {len(rows) for name, rows in child.adapter.items() if "trainable_tokens" in name} == {3}


def test_a_run_that_began_without_inheriting_resumes_as_it_began(finetune, train, tmp_path):
    first = train({"adapter.r": 2, "trainer.epochs": 1})
    # Such a run recorded the config's r, and no quantisation, whatever its parent had.
    directory = tmp_path / "sweep" / "run"
    directory.parent.mkdir()
    (directory.parent / "sweep.json").write_text('{"format_version": 2}')
    changes = {"quantization": None, "adapter.pretrained_adapter_weights": first.summary["adapter"]}
    train(changes | {"trainer.epochs": 1}, directory=directory)
    (directory.parent / "sweep.json").unlink()
    description = json.loads((directory / "description.json").read_text())
    assert description.pop("inherits") is False
    (directory / "description.json").write_text(json.dumps(description))
    assert train(changes, "--resume", directory=directory).summary["resumed_from_update"] == 4
    assert "adapter.r" in train(changes, code=2).log


def test_init_needs_no_base_model(finetune, parent, folder, go_on, tmp_path):
    config = tmp_path / "new.yaml"
    finetune("init", "--dataset", folder / "pairs.jsonl", "--model_load_path", parent.directory, "--output", config)
    written = yaml.safe_load(config.read_text())
    assert (written["base_model"], written["adapter"]["r"], written["trainer"]["type"]) == (
        str(folder / "base"),
        16,
        "dpo",
    )
    finetune("--config", config, "--run_directory", tmp_path / "run", "--set", "trainer.max_updates=1")
    assert "<|im_start|>" in (tmp_path / "run/model/chat_template.jinja").read_text()
