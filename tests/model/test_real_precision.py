"""bfloat16, and a pretrained model, against Transformers with PEFT."""

from pathlib import Path

import pytest
import reference
import tiny
import torch
from huggingface_hub import hf_hub_download
from peft import PeftModel
from reference import ROWS, pretrained
from transformers import AutoModelForCausalLM, AutoTokenizer


def gradient_of(model, rows):
    loss = reference.loss_and_logits(model, rows)[0]
    loss.backward()
    return loss.item(), {name: value.grad.float() for name, value in reference.trained(model).items()}


def distance(gradient, exact):
    """The gradient's error over all the adapter's tensors, relative to the exact gradient's norm."""
    ours, theirs = (torch.cat([part[name].flatten() for name in exact]) for part in (gradient, exact))
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize("family", ["llama3-tied", "gemma2"])
def test_bfloat16_is_as_close_to_float32_as_pefts(probe, tmp_path, family):
    """Two bfloat16 programs round in different places, so each is measured against float32."""
    name, settings = reference.FAMILIES[family]
    folder = reference.write_model(tmp_path / "model", name, **reference.SHAPE | settings)
    loss, exact = gradient_of(reference.with_random_adapter(reference.load_base(folder), tmp_path / "a"), ROWS)
    narrow = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager")
    _, theirs = gradient_of(PeftModel.from_pretrained(narrow, tmp_path / "a", is_trainable=True), ROWS)
    ours = probe(
        pretrained(tmp_path / "a") | {"base_model": folder, "quantization": None, "trainer.precision": "bfloat16"}
    )
    assert 2**-10 < distance(ours, exact) < 1.25 * distance(theirs, exact)  # the first shows that it is not float32
    tiny.assert_close(ours["loss"], [loss], 2**-8)


def test_a_pretrained_model_trains_as_in_peft(train, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
        [folder] = {Path(hf_hub_download(name, file)).parent for file in files}
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    pairs = [("Name a prime.", "Seven."), ("Où est Brest ?", "En Bretagne."), ("2 + 2?", "4")]
    rows = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs]
    tokenizer, encoded = AutoTokenizer.from_pretrained(folder), []
    for row in rows:
        ids = tokenizer.apply_chat_template(row["messages"], return_dict=False)
        prompt = len(tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_dict=False))
        encoded.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:-1] + [-100]})  # a line break ends it

    model = reference.with_random_adapter(reference.load_base(folder), tmp_path / "a")
    optimizer = torch.optim.SGD(reference.trained(model).values(), lr=0.01)
    expected = []
    for _ in range(3):
        optimizer.zero_grad()
        expected.append(gradient_of(model, encoded)[0])
        optimizer.step()

    data = {
        "training_set": tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "validation_set": None,
        "prompt.chat.column": "messages",
    }
    steps = {
        "trainer.epochs": 3,
        "trainer.optimizer.type": "sgd",
        "trainer.gradient_clipping": {"clipglobalnorm": None},
    }
    run = train(pretrained(tmp_path / "a") | data | steps | {"base_model": folder, "quantization": None})
    tiny.assert_close(run.column("loss"), expected, 1e-4)
    assert expected[-1] < 0.99 * expected[0]
