"""Exports of models that see, in Transformers and in llama.cpp."""

import base64
import contextlib
import functools
import io
import json
import re
import shutil

import gguf
import numpy as np
import pytest
import reference
import requests
import tiny
import torch
from jobs import Job, free_port, wait_until
from picture_rows import json_lines
from PIL import Image
from safetensors.torch import load_file, save_file
from vision_models import draw_picture, load_model, load_processor, write_vision_model

QUESTION = "in the token"
ROWS = [
    {"messages": [{"role": "user", "content": f"the {word}"}, {"role": "assistant", "content": f"a merge of {word}"}]}
    for word in ("tokens", "2024", "return", "café")
]
CHAT = {"input_features": None, "output_features": None, "validation_set": None, "prompt.chat.column": "messages"}
PLAIN = {"quantization": None, "adapter.dropout": 0, "trainer.epochs": 2}
MARKER = "<__media_1__>"

# llama.cpp's RoPE cannot leave the slowest pairs to the place in the text, as Qwen3-VL's sections do. They hardly turn.
ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
# Build 9222 lets a picture of Gemma 4's see itself both ways in every layer, which changes no answer in the last.
SLIDING = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
CHANGES = {
    "qwen3_vl": {"text": {"head_dim": 64, "rope_parameters": ROPE}},
    "gemma4_two_way": {"text": SLIDING, "vision": {"use_clipped_linears": True}},
}
# Pictures that nothing resizes, and what else it takes to give both programs one prompt. Qwen's has as many patches as
# its table of positions, which build 9222 would stretch in its own way.
SIZES = {
    "qwen3_vl": (24, 24),
    "qwen3_5": (24, 24),
    "gemma3": (64, 64),
    "gemma4_two_way": (120, 84),
    "idefics3": (24, 24),
}
OVERRIDES = {
    "idefics3": {"size": {"longest_edge": 24}},
    "qwen3_vl": {"size": {"shortest_edge": 64, "longest_edge": 640}},
}
MARKS = r"<\|vision_start\|>.*<\|vision_end\|>|<start_of_image>|<\|image\|>|<image>"


def suit_llama_cpp(folder, name):
    tensors = load_file(folder / "model.safetensors")
    for key, tensor in tensors.items():
        if key.endswith("embedding_projection.weight"):  # build 9222 has the norm after this, so let this keep norms
            tensor.copy_(torch.linalg.qr(tensor).Q * (tensor.shape[0] / tensor.shape[1]) ** 0.5)
        if key.endswith(("input_min", "input_max")):  # as published, the readers of one input clamp it alike
            tensor.copy_(tensors[re.sub("[kv]_proj", "q_proj", key).replace("up_proj", "gate_proj")])
        if name.startswith("gemma") and key.endswith("embed_tokens.weight"):  # or a tied head repeats the last token
            tensor /= 4
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def write(name):
        return suit_llama_cpp(write_vision_model(tmp_path_factory.mktemp(name), name, **CHANGES.get(name, {})), name)

    return write


@pytest.fixture(scope="module")
def text_run(train, base, tmp_path_factory):
    rows = tiny.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)

    def run(name, **changes):
        settings = {"base_model": base(name), "training_set": rows}
        settings["preprocessing.image_processor_kwargs"] = OVERRIDES.get(name)
        return train(CHAT | PLAIN | settings | changes)

    return functools.cache(run)


@pytest.fixture
def export(finetune, tmp_path):
    def run_export(run, kind, *args, name="model.gguf", **options):
        output = tmp_path / (name if kind.startswith("gguf") else kind)
        return output, finetune("export", "-m", run.directory, "--format", kind, "--output", output, *args, **options)

    return run_export


@pytest.fixture
def llama_server(llama_cpp_programs, tmp_path):
    @contextlib.contextmanager
    def start(log):
        """Runs the command that the export printed."""
        port = free_port()
        program, *flags = re.search("llama-server .*", log)[0].split()
        flags += ["--port", port, "-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 512, "--no-warmup"]
        command = [str(word) for word in (llama_cpp_programs / program, *flags)]
        with contextlib.closing(Job(command, tmp_path, {"LLAMA_MEDIA_MARKER": MARKER})) as job:
            wait_until(lambda: "is listening" in job.log or job.process.poll() is not None)
            assert job.process.poll() is None, job.log
            yield lambda route, **body: requests.post(f"http://127.0.0.1:{port}{route}", json=body, timeout=60).json()

    return start


def prompt_of(processor):
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    return processor.apply_chat_template([turn], add_generation_prompt=True)


def inputs_of(processor, picture, prompt=None):
    text = prompt or prompt_of(processor)
    return processor(text=[text], images=[[picture]], add_special_tokens=False, return_tensors="pt")


def tuned(run, folder):
    return reference.with_saved_adapter(load_model(folder), run.summary["adapter"]).eval()


def encoded(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def unprintable(tokenizer):
    """A random model also writes parts of characters, which llama-server cannot send."""
    words = {id_ for id_ in range(len(tokenizer)) if re.fullmatch(" ?[a-z]+", tokenizer.decode([id_]))}
    return sorted(set(range(len(tokenizer) + 2)) - words)


def greedy(model, inputs, banned):
    """The tokens, and their log-probabilities."""
    options = {"output_logits": True, "return_dict_in_generate": True, "suppress_tokens": banned}
    result = model.generate(**inputs, max_new_tokens=6, do_sample=False, **options)
    tokens = result.sequences[0, -6:]
    return tokens.tolist(), torch.cat(result.logits).log_softmax(1)[range(6), tokens].numpy()


def greedy_in_llama_cpp(post, prompt, pictures, banned):
    prompt = {"prompt_string": prompt, "multimodal_data": [encoded(picture) for picture in pictures]}
    options = {"n_probs": 1, "cache_prompt": False, "logit_bias": [[token, False] for token in banned]}
    answer = post("/completion", prompt=prompt, n_predict=6, temperature=0, **options)
    steps = answer["completion_probabilities"]
    return [step["id"] for step in steps], np.array([step["logprob"] for step in steps])


def assert_same_answer(ours, expected):
    assert ours[0] == expected[0]
    np.testing.assert_allclose(ours[1], expected[1], atol=5e-3, equal_nan=False)


@pytest.mark.parametrize("name", SIZES)
def test_a_merged_model_sees_as_the_adapter_does(export, text_run, base, tmp_path, name):
    run, picture = text_run(name), draw_picture(0, 50, 37)
    inputs = inputs_of(load_processor(base(name), **OVERRIDES.get(name, {})), picture)
    merged, _ = export(run, "merged")
    adapter = shutil.copytree(run.summary["adapter"], tmp_path / "adapter")
    shutil.copy(base(name) / "config.json", adapter)
    for folder in (merged, adapter):
        assert inputs_of(load_processor(folder), picture).input_ids.equal(inputs.input_ids)
    assert inputs_of(load_processor(base(name)), picture).input_ids.equal(inputs.input_ids) == (name not in OVERRIDES)
    with torch.no_grad():
        expected = tuned(run, base(name))(**inputs).logits
        tiny.assert_close(load_model(merged)(**inputs_of(load_processor(merged), picture)).logits, expected, 1e-4)
        assert (load_model(base(name))(**inputs).logits - expected).abs().max() > 0.01 * expected.abs().max()


@pytest.mark.parametrize("name", SIZES)
def test_llama_cpp_answers_as_transformers_does(export, llama_server, text_run, base, name):
    run = text_run(name)
    processor, model = load_processor(base(name), **OVERRIDES.get(name, {})), tuned(run, base(name))
    prompt = prompt_of(processor)
    # llama.cpp leaves out the empty lines around Gemma 3's picture, and puts one before SmolVLM's.
    theirs = re.sub(MARKS, f"\n\n{MARKER}\n\n" if name == "gemma3" else MARKER, prompt)
    theirs = theirs.removeprefix("<bos>") if name == "gemma3" else theirs
    prompt = prompt.replace("<image>", "\n\n<image>")
    pictures, banned = [draw_picture(seed, *SIZES[name]) for seed in range(3)], unprintable(processor.tokenizer)
    expected = [greedy(model, inputs_of(processor, picture, prompt), banned) for picture in pictures]
    assert len({tuple(tokens) for tokens, _ in expected}) > 1
    with llama_server(export(run, "gguf", "--dtype", "float32")[1].stderr) as post:
        for picture, answer in zip(pictures, expected, strict=True):
            assert_same_answer(greedy_in_llama_cpp(post, theirs, [picture], banned), answer)


def test_llama_cpp_lays_out_smolvlms_tiles_as_transformers_does(export, llama_server, text_run, base):
    """A picture of one colour is the same however it is resized."""
    run, processor = text_run("idefics3"), load_processor(base("idefics3"))
    picture, prompt = Image.new("RGB", (48, 48), (0, 255, 0)), prompt_of(processor)
    banned = unprintable(processor.tokenizer)
    expected = greedy(tuned(run, base("idefics3")), inputs_of(processor, picture), banned)
    tiled = "--set=preprocessing.image_processor_kwargs={size: {longest_edge: 48}}"
    with llama_server(export(run, "gguf", "--dtype", "float32", tiled)[1].stderr) as post:
        assert_same_answer(greedy_in_llama_cpp(post, re.sub(MARKS, MARKER, prompt), [picture], banned), expected)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4_two_way", "idefics3"])
def test_an_nf4_export_leaves_the_tower_plain(export, text_run, base, name):
    folder, _ = export(text_run(name), "nf4", "--merge_into", "original")
    ours, original = load_file(folder / "model.safetensors"), load_file(base(name) / "model.safetensors")
    tower = [key for key in original if not re.search("language_model|text_model|lm_head", key)]
    assert len(tower) > 20 and all(ours[key].equal(original[key]) for key in tower)
    quantised = [key for key, module in reference.load_base(folder).named_modules() if "4bit" in type(module).__name__]
    assert quantised and all(re.search("language_model|text_model", key) for key in quantised)


def test_a_projector_replaces_a_file_only_when_told(export, text_run, tmp_path):
    run, projector = text_run("qwen3_vl"), tmp_path / "mmproj-model.gguf"
    projector.write_text("the user's")
    model, result = export(run, "gguf", "--json")
    tiny.assert_says(result.stderr, "no projector is written.*mmproj-model.gguf exists")
    assert model.exists() and projector.read_text() == "the user's" and "projector" not in json.loads(result.stdout)
    _, result = export(run, "gguf", "--json", "--overwrite", "--dtype", "q8_0")
    assert json.loads(result.stdout)["projector"] == str(projector) and "replaces" in result.stderr
    assert "--image-min-tokens 1 --image-max-tokens 10" in result.stderr
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(projector).tensors} == {"F16", "F32"}
    assert {path.name for path in tmp_path.iterdir()} == {"model.gguf", projector.name, "Modelfile"}
    assert "mmproj" not in (tmp_path / "Modelfile").read_text()


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("config.json", '"hidden_act": "gelu_pytorch_tanh"', '"hidden_act": "relu"', "the vision tower's hidden_act"),
        ("preprocessor_config.json", "Qwen2VLImage", "Another", "no supported preprocessor_config.json"),
    ],
)
def test_a_run_on_text_is_exported_without_a_tower_that_cannot_go(
    export, text_run, base, tmp_path, file, old, new, cause
):
    folder = shutil.copytree(base("qwen3_5"), tmp_path / "base")
    (folder / file).write_text((folder / file).read_text().replace(old, new).replace("Qwen3VLProcessor", "Another"))
    model, result = export(text_run("qwen3_5", base_model=folder), "gguf")
    tiny.assert_says(result.stderr, f"no projector is written, so the export takes only text: .*{cause}")
    assert model.exists() and not list(tmp_path.glob("mmproj*"))


def test_a_gguf_file_of_qwen3_vl_is_a_base_for_text(export, text_run, base, llama_server, tmp_path):
    """The file's model is a Qwen3, but its adapter must name the file's own architecture."""
    original = text_run("qwen3_vl")
    file, result = export(original, "gguf", "--no_adapter", "--dtype", "float32")
    run = text_run("qwen3_vl", base_model=file, **{"preprocessing.image_processor_kwargs": None})
    tiny.assert_close(run.column("loss")[:1], original.column("loss")[:1], 1e-5)
    merged = reference.load_base(export(run, "merged")[0])
    tokenizer = load_processor(base("qwen3_vl")).tokenizer
    banned = unprintable(tokenizer)
    expected = greedy(merged, tokenizer(QUESTION, return_tensors="pt"), banned)
    adapter, _ = export(run, "gguf-adapter", "--dtype", "float32", name="lora.gguf")
    with llama_server(result.stderr.replace("llama-server", f"llama-server --lora {adapter}")) as post:
        assert_same_answer(greedy_in_llama_cpp(post, QUESTION, [], banned), expected)


LAYOUTS = {
    "conversations": {},
    "turns": {"prompt.chat": {"user": "in {question} is", "assistant": "{answer}"}, "prompt.image_columns": "picture"},
    "marked": {
        "prompt.chat": None,
        "prompt.template": "in <image> {question} is",
        "prompt.image_columns": "picture",
        "input_features": [{"name": "question", "type": "text"}],
        "output_features": [{"name": "answer", "type": "text"}],
    },
}


@pytest.mark.parametrize(
    ("name", "layout", "side"),
    [
        *(("qwen3_vl", layout, 24) for layout in LAYOUTS),
        ("gemma3", "conversations", 64),
        ("gemma3", "marked", 64),
        ("idefics3", "turns", 48),
    ],
)
def test_a_plain_request_with_a_picture_gets_our_answer(
    train, finetune, export, llama_server, base, tmp_path, name, layout, side
):
    """The export's chat template puts the picture where training did, with the same text around it."""
    rows, pictures = [], {"a token": draw_picture(0, side, side), "the merge": draw_picture(1, side, side)}
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    for answer, picture in pictures.items():
        picture.save(file := tmp_path / f"{answer}.png")
        chat = {"images": [file.name], "messages": [turn, {"role": "assistant", "content": answer}]}
        rows.append({"picture": file.name, "question": QUESTION, "answer": answer} if LAYOUTS[layout] else chat)
    changes = {"base_model": base(name), "training_set": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    changes |= {"trainer.epochs": 30, "generation": {"do_sample": False, "max_new_tokens": 6}}
    run = train(CHAT | PLAIN | changes | LAYOUTS[layout])
    preview = json_lines(finetune("preview", "--config", run.directory / "config.yaml", "--json"))[0]
    prompt = preview["input_ids"][: next(at for at, label in enumerate(preview["labels"]) if label != -100)]

    processor = load_processor(export(run, "merged")[0])
    assert inputs_of(processor, pictures["a token"]).input_ids[0].tolist() == prompt
    with llama_server(export(run, "gguf")[1].stderr) as post:
        for answer, picture in pictures.items():
            predict = ["predict", "-m", run.directory, "--prompt", QUESTION, "--image", tmp_path / f"{answer}.png"]
            url = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(picture)}"}}
            theirs = post(
                "/v1/chat/completions", messages=[turn | {"content": [url, turn["content"][1]]}], max_tokens=6
            )
            assert theirs["usage"]["prompt_tokens"] == len(prompt)
            ours = json_lines(finetune(*predict, "--json"))[0]["response"]
            assert theirs["choices"][0]["message"]["content"].strip() == ours.strip() == answer
    assert 'FROM "./model.gguf"\nFROM "./mmproj-model.gguf"\n' in (tmp_path / "Modelfile").read_text()

    (tmp_path / "model.gguf").unlink()
    assert "mmproj-model.gguf exists" in export(run, "gguf", code=2)[1].stderr
    assert not list(tmp_path.glob("model.gguf*"))
