"""Each family's processor, against Transformers'."""

import json
import shutil

import numpy as np
import pytest
import vision_models
from numpy.testing import assert_allclose
from picture_driver import BAD_CONFIG, BAD_INPUT, RefusedError, needs_pillow_13, noise, saved

SIZES = [(1, 1), (12, 20), (20, 28), (48, 48), (100, 37), (37, 100), (301, 299), (199, 1), (2, 333), (49, 24)]
CLASSES = ["image_processor_type", "processor_class"]
CASES = [
    ("qwen3_vl", {}),
    ("gemma3", {}),
    ("gemma4", {}),
    ("idefics3", {}),
    ("qwen3_vl", {"max_pixels": 200, "resample": 0}),  # below the least area
    ("qwen3_vl", {"size": {"longest_edge": 9000}, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.3, 0.4, 0.5]}),
    ("gemma3", {"do_normalize": False, "resample": 3}),
    ("gemma4", {"max_soft_tokens": 140, "do_rescale": False}),
    ("idefics3", {"do_image_splitting": False}),
    ("idefics3", {"size": {"longest_edge": 101}}),
    ("idefics3", {"size": {"longest_edge": 24}}),
]


@pytest.fixture
def model(tmp_path):
    """A folder without weights."""

    def write(name, image=None, processor=None):
        family = dict(vision_models.VISION_FAMILIES[name])
        family["image_processor"] = family["image_processor"] | (image or {})
        family["processor"] = family["processor"] | (processor or {})
        folder = tmp_path / "model"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        vision_models.write_json(folder / "config.json", {"model_type": family["model_type"]})
        vision_models.write_tokenizer(folder, family)
        vision_models.write_processor(folder, family)
        return folder

    return write


def their_views(processor, picture):
    """The text for the picture, and each view's values as [height, width, 3]."""
    image = processor.image_processor
    extra = {"return_row_col_info": True} if hasattr(image, "max_image_size") else {}
    result = image([[picture]], **extra)
    values = np.asarray(result["pixel_values"])
    if "image_grid_thw" in result:
        _, rows, columns = result["image_grid_thw"][0]
        merge, patch = image.merge_size, image.patch_size
        blocks = values.reshape(rows // merge, columns // merge, merge, merge, 3, 2, patch, patch)[:, :, :, :, :, 0]
        views = [blocks.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3)]
    elif "image_position_ids" in result:
        (columns, rows), patch = result["image_position_ids"][0].max(0) + 1, image.patch_size
        patches = values[0, : rows * columns].reshape(rows, columns, patch, patch, 3)
        views = [patches.transpose(0, 2, 1, 3, 4).reshape(rows * patch, columns * patch, 3)]
    else:
        views = list(values.reshape(-1, *values.shape[-3:]).transpose(0, 2, 3, 1))
    return processor.replace_image_token(result, 0), views


def assert_same_processing(driver, folder, theirs, sizes, overrides=None):
    ours = driver("describe", model=folder, overrides=overrides, sizes=sizes)
    assert ours["mark"] == theirs.image_token
    for size, text, views in zip(sizes, ours["texts"], ours["views"], strict=True):
        picture = noise(*size, "RGBA")
        their_text, their_values = their_views(theirs, picture)
        assert text == their_text, size
        assert text.count(ours["placeholder"]) == sum(rows * columns for *_, rows, columns in views)
        cut = driver.pictures("cut", saved(picture), model=folder, overrides=overrides)
        for pixels, (width, height, *_), values in zip(cut, views, their_values, strict=True):
            assert pixels.shape == values.shape == (height, width, 3), size
            assert_allclose(pixels * np.array(ours["scale"]) + ours["shift"], values, 0, 1e-6, equal_nan=False)


@needs_pillow_13
@pytest.mark.parametrize(("name", "overrides"), CASES)
def test_text_and_pixels_are_transformers(driver, model, tmp_path, name, overrides):
    """Transformers reads the overrides from the files that an export would have."""
    folder = model(name)
    export = shutil.copytree(folder, tmp_path / "export")
    driver("write_overrides", model=export, overrides=overrides)
    prints = [
        driver("describe", model=place, overrides=given)["fingerprint"]
        for place, given in [(folder, overrides), (export, None), (folder, None)]
    ]
    assert prints[0] == prints[1]
    assert (prints[0] != prints[2]) == bool(overrides)
    random = np.exp(np.random.default_rng(0).uniform(1, 5.5, (15, 2))).astype(int).tolist()
    assert_same_processing(driver, folder, vision_models.load_processor(export), SIZES + random, overrides)


@needs_pillow_13
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4", "idefics3"])
def test_absent_keys_get_transformers_defaults(driver, model, name):
    family, folder = vision_models.VISION_FAMILIES[name], model(name)
    (folder / "processor_config.json").unlink(missing_ok=True)
    classes = {key: value for key, value in (family["image_processor"] | family["processor"]).items() if key in CLASSES}
    vision_models.write_json(folder / "preprocessor_config.json", classes)
    assert_same_processing(driver, folder, vision_models.load_processor(folder), [(30, 9), (1700, 600)])


@needs_pillow_13
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "idefics3"])
def test_the_files_that_transformers_saves(driver, model, name):
    folder = model(name)
    theirs = vision_models.load_processor(folder, resample=0)
    theirs.tokenizer.save_pretrained(folder)
    nested = {"image_processor": json.loads(theirs.image_processor.to_json_string())}
    vision_models.write_json(
        folder / "processor_config.json", vision_models.VISION_FAMILIES[name]["processor"] | nested
    )
    assert_same_processing(driver, folder, theirs, SIZES[3:5])  # though preprocessor_config.json has another filter


@needs_pillow_13
def test_an_override_of_size_beats_a_files_max_pixels(driver, model):
    folder = model("qwen3_vl", image={"min_pixels": 64, "max_pixels": 640})
    assert_same_processing(driver, folder, vision_models.load_processor(folder), SIZES)
    overrides = {"size": {"longest_edge": 6400}}
    assert driver("describe", model=folder, overrides=overrides, sizes=[(80, 80)])["views"] == [[[80, 80, 10, 10]]]
    driver("write_overrides", model=folder, overrides=overrides)
    assert their_views(vision_models.load_processor(folder), noise(80, 80))[1][0].shape == (80, 80, 3)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("qwen3_vl", {"min_pixels": least, "max_pixels": most}) for least, most in [(1, 640), (6400, 6400), (64, 64000)]]
    + [("gemma4", {})],
)
def test_no_picture_exceeds_the_largest_view(driver, model, name, overrides):
    sizes = np.exp(np.random.default_rng(0).uniform(0, 8, (2000, 2))).astype(int)
    sizes = [size for size in sizes.tolist() if max(size) <= 200 * min(size)] + [(4000, 20)]
    ours = driver("describe", model=model(name), overrides=overrides, sizes=sizes)
    most = max(rows * columns for [(*_, rows, columns)] in ours["views"])
    assert most <= ours["largest"][2] * ours["largest"][3] <= 1.1 * most


def test_tokens_come_from_the_tokenizers_files(driver, model):
    smolvlm = {
        "image": {"image_processor_type": "SmolVLMImageProcessor"},
        "processor": {"processor_class": "SmolVLMProcessor"},
    }
    names = {"boi_token": "[", "eoi_token": "]", "vision_start_token": "(", "fake_image_token": "|"}
    for name, changes, text, plain in [
        ("gemma3", {}, "\n\n[" + "*" * 16 + "]\n\n", "["),
        ("qwen3_vl", {}, "****", "(*<|vision_end|>"),
        ("idefics3", smolvlm, "|<row_1_col_1>*********|<row_1_col_2>", "*"),
        ("idefics3", {}, "<fake_token_around_image><row_1_col_1><image>", "<image>"),
    ]:
        folder = model(name, **changes)
        config = {"image_token": {"content": "*"}, "extra_special_tokens": names}
        vision_models.write_json(folder / "tokenizer_config.json", config)
        ours = driver("describe", model=folder, sizes=[(16, 16)])
        assert (ours["texts"][0][: len(text)], ours["plain"]) == (text, plain)


def test_other_processors_are_not_loaded(driver, model, tmp_path):
    assert driver("describe", model=tmp_path) is None
    assert driver("describe", model=model("gemma3", {"image_processor_type": "CLIPImageProcessor"})) is None


def test_a_shape_that_qwen_cannot_take(driver, model):
    with pytest.raises(RefusedError, match=r"201 x 1 pixels.*Crop or pad") as refusal:
        driver("describe", model=model("qwen3_vl"), sizes=[(201, 1)])
    assert refusal.value.code == BAD_INPUT


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen3_vl", {"max_pixels": 1e30}, "max_pixels.? must be a whole number"),
        ("qwen3_vl", {"size": {"shortest_edge": 9, "longest_edge": "big"}}, "size.longest_edge.? must be a whole"),
        ("qwen3_vl", {"size": {"height": 9, "width": 9}}, "size.? must be a map of longest_edge and shortest_edge"),
        ("qwen3_vl", {"do_resize": False}, "do_resize.? is supported only as true"),
        ("qwen3_vl", {"image_std": [1, 0, 1]}, "image_std.? must be a number"),
        ("gemma3", {"do_pan_and_scan": True}, "do_pan_and_scan.? is supported only as false"),
        ("gemma3", {"resample": 5}, "resample.? must be a whole number from 0 to 3"),
        ("gemma3", {"rescale_factor": -1}, "rescale_factor.? must be above 0"),
        ("gemma4", {"max_soft_tokens": 100}, "max_soft_tokens.? must be 70, 140"),
        ("idefics3", {"size": 512}, "size.? must be a map of longest_edge"),
        ("idefics3", {"size": {"longest_edge": 4000}}, "size.longest_edge.? must be at most 384"),
        ("idefics3", {"do_image_splitting": "no"}, "do_image_splitting.? must be true or false"),
    ],
)
def test_a_bad_setting_is_blamed_on_its_source(driver, model, name, settings, message):
    with pytest.raises(RefusedError, match=r"^preprocessing\.image_processor_kwargs\." + message) as refusal:
        driver("describe", model=model(name), overrides=settings)
    assert refusal.value.code == BAD_CONFIG
    with pytest.raises(RefusedError, match=r"processor_config\.json.*" + message) as refusal:
        driver("describe", model=model(name, settings))
    assert refusal.value.code == BAD_INPUT


def test_what_the_tower_fixes_is_checked_and_cannot_be_overridden(driver, model):
    with pytest.raises(RefusedError, match=r"patch_size cannot be set.*one of: size, min_pixels, max_pixels"):
        driver("describe", model=model("qwen3_vl"), overrides={"patch_size": 2})
    for name, changes, key in [
        ("qwen3_vl", {"image": {"merge_size": 0}}, "merge_size"),
        ("gemma3", {"image": {"size": {"height": 2**40, "width": 1}}}, "size.height"),
        ("gemma3", {"processor": {"image_seq_length": 2**40}}, "image_seq_length"),
        ("idefics3", {"processor": {"image_seq_len": 10}}, "image_seq_len"),
    ]:
        with pytest.raises(RefusedError, match=f"`{key}` must be"):
            driver("describe", model=model(name, **changes))
