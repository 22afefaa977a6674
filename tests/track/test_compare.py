import html
import json

import tiny


def test_differences_scores_and_curves(finetune, train, tmp_path):
    runs = [
        train({}, directory=tmp_path / "first"),
        train({"adapter.r": 2, "trainer.learning_rate": 0.012345}, directory=tmp_path / "<b>second"),
    ]
    paths = [run.directory for run in runs]
    result = json.loads(finetune("compare", *paths, "--json", cwd=tmp_path).stdout)
    assert result["same_held_out_rows"]
    assert result["runs"][1]["settings"] == {"adapter.r": 2, "trainer.learning_rate": 0.012345}
    assert [run["scores"]["validation_loss"] for run in result["runs"]] == [
        run.summary["validation_loss"] for run in runs
    ]
    tiny.assert_says(finetune("compare", *paths, cwd=tmp_path).stdout, r"adapter\.r +4 +2")
    page = (tmp_path / "comparison.html").read_text()
    assert "<b>second" not in page
    chart = html.unescape(page.split("<svg")[1].split("</svg>")[0])
    assert "first" in chart and "<b>second" in chart

    (tmp_path / "comparison.html").write_text("mine")
    finetune("compare", *paths, cwd=tmp_path, code=2)
    assert (tmp_path / "comparison.html").read_text() == "mine"


def test_runs_that_do_not_compare(finetune, train, tmp_path):
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.make_rows(5, seed=9))
    first, second = train(), train({"validation_set": other})
    tiny.assert_says(finetune("compare", first.directory, second.directory, cwd=tmp_path).stderr, "do not compare")
    tiny.assert_says(finetune("compare", first.directory, tmp_path, cwd=tmp_path, code=3).stderr, "not a run")
    tiny.assert_says(finetune("compare", first.directory, code=2).stderr, "two or more")
