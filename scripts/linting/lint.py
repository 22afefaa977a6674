"""Runs every check that applies to the chosen files. Started by scripts/lint."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from includes import violations
from tidy import Tidy

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = [".ci", "apps", "configs", "kernels", "lib", "scripts", "tests"]


def files_below(paths: list[Path]) -> list[Path]:
    found = set()
    for path in (path.resolve() for path in paths):
        if not path.exists() or not path.is_relative_to(ROOT):
            sys.exit(f"lint: {path} is not a file or folder of this project")
        found |= {file for file in [path, *path.rglob("*")] if file.is_file()}
    return sorted(found)


def language_of(file: Path) -> str | None:
    if file.suffix in (".h", ".hpp", ".cpp", ".cu", ".cuh"):
        return "c++"
    with file.open("rb") as stream:
        first_line = stream.readline(100)
    interpreter = first_line if first_line.startswith(b"#!") else b""
    if file.suffix == ".py" or b"python" in interpreter:
        return "python"
    return "shell" if file.suffix in (".sh", ".sbatch") or b"sh" in interpreter else None


def run(command: list[str], files: list[Path]) -> bool:
    names = [str(file.relative_to(ROOT)) for file in files]
    return not files or subprocess.run([*command, *names], cwd=ROOT).returncode == 0


def check_includes(sources: list[Path]) -> bool:
    problems = [problem for source in sources for problem in violations(source, ROOT)]
    for problem in problems:
        print(problem, flush=True)
    return not problems


def choose(tool: str, version: int) -> str:
    """Other versions of the clang tools disagree with the pinned one, so what they find is only advice."""
    pinned = f"{tool}-{version}"
    if shutil.which(pinned):
        return pinned
    print(f"lint: {pinned} is not installed, so what {tool} finds is shown but does not fail the run", flush=True)
    return tool


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/lint", description="Check format, style and the order of includes.")
    parser.add_argument("paths", nargs="*", type=Path, help="files or folders (default: the whole project)")
    for name in ("--build", "--cache"):
        parser.add_argument(name, type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--jobs", type=int, default=1, help="how many clang-tidy processes run at once")
    parser.add_argument("--no-tidy", action="store_true", help="leave out clang-tidy, which is slow on changed files")
    arguments = parser.parse_args()

    files = files_below(arguments.paths or [ROOT / name for name in FOLDERS if (ROOT / name).exists()])
    sources, python, shell = ([f for f in files if language_of(f) == kind] for kind in ("c++", "python", "shell"))
    typed = [file for file in python if not file.is_relative_to(ROOT / "tests")]
    module = [sys.executable, "-m"]
    formatter, tidier = choose("clang-format", 14), choose("clang-tidy", 22)
    tidy = Tidy(tidier, ROOT, arguments.build.resolve(), arguments.cache)
    results = {
        formatter: run([formatter, "--dry-run", "--Werror"], sources),
        "includes": check_includes(sources),
        "ruff check": run([*module, "ruff", "check", "--quiet"], python),
        "ruff format": run([*module, "ruff", "format", "--check", "--quiet"], python),
        "mypy": run([*module, "mypy", "--no-error-summary", "--scripts-are-modules"], typed),
        "shellcheck": run(["shellcheck", "--external-sources", "--source-path=SCRIPTDIR"], shell),
        tidier: arguments.no_tidy or not sources or tidy.run(set(sources), arguments.jobs),
    }
    failed = [name for name, passed in results.items() if not passed and name not in ("clang-format", "clang-tidy")]
    print(f"lint: failed: {', '.join(failed)}" if failed else "lint: passed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
