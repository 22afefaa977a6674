"""trainer.offload_base: frozen layers that stream from host memory."""

import json
import re
from dataclasses import replace

import packers
import pytest
import requests
import tiny
from byte_model import make_pairs, write_byte_model
from jobs import Job, wait_until
from simulator import write_hollow_model
from workloads import DENSE, GPU_WORKLOADS, LARGE, SHAPES, write_config

STREAMED = {"trainer.offload_base": True}
GIB = 2**30


def streamed_layers(summary):
    return [stage["streamed_layers"] for stage in summary["plan"]["stages"]]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Enough layers for each stage of a pipeline to fill its two buffers several times."""
    return {"base_model": tiny.write_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=7)}


@pytest.mark.parametrize(
    ("late", "changes"),
    [
        ("side", {"trainer.recompute": "offload", "trainer.pass_tokens": 48}),
        ("main", {"trainer.precision": "fp8"}),
        ("main", {"quantization": None, "adapter.use_dora": True, "trainer.recompute": "full"}),
    ],
)
def test_streaming_changes_no_bit(card, train_on, deep, late, changes):
    changes = deep | changes | {"trainer.deterministic": True, "trainer.max_updates": 2}
    changes = {"trainer.recompute": "partial"} | changes
    run, resident = (train_on(card("l4", late=late), changes | more) for more in (STREAMED, {}))
    assert (streamed_layers(run.summary), streamed_layers(resident.summary)) == ([7], [0])
    assert run.adapter_file.read_bytes() == resident.adapter_file.read_bytes()


@pytest.mark.parametrize("late", ["side", "main"])
@pytest.mark.parametrize("name", ["qwen2_moe", "lfm2"])
def test_experts_and_layers_of_different_sizes(card, train_on, assert_as_on_cpu, family, name, late):
    changes = family(name) | {"adapter.dropout": 0, "trainer.learning_rate": 0.001, "trainer.max_updates": 2}
    assert_as_on_cpu(train_on(card("l4", late=late), changes | STREAMED), changes)


def test_a_base_that_mixes_packed_and_plain_layers(card, train_on, assert_as_on_cpu, tmp_path):
    llama = tiny.write_llama(tmp_path / "llama", intermediate_size=96, num_hidden_layers=5)
    base = packers.write_packed(llama, tmp_path / "packed", "gptq", r"layers\.[034]\..*_proj\.weight")[0]
    changes = {"base_model": base, "quantization": None, "trainer.max_updates": 2}
    run = train_on(card("l4", late="main"), changes | STREAMED)
    assert streamed_layers(run.summary) == [5]
    assert_as_on_cpu(run, changes)


@pytest.mark.parametrize(("name", "late"), [("qwen2_moe", "side"), ("qwen2_moe", "main"), ("mistral", "main")])
def test_auto_keeps_on_the_card_the_layers_that_fit(
    card, finetune, prepare, train_on, assert_as_on_cpu, family, name, late
):
    changes = family(name, num_hidden_layers=8) | {"adapter.dropout": 0, "trainer.learning_rate": 0.001}
    changes |= {"trainer.max_updates": 2, "trainer.recompute": "full", "trainer.pass_tokens": 64}
    changes |= {"trainer.kernels": "plain"}  # without the self-check, whose memory would outweigh so small a model

    def peak(streams):
        config = prepare(changes | {"trainer.offload_base": streams})[0][:2]
        return json.loads(finetune("validate", *config, "--gpu", "L4", "--json").stdout)["peak_memory_gib"] * GIB

    run = train_on(card("l4", late=late), changes | {"trainer.memory_limit": int(peak(True) + peak(False)) // 2 + 1})
    assert streamed_layers(run.summary) == [5]  # the two buffers, and half of the six layers that can be saved
    assert_as_on_cpu(run, changes)


@pytest.mark.parametrize(
    ("backend", "replicas", "late", "layers"),
    [("fsdp", 1, "main", [7]), ("fsdp", 2, "side", [7]), ("pipeline", 2, "main", [4, 3])],
)
def test_stages_shards_and_replicas(card, train_on, assert_as_on_cpu, deep, backend, replicas, late, layers):
    changes = deep | {"trainer.max_updates": 2}
    mesh = {"backend.type": backend, "backend.replicas": replicas, "trainer.pass_tokens": 48}
    run = train_on(card("l4", cards=2 * replicas, late=late), changes | mesh | STREAMED)
    assert streamed_layers(run.summary) == layers
    assert_as_on_cpu(run, changes)


def test_sampling_and_answers_after_the_self_check(card, train, train_on, finetune, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", make_pairs(4))
    changes = {"base_model": write_byte_model(tmp_path / "model"), "training_set": rows, "validation_set": None}
    changes |= {"trainer.type": "grpo", "trainer.rewards": [{"type": "regex", "pattern": "[a-z]"}], "trainer.epochs": 1}
    changes |= {"generation.max_new_tokens": 4, "trainer.learning_rate": 0.001, "trainer.grpo_num_generations": 4}
    run, expected = train_on(card("l4"), changes | STREAMED), train(changes | STREAMED, "--device", "cpu")
    assert run.column("sample") == expected.column("sample")
    assert "trainer.offload_base has no effect on a CPU" in expected.log

    predict = ["predict", "--model_path", run.directory, "--dataset", rows, "--set", "trainer.pass_tokens=32"]
    l4 = card("l4", self_check=True, late="main")
    variables = l4.variables() | {"FINETUNE_CACHE": str(tmp_path)}
    result = finetune(*predict, "--set", "trainer.offload_base=true", env=variables)
    assert result.stdout == finetune(*predict, "--device", "cpu").stdout
    assert "streaming: " in result.stderr and "self-check: the kernels agree" in result.stderr
    assert "streaming: " not in finetune(*predict, env=card("l4").variables()).stderr  # the model fits


@pytest.mark.parametrize(
    ("workload", "name", "limit"), [(LARGE, "l4", 21), (GPU_WORKLOADS["dense-4GiB"], "h100", 4)], ids=["70B", "8B"]
)
def test_a_base_larger_than_the_card_trains_within_its_plan_and_then_answers(counts, workload, name, limit):
    simulator, summary = counts.train(replace(workload, steps=2), name)
    plan, totals, [step] = summary["plan"], simulator.totals(), simulator.steps()
    [stage] = plan["stages"]
    assert 0 < totals["peak_bytes"] <= plan["peak_memory_gib"] * GIB <= limit * GIB
    assert stage["streamed_gib"] * GIB < totals["peak_pinned_bytes"] <= stage["pinned_host_gib"] * GIB
    passes = -(-4 * 2048 // plan["pass_tokens"])
    copied = step["bytes_to_device"] - step["bytes_to_host"]  # without the offloaded activations
    assert 1.8 < copied / (passes * stage["streamed_gib"] * GIB) <= 2 and step["host_waits"] == 1

    run = ["--model_path", summary["run_directory"], "--set=generation.max_new_tokens=3"]
    simulator, answers = counts.run(name, "predict", *run, "--prompt=ab", "--json")
    assert json.loads(answers) and simulator.totals()["peak_bytes"] <= limit * GIB


def test_a_servers_models_share_one_streamed_base(counts, card, programs, environment, tmp_path):
    """The 16-bit model is larger than a T4."""
    summary = counts.train(replace(DENSE, quantised=False, rows=1, length=16, steps=1), "t4")[1]
    t4 = card("t4", computes=False)
    command = [programs / "finetune", "serve", "--model_path", summary["run_directory"], "--port", "0"]
    server = Job([*command, "--max_length", "1024"], tmp_path, environment | t4.variables())
    try:
        wait_until(lambda: "serving" in server.log or server.process.poll() is not None)
        assert "streaming: " in server.log and "a base of its own" not in server.log
        url = f"http://127.0.0.1:{int(server.log.split(':')[-1])}/v1/completions"
        for model in ("base", "run"):
            reply = requests.post(url, json={"model": model, "prompt": "ab", "max_tokens": 2}, timeout=40)
            assert reply.json()["usage"]["completion_tokens"] == 2
    finally:
        server.close()


def test_host_memory_is_planned_for_all_of_a_machines_ranks_before_loading(card, finetune, tmp_path):
    workload = replace(GPU_WORKLOADS["dense-4GiB"], steps=1)
    config = write_config(workload, write_hollow_model(SHAPES[DENSE.model], tmp_path / "model"), tmp_path)

    def run(command, cards, code, *flags):
        simulator = card(cards=cards, computes=False, host_gib=8)
        return finetune(command, "--config", config, *flags, env=simulator.variables(), code=code), simulator

    assert 4 < json.loads(run("validate", 1, 0, "--plan", "--json")[0].stdout)["host_memory_gib"] < 0.9 * 8
    assert "does not fit in host memory" in run("validate", 2, 4, "--plan")[0].stderr
    unquantised = run("validate", 1, 4, "--plan", "--set=quantization=null", "--set=trainer.memory_limit=5GiB")[0]
    assert "The smallest change that fits is quantization.bits: 4." in unquantised.stderr
    refused, cards = run("train", 2, 4, "--run_directory", tmp_path / "run")
    tiny.assert_says(refused.stderr, r"does not fit in host memory: .* of ranks 0, 1, and may use 7.2 GiB")
    assert re.search("The smallest change that fits is --backend (fsdp|pipeline)", refused.stderr)
    assert "loading" not in refused.stderr and not cards.events("update")
