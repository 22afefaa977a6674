"""Checkpoints in other tools' quantised formats. Each format's own library packs the weights, and says what they mean.

A packer takes a float32 weight, and returns the tensors to store, by suffix, and the library's dequantised weight.
"""

import importlib.util
import json
import re
import shutil
import sys
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file

pytest.importorskip("compressed_tensors", reason="the formats' libraries need Python 3.11")

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

LINEAR = r"layers\.\d+\..*(_proj|\.w\d)\.weight"


def from_auto_round(name):
    """auto_round's __init__ patches Transformers, which other tests compare with. So that file is not run."""
    sys.modules.setdefault("auto_round", importlib.util.module_from_spec(importlib.util.find_spec("auto_round")))
    importlib.import_module("auto_round.schemes")  # the only way into the package's circular imports
    return importlib.import_module(name)


@dataclass
class Format:
    config: dict  # config.json's quantization_config
    pack: object


def ranges(weight, rows, columns):
    """The least and the greatest of each block. Those at the edges may be partial."""
    greatest = torch.nn.MaxPool2d((rows, columns), ceil_mode=True)
    return -greatest(-weight[None])[0], greatest(weight[None])[0]


def scales_and_zeros(weight, bits, group):
    low, high = ranges(weight, 1, group)
    scales = ((high - low) / (2**bits - 1)).half().float()
    return scales, (-low / scales).round().clamp(1, 2**bits - 1)


def as_linear(weight):
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.data = weight
    return linear


def gptq(bits, group, desc_act=False, version="gptq"):
    def pack(weight):
        out, width = weight.shape
        size = width if group == -1 else group
        library = from_auto_round("auto_round_extension.torch.qlinear_torch" + ("_zp" if version == "gptq" else ""))
        layer = library.QuantLinear(bits, group, width, out, bias=False)
        layer.device = "cpu"
        layer.pack(as_linear(weight), *scales_and_zeros(weight, bits, size), device="cpu")
        order = torch.randperm(width) if desc_act else torch.arange(width)
        layer.g_idx = (order // size).int()
        stored = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales", "g_idx")}
        layer.scales = layer.scales.float()
        layer.g_idx = layer.g_idx.repeat(-(-out // width))  # the library takes one copy for every `width` outputs
        return stored | {"bias": torch.zeros(out).half()}, layer(torch.eye(width)).T  # AutoGPTQ always wrote a bias

    config = {"bits": bits, "group_size": group, "desc_act": desc_act, "checkpoint_format": version}
    return Format({"quant_method": "gptq"} | config, pack)


def awq(group):
    def pack(weight):
        scales, zeros = (each.T.contiguous() for each in scales_and_zeros(weight, 4, group))
        library = from_auto_round("auto_round.export.export_to_awq.utils")
        layer = library.WQLinear_GEMM.from_linear(as_linear(weight), 4, group, scales=scales, zeros=zeros, device="cpu")
        stored = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
        return stored, library.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T

    return Format({"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}, pack)


def compressed(name, scale_type=torch.bfloat16, **settings):
    arguments = QuantizationArgs(**settings)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments, format=name)
    compressor = BaseCompressor.get_value_from_registry(name)

    def pack(weight):
        out, width = weight.shape
        block = arguments.block_structure or (
            out if arguments.strategy == "tensor" else 1,
            arguments.group_size or width,
        )
        state = {"weight": weight}
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scales, zeros = calculate_qparams(*ranges(weight, *block), arguments, state.get("weight_global_scale"))
        if arguments.strategy == "tensor":
            scales, zeros = scales.flatten(), zeros.flatten()
        stored = compressor.compress(
            state | {"weight_scale": scales.to(scale_type), "weight_zero_point": zeros}, scheme
        )
        if name == "nvfp4-pack-quantized":  # whose compressor would round the result to bfloat16
            ones = {"weight_packed": stored["weight_packed"], "weight_scale": torch.ones_like(scales)}
            codes = compressor.decompress(ones, scheme)["weight"].float()
            divisor = stored["weight_global_scale"]
            return stored, dequantize(codes, stored["weight_scale"].float(), args=arguments, global_scale=divisor)
        wide = {"weight_scale": stored["weight_scale"].float()} if stored["weight_scale"].is_floating_point() else {}
        return stored, compressor.decompress(stored | wide, scheme)["weight"].float()

    groups = {"group_0": scheme.model_dump(mode="json")}
    return Format({"quant_method": "compressed-tensors", "format": name, "config_groups": groups}, pack)


def fp8_by_block(rows, columns, scale_type=torch.float32):
    def pack(weight):
        scales = ranges(weight.abs(), rows, columns)[1] / 448
        if scale_type == torch.float8_e8m0fnu:
            scales = scales.log2().ceil().exp2()
        spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        library = FP8BlockDequantizer(weight_block_size=(rows, columns), dtype=torch.float32)
        return {"weight": codes, "weight_scale_inv": scales.to(scale_type)}, library._create_dequantized_weight(
            codes, scales
        )

    return Format({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [rows, columns]}, pack)


FP8_BY_ROW = compressed("float-quantized", torch.float32, num_bits=8, type="float", strategy="channel")
FP4 = {"num_bits": 4, "type": "float", "scale_type": torch.float32}
E4M3 = {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn}
E8M0 = {"scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
FORMATS = {
    "gptq": gptq(4, 32, desc_act=True),
    "gptq-2": gptq(2, 16),
    "gptq-3": gptq(3, 32),
    "gptq-8-v2": gptq(8, -1, version="gptq_v2"),
    "awq": awq(32),
    "int4": compressed("pack-quantized", num_bits=4, strategy="group", group_size=32),
    "int4-asymmetric": compressed("pack-quantized", num_bits=4, strategy="group", group_size=16, symmetric=False),
    "int8-packed": compressed("pack-quantized", torch.float16, num_bits=8, strategy="channel"),
    "int8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "nvfp4": compressed("nvfp4-pack-quantized", strategy="tensor_group", group_size=16, **FP4, **E4M3),
    "mxfp4": compressed("mxfp4-pack-quantized", strategy="group", group_size=32, **FP4, **E8M0),
    "fp8-by-tensor": compressed("float-quantized", num_bits=8, type="float", strategy="tensor"),
    "fp8-by-row": FP8_BY_ROW,
    "fbgemm": Format({"quant_method": "fbgemm_fp8"}, FP8_BY_ROW.pack),
    "fp8-by-block": fp8_by_block(48, 48),  # with partial blocks
    "fp8-by-powers": fp8_by_block(32, 32, torch.float8_e8m0fnu),
}


def write_pair(source, folder, config, tensors, plain):
    """Writes folder/packed, and folder/plain with the same values in float32. Returns the two."""
    for name, values, changes in [("packed", tensors, {"quantization_config": config}), ("plain", plain, {})]:
        shutil.copytree(source, folder / name)
        save_file({key: value.contiguous() for key, value in values.items()}, folder / name / "model.safetensors")
        (folder / name / "config.json").write_text(
            json.dumps(json.loads((source / "config.json").read_text()) | changes)
        )
    return folder / "packed", folder / "plain"


def write_packed(source, folder, name, modules=LINEAR):
    torch.manual_seed(0)
    tensors, plain = {}, load_file(source / "model.safetensors")
    for key, weight in plain.items():
        if not re.search(modules, key):
            tensors[key] = weight
            continue
        stored, plain[key] = FORMATS[name].pack(weight)
        tensors = {key.removesuffix("weight") + suffix: value for suffix, value in stored.items()} | tensors
    return write_pair(source, folder, FORMATS[name].config, tensors, plain)


def write_mxfp4_experts(source, folder):
    """gpt-oss as published, with random codes."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    plain = load_file(source / "model.safetensors")
    tensors = dict(plain)
    for key in [key for key in plain if key.endswith("_proj")]:
        experts, width, out = tensors.pop(key).shape
        codes = torch.randint(256, (experts, out, width // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, codes.shape[:3], dtype=torch.uint8)
        tensors |= {f"{key}_blocks": codes, f"{key}_scales": scales}
        plain[key] = convert_moe_packed_tensors(codes, scales, dtype=torch.float32)
    return write_pair(source, folder, {"quant_method": "mxfp4"}, tensors, plain)
