"""Generation from CUDA graphs, against the CPU path."""

import json

import pytest
import tiny
import tokenizer_samples
from byte_model import make_pairs, write_byte_model

SAMPLED = ["do_sample=true", "temperature=1", "top_p=0.9", "top_k=20", "repetition_penalty=1.3"]


@pytest.fixture(scope="module")
def predict(train, finetune, tmp_path_factory):
    """Eleven rows, so that a batch starts too large for float32's 4-bit kernel, and shrinks as answers end."""
    folder = tmp_path_factory.mktemp("text")
    tokenizer = tokenizer_samples.family("smollm2")
    shape = {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": tokenizer.token_to_id("</s>")}
    model = tiny.write_llama(folder / "model", **shape)
    tokenizer.save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    rows = [{"prompt": f"say {count} times", "answer": " the" * (1 + count % 5)} for count in range(11)]
    data = tiny.write_rows(folder / "rows.jsonl", rows)
    changes = {"base_model": model, "training_set": data, "validation_set": None, "trainer.epochs": 20}
    run = train(changes | {"generation": {"do_sample": False, "max_new_tokens": 8}}, "--device", "cpu")

    def answer(*args, **options):
        return finetune("predict", "--model_path", run.directory, "--dataset", data, "--json", *args, **options)

    return answer


@pytest.mark.parametrize(
    ("cards", "late", "arguments"),
    [
        (1, "side", []),
        (1, "main", ["--batch_size", 4, *(word for key in SAMPLED for word in ("--set", f"generation.{key}"))]),
        (2, "side", ["--batch_size", 1]),
    ],
)
def test_graphs_give_the_cpus_answers(card, predict, cards, late, arguments):
    simulator = card("l4", cards=cards, late=late)
    expected = predict(*arguments, "--device", "cpu").stdout
    assert predict(*arguments, "--nproc", cards, env=simulator.variables()).stdout == expected
    assert simulator.totals()["graph_launches"] > 0 and "the" in expected


@pytest.mark.parametrize(("cards", "late"), [(1, "main"), (2, "side")])
def test_masks_between_two_graphs_give_the_cpus_answers(card, predict, tmp_path, cards, late):
    (tmp_path / "schema.json").write_text('{"items": {"type": "integer"}, "maxItems": 3}')
    arguments = ["--schema", tmp_path / "schema.json", *(f"--set=generation.{key}" for key in SAMPLED)]
    simulator = card("l4", cards=cards, late=late)
    expected = predict(*arguments, "--device", "cpu").stdout
    assert predict(*arguments, "--nproc", cards, env=simulator.variables()).stdout == expected
    assert simulator.totals()["graph_launches"] > 0 and "[" in expected


def test_an_evaluation_generates_within_the_plan(card, train_on, train, tmp_path):
    rows = make_pairs(12)
    changes = {"base_model": write_byte_model(tmp_path / "model"), "output_features": [{"name": "chosen"}]}
    changes |= {"training_set": tiny.write_rows(tmp_path / "training.jsonl", rows[3:])}
    changes |= {"validation_set": tiny.write_rows(tmp_path / "validation.jsonl", rows[:3])}
    changes |= {"trainer.validation_metric": "chrf", "generation.max_new_tokens": 6, "trainer.epochs": 2}
    run, expected = train_on(card("l4"), changes), train(changes, "--device", "cpu")
    tiny.assert_same_training(run, expected)
    assert run.column("chrf", "evaluation") == expected.column("chrf", "evaluation")
    assert run.summary["peak_memory_gib"] <= run.summary["plan"]["peak_memory_gib"]


@pytest.fixture
def predict_checked(card, predict, tmp_path):
    """In float16, after the self-check. Gives the log and the card's totals, if the answers are the CPU's."""

    def run(*args, faults="", code=0):
        t4 = card("t4", self_check=True, faults=faults)
        arguments = ["--set", "trainer.precision=float16", "--set", "trainer.pass_tokens=64", *args]
        result = predict(*arguments, env=t4.variables() | {"FINETUNE_CACHE": str(tmp_path)}, code=code)
        assert code != 0 or result.stdout == predict(*arguments, "--device", "cpu").stdout
        return result.stderr, t4.totals()

    return run


def test_16_bit_decoding_reads_the_codes(predict_checked):
    log, _ = predict_checked()
    assert "up to 64 rows decode from the codes" in log and "warning" not in log
    log, totals = predict_checked("--batch_size", 1)
    assert "self-check" not in log and totals["projection_launches"] > 0 and totals["graph_launches"] > 0


@pytest.mark.parametrize(
    ("faults", "says", "unused"),
    [
        ("four_bit_projection_kernel", r"warning: self-check: the 4-bit projection .* is off", "projection_launches"),
        ("slow-four_bit_projection_kernel", "up to 0 rows decode from the codes", "projection_launches"),
        ("graph", r"warning: self-check: a decoding step as a CUDA graph is off", "graph_launches"),
    ],
)
def test_a_way_of_decoding_that_is_faulty_or_slower_is_dropped(predict_checked, faults, says, unused):
    tiny.assert_says(predict_checked(faults=faults)[0], says)
    assert predict_checked(faults=faults)[1][unused] == 0


def test_faulty_attention_to_the_cache_is_refused(predict_checked):
    log, _ = predict_checked(faults="merge_splits_kernel", code=4)
    assert "attention to the KV cache" in log.partition("error: ")[2]


@pytest.mark.parametrize(
    ("kind", "cards", "backend"), [("grpo", 1, "local"), ("ppo", 2, "pipeline"), ("grpo", 2, "fsdp")]
)
def test_training_on_rewards(card, train, train_on, tmp_path, kind, cards, backend):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", make_pairs(4))
    changes = {"base_model": write_byte_model(tmp_path / "model"), "training_set": rows, "validation_set": None}
    changes |= {"trainer.type": kind, "trainer.rewards": [{"type": "regex", "pattern": "[a-z]"}], "trainer.epochs": 2}
    changes |= {"generation.max_new_tokens": 4, "trainer.ppo_iterations": 2, "trainer.learning_rate": 0.001}
    simulator = card("l4", cards=cards, late="side")
    run, expected = train_on(simulator, changes | {"backend.type": backend}), train(changes, "--device", "cpu")
    assert run.column("sample") == expected.column("sample")
    tiny.assert_close(run.column("grad_norm"), expected.column("grad_norm"), 1e-4)
    assert (simulator.totals()["graph_launches"] > 0) == (backend != "fsdp")


def test_plain_kernels_give_them_too(card, predict):
    t4 = card("t4")
    plain = predict("--set", "trainer.kernels=plain", "--batch_size", 4, env=t4.variables())
    assert plain.stdout == predict("--device", "cpu").stdout
    assert t4.totals()["own_launches"] == 0
