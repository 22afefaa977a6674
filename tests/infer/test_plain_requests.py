"""An export answers a request that has no template around it, as `predict` does."""

import contextlib
import json
import shutil
import subprocess
import urllib.request

import gguf
import modelfile
import pytest
import reference
import tiny
from jobs import free_port, wait_until
from text_runs import ROWS, generate, responses
from transformers import AutoTokenizer, GenerationConfig

PROMPTS = [row["prompt"] for row in ROWS[:3]]
FORMATS = {
    "template": {},
    "quotes": {"prompt.template": 'it\'s "{{the}}" {{% {prompt}\\\n'},
    "task": {"prompt": {"task": "the token"}},
    "chat": {"prompt": {"chat": {"system": "the token", "user": "in the {prompt} is"}}},
}


@pytest.fixture
def trained(finetune, text_run):
    def make(name, family="llama3-tied"):
        run = text_run(family, json.dumps(FORMATS[name]))
        prompts = [word for prompt in PROMPTS for word in ("--prompt", prompt)]
        expected = responses(finetune("predict", "-m", run.directory, "--json", *prompts))
        assert any(expected)
        return run, [answer.strip() for answer in expected]

    return make


@pytest.mark.parametrize(
    ("name", "family"), [*((name, "llama3-tied") for name in FORMATS), ("template", "linear-biases")]
)
def test_transformers(export, trained, name, family):
    run, expected = trained(name, family)
    folder = export(run, "merged")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), reference.load_base(folder)
    for prompt, answer in zip(PROMPTS, expected, strict=True):
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)[
            "input_ids"
        ]
        assert generate(model, run, ids).strip() == answer
    assert AutoTokenizer.from_pretrained(run.summary["adapter"]).chat_template == tokenizer.chat_template
    assert ("holds the system prompt" in run.log) == (name == "chat")


@contextlib.contextmanager
def llama_server(programs, model):
    port = free_port()
    exact = ["-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "256", "-np", "1", "--no-warmup"]
    command = [programs / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port), *exact]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, body):
        with opener.open(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode()) as reply:
            return json.load(reply)

    def is_up():
        with contextlib.suppress(OSError):
            return post("tokenize", {"content": "a"})

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(is_up)
            yield post
        finally:
            server.kill()


@pytest.mark.parametrize("name", FORMATS)
def test_llama_cpps_server(export, trained, llama_cpp_programs, name):
    run, expected = trained(name)
    with llama_server(llama_cpp_programs, export(run, "gguf", "--dtype", "f32")) as post:
        for prompt, answer in zip(PROMPTS, expected, strict=True):
            reply = post(
                "v1/chat/completions",
                {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 16},
            )
            assert reply["choices"][0]["message"]["content"].strip() == answer


def test_the_modelfile(finetune, export, text_run, tmp_path):
    export(text_run(), "gguf", name="tuned.gguf")
    written = (tmp_path / "Modelfile").read_text()
    for line in [
        'FROM "./tuned.gguf"',
        '{{ "in the " }}',
        '{{ .Content }}{{ " is" }}',
        'PARAMETER stop "</s>"',
        "PARAMETER temperature 0\n",
    ]:
        assert line in written
    (tmp_path / "Modelfile").write_text(written + "SYSTEM mine\n")
    export(text_run(), "gguf", "--overwrite", name="tuned.gguf")
    assert (tmp_path / "Modelfile").read_text() == written + "SYSTEM mine\n"
    assert (tmp_path / "tuned.gguf.Modelfile").read_text() == written


def test_ollama_reads_back_what_the_modelfile_says(finetune, text_run, text_model, tmp_path):
    opening, stop = 'a\u3000b\xa0c\u200cd\x7f """é\\', '"end\\"'
    base = shutil.copytree(text_model("qwen3"), tmp_path / "base")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (base / name).write_text((base / name).read_text().replace('"</s>"', json.dumps(stop)))
    changes = {"base_model": str(base), "prompt.template": opening + "{prompt}", "trainer.epochs": 1}
    arguments = ["export", "-m", text_run("qwen3", json.dumps(changes)).directory, "--format", "gguf", "--output"]

    assert r'"a\U00003000b.gguf"' in finetune(*arguments, tmp_path / "a\u3000b.gguf").stderr
    assert not (tmp_path / "Modelfile").exists()
    finetune(*arguments, tmp_path / 'the "best" é.gguf')
    commands = dict(modelfile.commands(tmp_path / "Modelfile"))
    assert (commands["FROM"], commands["PARAMETER stop"]) == ('./the "best" é.gguf', stop)
    assert opening in modelfile.texts(commands["TEMPLATE"])


def test_a_template_of_several_columns_is_printed_and_requests_pass_as_they_are(finetune, text_run, tmp_path):
    template = '--set=prompt.template="{prompt} and {context}:"'
    result = finetune(
        "export", "-m", text_run().directory, template, "--format", "merged", "--output", tmp_path / "out"
    )
    tiny.assert_says(result.stderr, "cannot be a chat template")
    assert "{prompt} and {context}:" in result.stderr
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    request = [{"role": "user", "content": "a and b:"}]
    assert tokenizer.apply_chat_template(request, add_generation_prompt=True)["input_ids"] == tokenizer.encode(
        "a and b:"
    )
    assert "chat_template" not in json.loads((tmp_path / "out/tokenizer_config.json").read_text())

    # Ollama prefers the GGUF's template to the Modelfile's if it mentions tools, as a base's may.
    finetune("export", "-m", text_run().directory, template, "--format", "gguf", "--output", tmp_path / "out.gguf")
    stored = gguf.GGUFReader(tmp_path / "out.gguf").fields["tokenizer.chat_template"].contents()
    assert tokenizer.apply_chat_template(request, chat_template=stored, tokenize=False) == "<s>a and b:"


@pytest.mark.parametrize("family", ["llama3-tied", "qwen3"])
def test_new_tokens(finetune, export, train, text_model, tmp_path, family):
    rows = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"prompt": f"<ask>{row['prompt']}", "answer": "<yes>"} for row in ROWS]
    )
    changes = {"base_model": text_model(family), "training_set": rows, "validation_set": None, "quantization": None}
    tokens = ["<ask>", "<yes>", "<no>", "<maybe>", "<never>"]  # more than the embedding's spare rows
    changes |= {"model_parameters.new_tokens": tokens, "trainer.epochs": 25, "generation.do_sample": False}
    run = train(changes)
    assert responses(finetune("predict", "-m", run.directory, "--json", "--prompt", "<ask>the token")) == ["<yes>"]

    tokenizer = AutoTokenizer.from_pretrained(run.summary["adapter"])
    base = reference.load_base(text_model(family))
    stored = base.get_input_embeddings().weight.detach().clone()
    assert len(tokenizer) == len(stored) + 2
    base.resize_token_embeddings(len(tokenizer))
    encoded = [
        json.loads(line)
        for line in finetune(
            "preview", "-c", run.directory / "config.yaml", "--rows", "all", "--json"
        ).stdout.splitlines()
    ]
    assert encoded[0]["input_ids"][:-2] == tokenizer.encode("<ask>" + ROWS[0]["prompt"])
    scores = json.loads(finetune("evaluate", "-m", run.directory, "--split", "train", "--json").stdout)
    merged = reference.load_base(export(run, "merged"))
    for model in (reference.with_saved_adapter(base, run.summary["adapter"]), merged):
        for module in model.modules():
            module.training = False
        tiny.assert_close([reference.loss_and_logits(model, encoded)[0].item()], [scores["loss"]], 1e-4)
    old = len(tokenizer) - len(tokens)
    assert (merged.get_input_embeddings().weight[:old] == stored[:old]).all()

    # Only the token that the answers have is printed.
    ids = tokenizer.encode("<ask><yes></s>", add_special_tokens=False)
    for folder in (run.summary["adapter"], tmp_path / "merged"):
        assert AutoTokenizer.from_pretrained(folder).decode(ids, skip_special_tokens=True) == "<yes>"
    kinds = gguf.GGUFReader(export(run, "gguf")).fields["tokenizer.ggml.token_type"].contents()
    assert [gguf.TokenType(kinds[token]).name for token in ids] == ["CONTROL", "USER_DEFINED", "CONTROL"]


@pytest.mark.parametrize("generation", [{"do_sample": False}, {"temperature": 0.3, "top_k": 0, "top_p": 0.9}])
def test_the_sampling_settings_are_the_runs(export, text_run, text_model, tmp_path, generation):
    base = shutil.copytree(text_model("qwen3"), tmp_path / "base")
    theirs = {"do_sample": True, "temperature": 0.7, "top_k": 20, "min_p": 0.2, "repetition_penalty": 1.1}
    (base / "generation_config.json").write_text(json.dumps(theirs | {"bos_token_id": 3}))
    run = text_run("qwen3", json.dumps({"base_model": str(base), "generation": generation, "trainer.epochs": 1}))
    for folder in (run.summary["adapter"], export(run, "merged")):
        settings = GenerationConfig.from_pretrained(folder)
        settings.validate(strict=True)
        assert {key: getattr(settings, key) for key in generation} == generation
        assert (settings.min_p, settings.repetition_penalty, settings.bos_token_id) == (None, 1, 3)
