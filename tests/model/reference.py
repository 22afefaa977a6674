"""The same computations by Transformers, PEFT and bitsandbytes, in float32 on the CPU."""

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

PRODUCTS = [
    ["q_proj", "k_proj", "v_proj"],
    ["o_proj"],
    ["gate_proj", "up_proj"],
    ["down_proj"],
]


def write_model(folder, family, **settings):
    """Random weights, with norms and biases that matter."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    for parameter in model.parameters():
        noise = torch.randn_like(parameter) * parameter.shape[-1] ** -0.5
        parameter.data = parameter.data + noise if parameter.dim() == 1 else noise
    model.save_pretrained(folder)
    return folder


def load_base(folder, quantization=None):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "device_map": "cpu"}
    if quantization:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quantization.get("bnb_4bit_quant_type", "nf4"),
            bnb_4bit_use_double_quant=quantization.get("bnb_4bit_use_double_quant", True),
            bnb_4bit_compute_dtype=torch.float32,
        )
    return AutoModelForCausalLM.from_pretrained(folder, **options).train()


def with_random_adapter(base, folder, **settings):
    """B is not zero, so that A has a gradient."""
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    model = get_peft_model(base, LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    model.save_pretrained(folder)
    return model.train()


def with_saved_adapter(base, folder):
    model = PeftModel.from_pretrained(base, folder, torch_device="cpu")
    report = model.load_adapter(folder, "again", torch_device="cpu")
    assert not report.missing_keys and not report.unexpected_keys
    return model.train()


def trained(model):
    return {name.replace(".default", ""): value for name, value in model.named_parameters() if value.requires_grad}


def loss_and_logits(model, rows, before_row=None):
    """The mean loss over all the rows' labels, and the logits that predict them."""
    logits, labels = [], []
    for index, row in enumerate(rows):
        if before_row:
            before_row(index)
        targets = torch.tensor(row["labels"][1:])
        logits.append(
            model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1][targets != -100]
        )
        labels.append(targets[targets != -100])
    return torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(labels)), torch.cat(logits)


def fold(key, number):
    with np.errstate(over="ignore"):
        bits = np.uint64(key) + (np.uint64(number) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits


class CounterDropout(torch.nn.Module):
    """Our masks, in place of PEFT's random ones."""

    row = 0

    def __init__(self, seed, probability, prefix):
        super().__init__()
        self.seed, self.probability, self.prefix = seed, probability, prefix

    def forward(self, x):
        position, channel = np.arange(x.shape[1], dtype=np.uint64)[:, None], np.arange(x.shape[2], dtype=np.uint64)
        key = position + (position >= self.prefix) * np.uint64((CounterDropout.row + 1) << 32)
        draw = (fold(fold(self.seed, key), channel // 4) >> (channel % 4 * 16)) & 0xFFFF
        return x * torch.from_numpy(draw >= int(self.probability * 65536)) / (1 - self.probability)


def use_our_dropout(model, seed, probability, prefix):
    """For the first update. Gives what to call before each row."""
    for index, layer in enumerate(model.get_base_model().model.layers):
        modules = {name.split(".")[-1]: module for name, module in layer.named_modules()}
        for product, names in enumerate(PRODUCTS):
            first_out = 0
            for module in map(modules.get, names):
                key = fold(fold(fold(fold(seed, 0), index), product), first_out)
                first_out += module.out_features
                if hasattr(module, "lora_dropout"):
                    module.lora_dropout["default"] = CounterDropout(key, probability, prefix)
    return lambda row: setattr(CounterDropout, "row", row)
