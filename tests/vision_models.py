"""Tiny models that see, with their tokenizers and processors, and pictures to show them."""

import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import reference
import tokenizer_samples
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, ProcessorMixin


def content_macro(picture, text="part.text", whole="content"):
    return (
        "{% macro show(content) %}{% if content is string %}{{ " + whole + " }}{% else %}{% for part in content %}"
        "{% if part.type == 'image' %}" + picture + "{% elif part.type == 'text' %}{{ " + text + " }}{% endif %}"
        "{% endfor %}{% endif %}{% endmacro %}"
    )


QWEN_TEMPLATE = content_macro("<|vision_start|><|image_pad|><|vision_end|>") + (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ show(m.content) }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Gemma 3 has no turn for the system: its words open the user's first turn.
GEMMA3_TEMPLATE = content_macro("<start_of_image>", "part.text | trim", "content | trim") + (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{% if loop.first and messages[0].role == 'system' %}{{ show(messages[0].content) }}\n\n{% endif %}"
    "{{ show(m.content) }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
GEMMA4_TEMPLATE = content_macro("<|image|>", "part.text | trim", "content | trim") + (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ show(m.content) }}<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
IDEFICS3_TEMPLATE = content_macro("<image>") + (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
    "{{ ' ' if m.content is string or m.content[0].type != 'image' else '' }}{{ show(m.content) }}<end_of_utterance>\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SCALED = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True} | HALVES
TOWER = {"hidden_size": 32, "intermediate_size": 56, "patch_size": 4}
SIGLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}

# In each family, `named` are the tokens that tokenizer_config.json names, and `ids` those that config.json numbers.
QWEN = {
    "tokenizer": "qwen",
    "template": QWEN_TEMPLATE,
    "named": {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
    "others": ["<|im_start|>"],
    "ids": {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    "vision": TOWER | {"depth": 3, "num_heads": 2, "num_position_embeddings": 36, "out_hidden_size": 64},
    "processor": {"processor_class": "Qwen3VLProcessor"},
    "image_processor": HALVES
    | {"image_processor_type": "Qwen2VLImageProcessorFast", "size": {"shortest_edge": 256, "longest_edge": 1920}}
    | {"patch_size": 4, "temporal_patch_size": 2, "merge_size": 2},
}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
GEMMA_TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
GEMMA4 = {
    "model_type": "gemma4",
    "tokenizer": "gemma",
    "template": GEMMA4_TEMPLATE,
    "named": GEMMA_TOKENS
    | {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    | {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
    "others": ["<|turn>"],
    "end_of_turn": "<turn|>",
    "ids": {"boi_token_id": "<|image>", "eoi_token_id": "<image|>", "image_token_id": "<|image|>"}
    | {"video_token_id": "<|video|>", "audio_token_id": "<|audio|>"},
    "vision": SIGLIP | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256},
    "processor": {"processor_class": "Gemma4Processor", "image_seq_length": 70},
    # The processor allows no lower limit than 70 tokens.
    "image_processor": SCALED
    | {"image_processor_type": "Gemma4ImageProcessor", "do_convert_rgb": True, "resample": 3, "do_normalize": False}
    | {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    | {"max_soft_tokens": 70, "patch_size": 4, "pooling_kernel_size": 3},
}
VISION_FAMILIES = {
    "qwen3_vl": QWEN
    | {
        "model_type": "qwen3_vl",
        "text": {"head_dim": 24, "rope_parameters": MROPE | {"mrope_section": [6, 3, 3]}},
        "vision": QWEN["vision"] | {"deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": QWEN
    | {
        "model_type": "qwen3_5",
        "text": reference.DELTA
        | {"rope_parameters": MROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}},
    },
    "gemma3": {
        "model_type": "gemma3",
        "tokenizer": "gemma",
        "template": GEMMA3_TEMPLATE,
        "adds_bos": True,
        "named": GEMMA_TOKENS
        | {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        "others": ["<start_of_turn>"],
        "end_of_turn": "<end_of_turn>",
        "ids": {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"}
        | {"image_token_index": "<image_soft_token>"},
        "config": {"mm_tokens_per_image": 16},
        # llama.cpp has no key for the scalar or the pattern of windows.
        "text": reference.GEMMA | {"query_pre_attn_scalar": 24, "num_hidden_layers": 6},
        "vision": SIGLIP | {"image_size": 64, "vision_use_head": False},
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        "image_processor": SCALED
        | {"image_processor_type": "Gemma3ImageProcessor", "resample": 2, "size": {"height": 64, "width": 64}},
    },
    "gemma4": GEMMA4 | {"text": reference.GEMMA4_SMALL, "vision": GEMMA4["vision"] | {"use_clipped_linears": True}},
    "gemma4_two_way": GEMMA4
    | {
        "text": reference.GEMMA4_LARGE | {"use_bidirectional_attention": "vision"},
        "vision": GEMMA4["vision"] | {"standardize": True},
    },
    "idefics3": {
        "model_type": "idefics3",
        "tokenizer": "smollm2",
        "template": IDEFICS3_TEMPLATE,
        "named": {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"},
        "others": ["<fake_token_around_image>", "<global-img>"]
        + [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
        "ids": {"image_token_id": "<image>"},
        "config": {"scale_factor": 2},
        "text": {"model_type": "llama"},
        "vision": SIGLIP | {"image_size": 24},
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 9},
        "image_processor": SCALED
        | {"image_processor_type": "Idefics3ImageProcessor", "do_convert_rgb": True, "resample": 1, "do_pad": True}
        | {"do_image_splitting": True, "size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}},
    },
}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1))


def write_tokenizer(folder, family):
    plain = json.loads(tokenizer_samples.family_json(family["tokenizer"]))
    tokenizer = Tokenizer.from_str(json.dumps(plain | {"added_tokens": [], "post_processor": None}))
    named = family["named"]
    tokens = [*named.values(), *family["others"], family.get("end_of_turn", named["eos_token"])]
    tokens += family["ids"].values()
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in dict.fromkeys(tokens)])
    if family.get("adds_bos"):
        bos = named["bos_token"]
        tokenizer.post_processor = tokenizer_samples.starts_with(bos, tokenizer.token_to_id(bos))
    tokenizer.save(str(folder / "tokenizer.json"))
    extra = {role: token for role, token in named.items() if role not in GEMMA_TOKENS}
    classes = {"tokenizer_class": "PreTrainedTokenizerFast", "processor_class": family["processor"]["processor_class"]}
    write_json(folder / "tokenizer_config.json", named | classes | ({"extra_special_tokens": extra} if extra else {}))
    (folder / "chat_template.jinja").write_text(family["template"])
    return tokenizer


def write_processor(folder, family):
    """In the files that the published models use."""
    processor, image_processor = family["processor"], family["image_processor"]
    if family["model_type"] == "gemma4":
        write_json(folder / "processor_config.json", processor | {"image_processor": image_processor})
        return
    write_json(folder / "preprocessor_config.json", image_processor | {"processor_class": processor["processor_class"]})
    if len(processor) > 1:
        write_json(folder / "processor_config.json", processor)


def randomise(model):
    for name, parameter in model.named_parameters():
        width = parameter[0].numel() if parameter.dim() > 3 else parameter.shape[-1]
        noise = torch.randn_like(parameter) * width**-0.5
        parameter.data = parameter.data + noise if parameter.dim() == 1 else noise
        if model.config.model_type == "gemma4" and name.endswith("k_norm.weight"):
            parameter.data *= len(parameter) ** -0.5  # attention has no scale of its own
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-5, 1, len(parameter))
    ranges = {"layer_scalar": (0.5, 1), "std_bias": (-3, 3), "std_scale": (0.5, 2)}
    ranges |= {"input_min": (-2, -1), "output_min": (-2, -1), "input_max": (1, 2), "output_max": (1, 2)}
    for name, buffer in model.named_buffers():
        if bounds := ranges.get(name.rpartition(".")[2]):
            buffer.uniform_(*bounds)


def published_gemma3_name(name):
    name = name.removeprefix("model.")
    for old, new in [("language_model.", "language_model.model."), ("vision_tower.", "vision_tower.vision_model.")]:
        if name.startswith(old) and not name.startswith(new):
            return name.replace(old, new, 1)
    return name


def write_vision_model(folder, name, text=None, vision=None):
    """Random weights in float32. `text` and `vision` change the sizes of the decoder and of the tower."""
    family = VISION_FAMILIES[name]
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = write_tokenizer(folder, family)
    write_processor(folder, family)
    ids = {f"{role}_id": tokenizer.token_to_id(family["named"].get(role, "")) for role in GEMMA_TOKENS}
    vocabulary = tokenizer.get_vocab_size() + 3
    decoder = reference.SHAPE | ids | {"vocab_size": vocabulary, "intermediate_size": 128} | family["text"]
    if "vocab_size_per_layer_input" in decoder:
        decoder["vocab_size_per_layer_input"] = vocabulary
    settings = {key: tokenizer.token_to_id(token) for key, token in family["ids"].items()} | family.get("config", {})
    settings |= {"text_config": decoder | (text or {}), "vision_config": family["vision"] | (vision or {})}
    settings |= {"tie_word_embeddings": decoder["tie_word_embeddings"]}
    if name == "idefics3":
        settings["pad_token_id"] = ids["pad_token_id"]
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family["model_type"], **settings))
    randomise(model)
    if "end_of_turn" in family:
        model.generation_config.eos_token_id = [ids["eos_token_id"], tokenizer.token_to_id(family["end_of_turn"])]
    model.save_pretrained(folder)
    if name == "gemma3":
        file = folder / "model.safetensors"
        tensors = {published_gemma3_name(key): tensor.clone() for key, tensor in load_file(file).items()}
        save_file(tensors, file, metadata={"format": "pt"})
    return folder


def pillow_module(family):
    """Imported by its path, since Transformers takes Idefics3's for one that needs torchvision."""
    return importlib.import_module(f"transformers.models.{family}.image_processing_pil_{family}")


def load_processor(folder, **overrides):
    """The folder's processor for text and pictures, with no need of torchvision. The overrides are its image
    processor's."""
    model_type = json.loads((Path(folder) / "config.json").read_text())["model_type"]
    module = pillow_module("qwen2_vl" if model_type.startswith("qwen") else model_type)
    image_processor = getattr(module, module.__all__[0]).from_pretrained(folder, **overrides)
    sys.modules.setdefault("transformers.models.gemma4.image_processing_gemma4", pillow_module("gemma4"))

    def parts(processor, *args, **options):
        present = {"image_processor": image_processor, "tokenizer": AutoTokenizer.from_pretrained(folder)}
        return [present.get(name) for name in processor.get_attributes()]

    with (
        mock.patch.object(ProcessorMixin, "_get_arguments_from_pretrained", classmethod(parts)),
        mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"),
    ):
        return AutoProcessor.from_pretrained(folder)


def load_model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def draw_picture(seed, width, height):
    """Patches of colour under some noise, so that pictures stay distinct when they are scaled down."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(0, 216, (4, 5, 3), np.uint8)).resize((width, height), Image.NEAREST)
    return Image.fromarray(np.asarray(patches) + random.integers(0, 40, (height, width, 3), np.uint8))
