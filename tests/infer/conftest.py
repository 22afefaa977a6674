"""Tiny models that read text, each trained once."""

import functools
import json
import subprocess

import pytest
import reference
import tiny
import tokenizer_samples
from text_runs import CHAT_TEMPLATE, PUBLISHED, ROWS, TEMPLATE, TOKENIZERS, answers, base_of, responses, tuned


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    @functools.cache
    def make(name):
        """A name that starts with "whole-" has no sliding window, which llama.cpp lacks."""
        plain = (name.removeprefix("whole-"), {"sliding_window": None})
        family, settings = (reference.MODELS | PUBLISHED).get(name, plain)
        tokenizer = tokenizer_samples.family(TOKENIZERS.get(name, "smollm2"))
        ids = {f"{role}_token_id": tokenizer.token_to_id(token) for role, token in [("bos", "<s>"), ("eos", "</s>")]}
        shape = reference.SHAPE | ids | {"vocab_size": tokenizer.get_vocab_size() + 3, "intermediate_size": 128}
        folder = reference.write_model(tmp_path_factory.mktemp(name), family, **shape | settings)
        tokenizer.save(str(folder / "tokenizer.json"))
        names = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
        (folder / "tokenizer_config.json").write_text(json.dumps(names | {"chat_template": CHAT_TEMPLATE}))
        return folder

    return make


@pytest.fixture
def export(finetune, tmp_path):
    def run_export(run, kind, *args, name=None, **options):
        output = tmp_path / (name or kind)
        finetune("export", "--model_path", run.directory, "--format", kind, "--output", output, *args, **options)
        return output

    return run_export


@pytest.fixture(scope="session")
def llama_cpp(llama_cpp_programs):
    program = llama_cpp_programs / "llama-completion"

    def complete(model, row, *args):
        exact = ["--temp", "0", "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "256", "--no-warmup"]
        command = [program, "-m", model, "-p", TEMPLATE.format(**row), "-n", "8", "-no-cnv", "--no-display-prompt"]
        for _ in range(30):  # on a busy machine, llama.cpp may exit before its logging thread has finished
            result = subprocess.run([*command, *exact, *args], capture_output=True, stdin=subprocess.DEVNULL)
            assert result.returncode == 0, result.stderr.decode(errors="replace")
            if result.stdout.endswith(b"\n\n"):
                return result.stdout.decode(errors="replace").replace(" [end of text]", "").strip()
        pytest.fail(f"llama.cpp never printed its whole output. The last was {result.stdout!r}")

    return complete


@pytest.fixture
def assert_answers_agree(finetune, export, llama_cpp, tmp_path):
    """Ours and llama.cpp's, against Transformers'. Returns the base's file and its last answer."""

    def check(run, batch_size):
        expected = answers(tuned(run), run, ROWS[:3], max_new_tokens=8)
        prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in ROWS])
        arguments = [
            "predict",
            "-m",
            run.directory,
            "--json",
            "--dataset",
            prompts,
            "--set=generation.max_new_tokens=8",
        ]
        together = responses(finetune(*arguments))
        assert together[:3] == expected and any(expected)
        assert responses(finetune(*arguments, "--batch_size", batch_size)) == together

        expected = [text.strip() for text in expected]
        merged = export(run, "gguf")
        assert [llama_cpp(merged, row) for row in ROWS[:2]] == expected[:2]
        base = export(run, "gguf", "--no_adapter", "--dtype", "f32", name="base")
        assert llama_cpp(base, ROWS[2], "--lora", export(run, "gguf-adapter")) == expected[2]
        untuned = answers(base_of(run), run, ROWS[2:3], max_new_tokens=8)[0].strip()
        assert untuned != expected[2]
        return base, untuned

    return check


@pytest.fixture(scope="session")
def text_run(train, text_model, tmp_path_factory):
    rows = tmp_path_factory.mktemp("rows")
    data = {"training_set": tiny.write_rows(rows / "training.jsonl", ROWS[4:] + ROWS[:2])}
    data |= {"validation_set": tiny.write_rows(rows / "validation.jsonl", ROWS[:4])}

    @functools.cache
    def make(name="llama3-tied", changes="{}"):
        """`changes` is JSON."""
        settings = {"base_model": text_model(name), "prompt.template": TEMPLATE, "adapter.dropout": 0}
        settings |= {"trainer.epochs": 25}
        # bitsandbytes' CPU code rounds some quantised scales to the second nearest level.
        settings |= {"quantization.bnb_4bit_use_double_quant": False}
        settings |= {"generation": {"do_sample": False, "max_new_tokens": 16}}
        return train(data | settings | json.loads(changes))

    return make
