import functools

import pytest
from picture_rows import json_lines, picture_config, write_pictures, write_rows
from vision_models import write_vision_model


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    return functools.cache(lambda name: write_vision_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A folder of pictures, with rows.jsonl."""
    folder = write_pictures(tmp_path_factory.mktemp("pictures"))
    write_rows(folder)
    return folder


@pytest.fixture(scope="session")
def seeing(seeing_model, pictures):
    """The changes that train that family on the pictures."""
    return lambda name="qwen3_vl", rows=None: picture_config(seeing_model(name), rows or pictures / "rows.jsonl")


@pytest.fixture(scope="session")
def preview(finetune, prepare):
    """The rows' tokens; or with an exit code, the error."""

    def run(changes, code=0, **options):
        result = finetune("preview", *prepare(changes)[0][:2], "--json", "--rows", 100, code=code, **options)
        return result.stderr if code else json_lines(result)

    return run
