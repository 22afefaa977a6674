"""Calls lib/picture through the picture_driver program, and makes pictures to give it."""

import io
import json
import subprocess

import numpy as np
import PIL
import pytest
from PIL import Image, ImageOps

BAD_CONFIG, BAD_INPUT = 2, 3

needs_pillow_13 = pytest.mark.skipif(
    int(PIL.__version__.split(".")[0]) < 13, reason="an older Pillow takes the two passes of a resize in another order"
)


class RefusedError(Exception):
    def __init__(self, message, code):
        super().__init__(message)
        self.code = code


class Driver:
    def __init__(self, programs, folder):
        self.folder = folder
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen([programs / "picture_driver", folder], **pipes)

    def __call__(self, call, file=b"", **arguments):
        (self.folder / "in").write_bytes(file)
        self.process.stdin.write(json.dumps({"call": call, **arguments}, default=str).encode() + b"\n")
        self.process.stdin.flush()
        reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            raise RefusedError(reply["error"], reply["code"])
        return reply["result"]

    def pictures(self, call, file, **arguments):
        sizes = self(call, file, **arguments)
        pixels = io.BytesIO((self.folder / "out").read_bytes())
        return [np.frombuffer(pixels.read(3 * w * h), np.uint8).reshape(h, w, 3) for w, h in sizes]


def noise(width, height, mode="RGB", seed=0):
    return Image.frombytes(mode, (width, height), np.random.default_rng(seed).bytes(width * height * len(mode)))


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **{"compress_level": 0, **options})
    return file.getvalue()


def pillows(file):
    """What Transformers' load_image gives."""
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB"))
