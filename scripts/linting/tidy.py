"""Runs clang-tidy over a build's compile commands, and remembers what passed."""

import hashlib
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from includes import reachable

GCC_ONLY = ("-Werror", "-fopenmp")


@dataclass
class Unit:
    source: Path
    flags: list[str]
    files: list[Path]  # the source, and the project's files that it includes

    def covers(self, chosen: set[Path]) -> bool:
        """A folder's sources are one unit. A header is checked with the units of its own folder."""
        folders = {file.parent for file in self.files if file.suffix != ".h"}
        return any(file in chosen and file.parent in folders for file in self.files)


def flags_for_clang(command: str) -> list[str]:
    flags = []
    words = iter(shlex.split(command)[1:])
    for word in words:
        if word in ("-o", "-c"):
            next(words)
        elif word not in GCC_ONLY:
            flags.append(word)
    return flags


def read_units(build: Path) -> list[Unit]:
    units: dict[Path, Unit] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        if source.suffix == ".cu" or source in units or not source.exists():
            continue
        flags = flags_for_clang(entry["command"])
        search = [Path(flag[2:]) for flag in flags if flag.startswith("-I")]
        units[source] = Unit(source, flags, reachable(source, search))
    return list(units.values())


class Tidy:
    def __init__(self, program: str, root: Path, build: Path, cache: Path) -> None:
        self.root, self.build = root, build
        self.passes = cache / "lint"
        self.passes.mkdir(parents=True, exist_ok=True)
        config = root / ".clang-tidy"
        self.command = [program, "--quiet", f"--config-file={config}", "--extra-arg=-w"]
        version = subprocess.run([program, "--version"], capture_output=True, text=True, check=True).stdout
        self.setting = [*self.command, version, config.read_text()]

    def marker(self, unit: Unit) -> Path:
        """A file that exists if the same input has passed before, in any checkout."""
        text = "\0".join([*self.setting, *unit.flags, *(f"{file}\0{file.read_bytes()!r}" for file in unit.files)])
        portable = text.replace(str(self.build), "BUILD").replace(str(self.root), "ROOT")
        return self.passes / hashlib.sha256(portable.encode()).hexdigest()

    def check(self, unit: Unit, marker: Path) -> bool:
        result = subprocess.run([*self.command, unit.source, "--", *unit.flags], capture_output=True, text=True)
        if result.returncode != 0:
            sys.stdout.write(result.stdout or f"{unit.source}: {result.stderr}")
            sys.stdout.flush()
        elif marker == self.marker(unit):  # not edited meanwhile
            marker.touch()
        return result.returncode == 0

    def run(self, chosen: set[Path], jobs: int) -> bool:
        units = [unit for unit in read_units(self.build) if unit.covers(chosen)]
        seen = {file for unit in units for file in unit.files}
        for file in sorted(file for file in chosen - seen if file.suffix in (".cpp", ".cu")):
            print(f"clang-tidy: skipping {file.relative_to(self.root)}, which this build does not compile as C++")
        stale = [(unit, marker) for unit in units if not (marker := self.marker(unit)).exists()]
        print(f"clang-tidy: {len(stale)} to check, {len(units) - len(stale)} passed before", flush=True)
        with ThreadPoolExecutor(jobs) as pool:
            results = list(pool.map(lambda job: self.check(*job), stale))
        return all(results)
