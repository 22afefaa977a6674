"""Tokens, losses, gradients and answers against Transformers with PEFT, for every family that sees."""

import importlib.util
import re
from pathlib import Path

import pytest
import reference
import tiny
import torch
from picture_rows import IMAGE, ROWS, Reference, exchange, json_lines, parts_of, text, write_rows
from safetensors.torch import load_file
from vision_models import VISION_FAMILIES, write_vision_model

# One step then moves the adapter by minus its gradient.
PLAIN_STEP = {"trainer.optimizer.type": "sgd", "trainer.learning_rate": 1.0}
PLAIN_STEP |= {"trainer.gradient_clipping.clipglobalnorm": 1e9}


def assert_gradients(run, model, start):
    before = load_file(start / "adapter_model.safetensors")
    for name, parameter in reference.trained(model).items():
        tiny.assert_close(before[name] - torch.as_tensor(run.adapter[name]), parameter.grad, 1e-3, name)


def assert_same_step(train, preview, changes, oracle, tmp_path, **settings):
    rows = preview(changes)
    assert [row["input_ids"] for row in rows] == [oracle.ids(row) for row in ROWS]
    model = oracle.with_random_adapter(tmp_path, **settings)
    total = sum(oracle.log_likelihood(model, row, ours["labels"]) for row, ours in zip(ROWS, rows, strict=True))
    loss = -total / sum(label != -100 for row in rows for label in row["labels"])
    loss.backward()

    run = train(changes | PLAIN_STEP | reference.pretrained(tmp_path), "--device", "cpu")
    tiny.assert_close(run.column("loss"), [loss.item()], 1e-5, "loss")
    assert_gradients(run, model, tmp_path)
    return run


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_a_step_and_the_answers_after_it(finetune, train, preview, seeing, seeing_model, pictures, tmp_path, name):
    oracle = Reference(seeing_model(name), pictures)
    run = assert_same_step(train, preview, seeing(name), oracle, tmp_path)
    if name != "qwen3_5":  # whose recurrent layers share only longer prefixes
        assert run.summary["computed_tokens"] < run.summary["tokens"] - 8

    greedy = ["--set", "generation.do_sample=false", "--set", "generation.max_new_tokens=8"]
    result = finetune("predict", "--model_path", run.directory, "--dataset", pictures / "rows.jsonl", "--json", *greedy)
    tuned = oracle.tuned(run)
    assert [row["response"] for row in json_lines(result)] == [oracle.answer(tuned, row) for row in ROWS]


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("qwen3_vl", "qwen3_vl"),
        ("qwen3_5", "qwen3_5_think"),
        ("qwen3_5", "qwen3_8"),
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4"),
        ("gemma4", "gemma4_v10"),
        ("idefics3", "idefics3"),
        ("idefics3", "smolvlm"),
        ("idefics3", "smolvlm_v2"),
    ],
)
def test_the_published_templates_that_trl_ships(preview, seeing, seeing_model, pictures, name, template):
    trl = importlib.util.find_spec("trl") or pytest.skip("TRL's pinned version needs Python 3.11")
    file = Path(trl.origin).parent / "chat_templates" / f"{template}.jinja"
    system = {"role": "system", "content": "be brief"}
    given = [*ROWS, ROWS[0] | {"messages": [system, *ROWS[0]["messages"]]}]
    rows = preview(seeing(name, write_rows(pictures, given, "system.jsonl")) | {"prompt.chat.template_file": file})
    oracle = Reference(seeing_model(name), pictures)
    oracle.processor.chat_template = file.read_text()
    for ours, row in zip(rows, given, strict=True):
        parted = [turn | {"content": parts_of(turn["content"])} for turn in row["messages"]]
        assert ours["input_ids"] == oracle.ids(row | {"messages": parted} if name == "idefics3" else row)

    learned = oracle.processor.tokenizer.decode([label for label in rows[3]["labels"] if label != -100])
    end = re.escape(VISION_FAMILIES[name].get("end_of_turn", VISION_FAMILIES[name]["named"]["eos_token"]))
    opening = r"( |>\s*</think>\s*)?"  # the tiny tokenizer joins <think>'s last character to the newlines
    assert re.fullmatch(f"{opening}fine{end}{opening}the same{end}", learned), learned


def test_a_trained_embedding_gets_nothing_from_a_picture(train, preview, seeing, seeing_model, pictures, tmp_path):
    oracle = Reference(seeing_model("idefics3"), pictures)
    assert_same_step(train, preview, seeing("idefics3"), oracle, tmp_path, modules_to_save=["embed_tokens", "lm_head"])


def test_the_processors_settings_can_be_replaced(preview, seeing, seeing_model, pictures):
    settings = {"do_image_splitting": False}
    rows = preview(seeing("idefics3") | {"preprocessing.image_processor_kwargs": settings})
    oracle = Reference(seeing_model("idefics3"), pictures, **settings)
    assert [row["input_ids"] for row in rows] == [oracle.ids(row) for row in ROWS]
    assert len(rows[0]["input_ids"]) < len(preview(seeing("idefics3"))[0]["input_ids"])


def test_preferences(train, preview, seeing, seeing_model, pictures, tmp_path):
    question = [IMAGE, text("what is the colour")]
    sides = [("a.png", "a red one", "a green one"), ("like_a.png", "a green one", "none")]
    pairs = [
        {
            "images": [image],
            "prompt": exchange(question, "")[:1],
            "chosen": exchange("", good)[1:],
            "rejected": exchange("", bad)[1:],
        }
        for image, good, bad in sides
    ]
    changes = seeing("gemma3", write_rows(pictures, pairs, "pairs.jsonl")) | {"trainer.type": "dpo"}
    changes |= {"prompt.chat.column": "prompt", "trainer.reference": "base", "trainer.dpo_beta": 0.1}
    labels = iter(row["labels"] for row in preview(changes))
    oracle = Reference(seeing_model("gemma3"), pictures)
    model = oracle.with_random_adapter(tmp_path)

    def log_ratio(image, answer):
        row, own = {"images": [image], "messages": exchange(question, answer)}, next(labels)
        with torch.no_grad(), model.disable_adapter():
            before = oracle.log_likelihood(model, row, own)
        return oracle.log_likelihood(model, row, own) - before

    margins = torch.stack([log_ratio(image, good) - log_ratio(image, bad) for image, good, bad in sides])
    loss = -torch.nn.functional.logsigmoid(0.1 * margins).mean()
    loss.backward()
    run = train(changes | PLAIN_STEP | reference.pretrained(tmp_path), "--device", "cpu")
    tiny.assert_close(run.column("loss"), [loss.item()], 1e-4, "loss")
    assert_gradients(run, model, tmp_path)


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("name", "like", "sizes"), [("qwen3_vl_moe", "qwen3_vl", EXPERTS), ("smolvlm", "idefics3", {})]
)
def test_the_families_that_share_a_tower(
    train, preview, seeing, seeing_model, pictures, tmp_path, monkeypatch, name, like, sizes
):
    monkeypatch.setitem(VISION_FAMILIES, like, VISION_FAMILIES[like] | {"model_type": name})
    model = write_vision_model(tmp_path / "model", like, text=sizes)
    monkeypatch.undo()
    oracle = Reference(seeing_model(like), pictures)
    oracle.folder = model
    assert_same_step(train, preview, seeing(like) | {"base_model": model}, oracle, tmp_path)
