"""Every form of data gives the same tokens, and a bad picture is an error that names its row."""

import copy
import csv
import json
import shutil
import struct
import zlib

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from picture_rows import IMAGE, ROWS, Reference, data_url, exchange, parts_of, text, write_rows

SIMPLE = ROWS[:3]
FLAT = [
    {
        "photo": row["images"][0],
        "question": row["messages"][0]["content"][1]["text"],
        "answer": row["messages"][1]["content"],
    }
    for row in SIMPLE
]
LUDWIG = {
    "prompt": None,
    "input_features": [{"name": "photo", "type": "image"}, {"name": "question", "type": "text"}],
    "output_features": [{"name": "answer", "type": "text"}],
}
TEMPLATED = {"prompt": {"image_columns": "photo", "chat": {"user": "{question}", "assistant": "{answer}"}}}


@pytest.fixture
def folder(pictures, tmp_path):
    return shutil.copytree(pictures, tmp_path / "data")


def with_inline(rows, part):
    """Each picture moves from the column into its part."""
    rows = copy.deepcopy(rows)
    for row in rows:
        names = iter(row.pop("images"))
        for turn in row["messages"]:
            if isinstance(turn["content"], list):
                turn["content"] = [part(next(names)) if one == IMAGE else one for one in turn["content"]]
    return rows


def as_sharegpt(row):
    def said(content):
        return content if isinstance(content, str) else "".join(part.get("text", "<image>") for part in content)

    turns = [
        {"from": {"user": "human"}.get(turn["role"], "gpt"), "value": said(turn["content"])} for turn in row["messages"]
    ]
    return {"messages": turns, "images": row["images"]}


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def test_every_form_of_a_conversation_trains_alike(train, seeing, folder):
    def embedded(row):
        turns = [
            turn | {"content": [{"text": None} | part for part in parts_of(turn["content"])]}
            for turn in row["messages"]
        ]
        return {
            "messages": turns,
            "images": [{"bytes": (folder / name).read_bytes(), "path": "gone.png"} for name in row["images"]],
        }

    def openai(name):
        return {"type": "image_url", "image_url": {"url": data_url(folder / name), "detail": "auto"}}

    (folder / "sub").mkdir()
    windows = [row | {"images": ["..\\" + name for name in row["images"]]} for row in ROWS]
    forms = [
        write_rows(folder, with_inline(ROWS, openai), "openai.jsonl"),
        write_rows(folder, with_inline(ROWS, lambda name: IMAGE | {"image": name}), "qwen.jsonl"),
        write_rows(folder, with_inline(ROWS, lambda name: IMAGE | {"value": name}), "valued.jsonl"),
        write_rows(folder, map(as_sharegpt, ROWS), "llama_factory.jsonl"),
        write_rows(folder / "sub", windows),
        write_parquet(folder / "rows.parquet", list(map(embedded, ROWS))),
        write_csv(
            folder / "rows.csv", [{"messages": json.dumps(row["messages"]), "images": row["images"]} for row in ROWS]
        ),
    ]
    expected = train(seeing()).column("loss")
    for form in forms:
        run = train(seeing(rows=form))
        assert run.column("loss") == expected and "warning" not in run.log, form


def test_a_table_of_pictures_and_questions(train, seeing, folder):
    plain = [{"image": row["photo"], "messages": exchange(row["question"], row["answer"])} for row in FLAT]
    raw = [row | {"photo": (folder / row["photo"]).read_bytes()} for row in FLAT]
    expected = train(seeing(rows=write_rows(folder, SIMPLE))).column("loss")
    for rows, changes in [
        (write_rows(folder, plain, "no_marks.jsonl"), {}),
        (write_csv(folder / "flat.csv", FLAT), TEMPLATED),
        (write_parquet(folder / "flat.parquet", raw), TEMPLATED),
    ]:
        assert train(seeing(rows=rows) | changes).column("loss") == expected, rows


def test_a_mixture_has_pictures_in_each_layout(train, seeing, folder):
    table = {key: value for key, value in LUDWIG.items() if value} | {"prompt": {"chat": {"user": "{question}"}}}
    datasets = [{"path": write_rows(folder, ROWS[3:])}, table | {"path": write_csv(folder / "flat.csv", FLAT)}]
    whole = {"preprocessing.split.probabilities": [1, 0, 0]}
    mixed = train(seeing() | whole | {"training_set": None, "datasets": datasets})
    tiny.assert_close(mixed.column("loss"), train(seeing()).column("loss"), 1e-5)


@pytest.mark.parametrize("template", [None, "look <image> and say {question}"])
def test_ludwigs_image_feature(preview, seeing, seeing_model, folder, template):
    rows = preview(seeing(rows=write_csv(folder / "flat.csv", FLAT)) | LUDWIG | {"prompt.template": template})
    processor = Reference(seeing_model("qwen3_vl"), folder).processor
    prompt = (template or "<image>{question}").format(**FLAT[0])
    marked = prompt.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
    expected = processor(text=[marked], images=[str(folder / "a.png")])["input_ids"][0]
    assert rows[0]["input_ids"][: len(expected)] == list(expected)
    assert rows[0]["labels"][len(expected) - 1 :][:2] == [-100, rows[0]["input_ids"][len(expected)]]


def test_pictures_alone_make_a_captioning_run(finetune, train, preview, seeing, folder):
    changes = (
        seeing(rows=write_csv(folder / "flat.csv", FLAT)) | LUDWIG | {"input_features": LUDWIG["input_features"][:1]}
    )
    same = [{"images": [row["photo"]], "messages": exchange([IMAGE], row["answer"])} for row in FLAT]
    assert preview(changes) == preview(seeing(rows=write_rows(folder, same)))
    predict = [
        "predict",
        "--model_path",
        train(changes).directory,
        "--set",
        "generation={max_new_tokens: 8, do_sample: false}",
    ]
    from_file = finetune(*predict, "--dataset", folder / "flat.csv", "--rows", 1).stdout
    assert finetune(*predict, "--image", folder / "a.png").stdout == from_file


def huge_png():
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", 20000, 20000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(b"\0")) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": ["gone.png"]}, "the picture 'gone.png' is missing"),
        ({"images": ["cut.png"]}, "the picture 'cut.png': .*damaged"),
        ({"images": ["huge.png"]}, "the picture 'huge.png': .*89,?478,?485"),
        ({"images": ["rows.jsonl"]}, "the picture 'rows.jsonl': .*PNG"),
        ({"images": ["http://127.0.0.1:9/a.png"]}, "no address in a row is fetched"),
        ({"images": ["data:image/png;base64,abc"]}, "not whole Base64"),
        ({"images": [None]}, "names no picture"),
        ({"images": ["a.png", "b.png"]}, "2 pictures, but 1 place for one"),
        ({"images": None}, "0 pictures, but 1 place for one"),
        ({"messages": exchange("<image> or <image>", "no")}, "1 picture, but 2 places"),
        ({"messages": exchange("draw", [IMAGE])}, "an assistant's turn has a picture"),
        ({"messages": exchange([IMAGE, text("<|image_pad|>")], "no")}, r"<\|image_pad\|> 2 times, for 1 picture"),
        ({"messages": exchange([{"type": "video", "video": "a.mp4"}], "no")}, "neither text nor a picture"),
    ],
)
def test_a_bad_row_is_named_before_training(finetune, prepare, seeing, folder, change, message):
    (folder / "cut.png").write_bytes((folder / "a.png").read_bytes()[:900])
    (folder / "huge.png").write_bytes(huge_png())
    arguments, _ = prepare(seeing(rows=write_rows(folder, [ROWS[0], ROWS[1] | change])))
    log = finetune(*arguments, code=3).stderr
    tiny.assert_says(log, rf"rows\.jsonl, line 2: .*{message}")
    assert "vision tower ran" not in log


def test_pictures_are_never_left_out_in_silence(preview, seeing, seeing_model, folder):
    blind = shutil.copytree(seeing_model("qwen3_vl"), folder / "blind")
    config = json.loads((blind / "config.json").read_text())
    (blind / "config.json").write_text(json.dumps(config["text_config"]))
    assert "cannot see pictures" in preview(seeing() | {"base_model": blind}, code=3)

    unnamed = write_csv(folder / "flat.csv", [{"image": row["photo"]} | row for row in FLAT])
    assert "name it in prompt.image_columns" in preview(
        seeing(rows=unnamed) | TEMPLATED | {"prompt.image_columns": None}, code=3
    )
    raw = write_parquet(folder / "flat.parquet", [row | {"question": (folder / "a.png").read_bytes()} for row in FLAT])
    assert "row 1: 'question' holds bytes" in preview(seeing(rows=raw) | TEMPLATED, code=3)


def test_text_that_only_looks_like_a_picture_stays_text(preview, seeing, folder):
    rows = [{"image": "python:3.11", "messages": exchange("what is <image> in SVG", "a tag")}]
    assert "images" not in preview(seeing(rows=write_rows(folder, rows)))[0]


@pytest.mark.parametrize("name", ["gemma3", "idefics3"])
def test_truncation_never_cuts_a_picture(preview, seeing, seeing_model, folder, name):
    wordy = {"images": ["a.png"], "messages": exchange([IMAGE, text("a long story " * 40)], "yes")}
    changes = seeing(name, write_rows(folder, [ROWS[5], ROWS[3], wordy]))
    processor = Reference(seeing_model(name), folder).processor
    placeholder = processor.tokenizer.convert_tokens_to_ids("<image>" if name == "idefics3" else "<image_soft_token>")
    _, both, long = (row["input_ids"] for row in preview(changes))
    first_answer = next(i for i, label in enumerate(preview(changes)[1]["labels"]) if label != -100)
    whole = {1: {both[:first_answer].count(placeholder), both.count(placeholder)}, 2: {long.count(placeholder)}}
    seen = set()
    for length in range(30, len(both) + 10, 9):
        for row in preview(changes | {"preprocessing.global_max_sequence_length": length}):
            count = row["input_ids"].count(placeholder)
            assert len(row["input_ids"]) <= length and count in whole.get(row["row"], {0})
            seen.add((row["row"], count))
    assert len(seen) == 4


def test_preview_names_each_picture(finetune, prepare, seeing):
    shown = finetune("preview", *prepare(seeing("gemma3"))[0][:2]).stdout
    assert "<start_of_image>⟨a.png: 16 tokens⟩<end_of_image>" in shown
