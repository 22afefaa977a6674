import json
import shutil

import byte_model
import pytest


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    folder = byte_model.write_byte_model(tmp_path_factory.mktemp("chat"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 512}))
    return folder


@pytest.fixture(scope="session")
def plain_model(chat_model, tmp_path_factory):
    return shutil.copytree(
        chat_model, tmp_path_factory.mktemp("plain") / "model", ignore=shutil.ignore_patterns("*.jinja")
    )


@pytest.fixture
def first_row(finetune):
    """Its text, and the part that is learned."""

    def show(config, *args):
        row = json.loads(finetune("preview", "--config", config, "--rows", 1, "--json", *args).stdout.splitlines()[0])
        learned = [token for token in row["labels"] if token != -100]
        return byte_model.spell(row["input_ids"]), byte_model.spell(learned)

    return show
