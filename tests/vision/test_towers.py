"""The vision towers' features, against Transformers'."""

import functools
import json
import shutil

import numpy as np
import packers
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from simulator import Simulator, library_beside
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig
from vision_models import VISION_FAMILIES, draw_picture, load_model, load_processor, write_vision_model

# The views' widths and heights, from the smallest to the largest. The last of several has more than one chunk.
QWEN_SIZES = [(8, 8), (24, 24), (8, 56), (40, 16), (168, 120)]
GEMMA4_SIZES = [(12, 12), (24, 60), (96, 36), (168, 132)]
SIZES = {"qwen3_vl": QWEN_SIZES, "qwen3_5": QWEN_SIZES, "gemma4": GEMMA4_SIZES, "gemma4_two_way": GEMMA4_SIZES}
SIZES |= {"gemma3": [(64, 64)], "idefics3": [(24, 24)]}
TOKEN_SIDES = {"qwen3_vl": 8, "qwen3_5": 8, "gemma3": 16, "gemma4": 12, "gemma4_two_way": 12, "idefics3": 8}
COLOURS = {"do_normalize": True, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.7]}
TOWERS = ["qwen3_vl", "gemma3", "gemma4", "idefics3"]


def their_features(folder, sizes):
    """bitsandbytes would change its CPU kernel under eval()."""
    model, processor = load_model(folder).train(), load_processor(folder).image_processor
    kind = model.config.model_type
    options = {"gemma4": {"max_soft_tokens": 280}, "idefics3": {"do_image_splitting": False}}.get(kind, {})
    results = []
    for seed, size in enumerate(sizes):
        inputs = processor([draw_picture(seed, *size)], do_resize=False, return_tensors="pt", **COLOURS | options)
        wanted = ("pixel_values", "image_grid_thw", "image_position_ids")
        with torch.no_grad():
            output = model.get_image_features(**{key: inputs[key] for key in wanted if key in inputs}, return_dict=True)
        groups = [output.pooler_output[0], *getattr(output, "deepstack_features", [])]
        results.append(torch.cat([group[0] if isinstance(group, tuple) else group for group in groups], 1))
    return results


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: write_vision_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def expected(model):
    return functools.cache(lambda name: their_features(model(name), SIZES[name]))


@pytest.fixture
def probe(finetune, model, tmp_path):
    """The probe's report, with the features of the family's views. After a failure, its message."""

    def run(name, folder=None, sizes=None, env=None, code=0, **request):
        sizes = sizes or SIZES[name]
        views = {str(seed): torch.tensor(np.asarray(draw_picture(seed, *size))) for seed, size in enumerate(sizes)}
        save_file(views, tmp_path / "views")
        mean, deviation = np.array(COLOURS["image_mean"]), np.array(COLOURS["image_std"])
        request |= {"model": folder or model(name), "views": tmp_path / "views", "output": tmp_path / "features"}
        request |= {"scale": list(1 / 255 / deviation), "shift": list(-mean / deviation)}
        request["largest"] = [*sizes[-1], sizes[-1][0] * sizes[-1][1] // TOKEN_SIDES[name] ** 2]
        result = finetune(json.dumps(request, default=str), program="tower_probe", env=env, code=code)
        if code:
            return result.stderr
        report, features = json.loads(result.stdout), load_file(tmp_path / "features")
        assert report["peak"] <= report["weights"] + report["work"]
        return report | {"features": [features[key].clone() for key in views]}

    return run


@pytest.fixture
def changed(model, tmp_path):
    """A copy of the model, with dotted keys of its config changed, and a function applied to its tensors."""

    def make(name, config=None, tensors=dict):
        folder = shutil.copytree(model(name), tmp_path / "changed", dirs_exist_ok=True)
        settings = tiny.changed(json.loads((folder / "config.json").read_text()), config or {})
        (folder / "config.json").write_text(json.dumps(settings))
        save_file(tensors(load_file(model(name) / "model.safetensors")), folder / "model.safetensors")
        return folder

    return make


def assert_features(report, expected, tolerance):
    for ours, theirs in zip(report["features"], expected, strict=True):
        tiny.assert_close(ours.float(), theirs, tolerance)


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_features_are_transformers(probe, expected, name):
    assert_features(probe(name), expected(name), 2e-5)


@pytest.mark.parametrize("name", TOWERS)
def test_bfloat16_and_the_references(probe, expected, name):
    narrow = probe(name, dtype="bfloat16")
    assert narrow["features"][0].dtype == torch.bfloat16
    assert_features(narrow, expected(name), 3e-2)
    assert_features(probe(name, plain=True), expected(name), 2e-5)


def test_threads_change_nothing(probe):
    for name in ("qwen3_vl", "gemma4"):
        one, three = probe(name), probe(name, env={"OMP_NUM_THREADS": "3"})
        assert all(map(torch.equal, one["features"], three["features"]))


@pytest.mark.parametrize(("card", "dtype", "tolerance"), [("t4", "float16", 4e-3), ("h100", "bfloat16", 3e-2)])
def test_on_the_simulated_gpu(probe, expected, programs, tmp_path, card, dtype, tolerance):
    if not library_beside(programs / "finetune").exists():
        pytest.skip("the simulated GPU needs a build with CUDA 13")
    simulator = Simulator(programs / "finetune", tmp_path / "card", card)
    for name in TOWERS:
        on_card = functools.partial(probe, name, sizes=SIZES[name][:3], env=simulator.variables(), device="cuda:0")
        assert_features(on_card(dtype=dtype), expected(name)[:3], tolerance)
        if card == "t4":
            assert_features(on_card(dtype="float32"), expected(name)[:3], 2e-5)
    assert simulator.violations() == []


def test_memory_grows_with_the_patches_and_the_bound_is_near(probe):
    """A score matrix of 9,216 patches would take 340 MB a head."""
    report = probe("qwen3_vl", sizes=[(384, 384)])
    assert report["weights"] + report["work"] < 1.2 * report["peak"] < 12e6


def test_gemma3_under_the_names_of_transformers_5(probe, expected, model, changed):
    state = load_model(model("gemma3")).state_dict()
    assert "model.vision_tower.post_layernorm.weight" in state
    folder = changed("gemma3", tensors=lambda _: {key: tensor.clone() for key, tensor in state.items()})
    assert_features(probe("gemma3", folder), expected("gemma3"), 2e-5)


def test_a_tower_that_comes_quantised(probe, changed, tmp_path):
    source = write_vision_model(tmp_path / "wide", "idefics3", vision={"hidden_size": 64, "intermediate_size": 128})
    packed, plain = packers.write_packed(source, tmp_path, "awq", r"vision_model.*(_proj|fc\d)\.weight")
    assert_features(probe("idefics3", packed), their_features(plain, SIZES["idefics3"]), 1e-3)

    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantised = AutoModelForImageTextToText.from_pretrained(source, quantization_config=four_bits, device_map="cpu")
    quantised.save_pretrained(source)
    assert any("vision_model" in key and "absmax" in key for key in load_file(source / "model.safetensors"))
    assert_features(probe("idefics3", source), their_features(source, SIZES["idefics3"]), 1e-4)


def test_the_fingerprint_follows_the_tower_alone(probe, changed):
    def nudged(part):
        def nudge(tensors):
            tensors[next(key for key in sorted(tensors) if part in key)].view(-1)[1] += 1
            return tensors

        return probe("gemma4", changed("gemma4", tensors=nudge), sizes=[(12, 12)])["fingerprint"]

    first = probe("gemma4")["fingerprint"]
    assert nudged("language_model.norm") == first
    other = probe("gemma4", changed("gemma4", {"vision_config.rms_norm_eps": 1e-3}))["fingerprint"]
    assert len({first, other, nudged("embed_vision"), nudged("position_embedding_table")}) == 4


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("qwen3_vl", {"vision_config.hidden_act": "relu"}, "`hidden_act` is .relu."),
        ("qwen3_vl", {"vision_config.deepstack_visual_indexes": [1, 3]}, "`deepstack_visual_indexes`"),
        ("qwen3_vl", {"vision_config.rope_parameters.rope_type": "yarn"}, "`rope_type` is .yarn."),
        ("qwen3_5", {"vision_config.depth": 4}, r"model\.visual\.blocks\.3\.norm1\.weight is missing"),
        ("gemma3", {"vision_config.intermediate_size": 60}, r"layers\.0\.mlp\.fc1\.weight is .*\[56, 32\]"),
        ("gemma3", {"mm_tokens_per_image": 9}, "`mm_tokens_per_image`"),
        ("gemma4", {"vision_config.num_key_value_heads": 1}, "`num_key_value_heads`"),
        ("gemma4", {"vision_config.position_embedding_size": 30}, "a view of 168 x 132"),
        ("idefics3", {"vision_config.image_size": 48}, "a view of 24 x 24"),
        ("idefics3", {"scale_factor": 3}, "disagrees with the processor"),
    ],
)
def test_what_is_refused(probe, changed, name, config, message):
    tiny.assert_says(probe(name, changed(name, config), code=3), message)


def test_features_that_are_not_finite(probe, changed):
    key = "model.connector.modality_projection.proj.weight"
    huge = changed("idefics3", tensors=lambda tensors: tensors | {key: tensors[key] * 1e5})
    assert "overflows float16" in probe("idefics3", huge, dtype="float16", code=2)
    broken = changed("idefics3", tensors=lambda tensors: tensors | {key: tensors[key].log()})
    assert "not finite" in probe("idefics3", broken, code=3)


@pytest.mark.parametrize(
    ("name", "largest", "parts"),
    [
        ("qwen3_vl", [4096, 4096, 16384], ["visual"]),
        ("qwen3_5", [4096, 4096, 16384], ["visual"]),
        ("gemma3", [896, 896, 256], ["vision_tower", "multi_modal_projector"]),
        ("gemma4-e2b", [960, 672, 280], ["vision_tower", "embed_vision"]),
        ("gemma4-moe", [960, 672, 280], ["vision_tower", "embed_vision"]),
        ("idefics3", [512, 512, 64], ["vision_model", "connector"]),
    ],
)
def test_published_towers_are_planned_from_their_configs(finetune, shared, name, largest, parts):
    folder = shared / "data/family-configs" / name
    request = {"model": str(folder), "largest": largest, "dtype": "bfloat16", "device": "cuda:0"}
    report = json.loads(finetune(json.dumps(request), program="tower_probe").stdout)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder)).model
    parameters = sum(tensor.numel() for part in parts for tensor in getattr(model, part).parameters())
    assert report["weights"] == pytest.approx(2 * parameters, rel=0.01)
    assert report["work"] < 2 << 30  # for the largest view, one head's scores alone would take 8 GiB
