"""`predict`, `evaluate`, the report and `serve`, with pictures."""

import base64
import io
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
import tiny
from picture_rows import ROWS, Reference, data_url, json_lines, png_bytes, text, write_rows
from PIL import Image
from servers import starter
from vision_models import write_vision_model

GREEDY = {"generation": {"max_new_tokens": 8, "do_sample": False}}
QUESTION = "what is the colour"


@pytest.fixture(scope="module")
def run(train, seeing):
    return train(seeing() | GREEDY)


@pytest.fixture(scope="module")
def expected(run, seeing_model, pictures):
    oracle = Reference(seeing_model("qwen3_vl"), pictures)
    model = oracle.tuned(run)
    answers = [oracle.answer(model, row) for row in ROWS]
    assert answers[0] != answers[2]
    return answers


def test_predict_takes_a_picture_by_flag(finetune, run, pictures, expected):
    predict = ["predict", "--model_path", run.directory, "--prompt", QUESTION, "--json"]
    assert json_lines(finetune(*predict, "--image", "like_a.png", cwd=pictures))[0]["response"] == expected[2]
    assert "the picture 'gone.png' is missing" in finetune(*predict, "--image", "gone.png", code=3).stderr


def test_evaluate_scores_other_pictures_and_the_report_shows_them(
    finetune, run, preview, seeing, seeing_model, pictures, tmp_path
):
    name = '<b>"new".png'
    shutil.copy(pictures / "b.png", tmp_path / name)
    shutil.copy(pictures / "c.png", tmp_path / "a.png")  # the second row's cells are those of a trained row
    rows = [ROWS[0] | {"images": [name]}, ROWS[0]]
    data = write_rows(tmp_path, rows)
    arguments = ["--dataset", data, "--generate", "--worst", 1, "--json", "--output", tmp_path / "answers.jsonl"]
    scores = json.loads(finetune("evaluate", "--model_path", run.directory, *arguments).stdout)
    assert (scores["rows"], scores["rows_left_out"]) == (2, 0) and "thumbnails" not in scores["worst"][0]

    oracle = Reference(seeing_model("qwen3_vl"), tmp_path)
    labels = preview(seeing(rows=data))
    total = sum(
        oracle.log_likelihood(oracle.tuned(run), row, own["labels"]) for row, own in zip(rows, labels, strict=True)
    )
    tiny.assert_close([scores["loss"]], [-total.item() / scores["labels"]], 1e-5)
    assert json.loads((tmp_path / "answers.jsonl").read_text().splitlines()[0])["images"] == [name]

    report = (run.directory / "report.html").read_text()
    shown = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)" alt="([^"]+)"', report)
    assert len(shown) == 3 and name not in report and "img-src data:" in report
    thumbnail = np.asarray(Image.open(io.BytesIO(base64.b64decode(shown[-1][0]))), float)
    assert np.abs(thumbnail - np.asarray(Image.open(tmp_path / "a.png"))).mean() < 20


def test_a_prompt_whose_pictures_fill_the_context_is_refused(finetune, run, pictures):
    images = ["--image", pictures / "a.png"] * 200
    log = finetune("predict", "--model_path", run.directory, "--prompt", QUESTION, *images, code=3).stderr
    assert "with its pictures, which are never cut" in log


def ask(server, model, *parts):
    content = [
        {"type": "image_url", "image_url": {"url": part}} if ":" in part or "/" in part else text(part)
        for part in parts
    ]
    body = {"model": model, "messages": [{"role": "user", "content": content}]}
    return requests.post(f"{server.url}/v1/chat/completions", json=body)


@pytest.mark.parametrize("ranks", [1, 2])
def test_serve(programs, environment, tmp_path_factory, tmp_path, run, pictures, expected, ranks):
    start = starter(programs, environment, tmp_path_factory, run.directory)
    with start("--nproc", ranks, env={"FINETUNE_CACHE": str(tmp_path)}) as server, ThreadPoolExecutor(3) as pool:

        def answer(row):
            reply = ask(server, "run", data_url(pictures / row["images"][0]), row["messages"][0]["content"][1]["text"])
            return reply.json()["choices"][0]["message"]["content"]

        assert list(pool.map(answer, ROWS[:3] * 2)) == expected[:3] * 2
        for source in (str(pictures / "a.png"), f"file://{pictures}/a.png", f"{server.url}/health"):
            reply = ask(server, "run", source, QUESTION)
            assert reply.status_code == 400 and "must be a data URL" in reply.text
        assert ask(server, "base", "data:image/png;base64,AAAA", QUESTION).status_code == 400
        if ranks == 1:
            noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (1300, 1300, 3), np.uint8))
            large = "data:image/png;base64," + base64.b64encode(png_bytes(noise)).decode()
            assert len(large) > 4 << 20 and ask(server, "base", large, QUESTION).status_code == 200
    assert not (tmp_path / "pictures").exists()


def test_ludwigs_route_takes_an_uploaded_picture(
    programs, environment, tmp_path_factory, finetune, train, seeing, pictures
):
    rows = [
        {"photo": name, "question": QUESTION, "colour": colour}
        for name, colour in [("a.png", "red"), ("like_a.png", "green")]
    ]
    changes = seeing(rows=write_rows(pictures, rows, "classes.jsonl")) | {"prompt": None}
    changes |= {"input_features": [{"name": "question", "type": "text"}, {"name": "photo", "type": "image"}]}
    run = train(changes | {"output_features": [{"name": "colour", "type": "category"}]})
    predict = ["predict", "--model_path", run.directory, "--json"]
    first, second = (
        row["probabilities"]["red"] for row in json_lines(finetune(*predict, "--dataset", changes["training_set"]))
    )
    assert first != second
    for flags in (["--prompt", QUESTION], ["--column", f"question={QUESTION}"]):
        by_flag = json_lines(finetune(*predict, *flags, "--image", pictures / "a.png"))[0]
        assert by_flag["probabilities"]["red"] == pytest.approx(first, rel=1e-3)
    with starter(programs, environment, tmp_path_factory, run.directory)() as server:
        upload = {"photo": (pictures / "like_a.png").read_bytes()}
        reply = requests.post(f"{server.url}/predict", data={"question": QUESTION}, files=upload).json()
        assert reply["colour_probabilities_red"] == pytest.approx(second, rel=1e-3)
        by_path = requests.post(f"{server.url}/predict", json={"question": QUESTION, "photo": str(pictures / "a.png")})
        assert by_path.status_code == 400


def test_a_server_outlives_a_tower_that_fails_or_does_not_fit(
    programs, environment, tmp_path_factory, tmp_path, pictures
):
    model = write_vision_model(tmp_path / "model", "gemma3", vision={"hidden_size": 64, "intermediate_size": 56})
    config = json.loads((model / "config.json").read_text())
    start = starter(programs, environment, tmp_path_factory, model)
    for width, message in [(57, "has no features"), (32_768, "does not fit beside the model")]:
        config["vision_config"]["intermediate_size"] = width  # which the files' tensors lack
        (model / "config.json").write_text(json.dumps(config))
        with start("--device", "cpu", "--max_length", 128, "--set", "trainer.memory_limit=32MiB") as server:
            with pytest.raises(requests.RequestException):
                ask(server, "base", data_url(pictures / "a.png"), QUESTION).raise_for_status()
            assert ask(server, "base", QUESTION).status_code == 200 and message in server.log
