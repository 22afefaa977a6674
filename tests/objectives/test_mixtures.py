"""Documents, and several datasets in one run."""

import pytest
import reference
import tiny
from byte_model import BOS, EOS, make_pairs, unseen
from stepping import assert_same, log_ratios, ten_steps

PAIRS = make_pairs()
TEXTS = [{"text": f"{pair['prompt']}{pair['chosen']}"} for pair in PAIRS]
NO_SETS = {"training_set": None, "validation_set": None}


@pytest.fixture(scope="module")
def mixture(rows_file):
    documents = {"path": rows_file(TEXTS[:10]), "name": "notes", "weight": 0.5, "prompt": {"text": {"column": "text"}}}
    chats = {
        "path": rows_file(PAIRS),
        "name": "chats",
        "prompt": {"chat": {"user": "{prompt}", "assistant": "{chosen}"}},
    }
    datasets = [{"path": rows_file(PAIRS[:10]), "weight": 2}, documents, chats]
    return NO_SETS | {
        "datasets": datasets,
        "preprocessing.split.probabilities": [0.8, 0.1, 0.1],
        "trainer.should_shuffle": True,
    }


def test_documents_are_learned_as_pytorch_learns_them(learn, byte_model, start):
    model, _ = log_ratios(byte_model, start)
    ids = [[BOS, *row["text"].encode(), EOS] for row in TEXTS]
    figures = ten_steps(
        model, lambda rows: reference.loss_and_logits(model, [{"input_ids": ids[i], "labels": ids[i]} for i in rows])[0]
    )
    changes = {"prompt.text.column": "text", "input_features": None, "output_features": None}
    assert_same(learn(TEXTS, changes | reference.pretrained(start)), figures)


def test_each_dataset_has_its_weight_and_its_held_out_loss(learn, lines, mixture, rows_file):
    run = learn(PAIRS, mixture)
    assert run.summary["ranks"][0]["rows"] == 2 * (2 * 4 + 4 // 2 + 14)  # each held-out set takes 3 of a dataset
    losses = run.summary["validation_metrics"]["datasets"]
    assert set(losses) == {"rows.jsonl", "notes", "chats"}
    assert min(losses.values()) < run.summary["validation_loss"] < max(losses.values())
    assert losses in run.column("datasets", "evaluation")
    scores = lines("evaluate", "--model_path", run.directory, "--split", "validation")[0]
    assert scores["datasets"] == pytest.approx(losses, rel=1e-4)
    assert (
        lines("evaluate", "--model_path", run.directory, "--dataset", rows_file(map(unseen, PAIRS[:3])))[0]["rows"] == 3
    )
    shown = lines("preview", "--config", run.directory / "config.yaml", "--rows", 1)
    assert [line["dataset"] for line in shown] == ["rows.jsonl", "notes", "chats"]

    part = learn(PAIRS, mixture | {"trainer.epochs": 1})
    assert learn(PAIRS, mixture, "--resume", directory=part.directory).column("loss") == run.column("loss")
    changed = mixture | {"datasets": [mixture["datasets"][0] | {"weight": 3}, *mixture["datasets"][1:]]}
    assert "datasets.0.weight: was 2" in learn(PAIRS, changed, "--resume", directory=part.directory, code=2).log


def test_a_pair_that_a_weight_repeats_counts_twice(learn, rows_file):
    one_step = {
        "trainer.type": "dpo",
        "trainer.effective_batch_size": 8,
        "validation_set": rows_file(map(unseen, PAIRS)),
    }
    datasets = [{"path": rows_file(PAIRS[:3]), "weight": 2, "name": "twice"}, {"path": rows_file(PAIRS[3:5])}]
    weighted = learn(PAIRS, one_step | {"training_set": None, "datasets": datasets})
    tiny.assert_same_training(weighted, learn(PAIRS[:3] + PAIRS[:5], one_step))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"datasets": [{"path": "a.csv", "wieght": 2}]}, "datasets.0.wieght: unknown key. Did you mean `weight`?"),
        ({"datasets": [{"path": "a/x.csv"}, {"path": "b/x.csv"}]}, "repeats an earlier dataset's name"),
        ({"datasets": [{"weight": 1}]}, "datasets.0.path: is required"),
        ({"datasets": [{"path": "a.csv", "weight": 0}]}, "all have a weight of 0"),
        ({"datasets": [{"path": "a.csv"}], "dataset": "b.csv"}, "cannot be combined with `datasets`"),
        ({"datasets": [{"path": "a.csv", "prompt": {"chat": {"user": "{q}"}}}]}, "datasets.0.prompt.chat.assistant"),
        ({"prompt.text.column": "text", "trainer.type": "dpo"}, "cannot be combined with `trainer.type: dpo`"),
        ({"trainer.validation_metric": "accuracy"}, "needs an output feature of `type: category`"),
    ],
)
def test_impossible_configs(finetune, prepare, changes, message):
    arguments, _ = prepare(NO_SETS | changes, nproc=None)
    assert message in finetune("validate", *arguments[:2], code=2).stderr
