"""The commands on a GGUF base, from a path and from the hub."""

import json
import shutil

import pytest
import reference
import tiny
import torch
import yaml
from gguf_models import PLAIN
from jinja2 import Template

CHATS = [
    {"messages": [{"role": "user", "content": f"the {word}"}, {"role": "assistant", "content": word}]}
    for word in ["token", "merge", "2024", "café", "return", "def"] * 2
]


@pytest.fixture
def source(converted):
    return converted("qwen3")


@pytest.fixture
def path(source, quantised):
    return quantised(source.path, "Q4_K_M")


@pytest.fixture
def online(hub, tmp_path):
    folders = {"HF_HOME": tmp_path / "hf", "HF_HUB_CACHE": tmp_path / "hf/hub", "FINETUNE_CACHE": tmp_path / "cache"}
    return {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "", "HF_TOKEN": ""} | {k: str(v) for k, v in folders.items()}


def test_from_init_to_an_answer_after_the_cache_is_gone(finetune, source, path, tmp_path):
    shutil.copy(path, tmp_path / "my model@1.gguf")
    tiny.write_rows(tmp_path / "rows.jsonl", CHATS)
    options = {"cwd": tmp_path, "env": {"FINETUNE_CACHE": str(tmp_path / "cache")}}
    config = finetune("init", "--dataset", "rows.jsonl", "--base_model", "my model@1.gguf", **options).stdout
    assert yaml.safe_load(config).get("quantization") is None
    (tmp_path / "config.yaml").write_text(config)
    shown = finetune("preview", "--config", "config.yaml", "--rows", 1, "--json", **options).stdout
    assert json.loads(shown)["input_ids"] == source.tokenizer.encode("user\nthe token</s><s>assistant\ntoken</s>").ids
    finetune("validate", "--config", "config.yaml", "--plan", **options)
    finetune("--config", "config.yaml", "--run_directory", "run", "--set=trainer.precision=float32", **options)
    run = tiny.Run(tmp_path / "run")
    assert json.loads((run.directory / "description.json").read_text())["base_model"] == str(
        tmp_path / "my model@1.gguf"
    )

    shutil.rmtree(tmp_path / "cache")
    options["cwd"] = None
    ids = source.tokenizer.encode("user\nthe merge</s><s>assistant\n").ids
    greedy = ["--prompt", "the merge", "--json", "--set=generation={do_sample: false, max_new_tokens: 6}"]
    for model_path, model in [
        (run.directory, reference.with_saved_adapter(source.base(path), run.summary["adapter"])),
        (path, source.base(path)),
    ]:
        end = source.tokenizer.token_to_id("</s>")
        tokens = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=6, use_cache=False, eos_token_id=end)
        answer = json.loads(finetune("predict", "-m", model_path, *greedy, **options).stdout)["response"]
        assert answer == source.tokenizer.decode(tokens[0, len(ids) :].tolist())

    shutil.copy(source.path, tmp_path / "my model@1.gguf")
    refused = finetune("predict", "-m", run.directory, *greedy, code=3, **options).stderr
    assert "my model@1.gguf: this is not the model that the run was trained on" in refused


def test_ranks_share_the_cache_and_a_run_resumes(train, path, tmp_path):
    settings, options = PLAIN | {"base_model": path}, {"env": {"FINETUNE_CACHE": str(tmp_path / "cache")}}
    begun = train(settings, nproc=2, **options)
    assert len(list((tmp_path / "cache/gguf").glob("[!.]*"))) == 1
    shutil.rmtree(tmp_path / "cache")
    resumed = train(settings | {"trainer.epochs": 2}, "--resume", directory=begun.directory, **options)
    assert resumed.summary["resumed_from_update"] == 4
    tiny.assert_same_training(resumed, train(settings | {"trainer.epochs": 2}))


def test_a_plain_file_takes_quantization(train, source):
    settings = {"trainer.epochs": 1, "quantization.bits": 4}
    tiny.assert_same_training(*(train(settings | {"base_model": base}) for base in (source.path, source.folder)))


def test_a_merged_gguf_is_a_base_again(finetune, train, path, tmp_path):
    run = train(PLAIN | {"base_model": path})
    finetune("export", "-m", run.directory, "--format", "gguf", "--dtype", "f32", "--output", tmp_path / "tuned.gguf")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(5, seed=1))
    again = train(PLAIN | {"base_model": tmp_path / "tuned.gguf", "training_set": rows, "validation_set": None})
    tiny.assert_close(again.column("loss"), [run.summary["validation_loss"]], 1e-5)


def test_llama_cpp_gets_the_runs_prompt_format(finetune, train, path, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "token", "answer": " merge"}] * 4)
    data = {"training_set": rows, "validation_set": None, "prompt.template": "the {prompt} is"}
    arguments = ["export", "-m", train(PLAIN | data | {"base_model": path}).directory, "--format", "gguf-adapter"]
    template = tmp_path / "lora.gguf.jinja"
    template.write_text("mine")
    assert "is left as it is" in finetune(*arguments, "--output", tmp_path / "lora.gguf").stderr
    assert template.read_text() == "mine"
    log = finetune(*arguments, "--output", tmp_path / "lora.gguf", "--overwrite").stderr
    assert f"-m {path} --lora {tmp_path / 'lora.gguf'} --jinja --chat-template-file {template}" in log
    turns = [{"role": "user", "content": "merge"}]
    assert Template(template.read_text()).render(messages=turns, add_generation_prompt=True).endswith("the merge is")
    assert "which the run needs" in finetune(*arguments, "--output", path, "--overwrite", code=2).stderr


def fetched_whole(hub):
    return {request.path.split("/", 2)[2] for request in hub.downloads() if not request.headers["Range"]}


def test_the_hub_gives_only_the_tagged_files(finetune, train, prepare, llama, hub, online, path, tmp_path):
    llama("gguf-split", "--split-max-tensors", 20, path, tmp_path / "tiny-Q4_K_M")
    parts = {f"Q4_K_M/{part.name}": part.read_bytes() for part in tmp_path.glob("tiny-*.gguf")}
    others = dict.fromkeys(["A-mmproj-Q4_K_M.gguf", "A-IQ4_K_M.gguf", "A-Q4_K_M_L.gguf", "tiny-BF16.gguf"], b"GGUF")
    commit = hub.publish("org/tiny-GGUF", parts | others)
    settings = PLAIN | {"base_model": "org/tiny-GGUF:q4_k_m"}
    finetune("validate", "--plan", *prepare(settings)[0][:2], env=online)
    assert hub.downloads() and not fetched_whole(hub)
    run = train(settings, env=online)
    assert fetched_whole(hub) == {name + ".blob" for name in parts}
    tiny.assert_same_training(run, train(PLAIN | {"base_model": path}))
    description = json.loads((run.directory / "description.json").read_text())
    assert (description["base_model"], description["base_model_commit"]) == ("org/tiny-GGUF:q4_k_m", commit)
    assert 'base_model: "org/tiny-GGUF"\n' in (run.adapter_file.parent / "README.md").read_text()

    # As if another program had filled the cache, which then has no list of files.
    for folder in (tmp_path / "cache", *tmp_path.glob("hf/hub/*/names")):
        shutil.rmtree(folder)
    hub.requests.clear()
    scores = json.loads(
        finetune("evaluate", "-m", run.directory, "--json", env=online | {"HF_HUB_OFFLINE": "1"}).stdout
    )
    tiny.assert_close([scores["adapter"]["loss"]], [run.summary["validation_loss"]], 1e-5)
    assert not hub.requests

    refused = finetune("download", *prepare({"base_model": "org/tiny-GGUF:F16"})[0][:2], env=online, code=3).stderr
    assert "has no GGUF model tagged F16" in refused and "tiny-BF16.gguf" in refused


def test_a_model_is_refused_before_its_download(finetune, prepare, hub, online, source, tmp_path):
    unknown = source.changed(tmp_path / "model.gguf", {"general.architecture": "mamba"})
    hub.publish("org/tiny", {"tiny.F32.gguf": unknown.read_bytes(), "../tiny.Q8_0.gguf": b""})
    for base, words in [("org/tiny:F32", "`mamba`"), ("org/tiny:Q8_0", "outside its folder"), ("org/tiny", ":Q4_K_M")]:
        assert words in finetune("download", *prepare({"base_model": base})[0][:2], env=online, code=3).stderr
    assert not fetched_whole(hub)


def test_headers_come_through_a_lost_connection_and_without_ranges(finetune, prepare, hub, online, converted, tmp_path):
    """Llama 3's description needs a tensor too."""
    content = converted("llama3-tied").path.read_bytes()
    hub.publish("org/tiny", {"tiny-F32.gguf": content})

    def without_range(reply):
        reply.status, reply.headers, reply.body = 200, {}, content

    hub.fault("GET", ".blob", lambda reply: setattr(reply, "cut_at", 10), times=2)
    hub.fault("GET", ".blob", without_range)
    arguments = ["preview", "--json", *prepare({"base_model": "org/tiny:F32"})[0][:2]]
    assert finetune(*arguments, env=online).stdout == finetune(*arguments, env=online | {"HF_HUB_OFFLINE": "1"}).stdout
    (config,) = tmp_path.glob("cache/gguf/*/config.json")
    divisors = json.loads(config.read_text())["rope_parameters"]["short_factor"]
    assert divisors == converted("llama3-tied").tensors["rope_freqs.weight"].tolist()
