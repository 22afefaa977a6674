"""Configs for data that has pictures."""

import base64
import csv
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import vision_models
import yaml

ROWS = range(12)
QUESTIONS = [{"question": f"What is no. {i}?", "answer": f"It is {i}."} for i in ROWS]


@pytest.fixture(scope="module")
def seeing_model(tmp_path_factory):
    return vision_models.write_vision_model(tmp_path_factory.mktemp("seeing") / "qwen", "qwen3_vl")


@pytest.fixture
def data(tmp_path):
    """A folder with a picture for each row."""
    (tmp_path / "data/my scans").mkdir(parents=True)
    for i in ROWS:
        vision_models.draw_picture(i, 32, 24).save(tmp_path / "data" / path(i))
    return tmp_path / "data"


@pytest.fixture
def init(finetune, seeing_model, data):
    """The config, once its first row is known to have that many pictures' tokens."""

    def run(rows, *args, model=seeing_model, code=0, pictures=1):
        file = data / rows if isinstance(rows, str) else tiny.write_rows(data / "rows.jsonl", rows)
        result = finetune("init", "--dataset", file, "--base_model", model, *args, code=code)
        if code:
            return result.stderr
        (data.parent / "ours.yaml").write_text(result.stdout)
        assert count_pictures(finetune, data.parent / "ours.yaml", seeing_model) == pictures
        return yaml.safe_load(result.stdout)

    return run


def count_pictures(finetune, config, model):
    row = json.loads(finetune("preview", "--config", config, "--rows", 1, "--json").stdout.splitlines()[0])
    return row["input_ids"].count(json.loads((model / "config.json").read_text())["vision_start_token_id"])


def path(i):
    return f"my scans/{i}.png"


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()


def chat(content):
    return [{"role": "user", "content": content}, {"role": "assistant", "content": "Patches."}]


def test_a_table_with_pictures_in_each_form(init, data):
    with (data / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["scan", "question", "answer"])
        writer.writeheader()
        writer.writerows(row | {"scan": path(i)} for i, row in enumerate(QUESTIONS))
    inside = [{"bytes": (data / path(i)).read_bytes(), "path": f"{i}.png"} for i in ROWS]
    rows = [row | {"scan": inside[i], "image_path": f"gone/{i}.png"} for i, row in enumerate(QUESTIONS)]
    pq.write_table(pa.Table.from_pylist(rows), data / "rows.parquet")
    urls = [row | {"scan": data_url(data / path(i))} for i, row in enumerate(QUESTIONS)]
    lists = [row | {"scan": [path(i)]} for i, row in enumerate(QUESTIONS)]
    for rows in ["rows.csv", "rows.parquet", urls, lists]:
        config = init(rows)
        assert config["prompt"] == {"chat": {"user": "{question}"}, "image_columns": ["scan"]}
        assert config["output_features"] == [{"name": "answer"}]


def test_conversations_need_a_key_only_for_an_unusual_column(init, data):
    parts = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    openai = [{"type": "image_url", "image_url": {"url": data_url(data / path(0))}}, parts[1]]
    for row in [
        {"messages": chat(parts), "images": [path(0)]},
        {"messages": chat("<image>What is this?"), "image": path(0)},
        {"messages": chat(openai)},
    ]:
        assert init([row] * 4)["prompt"] == {"chat": {"column": "messages"}}
    assert init([{"messages": chat(parts), "scan": path(0)}] * 4)["prompt"]["image_columns"] == ["scan"]
    assert "image_columns" not in init([{"messages": chat("Hi"), "scan": path(0)}] * 4, pictures=0)["prompt"]


def test_captions_and_classes_get_a_fixed_turn(init):
    config = init([{"file_name": path(i), "caption": f"Patches {i}", "width": 30 + i} for i in ROWS])
    assert config["prompt"] == {"chat": {"user": "Give the caption for this picture."}, "image_columns": ["file_name"]}
    config = init([{"photo": path(i), "label": ["cat", "dog"][i % 2]} for i in ROWS])
    assert config["prompt"]["chat"]["user"] == "Answer with the label, which is one of: cat, dog."
    assert config["output_features"] == [{"name": "label", "type": "category"}]


def test_preferences_about_pictures(init):
    pairs = [{"image": path(i), "chosen": f"Good {i}", "rejected": f"Bad {i}"} for i in ROWS]
    for rows in [pairs, [row | {"prompt": "Describe it."} for row in pairs]]:
        config = init(rows)
        assert (config["trainer"]["type"], config["prompt"]["image_columns"]) == ("dpo", ["image"])


def test_the_user_chooses_among_pictures(init):
    rows = [row | {"before": path(i), "after": path(11 - i)} for i, row in enumerate(QUESTIONS)]
    assert re.search(r"several columns hold pictures.*before.*\(pictures\)", init(rows, code=2), re.DOTALL)
    target = ["--target", "answer"]
    both = init(rows, "--input", "after", "--input", "before", "--input", "question", *target, pictures=2)
    assert both["prompt"] == {"chat": {"user": "{question}"}, "image_columns": ["after", "before"]}
    assert "{" not in init(rows, "--input", "before", *target)["prompt"]["chat"]["user"]
    assert "image_columns" not in init(rows, "--input", "question", *target, pictures=0)["prompt"]
    assert init(rows, "--set", "prompt.image_columns=after")["prompt"]["chat"]["user"] == "{question}"
    assert "a model writes only text" in init(rows, "--target", "after", code=2)
    assert "which column is the answer" in init([{"image": path(0), "question": "What?"}], code=2)


def test_a_model_that_cannot_see(init, chat_model):
    rows = [row | {"image": path(i)} for i, row in enumerate(QUESTIONS)]
    assert re.search(r"cannot see.*Qwen3\.5.*image_columns=\[\]", init(rows, model=chat_model, code=3))
    config = init(rows, "--set", "prompt.image_columns=[]", model=chat_model, pictures=0)
    assert config["prompt"]["chat"]["user"] == "{question}"
    assert "cannot see" in init([{"messages": chat("<image>Hi"), "images": [path(0)]}], model=chat_model, code=3)


def test_missing_pictures_are_not_taken_for_text(init):
    assert "is missing" in init([{"image": f"gone/{i}.jpg", "caption": f"A {i}"} for i in ROWS], code=3)
    rows = [row | {"image_url": f"https://example.invalid/{i}.jpg"} for i, row in enumerate(QUESTIONS)]
    assert "image_columns" not in init(rows, pictures=0)["prompt"]


def test_a_large_picture_raises_the_length_limit(init, data):
    vision_models.draw_picture(0, 160, 160).save(data / "large.png")
    rows = [{"image": path(0), "caption": "A"}] * 150 + [{"image": "large.png", "caption": "B"}]
    config = init(rows, "--set", "preprocessing.image_processor_kwargs={max_pixels: 25600}")
    assert config["preprocessing"]["global_max_sequence_length"] > 400
    assert "A picture takes up to 400 tokens" in (data.parent / "ours.yaml").read_text()


@pytest.fixture
def translate(finetune, seeing_model, data):
    tiny.write_rows(data / "chats.jsonl", [{"messages": chat("<image>What?"), "images": [path(i)]} for i in ROWS])
    tiny.write_rows(data / "plain.jsonl", [{"instruction": "<image>What?", "output": "A", "scan": [path(0)]}] * 4)
    chats = {
        "file_name": "chats.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "messages", "images": "images"},
    }
    plain = {"file_name": "plain.jsonl", "columns": {"images": "scan"}}
    (data / "dataset_info.json").write_text(json.dumps({"chats": chats, "plain": plain}))

    def run(theirs, code=0):
        model = {"model_name_or_path" if "stage" in theirs else "base_model": str(seeing_model)}
        (data.parent / "theirs.yml").write_text(yaml.safe_dump(model | theirs))
        ours = data.parent / "ours.yaml"
        result = finetune(
            "init", "--from", data.parent / "theirs.yml", "--output", ours, "--overwrite", "--json", code=code
        )
        if code:
            return result.stderr
        assert count_pictures(finetune, ours, seeing_model) == 1
        return json.loads(result.stdout)

    return run


def test_llama_factorys_pictures(translate):
    theirs = {"stage": "sft", "dataset": "chats", "template": "qwen3_vl_nothink", "video_max_pixels": 16384}
    result = translate(theirs | {"image_max_pixels": 262144, "image_min_pixels": 1024, "freeze_vision_tower": True})
    assert result["config"]["preprocessing"]["image_processor_kwargs"] == {"max_pixels": 262144}
    assert set(result["not_carried"]) == {"template"}
    assert not any("path" in sentence for sentence in result["differences"])

    result = translate(theirs | {"dataset": "plain", "freeze_vision_tower": False, "media_dir": "elsewhere"})
    assert result["config"]["prompt"]["image_columns"] == ["scan"]
    assert result["config"]["preprocessing"]["image_processor_kwargs"] == {"max_pixels": 768 * 768}
    assert "always frozen" in result["not_carried"]["freeze_vision_tower"]
    assert any("starts in elsewhere" in sentence for sentence in result["differences"])

    refused = translate(theirs | {"image_do_pan_and_scan": True, "freeze_language_model": True}, code=2)
    assert "image_do_pan_and_scan" in refused and "freeze_language_model" in refused


def test_axolotls_pictures(translate):
    theirs = {"processor_type": "AutoProcessor", "skip_prepare_dataset": True, "remove_unused_columns": False}
    theirs |= {
        "datasets": [{"path": "data/chats.jsonl", "type": "chat_template"}],
        "adapter": "lora",
        "image_size": 512,
    }
    pattern = r"model.language_model.layers.[\d]+.(mlp|cross_attn|self_attn).(up|q|v)_proj"
    result = translate(theirs | {"lora_target_modules": pattern})
    assert result["config"]["adapter"]["target_modules"] == ["q_proj", "v_proj", "up_proj"]
    assert set(result["not_carried"]) == {"image_size"}
    some_layers = translate(theirs | {"lora_target_modules": pattern.replace(r"[\d]+", "[01]")})
    assert "lora_target_modules" in some_layers["not_carried"]
