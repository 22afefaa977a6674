"""An output feature of `type: category`."""

import csv
import html
import json

import pytest
import reference
import tiny
import torch
from byte_model import answered, unseen

LABELS = ["<b>", "no", "not at all"]
ROWS = [
    {"prompt": f"{index % 7} {'xyz'[index % 3]}{'.' * (index % 4)}", "kind": LABELS[index % 3]} for index in range(40)
]
CATEGORY = {"output_features": [{"name": "kind", "type": "category"}]}


@pytest.fixture(scope="module")
def run(learn):
    return learn(ROWS, CATEGORY | {"trainer.validation_metric": "f1_macro", "trainer.epochs": 4})


def test_training_is_that_of_the_labels_text(learn, run):
    as_text = learn(ROWS, {"output_features": [{"name": "kind"}], "trainer.epochs": 4})
    tiny.assert_same_training(run, as_text)


def test_probabilities_are_the_labels_likelihoods(run, lines, byte_model, rows_file, tmp_path):
    data = rows_file([{"prompt": row["prompt"]} for row in ROWS[:6]])
    predictions = lines("predict", "--model_path", run.directory, "--dataset", data, "--output", tmp_path / "out.csv")
    model = reference.with_saved_adapter(reference.load_base(byte_model), run.summary["adapter"])
    for row, line in zip(ROWS[:6], predictions, strict=True):
        sums = [
            -reference.loss_and_logits(model, [answered(row["prompt"], label)])[0] * (len(label) + 1)
            for label in LABELS
        ]
        expected = torch.stack(sums).softmax(0).detach()
        tiny.assert_close([line["probabilities"][label] for label in LABELS], expected, 1e-4)
        assert line["response"] == LABELS[expected.argmax()]
    assert next(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == ["row", "response", *LABELS, "prompt"]
    assert (
        lines("predict", "--model_path", run.directory, "--prompt", ROWS[0]["prompt"], "--nproc", 2)[0]["response"]
        == predictions[0]["response"]
    )


def test_scores_are_scikit_learns(run, lines, finetune, rows_file):
    metrics = pytest.importorskip("sklearn.metrics")
    truth = [LABELS[index % 2] for index in range(19)] + ["unheard of"]
    data = rows_file([unseen(row) | {"kind": label} for row, label in zip(ROWS, truth, strict=False)])
    given = [line["response"] for line in lines("predict", "--model_path", run.directory, "--dataset", data)]
    (scores,) = lines("evaluate", "--model_path", run.directory, "--dataset", data)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(truth, given))
    assert scores["f1_macro"] == pytest.approx(metrics.f1_score(truth, given, average="macro"))
    precision, recall, *_ = metrics.precision_recall_fscore_support(truth, given, labels=LABELS, zero_division=0)
    assert [scores["precision"][label] for label in LABELS] == pytest.approx(precision)
    assert [scores["recall"][label] for label in LABELS] == pytest.approx(recall)
    confusion = [[scores["confusion"][true][label] for label in LABELS] for true in LABELS]
    assert confusion == metrics.confusion_matrix(truth, given, labels=LABELS).tolist()
    assert "'unheard of'" in finetune("evaluate", "--model_path", run.directory, "--dataset", data).stderr


def test_the_best_adapter_is_chosen_by_f1_and_the_report_draws_its_confusion(learn, rows_file):
    """Under these held-out labels, the loss is lowest before the F1 is highest."""
    held_out = [row | {"kind": "not at all"} for row in ROWS[:2]] + ROWS[2:12]
    changes = {
        "validation_set": rows_file(map(unseen, held_out)),
        "trainer.validation_metric": "f1_macro",
        "trainer.epochs": 8,
    }
    run = learn(ROWS, CATEGORY | changes | {"trainer.checkpoints_per_epoch": 2, "trainer.learning_rate": 0.01})
    best = max(run.events("evaluation"), key=lambda event: (event["f1_macro"], -event["loss"]))
    assert run.summary["adapter_update"] == best["update"]
    assert run.summary["validation_metrics"]["f1_macro"] == best["f1_macro"] > 0.8
    report = (run.directory / "report.html").read_text()
    assert "Confusion matrix" in report and "<b>" in html.unescape(report) and "<b>" not in report


def test_many_labels_are_stored_without_zeros_and_their_confusions_listed(learn, lines):
    labels = [f"c{index}" for index in range(60)]
    run = learn([{"prompt": label, "kind": label} for label in labels], CATEGORY | {"trainer.max_updates": 1})
    stored = run.summary["validation_metrics"]["confusion"]
    assert set(stored) == set(labels) and [count for row in stored.values() for count in row.values()] == [1] * 5
    report = (run.directory / "report.html").read_text()
    listed = report.split("Commonest confusions")[1].split("table>")[1]
    assert listed.count("<tr>") - 1 == sum(label not in row for label, row in stored.items() if row) > 0

    (scores,) = lines("evaluate", "--model_path", run.directory, "--split", "validation")
    whole = {true: {label: row.get(label, 0) for label in labels} for true, row in stored.items()}
    assert scores["confusion"] == scores["adapter"]["confusion"] == whole
    evaluation = run.directory / "evaluation.json"
    assert json.loads(evaluation.read_text())["confusion"] == stored

    # Earlier releases stored the zeros.
    evaluation.write_text(json.dumps(json.loads(evaluation.read_text()) | {"confusion": whole}))
    lines("evaluate", "--model_path", run.directory, "--split", "train", "--rows", 1)
    assert listed in (run.directory / "report.html").read_text()


def test_a_stratified_split_through_a_chat_template(learn, lines, rows_file):
    split = {"type": "stratify", "column": "kind", "probabilities": [0.5, 0, 0.5]}
    changes = {
        "training_set": None,
        "validation_set": None,
        "dataset": rows_file(ROWS[:30]),
        "preprocessing.split": split,
    }
    run = learn(ROWS, CATEGORY | changes | {"prompt.chat": {"user": "{prompt}?"}, "input_features": None}, nproc=2)
    confusion = run.summary["test_metrics"]["confusion"]
    assert {label: sum(row.values()) for label, row in confusion.items()} == dict.fromkeys(LABELS, 5)
    assert lines("predict", "--model_path", run.directory, "--prompt", "1 x")[0]["response"] in LABELS


def test_one_label_is_refused(learn):
    assert "nothing to choose" in learn([ROWS[0], ROWS[3]], CATEGORY, code=3).log
