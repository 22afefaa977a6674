"""predict and evaluate, against Transformers with PEFT."""

import collections
import csv
import json
import os
import pty
import shutil
import subprocess

import pytest
import reference
import tiny
import torch
from byte_model import write_byte_model
from jobs import wait_until
from text_runs import HELD_OUT, ROWS, answers, base_of, config_of, generate, prompt_ids, responses, tokenizer_of, tuned
from transformers import AutoTokenizer, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("prompts") / "p.jsonl", [{"prompt": row["prompt"]} for row in ROWS])


@pytest.fixture
def predict(finetune):
    return lambda run, *args, **options: responses(finetune("predict", "-m", run.directory, "--json", *args, **options))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama3-tied", {}),
        ("linear-biases", {"quantization": None}),
        ("mistral", {"adapter.use_dora": True, "adapter.modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen3", {}),
        ("phi3", {}),
        ("gemma2", {}),
    ],
)
def test_greedy_answers(predict, text_run, prompts, family, changes):
    run = text_run(family, json.dumps(changes))
    expected = answers(tuned(run), run)
    assert any(expected)
    together = predict(run, "--dataset", prompts)
    assert together[:4] == expected
    assert predict(run, "--dataset", prompts, "--batch_size", 3) == together


@pytest.mark.parametrize("instructions", ["avx2", "default"])
def test_greedy_answers_with_narrower_instructions(predict, text_run, prompts, instructions):
    run = text_run()
    flags = ["--dataset", prompts, "--rows", 4, "--batch_size", 3, "--set", "trainer.use_gpu=false"]
    assert predict(run, *flags, env={"ATEN_CPU_CAPABILITY": instructions}) == answers(tuned(run), run)


def test_the_base_alone_and_a_repetition_penalty(predict, text_run, prompts):
    run = text_run()
    first = ["--dataset", prompts, "--rows", 4]
    assert predict(run, *first, "--no_adapter") == answers(base_of(run), run)
    penalised = predict(run, *first, "--set", "generation.repetition_penalty=1.7")
    assert penalised == answers(tuned(run), run, repetition_penalty=1.7) != predict(run, *first)


def test_every_way_in_and_several_ranks(predict, text_run, tmp_path):
    run = text_run()
    texts = [row["prompt"] for row in HELD_OUT]
    expected = predict(run, "--split", "validation")
    assert predict(run, *[word for text in texts for word in ("--prompt", text)]) == expected
    assert predict(run, "--nproc", 3, input="\r\n".join(texts)) == expected
    assert predict(run, "--dataset", "-", input="prompt\n" + "\n".join(texts)) == expected
    alone = tiny.Run(shutil.copytree(run.directory / "model", tmp_path / "elsewhere"))
    assert predict(alone, "--prompt", texts[0]) == expected[:1]


def test_sampling_is_seeded_and_has_transformers_distribution(predict, text_run):
    run = text_run()
    settings = {"do_sample": True, "temperature": 0.7, "top_k": 12, "top_p": 0.6, "max_new_tokens": 1}
    flags = ["--no_adapter", "--generation_config", json.dumps(settings)]
    drawn = predict(run, *flags, input=(ROWS[0]["prompt"] + "\n") * 1500)
    again = [predict(run, *flags, "-bs", 7, "-rs", seed, input=(ROWS[0]["prompt"] + "\n") * 30) for seed in (42, 1)]
    assert again[0] == drawn[:30] != again[1]

    scores = base_of(run)(input_ids=torch.tensor([prompt_ids(run, ROWS[0])])).logits[:, -1].detach()
    for step in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(12), TopPLogitsWarper(0.6)):
        scores = step(None, scores)
    chances, tokenizer = collections.Counter(), tokenizer_of(run)
    for token in scores[0].isfinite().nonzero().flatten().tolist():
        chances[tokenizer.decode([token])] += scores[0].softmax(0)[token].item()
    assert set(drawn) == set(chances) and len(chances) > 2
    assert all(abs(drawn.count(text) / 1500 - chance) < 0.04 for text, chance in chances.items())


def test_every_eos_id_stops(predict, text_run, text_model, tmp_path):
    run = text_run()
    ids = prompt_ids(run, ROWS[0])
    tokens = (
        base_of(run).generate(input_ids=torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :].tolist()
    )
    moved = shutil.copytree(text_model("llama3-tied"), tmp_path / "model")
    (moved / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, tokens[-1]]}))
    [response] = predict(run, "--no_adapter", "--set", f"base_model={moved}", "--prompt", ROWS[0]["prompt"])
    assert response == tokenizer_of(run).decode(tokens[: tokens.index(tokens[-1])])


def test_conversations(predict, train, text_model, tmp_path):
    turns = [[{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": "x_1"}] for row in ROWS]
    data = tiny.write_rows(tmp_path / "chat.jsonl", [{"messages": messages} for messages in turns])
    changes = {"base_model": text_model("qwen3"), "prompt.chat.column": "messages", "training_set": data}
    run = train(changes | {"validation_set": None, "generation": {"do_sample": False, "max_new_tokens": 8}})
    tokenizer = AutoTokenizer.from_pretrained(text_model("qwen3"))
    ids = tokenizer.apply_chat_template(turns[0][:1], add_generation_prompt=True)["input_ids"]
    expected = generate(tuned(run), run, ids, 8, eos_token_id=tokenizer.convert_tokens_to_ids(["<|left|>", "</s>"]))
    assert predict(run, "--prompt", ROWS[0]["prompt"]) == predict(run, "--dataset", data, "--rows", 1) == [expected]


def test_a_terminal_is_answered_line_by_line(programs, environment, predict, text_run):
    run = text_run()
    ours, theirs = pty.openpty()
    command = [programs / "finetune", "predict", "-m", run.directory]
    process = subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, env=os.environ | environment)
    os.write(ours, f"{ROWS[0]['prompt']}\n".encode())
    first = process.stdout.readline().decode()
    os.write(ours, b"\x04")
    assert wait_until(lambda: process.poll() is not None) and process.returncode == 0
    assert first.rstrip("\n") == predict(run, "--prompt", ROWS[0]["prompt"])[0].partition("\n")[0]


@pytest.mark.parametrize("nproc", [1, 2])
def test_evaluate(finetune, text_run, tmp_path, nproc):
    run = text_run("llama3-tied", json.dumps({"adapter.modules_to_save": ["lm_head"]}))
    flags = ["--generate", "--json", "--nproc", nproc, "--output", tmp_path / "answers.csv"]
    scores = json.loads(finetune("evaluate", "--model_path", run.directory / "model", *flags).stdout)
    tiny.assert_close([scores["loss"]], [run.summary["validation_loss"]], 1e-5)

    tokenizer, rows = tokenizer_of(run), []
    for row in HELD_OUT:
        answer = [*tokenizer.encode(row["answer"], add_special_tokens=False).ids, tokenizer.token_to_id("</s>")]
        rows.append({"input_ids": prompt_ids(run, row) + answer, "labels": [-100] * len(prompt_ids(run, row)) + answer})
    labels = torch.tensor([label for row in rows for label in row["labels"] if label != -100])
    table = list(csv.DictReader((tmp_path / "answers.csv").open(newline="")))
    for name, model in [("base", base_of(run)), ("adapter", tuned(run))]:
        loss, logits = reference.loss_and_logits(model, rows)
        right = [
            text.strip() == row["answer"].strip()
            for text, row in zip(answers(model, run, HELD_OUT), HELD_OUT, strict=True)
        ]
        assert {
            key: scores[name][key] for key in ("loss", "perplexity", "exact_match", "token_accuracy")
        } == pytest.approx(
            {"loss": loss.item(), "perplexity": loss.exp().item(), "exact_match": sum(right) / len(HELD_OUT)}
            | {"token_accuracy": (logits.argmax(1) == labels).float().mean().item()},
            rel=1e-4,
        )
        assert [line[name] == line["expected"] for line in table] == right
    trained = json.loads(finetune("evaluate", "-m", run.directory, "--split", "train", "--generate", "--json").stdout)
    assert trained["adapter"]["exact_match"] > trained["base"]["exact_match"]


def test_mistakes_are_named(finetune, text_run, text_model, tmp_path):
    run = text_run()
    model = ["-m", run.directory]
    assert "not a run" in finetune("predict", "-m", tmp_path, code=3).stderr
    assert "--model_path" in finetune("evaluate", code=2).stderr
    assert "has no rows" in finetune("evaluate", *model, "--split", "test", code=3).stderr
    assert "not the model" in finetune("evaluate", *model, "--set", f"base_model={text_model('qwen3')}", code=3).stderr
    assert "exists" in finetune("predict", *model, "--output", config_of(run)["training_set"], code=2).stderr
    columns = tiny.write_rows(tmp_path / "other.jsonl", [{"question": "?"}])
    tiny.assert_says(finetune("predict", *model, "--dataset", columns, code=3).stderr, "prompt.*question")


@pytest.mark.parametrize("prompt", [{"template": "Q: {prompt} A:"}, {"chat": {"user": "Q: {prompt} A:"}}])
def test_a_long_prompt_is_cut_as_in_training(finetune, predict, train, tmp_path, prompt):
    """Each answer has as many tokens as `predict` leaves room for, so the two cuts are the same."""
    model = write_byte_model(tmp_path / "model")
    (model / "config.json").write_text(
        json.dumps(json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 64})
    )
    texts = [f"{index} {'long ' * 30}{index}?" for index in range(4)]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": text, "answer": "1234567"} for text in texts])
    changes = {"base_model": model, "training_set": rows, "validation_set": None, "prompt": prompt, "trainer.epochs": 1}
    run = train(changes | {"generation": {"do_sample": False, "max_new_tokens": 8}})
    as_trained = predict(run, "--split", "train")
    assert predict(run, "--dataset", rows) == predict(run, input="\n".join(texts)) == as_trained
    assert (
        len(set(as_trained)) > 1 and "Truncated" in finetune("predict", "-m", run.directory, "--dataset", rows).stderr
    )


def test_what_is_empty_in_a_prompt_is_said(finetune, text_run):
    model = ["predict", "-m", text_run().directory]
    assert "no input in 1 row" in finetune(*model, "--dataset", "-", input="prompt,id\nthe,1\n,2\n").stderr


def test_every_column_of_a_template_must_be_given(finetune, text_run):
    model = ["predict", "-m", text_run().directory, "--json", '--set=prompt.template="{prompt} and {context}:"']
    assert "--column prompt=TEXT --column context=TEXT" in finetune(*model, "--prompt", "the", code=2).stderr
    assert "several columns" in finetune(*model, input="the\n", code=2).stderr
    assert ": --column prompt=TEXT." in finetune(*model, "--column", "context=a", code=2).stderr
    assert "no column 'other'" in finetune(*model, "--column", "other=a", code=2).stderr
    expected = finetune(*model, "--dataset", "-", input="prompt,context\nthe,a=b\n").stdout
    assert finetune(*model, "--column", "Context=a=b", "--column", "prompt=the").stdout == expected
    assert finetune(*model, "--column", "context=a=b", "--prompt", "the").stdout == expected
    assert finetune(*model, '--set=prompt.no_input_template="{prompt} and a=b:"', "--prompt", "the").stdout == expected
