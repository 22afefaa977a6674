"""ggml's block formats, against the gguf package."""

import json

import gguf
import numpy as np
import pytest
import reference
import torch
from gguf_models import Converted

KINDS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]


def random_blocks(random, kind, shape):
    """Any bytes that give finite weights, so with subnormal and negative scales too."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = shape[0] * shape[1] // weights
    blocks = random.integers(0, 256, (2 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        finite = np.isfinite(gguf.dequantize(blocks, kind)).all(1)
    return blocks[finite][:count].reshape(shape[0], -1), kind


@pytest.fixture(scope="module")
def mixed(finetune, prepare, tmp_path_factory):
    """The derived folder of a file that has every format, and the gguf package's values."""
    folder, random = tmp_path_factory.mktemp("blocks"), np.random.default_rng(0)
    source = Converted(folder, "mistral", hidden_size=256, intermediate_size=512, num_hidden_layers=2)
    matrices = [name for name, values in source.tensors.items() if name.startswith("blk") and values.ndim == 2]
    kinds = zip(matrices, [gguf.GGMLQuantizationType[kind] for kind in KINDS], strict=False)
    tensors = {name: random_blocks(random, kind, source.tensors[name].shape) for name, kind in kinds}
    path = source.changed(folder / "mixed.gguf", tensors=tensors)
    described = finetune("download", *prepare({"base_model": path})[0][:2], "--json")
    return json.loads(described.stdout)["model"], source.base(path).state_dict()


@pytest.mark.parametrize(("program", "kernels"), [("probe", "auto"), ("probe_on_host", "auto"), ("probe", "plain")])
def test_each_kernel_gives_the_packages_values(probe, mixed, program, kernels):
    folder, expected = mixed
    changes = {"base_model": folder, "quantization": None, "trainer.kernels": kernels}
    ours = probe(changes, reference.ROWS[:1], program=program)
    held = {name.removeprefix("held/") + ".weight": value for name, value in ours.items() if name.startswith("held/")}
    assert len(held) == len(KINDS)
    for name, value in held.items():
        assert torch.equal(value, expected[name]), name
