"""The same computations by Transformers, PEFT and bitsandbytes, in float32 on the CPU."""

import math
import re

import bitsandbytes.functional as bnb
import numpy as np
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

torch.set_num_threads(1)  # tiny models gain nothing from more, and idle threads spin

ROWS = tiny.make_rows(5, seed=2)
SHAPE = {key: value for key, value in tiny.LLAMA.items() if key not in ("model_type", "architectures", "rope_theta")}
SHAPE |= {"pad_token_id": None}
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 20, "sliding_window": 7, "tie_word_embeddings": True}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 3.0, 4.0]}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 24}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
MINISTRAL = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL |= {"original_max_position_embeddings": 12, "llama_4_scaling_beta": 0.5}
FAMILIES = {
    "llama3-tied": ("llama", {"tie_word_embeddings": True, "rope_scaling": LLAMA3 | ORIGINAL}),
    "linear-biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ),
    "yarn": ("llama", {"max_position_embeddings": 96, "rope_scaling": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5, "rope_scaling": LONG} | ORIGINAL),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"sliding_window_pattern": 2}),
    "granite": ("granite", GRANITE | {"tie_word_embeddings": True}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {"num_hidden_layers": 4, "sliding_window": 7}),
    "ministral3": ("ministral3", {"head_dim": 24, "max_position_embeddings": 96, "rope_parameters": MINISTRAL}),
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 48}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
MIXTURES = {
    "qwen3_moe": ("qwen3_moe", QWEN_EXPERTS | {"head_dim": 24, "norm_topk_prob": True}),
    "qwen3_moe-odd": ("qwen3_moe", QWEN_EXPERTS | {"moe_intermediate_size": 21, "mlp_only_layers": [1]}),
    "qwen2_moe": ("qwen2_moe", QWEN_EXPERTS | {"shared_expert_intermediate_size": 80}),
    "mixtral": ("mixtral", EXPERTS),
    "olmoe": ("olmoe", {"num_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 64, "num_key_value_heads": 4}),
    "granitemoe": ("granitemoe", EXPERTS | GRANITE | {"tie_word_embeddings": True}),
    "gpt_oss": ("gpt_oss", EXPERTS | {"head_dim": 16, "sliding_window": 7, "max_position_embeddings": 131072}),
}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA |= {"num_hidden_layers": 4, "head_dim": 32, "layer_types": ["linear_attention", "full_attention"] * 2}
# The rule's result is near zero wherever q is across k, and a norm with the usual eps would magnify its rounding.
DELTA |= {"rms_norm_eps": 1e-2}
DELTA_EXPERTS = DELTA | QWEN_EXPERTS | {"shared_expert_intermediate_size": 80}
ODD_DELTA = {"linear_num_key_heads": 3, "linear_num_value_heads": 3, "linear_key_head_dim": 12}
ODD_DELTA |= {"linear_value_head_dim": 21, "linear_conv_kernel_dim": 2, "attention_bias": True}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 7, "tie_word_embeddings": True}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0}
GEMMA4_SMALL = GEMMA4 | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 2000}
GEMMA4_SMALL |= {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
GEMMA4_SMALL |= {"num_kv_shared_layers": 4, "use_double_wide_mlp": True}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 48}
LFM2 = {"layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 32, "tie_word_embeddings": True}
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", DELTA),
    "qwen3_5-odd": ("qwen3_5_text", DELTA | ODD_DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_EXPERTS),
    "qwen3_next": ("qwen3_next", DELTA_EXPERTS),
    "gemma4-small": ("gemma4_text", GEMMA4_SMALL),
    "gemma4-large": ("gemma4_text", GEMMA4_LARGE | {"global_head_dim": 512}),
    "gemma4-experts": ("gemma4_text", GEMMA4_LARGE | GEMMA4_EXPERTS),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4_LARGE),
    "lfm2": ("lfm2", LFM2),
    "lfm2-biases": ("lfm2", LFM2 | {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}),
}
MODELS = FAMILIES | MIXTURES | HYBRIDS
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
PRODUCTS = [
    ["q_proj", "k_proj", "v_proj"],
    ["o_proj"],
    ["gate_proj", "up_proj"],
    ["down_proj"],
]


def dequantize_4bit(codes, absmax, blocksize, quant_type, shape, dtype):
    """The layout's definition: two codes a byte, the high one first, in blocks that ignore the ends of rows."""
    packed = codes.flatten().view(torch.uint8).long()
    values = bnb.get_4bit_type(quant_type, "cpu")[torch.stack([packed >> 4, packed & 15], 1).flatten()]
    count = math.prod(shape)
    return (values[:count] * absmax.float().repeat_interleave(blocksize)[:count]).view(*shape).to(dtype)


# On AVX-512, the kernel of bitsandbytes 0.50 takes the wrong scales for rows whose width is not a multiple of 64.
BITSANDBYTES = torch.library.Library("bitsandbytes", "IMPL")
BITSANDBYTES.impl("dequantize_4bit", dequantize_4bit, "CPU", allow_override=True)


def class_for(family):
    sees = ("mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "idefics3", "smolvlm")
    return AutoModelForImageTextToText if family in sees else AutoModelForCausalLM


def write_model(folder, family, **settings):
    """Random weights, with norms and biases that matter."""
    torch.manual_seed(0)
    model = class_for(family).from_config(AutoConfig.for_model(family, **settings))
    for parameter in model.parameters():
        noise = torch.randn_like(parameter) * parameter.shape[-1] ** -0.5
        parameter.data = parameter.data + noise if parameter.dim() == 1 else noise
    for name, parameter in model.named_parameters():
        if family == "gpt_oss" and name.endswith("gate_up_proj"):
            parameter.data *= 6  # so that the clamps matter
        if family.startswith("gemma4") and name.endswith("k_norm.weight"):
            parameter.data *= len(parameter) ** -0.5  # attention has no scale of its own
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-5, 1, len(parameter))  # heads that remember for long, and for a token
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1)
    model.save_pretrained(folder)
    return folder


def write_family(folder, name, **changes):
    family, settings = MODELS[name]
    return write_model(folder, family, **SHAPE | settings | changes)


def quantise_experts(model, double_quant):
    """Transformers leaves stacked experts unquantised. This rounds each expert's matrices as bitsandbytes would."""
    for name, stack in model.named_parameters():
        if not name.endswith(tuple(STACKS)):
            continue
        transposed = model.config.model_type == "gpt_oss"
        for expert in stack.data.mT if transposed else stack.data:
            halves = (expert[::2], expert[1::2]) if transposed else expert.chunk(2)
            for matrix in halves if name.endswith("gate_up_proj") else [expert]:
                codes = bnb.quantize_4bit(matrix.contiguous(), quant_type="nf4", compress_statistics=double_quant)
                matrix.copy_(bnb.dequantize_4bit(*codes))


def load_base(folder, quantization=None):
    options = {
        "dtype": torch.float32,
        "attn_implementation": "eager",
        "experts_implementation": "eager",
        "device_map": "cpu",
    }
    if quantization:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quantization.get("bnb_4bit_quant_type", "nf4"),
            bnb_4bit_use_double_quant=quantization.get("bnb_4bit_use_double_quant", True),
            bnb_4bit_compute_dtype=torch.float32,
            llm_int8_skip_modules=["lm_head", ".*shared_expert_gate", ".*router.proj", ".*per_layer_model_projection"],
        )
    model = class_for(AutoConfig.from_pretrained(folder).model_type).from_pretrained(folder, **options).train()
    if quantization:
        quantise_experts(model, quantization.get("bnb_4bit_use_double_quant", True))
    return model


def with_random_adapter(base, folder, **settings):
    """B is not zero, so that A has a gradient."""
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    model = get_peft_model(base, LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "modules_to_save" in name or "magnitude" in name or "tokens_delta" in name:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.train()


def with_saved_adapter(base, folder):
    model = PeftModel.from_pretrained(base, folder, torch_device="cpu")
    report = model.load_adapter(folder, "again", torch_device="cpu")
    assert not report.missing_keys and not report.unexpected_keys
    return model.train()


def trained(model):
    """The adapter's tensors, by their keys in an adapter's file."""

    def key(name):
        return re.sub(r"\.modules_to_save|\.default|(?<=vector\.default)\.weight", "", name)

    return {key(name): value for name, value in model.named_parameters() if value.requires_grad}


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


def pretrained(folder):
    return {"adapter": {"type": "lora", "pretrained_adapter_weights": folder}}


def assert_matches(ours, model, rows=ROWS, before_row=None, logits_too=True, tolerance=1e-3):
    loss, logits = loss_and_logits(model, rows, before_row)
    loss.backward()
    tiny.assert_close(ours["loss"], [loss.item()], 1e-5, "loss")
    if logits_too:
        tiny.assert_close(ours["logits"][:, : tiny.VOCABULARY], logits.detach(), 1e-4, "logits")
    expected = trained(model)
    assert {name for name in ours if name.startswith("base_model")} == set(expected)
    for name, parameter in expected.items():
        tiny.assert_close(ours[name], parameter.grad, tolerance, name)


def validation_loss(model):
    """On the tiny config's validation rows. bitsandbytes would change its CPU kernel under eval()."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.eval()
    return loss_and_logits(model, tiny.make_rows(5, seed=1))[0].item()


def hash_combine(key, number):
    with np.errstate(over="ignore"):
        bits = np.uint64(key) + (np.uint64(number) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits


CURRENT = {"row": 0}


def set_row(row):
    CURRENT["row"] = row


def keys_by_row(length, prefix):
    """[length, 1]: NEFTune's keys for the current row."""
    position = np.arange(length, dtype=np.uint64)[:, None]
    return position + (position >= prefix) * np.uint64((CURRENT["row"] + 1) << 32)


def keys_by_tokens(ids):
    """[length, 1]: a hash of the tokens so far."""
    keys = [0]
    for token in ids:
        total = (keys[-1] + token + 1) % 2**64
        keys.append((total ^ total >> 29) * 0xD1342543DE82EF95 % 2**64)
    return np.array(keys[1:], dtype=np.uint64)[:, None]


class CounterDropout(torch.nn.Module):
    """Our masks, in place of PEFT's random ones."""

    def __init__(self, seed, probability, rows):
        super().__init__()
        self.seed, self.probability, self.rows = seed, probability, rows

    def forward(self, x):
        channel = np.arange(x.shape[2], dtype=np.uint64)
        keys = keys_by_tokens(self.rows[CURRENT["row"]]["input_ids"])
        draw = (hash_combine(hash_combine(self.seed, keys), channel // 4) >> (channel % 4 * 16)) & 0xFFFF
        return x * torch.from_numpy(draw >= int(self.probability * 65536)) / (1 - self.probability)


def use_our_dropout(model, seed, probability, rows=ROWS):
    """Uses the first step's masks. Returns a function to call before each row."""
    for index, layer in enumerate(model.get_base_model().model.layers):
        modules = {name.split(".")[-1]: module for name, module in layer.named_modules()}
        for product, names in enumerate(PRODUCTS):
            first_out = 0
            for module in map(modules.get, names):
                key = hash_combine(hash_combine(hash_combine(hash_combine(seed, 0), index), product), first_out)
                first_out += module.out_features
                if hasattr(module, "lora_dropout"):
                    module.lora_dropout["default"] = CounterDropout(key, probability, rows)
    return set_row
