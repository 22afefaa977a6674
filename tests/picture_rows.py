"""Conversations about pictures, and what Transformers makes of them."""

import base64
import io
import json

import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from vision_models import draw_picture, load_model, load_processor

SIZES = {"a.png": (61, 37), "b.png": (25, 50), "c.png": (40, 40), "like_a.png": (61, 37)}
IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def parts_of(content):
    return [text(content)] if isinstance(content, str) else content


def exchange(content, answer):
    return [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]


# Two questions about one picture, and the first about another of the same size; text first, with a picture in a later
# turn; two pictures in a turn; and none.
ROWS = [
    {"images": ["a.png"], "messages": exchange([IMAGE, text("what is the colour")], "a red one")},
    {"images": ["a.png"], "messages": exchange([IMAGE, text("how many are there")], "there are two")},
    {"images": ["like_a.png"], "messages": exchange([IMAGE, text("what is the colour")], "a green one")},
    {
        "images": ["b.png", "c.png"],
        "messages": exchange([text("look at this"), IMAGE], "fine") + exchange([IMAGE, text("and this")], "the same"),
    },
    {"images": ["c.png", "a.png"], "messages": exchange([IMAGE, text("or"), IMAGE, text("which")], "the first")},
    {"images": [], "messages": exchange("say hello", "hello there")},
]


def write_pictures(folder):
    for seed, (name, size) in enumerate(SIZES.items()):
        draw_picture(seed, *size).save(folder / name)
    return folder


def data_url(path):
    return "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()


def png_bytes(picture):
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def picture_config(model, rows):
    """Changes to the tiny config: one step an epoch, on an unquantised base."""
    changes = {"base_model": model, "training_set": rows, "prompt.chat.column": "messages"}
    changes |= dict.fromkeys(["input_features", "output_features", "validation_set", "quantization"])
    return changes | {"trainer.epochs": 1, "trainer.effective_batch_size": len(ROWS), "adapter.dropout": 0}


class Reference:
    """Transformers' processor and model."""

    def __init__(self, model, pictures, **overrides):
        self.folder, self.pictures, self.processor = model, pictures, load_processor(model, **overrides)

    def inputs(self, messages, images, prompt=False):
        rendered = self.processor.apply_chat_template(messages, add_generation_prompt=prompt, tokenize=False)
        pictures = [[Image.open(self.pictures / name) for name in images]] if images else None
        return dict(self.processor(text=[rendered], images=pictures, add_special_tokens=False, return_tensors="pt"))

    def ids(self, row):
        return self.inputs(row["messages"], row["images"])["input_ids"][0].tolist()

    def with_random_adapter(self, folder, **settings):
        """On all the decoder's linear layers. B is not zero, so that A has a gradient."""
        torch.manual_seed(1)
        base = load_model(self.folder)
        linear = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear)]
        targets = [name for name in linear if "language_model.layers." in name or "text_model.layers." in name]
        model = get_peft_model(base, LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM", **settings))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        return model.train()

    def tuned(self, run):
        return PeftModel.from_pretrained(load_model(self.folder), run.adapter_file.parent)

    def log_likelihood(self, model, row, labels):
        """Summed over the labels."""
        logits = model(**self.inputs(row["messages"], row["images"]), use_cache=False).logits[0, :-1]
        return -torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")

    def answer(self, model, row, tokens=8):
        """The greedy answer to the row's last question."""
        inputs = self.inputs(row["messages"][:-1], row["images"], prompt=True)
        ids = model.eval().generate(**inputs, max_new_tokens=tokens, do_sample=False)
        return self.processor.tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def write_rows(folder, rows=ROWS, name="rows.jsonl"):
    return tiny.write_rows(folder / name, rows)
