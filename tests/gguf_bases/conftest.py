"""Tiny models as GGUF files."""

import functools
import json
import subprocess
from pathlib import Path

import pytest
from gguf_models import Converted


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    return functools.cache(lambda name, **changes: Converted(tmp_path_factory.mktemp(name), name, **changes))


@pytest.fixture(scope="session")
def llama(llama_cpp_programs):
    """Runs one of llama.cpp's programs."""

    def run(program, *args):
        command = [llama_cpp_programs / f"llama-{program}", *map(str, args)]
        result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
        assert result.returncode == 0, result.stderr.decode(errors="replace")
        return result.stdout

    return run


@pytest.fixture(scope="session")
def quantised(llama):
    @functools.cache
    def make(path, kind, *options):
        output = path.with_name(f"{path.stem}-{kind}.gguf")
        llama("quantize", *options, path, output, kind, 1)
        return output

    return make


@pytest.fixture
def described(finetune, prepare):
    """The folder that finetune derives from a base."""

    def make(base, **options):
        result = finetune("download", *prepare({"base_model": base}, nproc=None)[0][:2], "--json", **options)
        return Path(json.loads(result.stdout)["model"])

    return make
