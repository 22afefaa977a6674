"""Decoding and resizing, against Pillow."""

import io
import itertools
import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from picture_driver import BAD_INPUT, RefusedError, needs_pillow_13, noise, pillows, saved
from PIL import Image, PngImagePlugin

KINDS = ["PNG", "JPEG", "WEBP"]
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]


def assert_decodes_like_pillow(driver, file, case=None):
    [ours] = driver.pictures("decode", file)
    assert_array_equal(ours, pillows(file), str(case), strict=True)
    return ours


def png_of(width, height, depth, colour, rows, interlaced=False, before=(), after=()):
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    chunks = [(b"IHDR", header), *before, (b"IDAT", zlib.compress(rows)), *after, (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body)) for name, body in chunks
    )


def exif_of(orientation, endian="<"):
    exif = Image.Exif()
    exif.endian = endian
    exif[0x0112] = orientation
    return exif.tobytes()


@pytest.mark.parametrize("kind", KINDS)
def test_every_orientation_is_obeyed(driver, kind):
    seen = set()
    for orientation, endian in itertools.product(range(10), "<>"):
        file = saved(noise(13, 7), kind, exif=exif_of(orientation, endian))
        seen.add(assert_decodes_like_pillow(driver, file, orientation).tobytes())
    assert len(seen) == 8


@needs_pillow_13
def test_resizing_gives_pillows_bytes(driver):
    random = np.random.default_rng(0)
    cases = [np.exp(random.uniform(0, 5.8, 4)).astype(int).tolist() for _ in range(200)]
    cases += [[40, 50, 40, 20], [40, 50, 90, 50], [40, 50, 40, 50], [3, 900, 5, 30]] * 4
    cases += [[40, 50, 30, height] for height in (29, 30, 31) for _ in range(4)]  # where the passes change order
    for index, (width, height, *size) in enumerate(cases):
        picture, resample = noise(width, height, seed=index), (index + index // 4) % 4
        [ours] = driver.pictures("resize", saved(picture), size=size, resample=resample)
        assert_array_equal(ours, np.asarray(picture.resize(size, resample)), f"{cases[index]} {resample}", strict=True)


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
def test_every_layout_of_png(driver):
    """Pillow writes few of them, so the files are made here."""
    random = np.random.default_rng(0)
    layouts = {0: (1, [1, 2, 4, 8, 16]), 2: (3, [8, 16]), 3: (1, [1, 2, 4, 8]), 4: (2, [8, 16]), 6: (4, [8, 16])}
    for (colour, (channels, depths)), interlaced, clear in itertools.product(layouts.items(), [0, 1], [0, 1]):
        for depth in depths:
            rows = b""
            for left, top, across, down in ADAM7 if interlaced else [(0, 0, 1, 1)]:
                length = (len(range(left, 19, across)) * channels * depth + 7) // 8
                for _ in range(top, 11, down):
                    rows += b"\0" + bytes((random.integers(0, 256, length) * (random.random(length) < 0.7)).tolist())
            chunks = [(b"gAMA", struct.pack(">I", 100_000))]
            if colour == 3:
                chunks.append((b"PLTE", random.bytes(3 * min(2**depth, 200))))  # some indices lie beyond
            if clear and colour < 4:
                chunks.append((b"tRNS", bytes(2 * channels)))
            file = png_of(19, 11, depth, colour, rows, interlaced, chunks)
            assert_decodes_like_pillow(driver, file, (colour, depth, interlaced, clear))


def test_every_layout_of_jpeg(driver):
    for mode, progressive, subsampling in itertools.product(["L", "RGB", "CMYK"], [False, True], [0, 1, 2]):
        file = saved(noise(45, 37, mode), "JPEG", progressive=progressive, subsampling=subsampling)
        assert_decodes_like_pillow(driver, file, (mode, progressive, subsampling))
    assert_decodes_like_pillow(driver, saved(noise(45, 37), "JPEG", keep_rgb=True, restart_marker_blocks=2))

    cmyk = saved(noise(45, 37, "CMYK"), "JPEG")
    transform = cmyk.index(b"Adobe") + 11
    ycck = cmyk[:transform] + b"\2" + cmyk[transform + 1 :]
    assert (assert_decodes_like_pillow(driver, ycck) != pillows(cmyk)).any()
    assert_decodes_like_pillow(driver, cmyk.replace(b"Adobe", b"Other"))


def test_cameras_habits_are_not_damage(driver):
    file = saved(noise(45, 37), "JPEG")
    assert_decodes_like_pillow(driver, file.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1))
    assert_decodes_like_pillow(driver, file.replace(b"JFIF\0\1", b"JFIF\0\3"))
    assert_decodes_like_pillow(driver, file + b"a trailer")
    assert_decodes_like_pillow(driver, saved(noise(45, 37), "MPO", save_all=True, append_images=[noise(9, 9)]))
    [ours] = driver.pictures("decode", saved(noise(45, 37), "JPEG", exif=b"Exif\0\0nonsense"))
    assert_array_equal(ours, pillows(file))


def test_every_layout_of_webp_and_animations(driver):
    for mode, lossless in itertools.product(["RGB", "RGBA"], [False, True]):
        first, second = noise(45, 37, mode), noise(45, 37, mode, seed=1)
        assert_decodes_like_pillow(driver, saved(first, "WEBP", lossless=lossless))
        for kind in ["WEBP", "PNG"]:
            file = saved(first, kind, lossless=lossless, save_all=True, append_images=[second])
            assert_decodes_like_pillow(driver, file, (kind, mode, lossless))


def test_orientation_in_rarer_places(driver):
    def with_text(key, text):
        info = PngImagePlugin.PngInfo()
        info.add_itxt(key, text, zip=True)
        return saved(noise(13, 7), pnginfo=info)

    xmp, exif = '<rdf:Description tiff:Orientation="6"/>', exif_of(8)
    for file in [
        saved(noise(13, 7), "JPEG", xmp=xmp.encode()),
        saved(noise(13, 7), "JPEG", xmp=xmp.encode(), exif=exif),
        saved(noise(13, 7), "WEBP", xmp=b"<tiff:Orientation>5</tiff:Orientation>"),
        with_text("XML:com.adobe.xmp", xmp),
        with_text("Raw profile type exif", f"\nexif\n{len(exif)}\n{exif[:9].hex()}\n{exif[9:].hex()}\n"),
        png_of(13, 7, 8, 0, b"".join(bytes([0, *range(y, y + 13)]) for y in range(7)), after=[(b"eXIf", exif[6:])]),
    ]:
        assert assert_decodes_like_pillow(driver, file).shape == (13, 7, 3)


@pytest.mark.parametrize(("kind", "options"), [*((kind, {}) for kind in KINDS), ("JPEG", {"progressive": True})])
def test_a_truncated_or_damaged_file_is_refused(driver, kind, options):
    file = saved(noise(64, 64), kind, **options)
    broken = [file[:length] for length in [*range(12, len(file) - 3, len(file) // 40), len(file) - 4]]
    if kind == "WEBP":
        broken.append(file[:23] + bytes(3) + file[26:])
    else:  # a run of bytes is lost
        broken.append(file[: len(file) * 3 // 4] + file[-20:])
    for content in broken:
        with pytest.raises(RefusedError, match=f"(?i)the {kind} file is damaged") as refusal:
            driver("decode", content)
        assert refusal.value.code == BAD_INPUT


def test_other_files_are_named(driver):
    files = {kind: saved(noise(4, 4), kind) for kind in ["GIF", "BMP", "TIFF"]}
    files |= {"empty": b"", "HTML": b"\n<!DOCTYPE html>", "HEIC": b"\0\0\0\x18ftypheic", "unknown": b"RIFF"}
    files["git lfs pull"] = b"version https://git-lfs.github.com/spec/v1\n"
    for words, file in files.items():
        with pytest.raises(RefusedError, match=f"{words}.*only PNG, JPEG and WebP"):
            driver("decode", file)


def test_too_many_pixels_are_refused_from_the_header(driver):
    jpeg = saved(noise(8, 8), "JPEG", progressive=True)
    size = jpeg.index(b"\xff\xc2") + 5
    webp = saved(noise(8, 8), "WEBP", save_all=True, append_images=[noise(8, 8, seed=1)])
    for file in [
        png_of(60_000, 60_000, 8, 2, b""),
        jpeg[:size] + struct.pack(">HH", 60_000, 60_000) + jpeg[size + 4 :],
        webp[:24] + (59_999).to_bytes(3, "little") * 2 + webp[30:],
    ]:
        with pytest.raises(RefusedError, match=f"60000 x 60000 pixels, and the limit is {Image.MAX_IMAGE_PIXELS}"):
            driver("decode", file)
    with pytest.raises(RefusedError, match="on a side"):
        driver("decode", png_of(80_000_000, 1, 1, 0, b""))


@pytest.mark.parametrize(("size", "expected"), [((300, 200), (96, 64)), ((20, 30), (20, 30)), ((1, 900), (1, 96))])
def test_a_thumbnail_fits_its_square(driver, size, expected):
    picture = Image.merge("RGB", [Image.linear_gradient("L").rotate(turn) for turn in (0, 90, 180)]).resize(size)
    driver("thumbnail", saved(picture), side=96)
    ours = Image.open(io.BytesIO((driver.folder / "out").read_bytes()))
    assert (ours.format, ours.size) == ("JPEG", expected)
    assert np.abs(np.asarray(ours, float) - np.asarray(picture.resize(expected))).mean() < 5
