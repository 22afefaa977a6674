"""The project's own parts of lint: the order of includes, and the cache of clang-tidy's results."""

import json
import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def linting_modules(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/linting")


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("folder", "include", "allowed"),
    [
        ("lib/data", '"base/a.h"', True),
        ("lib/base", '"data/a.h"', False),
        ("lib/base", '"../data/a.h"', False),
        ("lib/data", "<ATen/ATen.h>", False),
        ("lib/data", '"kernels/a.h"', False),
        ("lib/ops/cuda", '"kernels/a.h"', True),
        ("lib/ops", "<ATen/ATen.h>", True),
        ("kernels", '"a.h"', True),
        ("kernels", '"base/a.h"', False),
        ("kernels", "<c10/util/Half.h>", False),
        ("lib/model", '"train/a.h"', False),
        ("lib/generate", '"train/a.h"', False),
        ("apps/finetune", '"train/a.h"', True),
        ("lib/unheard_of", "<vector>", False),
    ],
)
def test_includes_run_one_way(tmp_path, folder, include, allowed):
    from includes import violations

    for other in ("lib/base", "lib/data", "lib/train", "kernels"):
        write(tmp_path / other / "a.h")
    source = write(tmp_path / folder / "source.cpp", f"#include {include}\n")
    assert (not violations(source, tmp_path)) == allowed


def test_a_clean_result_holds_for_any_checkout_until_a_header_changes(tmp_path, capsys):
    from tidy import Tidy

    def lint(checkout, header):
        root = tmp_path / checkout
        write(root / ".clang-tidy", "Checks: -*,modernize-use-nullptr\nWarningsAsErrors: '*'\nHeaderFilterRegex: '.*'")
        write(root / "lib/inner.h", header)
        write(root / "lib/outer.h", '#include "inner.h"\n')
        source = write(root / "tests/test_a.cpp", '#include "outer.h"\n')
        unit = write(root / "build/all_tests.cpp", '#include "test_a.cpp"\n')
        command = f"c++ -I{root}/lib -I{root}/tests -Werror -o a.o -c {unit}"
        write(root / "build/compile_commands.json", json.dumps([{"file": str(unit), "command": command}]))
        program = shutil.which("clang-tidy-22") or "clang-tidy"
        return Tidy(program, root, root / "build", tmp_path / "cache").run({source}, jobs=1)

    assert lint("one", "int* pointer = nullptr;")
    assert "1 to check" in capsys.readouterr().out
    assert lint("two", "int* pointer = nullptr;")
    assert "0 to check, 1 passed before" in capsys.readouterr().out
    for _ in range(2):
        assert not lint("two", "int* pointer = 0;")
        assert "use nullptr" in capsys.readouterr().out
