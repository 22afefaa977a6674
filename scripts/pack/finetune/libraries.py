"""Finds the libraries that the program takes from other wheels. Nothing is imported from them, which takes seconds."""

import runpy
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TypedDict


class Needs(TypedDict):
    """What the program was built with, as needs.json holds it."""

    torch: str
    cuda: str | None
    pyarrow: str
    libraries: list[str]  # as in torch/lib/libc10.so


class UnmetNeedError(Exception):
    def __init__(self, needed: str, found: str, requirement: str) -> None:
        # Unless forced, pip takes a build for the CPU or for another CUDA as meeting the requirement.
        command = f"{shlex.quote(sys.executable)} -m pip install --force-reinstall {requirement}"
        super().__init__(f"finetune needs {needed}, and {sys.executable} has {found}. To install it, run:\n  {command}")


def identify(torch: Path) -> tuple[str, str | None]:
    """The release, and its CUDA version."""
    names = runpy.run_path(str(torch / "version.py"))
    return names["__version__"].partition("+")[0], names.get("cuda")


def describe(release: str, cuda: str | None) -> str:
    return f"torch {release} " + (f"for CUDA {cuda}" if cuda else "without CUDA")


def find_torch() -> Path | None:
    spec = find_spec("torch")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    return folder if folder and (folder / "version.py").exists() else None


def find_folders(needs: Needs) -> list[Path]:
    """The folders of the needed libraries, each of which may be in another site-packages."""
    wanted = needs["torch"], needs["cuda"]
    for_torch = describe(*wanted), f"torch=={needs['torch']}"
    for_pyarrow = f"pyarrow {needs['pyarrow']}", f"pyarrow=={needs['pyarrow']}"
    torch = find_torch()
    found = identify(torch) if torch else None
    if not torch or found != wanted:
        raise UnmetNeedError(for_torch[0], describe(*found) if found else "no torch", for_torch[1])

    folders = []
    for library in needs["libraries"]:
        places = (Path(site, library) for site in [str(torch.parent), *sys.path])
        if not (path := next(filter(Path.exists, places), None)):
            needed, requirement = for_pyarrow if library.startswith("pyarrow/") else for_torch
            raise UnmetNeedError(needed, f"no {library}", requirement)
        folders.append(path.parent.absolute())
    return list(dict.fromkeys(folders))
