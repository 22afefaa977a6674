"""A stand-in for llama.cpp's convert_hf_to_gguf.py, which writes the same keys and tensors for our families."""

import json
import math
import re

import gguf
import numpy as np
import sentencepiece
import torch
from gguf import TokenType

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "olmo3": "olmo2",
    "gpt_oss": "gpt-oss",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
PAIRS_NEIGHBOURS = {"llama", "mistral3", "granite", "granitemoe", "smollm3"}
ADDS_ONE_TO_NORMS = {"gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next"}
# The package's table goes by the names in a checkpoint, and these are the names in memory.
OWN_NAMES = {
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
}


def architecture_of(config):
    return ARCHITECTURES.get(config.model_type, config.model_type)


def expert_tensors(architecture, name, index):
    kind = "bias" if name.endswith("_bias") else "weight"
    if architecture == "gpt-oss" and kind == "weight":
        index = index.mT
    if "down_proj" in name:
        return {f"ffn_down_exps.{kind}": index}
    if architecture == "gemma4":
        return {"ffn_gate_up_exps.weight": index}
    gate, up = (index[:, ::2], index[:, 1::2]) if architecture == "gpt-oss" else index.chunk(2, 1)
    return {f"ffn_gate_exps.{kind}": gate, f"ffn_up_exps.{kind}": up}


def with_tiled_value_heads(config, name, index):
    heads, size = config.linear_num_value_heads, config.linear_value_head_dim
    if name.endswith("norm.weight"):
        return index
    dim = 1 if "out_proj" in name else 0
    count = heads if index.shape[dim] == heads else heads * size
    rest, values = index.split([index.shape[dim] - count, count], dim)
    tiled = values.unflatten(dim, (config.linear_num_key_heads, -1, count // heads)).transpose(dim, dim + 1)
    return torch.cat([rest, tiled.flatten(dim, dim + 2)], dim)


def tensors_of(config, name, index):
    """The GGUF tensors that one of Transformers' tensors gives, as indices into it."""
    architecture = architecture_of(config)
    layer, inner = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)", name).groups()
    if "experts." in inner:
        return {f"blk.{layer}.{key}": value for key, value in expert_tensors(architecture, inner, index).items()}
    if "in_proj_qkvz" in inner:
        keys, groups = config.linear_key_head_dim, config.linear_num_key_heads
        values = config.linear_num_value_heads // groups * config.linear_value_head_dim
        *qkv, z = (
            part.flatten(0, 1) for part in index.unflatten(0, (groups, -1)).split([keys, keys, values, values], 1)
        )
        return {f"blk.{layer}.attn_qkv.weight": torch.cat(qkv), f"blk.{layer}.attn_gate.weight": z}
    if architecture in PAIRS_NEIGHBOURS and re.search(r"\.[qk]_proj\.", inner):
        heads = config.num_attention_heads if "q_proj" in inner else config.num_key_value_heads
        index = index.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if architecture.startswith("qwen35") and inner.startswith("linear_attn"):
        index = with_tiled_value_heads(config, inner, index)
    number = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    own = f"blk.{layer}.{OWN_NAMES[inner]}" if inner in OWN_NAMES else names.get_name(name, (".weight", ".bias"))
    return {own: index.squeeze() if index.numel() > 1 else index}


def layout(model):
    """(GGUF name, Transformers' flat tensor, indices into it, the change to its values, the inverse)."""
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        change = (torch.clone, torch.clone)
        if name.endswith("A_log"):
            change = (lambda x: -x.exp(), lambda x: (-x).log())
        elif architecture_of(model.config) in ADDS_ONE_TO_NORMS and re.search(r"(?<!linear_attn\.)norm\.weight", name):
            change = (lambda x: x + 1, lambda x: x - 1)
        for own, index in tensors_of(model.config, name, torch.arange(tensor.numel()).view(tensor.shape)).items():
            yield own, tensor.view(-1), index, *change


def load_dequantised(model, path):
    """Gives the model the file's values, as the gguf package dequantises them."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, flat, index, _, undo in layout(model):
        values = gguf.dequantize(stored[name].data, stored[name].tensor_type)
        flat[index] = undo(torch.tensor(values).reshape(index.shape))
    return model


def rope_keys(model, head_size):
    """The keys, and the tensors that go with them."""
    config, tensors = model.config, {}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    kind = rope["rope_type"]
    rotated = head_size if kind == "proportional" else int(head_size * rope.get("partial_rotary_factor", 1))
    keys = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotated}
    if "sliding_attention" in config.rope_parameters:
        keys["rope.freq_base_swa"] = float(config.rope_parameters["sliding_attention"]["rope_theta"])
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope.get("truncate"):  # older converters never write the key, and gpt-oss's is false
        keys["rope.scaling.yarn_truncate"] = True
    if "llama_4_scaling_beta" in rope:
        keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
        keys["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    if kind == "longrope":
        original = rope["original_max_position_embeddings"]
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(config.max_position_embeddings / original, original))
        tensors = {f"rope_factors_{length}.weight": rope[f"{length}_factor"] for length in ("short", "long")}
    if kind == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, rotated, 2) / rotated)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).tolist()
    if kind == "proportional":
        turning = int(rotated * rope["partial_rotary_factor"] / 2)
        tensors["rope_freqs.weight"] = [1.0] * turning + [1e30] * (rotated // 2 - turning)
    return keys, {name: np.array(values, np.float32) for name, values in tensors.items()}


def model_keys(model):
    settings = model.config.to_dict()
    names = {
        "block_count": ["num_hidden_layers"],
        "context_length": ["max_position_embeddings"],
        "embedding_length": ["hidden_size"],
        "feed_forward_length": ["intermediate_size"],
        "attention.head_count": ["num_attention_heads"],
        "attention.head_count_kv": ["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": ["norm_eps", "rms_norm_eps"],
        "attention.scale": ["attention_multiplier"],
        "embedding_scale": ["embedding_multiplier"],
        "residual_scale": ["residual_multiplier"],
        "logit_scale": ["logits_scaling"],
        "attn_logit_softcapping": ["attn_logit_softcapping"],
        "final_logit_softcapping": ["final_logit_softcapping"],
        "expert_count": ["num_local_experts", "num_experts"],
        "expert_used_count": ["num_experts_per_tok", "top_k_experts"],
        "expert_feed_forward_length": ["moe_intermediate_size"],
        "expert_shared_feed_forward_length": ["shared_expert_intermediate_size"],
        "ssm.conv_kernel": ["linear_conv_kernel_dim"],
        "ssm.state_size": ["linear_key_head_dim"],
        "ssm.group_count": ["linear_num_key_heads"],
        "ssm.time_step_rank": ["linear_num_value_heads"],
        "shortconv.l_cache": ["conv_L_cache"],
    }
    keys = {key: settings[own] for key, owns in names.items() for own in reversed(owns) if settings.get(own)}
    architecture, types = architecture_of(model.config), settings.get("layer_types") or []
    head_size = settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
    if "sliding_attention" in types:
        keys["attention.sliding_window"] = settings["sliding_window"]
    if architecture in ("olmo2", "gemma4") and types:
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in types]
    if architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = settings["intermediate_size"]
    if architecture == "lfm2":
        keys["attention.head_count_kv"] = [settings["num_key_value_heads"] * (kind != "conv") for kind in types]
        keys["feed_forward_length"] = model.model.layers[0].feed_forward.w1.out_features
    if "linear_attention" in types:
        keys["ssm.inner_size"] = settings["linear_num_value_heads"] * settings["linear_value_head_dim"]
        keys["full_attention_interval"] = types.index("full_attention") + 1
    if architecture.startswith("qwen35"):
        keys["rope.dimension_sections"] = [11, 11, 10, 0]
    if architecture == "gemma4":
        layers = model.model.layers
        keys |= dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa"], head_size)
        keys["rope.dimension_count_swa"], head_size = head_size, layers[-1].self_attn.head_dim
        keys["attention.shared_kv_layers"] = settings["num_kv_shared_layers"]
        keys["embedding_length_per_layer_input"] = settings["hidden_size_per_layer_input"]
        keys["feed_forward_length"] = [layer.mlp.up_proj.out_features for layer in layers]
        heads = settings["num_attention_heads"]
        keys["attention.head_count_kv"] = [heads // layer.self_attn.num_key_value_groups for layer in layers]
    rope, tensors = rope_keys(model, head_size)
    keys |= rope | {"attention.key_length": head_size, "attention.value_length": head_size}
    return {f"{architecture}.{key}": value for key, value in keys.items()}, tensors


def bpe_keys(tokenizer, size, pre, model="gpt2"):
    added = tokenizer.get_added_tokens_decoder()
    tokens = [tokenizer.id_to_token(index) or f"[PAD{index}]" for index in range(size)]

    def kind(index):
        if index in added:
            return TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        if model != "gpt2" and re.fullmatch("<0x..>", tokens[index]):
            return TokenType.BYTE
        return TokenType.UNUSED if tokenizer.id_to_token(index) is None else TokenType.NORMAL

    keys = {"model": model, "pre": pre, "tokens": tokens, "token_type": [int(kind(index)) for index in range(size)]}
    keys["merges"] = [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
    keys |= {"bos_token_id": tokenizer.token_to_id("<s>"), "eos_token_id": tokenizer.token_to_id("</s>")}
    keys["add_bos_token"] = bool(tokenizer.encode("").ids)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def sentencepiece_keys(serialised, size):
    model = sentencepiece.SentencePieceProcessor(model_proto=serialised)
    tests = [
        (model.is_unknown, TokenType.UNKNOWN),
        (model.is_control, TokenType.CONTROL),
        (model.is_byte, TokenType.BYTE),
    ]
    own, padding = range(len(model)), range(len(model), size)
    kinds = [next((kind for test, kind in tests if test(index)), TokenType.NORMAL) for index in own]
    keys = {
        "model": "llama",
        "pre": "default",
        "tokens": [model.id_to_piece(index) for index in own] + [f"[PAD{index}]" for index in padding],
        "scores": [model.get_score(index) for index in own] + [-1e4] * len(padding),
        "token_type": [*map(int, kinds), *[int(TokenType.UNUSED)] * len(padding)],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def convert(model, tokenizer_keys):
    """The keys and the float32 tensors."""
    keys, tensors = model_keys(model)
    tensors |= {name: change(flat[index]).numpy() for name, flat, index, change, _ in layout(model)}
    return {"general.architecture": architecture_of(model.config)} | keys | tokenizer_keys, tensors


def write(path, keys, tensors):
    """A key or tensor of None is left out. A tensor may be a pair of bytes and their type."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            adders[type(value)](key, value)
    for name, tensor in tensors.items():
        if tensor is not None:
            values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
