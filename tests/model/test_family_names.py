"""A family is one file and one line of a table."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
FAMILIES = ROOT / "lib/arch/families"


def test_the_table_has_a_line_for_each_file():
    table = re.findall(r"^  FAMILY\((\w+)\)", (ROOT / "lib/arch/family.h").read_text(), re.MULTILINE)
    assert table == sorted(file.stem for file in FAMILIES.iterdir())


def test_no_other_source_compares_a_familys_name():
    names = "|".join(file.stem for file in FAMILIES.iterdir())
    comparison = re.compile(rf'(==|!=|_with\(|contains\(|find\() ?"({names})"|[.>]family(\.| [=!]=)')
    sources = [file for top in ("lib", "apps") for file in (ROOT / top).rglob("*") if file.suffix in (".h", ".cpp")]
    others = [file for file in sources if file.parent != FAMILIES]
    assert len(others) > 100
    assert [f"{file}: {match[0]}" for file in others for match in comparison.finditer(file.read_text())] == []


def test_the_manual_shows_a_real_family():
    shown = re.search(r"```cpp\n(.*?)```", (ROOT / "docs/contributing.md").read_text(), re.DOTALL)[1]
    assert shown in (FAMILIES / "qwen3.cpp").read_text()
