"""Writes a model of a given shape with random weights, as fast as the disk takes them."""

import json
import math
import shutil
import struct
from pathlib import Path
from typing import Any

import numpy as np
from simulator import write_hollow_model

POOL = 16_777_213  # values; a prime, so that rows which reuse the pool start at different offsets


def bfloat16(values: Any) -> Any:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def write_random_model(shape: dict[str, Any], folder: Path) -> None:
    """Drawing billions of values would take minutes, so each matrix cycles through one pool from its own offset."""
    random = np.random.default_rng(0)
    noise = 0.02 * random.standard_normal(POOL, np.float32)
    matrices, norms = bfloat16(noise), bfloat16(1 + noise)
    partial = write_hollow_model(shape, folder.with_name(f"{folder.name}.partial"))
    with (partial / "model.safetensors").open("r+b") as file:
        (header_size,) = struct.unpack("<Q", file.read(8))
        for tensor in json.loads(file.read(header_size)).values():
            file.seek(8 + header_size + tensor["data_offsets"][0])
            pool = norms if len(tensor["shape"]) == 1 else matrices
            left, start = math.prod(tensor["shape"]), int(random.integers(POOL))
            while left > 0:
                values = pool[start : start + left]
                file.write(values)
                left, start = left - len(values), 0
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)  # last, so that an interrupted run leaves no partial model
