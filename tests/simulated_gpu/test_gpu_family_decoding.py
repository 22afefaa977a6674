"""Decoding with experts, recurrent states or shared keys, on the simulated card."""

import json

import pytest
import reference
import tiny
from byte_model import BOS, EOS, make_pairs, write_byte_tokenizer

HYBRIDS = [(model, {}, ["--batch_size", 3]) for model in ("qwen3_5", "gemma4-small", "lfm2")]


@pytest.mark.parametrize(("model", "settings", "flags"), [("gpt_oss", {"adapter.dropout": 0}, []), *HYBRIDS])
def test_decoding_by_graphs_gives_the_cpus_answers(card, train, finetune, tmp_path, model, settings, flags):
    ids = {"vocab_size": EOS + 1, "bos_token_id": BOS, "eos_token_id": EOS}
    folder = reference.write_family(tmp_path / "model", model, **ids)
    write_byte_tokenizer(folder)
    rows = [{"prompt": pair["prompt"], "answer": pair["chosen"]} for pair in make_pairs(5)]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    changes = {"base_model": folder, "training_set": rows, "validation_set": None} | settings
    run = train(changes | {"generation": {"do_sample": False, "max_new_tokens": 6}}, "--device", "cpu")
    arguments = ["predict", "--model_path", run.directory, "--dataset", rows, "--json", *flags]
    simulator = card("l4", self_check=True)
    expected = finetune(*arguments, "--device", "cpu").stdout
    assert finetune(*arguments, env=simulator.variables()).stdout == expected
    assert simulator.totals()["graph_launches"] > 0 and json.loads(expected.splitlines()[0])["response"]
