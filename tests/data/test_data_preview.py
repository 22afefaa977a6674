"""`finetune preview`."""

import json
import os
import pty
import subprocess

from tokenizers import Tokenizer

ROWS = [{"q": "a\x1b[2J", "a": "é"}, {"q": "dropped"}, {"q": "c", "a": "d"}, {"q": "e", "a": "f"}]


def test_json_numbers_rows_as_the_file_does(data, finetune):
    result = finetune("preview", "--config", data.config(ROWS), "--rows", 2, "--json", env=data.env)
    first, second = map(json.loads, result.stdout.splitlines())
    assert first["row"] == 0
    assert second == {"row": 2, "input_ids": [256, 99, 100, 257], "labels": [-100, -100, 100, 257]}


def test_learned_text_is_marked_in_a_pipe(data, finetune):
    result = finetune("preview", "--config", data.config(ROWS), "--rows", 1, env=data.env)
    assert result.stdout == "--- row 0: 9 tokens, 3 learned ---\n<s>a\\x1b[2J⟦é</s>⟧\n\n"


def test_learned_text_is_coloured_on_a_terminal(data, programs):
    ours, theirs = pty.openpty()
    env = os.environ | data.env | {"TERM": "xterm", "NO_COLOR": ""}
    subprocess.run(
        [programs / "finetune", "preview", "--config", data.config(ROWS)], stdout=theirs, env=env, check=True
    )
    os.close(theirs)
    assert "<s>a\\x1b[2J\x1b[32m⟦é</s>⟧\x1b[0m" in os.read(ours, 4096).decode()
    os.close(ours)


def test_real_rows_equal_the_tokenizers_librarys(data, finetune, shared):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        data.write(f"model/{name}", (shared / "data/tokenizers/phi3" / name).read_bytes())
    data.describe_model(vocab_size=32064, max_position_embeddings=2048)
    tokenizer = Tokenizer.from_file(str(data.model / "tokenizer.json"))
    dataset = shared / "data/datasets/code_alpaca_2k.json"
    template = "### {instruction}\n{input}\n### Response:"
    config = data.config(
        str(dataset), prompt={"template": template}, output_features=[{"name": "output", "type": "text"}]
    )
    lines = finetune("preview", "--config", config, "--rows", "all", "--json", env=data.env).stdout.splitlines()
    answered = [row for row in json.loads(dataset.read_text()) if row["output"]]
    for row, ours in zip(answered, map(json.loads, lines), strict=True):
        prompt = tokenizer.encode(template.format(**row)).ids
        target = [
            *tokenizer.encode(row["output"], add_special_tokens=False).ids,
            tokenizer.token_to_id("<|endoftext|>"),
        ]
        assert (ours["input_ids"], ours["labels"]) == (prompt + target, [-100] * len(prompt) + target)
