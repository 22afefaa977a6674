"""Prefix trees change only rounding, and compute each of a step's distinct tokens about once."""

import json

import pytest
import tiny

ROWS = tiny.make_tree_rows()
IN_ORDER = {"trainer.effective_batch_size": 12, "trainer.should_shuffle": False}


def count_distinct(rows):
    return len({tuple(row["input_ids"][: end + 1]) for row in rows for end in range(len(row["input_ids"]))})


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tree")
    held_out = tiny.write_rows(folder / "held_out.jsonl", tiny.make_tree_rows(seed=1))
    return {"training_set": tiny.write_rows(folder / "rows.jsonl", ROWS), "validation_set": held_out}


@pytest.fixture(scope="module")
def unshared(train, tree):
    run = train(tree | IN_ORDER | {"trainer.share_prefix": False})
    assert run.column("computed_tokens") == run.column("tokens")
    assert "prefix sharing: off, since trainer.share_prefix is false" in run.log
    return run


def test_each_distinct_token_is_computed_once(train, tree, unshared):
    run = train(tree | IN_ORDER)
    tiny.assert_same_training(run, unshared)
    assert run.column("computed_tokens") == [count_distinct(ROWS[:12]), count_distinct(ROWS[12:])] * 2
    share = 100 * run.summary["computed_tokens"] / run.summary["tokens"]
    assert f"about {share:.0f}% of the tokens are computed" in run.log


@pytest.mark.parametrize(
    ("backend", "nproc", "changes"),
    [
        ("local", 1, {"trainer.pass_tokens": 40, "trainer.recompute": "full"}),
        ("local", 2, {"trainer.pass_tokens": 256, "trainer.recompute": "partial"}),
        ("fsdp", 3, {"trainer.pass_tokens": 40}),
        ("pipeline", 2, {"trainer.recompute": "offload"}),
    ],
)
def test_any_cut_of_a_tree_learns_the_same(train, tree, unshared, backend, nproc, changes):
    run = train(tree | IN_ORDER | changes | {"backend.type": backend}, nproc=nproc)
    tiny.assert_same_training(run, unshared)
    if nproc == 2:  # a document each, so only the system prompt is repeated
        assert run.summary["computed_tokens"] == 2 * (count_distinct(ROWS) + 7 + 4)


def test_a_shared_label_is_scored_for_each_of_its_rows(finetune, unshared):
    arguments = ["evaluate", "--model_path", unshared.directory, "--split", "train", "--json"]
    shared, alone = (
        json.loads(finetune(*arguments, "--set", f"trainer.share_prefix={share}").stdout) for share in ("true", "false")
    )
    assert alone["token_accuracy"] > 0
    for key in ("loss", "token_accuracy"):
        tiny.assert_close([shared[key]], [alone[key]], 1e-5, key)


def test_grouping_brings_a_documents_rows_together(finetune, prepare, train, tmp_path):
    documents = [[3 + document] * 30 for document in range(8)]
    rows = [{"input_ids": [*document, 50 + question, 60, 61]} for question in range(4) for document in documents]
    rows = [row | {"labels": [-100] * 31 + row["input_ids"][31:]} for row in rows]
    changes = {"training_set": tiny.write_rows(tmp_path / "rows.jsonl", rows), "trainer.effective_batch_size": 4}
    forecast = json.loads(finetune("validate", "--plan", "--json", *prepare(changes)[0][:2]).stdout)["sharing"]
    assert forecast["computed_share"] > 0.7
    assert forecast["computed_share_if_grouped"] == pytest.approx(42 / 132)
    assert "trainer.group_by_prefix: true would change the order of the rows, and compute 32%" in train(changes).log

    changes |= {"trainer.group_by_prefix": True}
    grouped = train(changes)
    assert grouped.column("computed_tokens") == [30 + 4 * 3] * 16
    tiny.assert_same_training(train(changes | {"trainer.share_prefix": False}), grouped)
    refusal = train(changes | {"trainer.group_by_prefix": False}, "--resume", directory=grouped.directory, code=2)
    assert "trainer.group_by_prefix: was true" in refusal.log


def test_nothing_is_shared_under_neftune(train, tree):
    run = train(tree | {"model_parameters.neftune_noise_alpha": 5, "trainer.epochs": 1})
    assert run.summary["computed_tokens"] == run.summary["tokens"]
    assert "prefix sharing: off, since NEFTune" in run.log


def test_rows_whose_length_changes_rope_share_nothing(train, tree, tmp_path):
    changes = tree | IN_ORDER | {"base_model": tiny.write_llama(tmp_path, max_position_embeddings=28)}
    changes |= {"model_parameters.rope_scaling": {"type": "dynamic", "factor": 4}, "trainer.epochs": 1}
    run = train(changes)
    tiny.assert_same_training(run, train(changes | {"trainer.share_prefix": False}))
    assert count_distinct(ROWS) < run.summary["computed_tokens"] < run.summary["tokens"]
    assert "RoPE depends on the length of rows of over 28 tokens, so those share nothing" in run.log
