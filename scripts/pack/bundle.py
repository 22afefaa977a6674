"""Bundles a build's programs with the libraries that no other wheel has, for scripts/pack-wheel and scripts/pack-gpu.

finetune/bin           the programs, stripped
finetune/share         the example configs, the manual, and the licences of the libraries
finetune/needs.json    what the programs take from torch's and pyarrow's wheels
finetune/*.py          the launcher
finetune.libs          the small libraries, which auditwheel copies from this system and renames
"""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from finetune.libraries import Needs, identify

HERE = Path(__file__).resolve().parent
IN_A_WHEEL = re.compile(r"/((?:torch/lib|nvidia/[^/]+/lib|pyarrow)/[^/]+)$")
# Manylinux leaves these to the machine, so their licences are not needed.
THE_MACHINES = re.compile(r"lib(c|m|dl|rt|pthread|resolv|util|stdc\+\+|gcc_s|z)\.so")


def fail(message: str) -> NoReturn:
    print(f"pack: {message}", file=sys.stderr)
    sys.exit(4)


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def libraries_of(*files: Path) -> dict[str, Path]:
    """The libraries that the files need, directly or not, by the names that they are loaded under."""
    listing = subprocess.check_output(["ldd", *files], text=True)
    if missing := re.findall(r"(\S+) => not found", listing):
        fail(f"the build cannot find {missing[0]}. Run scripts/setup.")
    return {name: Path(os.path.normpath(path)) for name, path in re.findall(r"(\S+) => (/.*) \(0x", listing)}


def needs_of(libraries: dict[str, Path]) -> Needs:
    torch = libraries["libtorch_cpu.so"].parents[1]
    if not (torch / "version.py").exists():
        fail(f"the build's LibTorch, in {torch}, is not a wheel's. Unset CMAKE_PREFIX_PATH.")
    # The second names the libraries that LibTorch opens only later, such as NVRTC.
    paths = [*libraries.values(), *libraries_of(torch / "lib/libtorch_global_deps.so").values()]
    names = sorted({found[1] for path in paths if (found := IN_A_WHEEL.search(str(path)))})
    release, cuda = identify(torch)
    return {"torch": release, "cuda": cuda, "pyarrow": metadata.version("pyarrow"), "libraries": names}


def copy_notices(libraries: list[Path], folder: Path) -> None:
    if not shutil.which("dpkg-query"):
        print("pack: this system has no dpkg, so the bundled libraries lack their licences", file=sys.stderr)
        return
    # By name, since dpkg knows some by a path in /lib, which is a link to /usr/lib.
    query = ["dpkg-query", "--search", *(f"*/{library.resolve().name}" for library in libraries)]
    for package in re.findall(r"^([^:\s]+):", subprocess.run(query, stdout=subprocess.PIPE, text=True).stdout, re.M):
        if (notice := Path("/usr/share/doc", package, "copyright")).exists():
            copy(notice, folder / package / "copyright")
    shutil.copytree("/usr/share/common-licenses", folder / "common-licenses")  # the packages' notices refer to these


def dynamic_metadata(settings: object, project: object) -> dict[str, list[str]]:
    """scikit-build-core's hook. The wheel depends on what was linked, which under an old driver is an older torch."""
    needs = json.loads(Path(os.environ["FINETUNE_STAGE"], "needs.json").read_text())
    return {"dependencies": [f"{name}=={needs[name]}" for name in ("torch", "pyarrow")]}


def run_tool(*arguments: str | Path, **variables: str) -> None:
    """Runs this Python, and shows the output only on failure."""
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for patchelf
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=HERE, env=os.environ | variables, capture_output=True, text=True)
    if result.returncode != 0:
        fail(f"the wheel could not be made:\n{result.stdout}{result.stderr}")


def make_wheel(build: Path, scratch: Path, *others: Path, compression: int = 6) -> Path:
    """Returns a manylinux wheel, in the folder `scratch`. The `others` are programs to put beside finetune."""
    libraries = libraries_of(build / "bin/finetune", *others)
    needs = needs_of(libraries)
    from_wheels = {Path(name).name for name in needs["libraries"]}
    bundled = [path for name, path in libraries.items() if name not in from_wheels and not THE_MACHINES.match(name)]

    stage, plain, repaired = scratch / "stage", scratch / "plain", scratch / "repaired"
    stage.mkdir()
    (stage / "needs.json").write_text(json.dumps(needs, indent=2))
    copy_notices(bundled, stage / "share/doc/finetune/notices")
    for program in others:
        copy(program, stage / "bin" / program.name)

    build_wheel = "import sys, scikit_build_core.build as backend; backend.build_wheel(sys.argv[1])"
    run_tool("-c", build_wheel, plain, FINETUNE_BUILD=str(build), FINETUNE_STAGE=str(stage))
    # auditwheel also drops this machine's folders from the programs' RPATH.
    options = ["--strip", f"-z{compression}", *(f"--exclude={name}" for name in from_wheels)]
    run_tool("-m", "auditwheel", "repair", *options, "--wheel-dir", repaired, *plain.iterdir())
    [wheel] = repaired.iterdir()
    return wheel


def deliver(file: Path, output: Path, most_mib: int) -> float:
    """Copies the file if it is small enough, and returns its size in MiB."""
    mib = file.stat().st_size / 2**20
    if mib > most_mib:
        fail(f"{output.name} would take {mib:.1f} MiB, of {most_mib} at most. Look for large files in the checkout.")
    try:
        copy(file, output)
    except OSError as error:
        fail(f"cannot write {output}: {error.strerror}. Name another place with --output.")
    return mib
