"""link_torch.py BUILD: lets the packed programs load LibTorch and CUDA's libraries from this Python's torch wheel.

It puts links to them on the programs' own search path. LD_LIBRARY_PATH would reach every other program too.
"""

import json
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path


def identify(torch: Path) -> dict[str, str]:
    """Finds the wheel without importing torch, which takes seconds."""
    names = runpy.run_path(str(torch / "version.py"))
    return {"torch": names["__version__"].partition("+")[0], "cuda": names["cuda"]}


def describe(wheel: dict[str, str]) -> str:
    return f"torch {wheel['torch']} for " + (f"CUDA {wheel['cuda']}" if wheel["cuda"] else "the CPU")


def folders_of(package: str) -> list[Path]:
    spec = find_spec(package)
    return [Path(folder).resolve() for folder in (spec and spec.submodule_search_locations) or []]


def main(build: Path) -> None:
    needed = json.loads((build / "packed.json").read_text())
    torch = next((folder for folder in folders_of("torch") if (folder / "version.py").exists()), None)
    if not torch or identify(torch) != needed:
        found = describe(identify(torch)) if torch else "no torch"
        sys.exit(
            f"the archive needs {describe(needed)}, and {sys.executable} has {found}. "
            "Set PYTHON to an interpreter that has that one."
        )
    folder = build / "lib/finetune"
    for link in filter(Path.is_symlink, list(folder.iterdir())):  # links made on another machine
        link.unlink()
    libraries = list(torch.glob("lib/*.so*"))
    libraries += [library for nvidia in folders_of("nvidia") for library in sorted(nvidia.glob("*/lib/*.so*"))]
    for library in libraries:
        if not (folder / library.name).exists():
            (folder / library.name).symlink_to(library)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
