"""A tiny Llama whose tokens are bytes, so that a text gives the same tokens however it is cut."""

import json

import pytest
import reference
import tiny
from byte_model import unseen, write_byte_model


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="session")
def start(byte_model, tmp_path_factory):
    """A trained adapter, so that the reference model differs from the base model."""
    folder = tmp_path_factory.mktemp("start")
    reference.with_random_adapter(reference.load_base(byte_model), folder)
    return folder


@pytest.fixture(scope="session")
def rows_file(tmp_path_factory):
    return lambda rows: tiny.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)


@pytest.fixture(scope="session")
def learn(train, byte_model, rows_file):
    """Trains on these rows in order, four to a step, and holds out the first five with other prompts."""

    def run(rows, changes, *args, **options):
        settings = {"base_model": byte_model, "quantization": None, "adapter.dropout": 0}
        settings |= {"training_set": rows_file(rows), "validation_set": rows_file([unseen(row) for row in rows[:5]])}
        settings |= {"output_features": [{"name": "chosen"}], "trainer.should_shuffle": False}
        settings |= {"trainer.effective_batch_size": 4, "trainer.learning_rate": 0.003}
        return train(settings | changes, *args, **options)

    return run


@pytest.fixture(scope="session")
def lines(finetune):
    """What a command prints under --json."""
    return lambda *args, **options: [
        json.loads(line) for line in finetune(*args, "--json", **options).stdout.splitlines()
    ]
