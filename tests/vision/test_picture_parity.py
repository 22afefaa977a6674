"""Tokens, losses, gradients and answers against Transformers with PEFT, for every family that sees."""

import pytest
import reference
import tiny
import torch
from picture_rows import IMAGE, ROWS, Reference, exchange, json_lines, text, write_rows
from safetensors.torch import load_file
from vision_models import VISION_FAMILIES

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


def test_only_the_answers_are_learned(preview, seeing, seeing_model, pictures):
    for name, expected in [("gemma3", "fine<end_of_turn>the same<end_of_turn>"), ("idefics3", " fine<end_of_utterance> the same<end_of_utterance>")]:
        labels = [label for label in preview(seeing(name))[3]["labels"] if label != -100]
        assert Reference(seeing_model(name), pictures).processor.tokenizer.decode(labels) == expected


def test_a_trained_embedding_gets_nothing_from_a_picture(train, preview, seeing, seeing_model, pictures, tmp_path):
    oracle = Reference(seeing_model("idefics3"), pictures)
    assert_same_step(train, preview, seeing("idefics3"), oracle, tmp_path, modules_to_save=["embed_tokens", "lm_head"])


def test_the_processors_settings_can_be_replaced(preview, seeing, seeing_model, pictures):
    settings = {"do_image_splitting": False}
    rows = preview(seeing("idefics3") | {"preprocessing.image_processor_kwargs": settings})
    oracle = Reference(seeing_model("idefics3"), pictures, **settings)
    assert [row["input_ids"] for row in rows] == [oracle.ids(row) for row in ROWS]
    assert len(rows[0]["input_ids"]) < len(preview(seeing("idefics3"))[0]["input_ids"])


def test_a_template_that_takes_only_parts(preview, seeing, seeing_model, tmp_path):
    template = (seeing_model("qwen3_vl") / "chat_template.jinja").read_text()
    (tmp_path / "parts.jinja").write_text(template.replace("content is string", "false"))
    assert preview(seeing() | {"prompt.chat.template_file": tmp_path / "parts.jinja"}) == preview(seeing())


def test_preferences(train, preview, seeing, seeing_model, pictures, tmp_path):
    question = [IMAGE, text("what is the colour")]
    sides = [("a.png", "a red one", "a green one"), ("like_a.png", "a green one", "none")]
    pairs = [
        {"images": [image], "prompt": exchange(question, "")[:1], "chosen": exchange("", good)[1:], "rejected": exchange("", bad)[1:]}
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
