"""What a plan says when it does not fit, and how long it says a run will take."""

import json
import re

import pytest
import tiny
from workloads import DENSE, model_folder

SMALLEST = r"The smallest change that fits is (.*)\.\n"


@pytest.fixture(scope="module")
def plan(finetune, tiny_config, tmp_path_factory):
    """For Llama-3-8B, of which only config.json exists."""
    folder = tmp_path_factory.mktemp("advice")
    config = tiny.changed(
        tiny_config,
        {"base_model": model_folder(DENSE.model, folder, False), "trainer.precision": None, "adapter.r": 16},
    )

    def run(changes, *args, code=4):
        file = tiny.write_config(folder / "config.yaml", tiny.changed(config, changes))
        return finetune("validate", "--config", file, *args, code=code).stderr

    return run


BOTH = {"adapter.modules_to_save": ["embed_tokens", "lm_head"]}
ON_24GB = ["--gpu", "24GB", "--max_length", 2048]


def test_one_key_is_named_where_one_is_enough(plan):
    assert re.search(SMALLEST, plan(BOTH, *ON_24GB))[1] == "removing adapter.modules_to_save"
    assert "a card of 24GB" in plan({}, *ON_24GB, code=0)
    assert (
        re.search(SMALLEST, plan({"trainer.recompute": "none"}, "--gpu", "24 GB", "--max_length", 8192))[1]
        == "trainer.recompute: auto"
    )
    resident = {"quantization": None, "trainer.offload_base": False}
    refusal = plan(resident, "--gpu", "12G", "--nproc", 2, "--max_length", 512)
    assert re.search(SMALLEST, refusal)[1] == "trainer.offload_base: auto"
    tiny.assert_says(refusal, "would do too: --backend pipeline; quantization.bits: 4")


def test_several_keys_are_named_at_their_mildest(plan):
    changes, card = BOTH | {"adapter.r": 256}, ["--gpu", "12GB", "--max_length", 1024]
    advice = re.search(SMALLEST, plan(changes | {"trainer.recompute": "none"}, *card))[1]
    keys = r"trainer.recompute: auto together with removing adapter.modules_to_save together with adapter.r: (\d+)"
    r = int(re.fullmatch(keys, advice)[1])
    plan({"adapter.r": r}, *card, code=0)
    plan({"adapter.r": 2 * r}, *card)


def test_more_gpus_come_last_and_are_counted(plan):
    card = ["--gpu", "5.5GB", "--max_length", 512, "--set", "adapter.r=4"]
    count, backend = re.search(r"fits is (\d+) such GPUs, with --backend (\w+)", plan({}, *card)).groups()
    plan({}, *card, "--nproc", count, "--backend", backend, code=0)
    plan({}, *card, "--nproc", int(count) // 2, "--backend", backend)
    advice = re.search(SMALLEST, plan(BOTH, *card))[1]
    assert advice == f"{count} such GPUs, with --backend {backend} together with removing adapter.modules_to_save"
    assert "No change of settings" in plan({}, "--gpu", "2GB", "--max_length", 512)


def test_a_measured_device_gives_a_duration_that_follows_the_work(finetune, prepare, train, tmp_path):
    options = {"env": {"FINETUNE_CACHE": str(tmp_path)}}
    unevaluated = {"trainer.skip_all_evaluation": True}

    def duration(changes, *args):
        config = prepare(unevaluated | changes)[0][:2]
        return json.loads(finetune("validate", *config, "--plan", "--json", *args, **options).stdout).get("duration_s")

    assert duration({}) is None
    summary = train(unevaluated, **options).summary
    seconds = summary["tokens"] / summary["tokens_per_s"]
    assert duration({}) == pytest.approx(seconds) and duration({"trainer.epochs": 20}) == pytest.approx(10 * seconds)
    assert duration({"trainer.skip_all_evaluation": False}) > seconds
    assert duration({}, "--gpu", "B200") is None
    assert "likely duration: " in train({}, **options).log
