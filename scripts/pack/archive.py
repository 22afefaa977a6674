"""archive.py BUILD OUTPUT: writes the archive of scripts/pack-gpu, a checkout cut down to what a GPU's tests need.

build/bin             the programs
build/lib/finetune    the libraries that they need besides a torch wheel's. Only their own search path has it
build/python          bitsandbytes and Liger
build/notices         the licences of the libraries
build/packed.json     the torch that they were built with
"""

import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from link_torch import identify

ROOT = Path(__file__).resolve().parents[2]
MOST_MIB = 55
PROGRAMS = ["finetune", "dist_worker"]
SOURCES = ["scripts", "tests", "configs", ".pytest.ini", "docs/gpu-run.md"]
NOT_NEEDED = shutil.ignore_patterns("__pycache__", "*.cpp", "*.h", "CMakeLists.txt", "cmake")
HEADER_PACKAGES = ["libcli11-dev", "nlohmann-json3-dev"]  # compiled into the programs
# Not bundled: the machine's loader must match its glibc, and its driver may need a later C++ library than ours.
THE_MACHINES = re.compile(r"lib(c|m|dl|rt|pthread|resolv|util|stdc\+\+|gcc_s)\.so")


def fail(message: str) -> NoReturn:
    print(f"pack-gpu: {message}", file=sys.stderr)
    sys.exit(4)


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=NOT_NEEDED)
    else:
        shutil.copy(source, target)


def libraries_of(programs: list[Path]) -> dict[str, Path]:
    """The libraries that the programs need, directly or not, by the names that they are loaded under."""
    listing = subprocess.check_output(["ldd", *programs], text=True)
    if missing := re.findall(r"(\S+) => not found", listing):
        fail(f"the build cannot find {missing[0]}. Run scripts/setup --tests.")
    return {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (/.*) \(0x", listing)}


def copy_system_notices(libraries: list[Path], folder: Path) -> None:
    if not shutil.which("dpkg-query"):
        print("pack-gpu: this system has no dpkg, so the archive lacks its libraries' licences", file=sys.stderr)
        return
    # By name, since dpkg knows some by a path in /lib, which is a link to /usr/lib.
    query = ["dpkg-query", "--search", *(f"*/{library.name}" for library in libraries)]
    owners = re.findall(r"^([^:\s]+):", subprocess.run(query, stdout=subprocess.PIPE, text=True).stdout, re.M)
    notices = {package: Path("/usr/share/doc", package, "copyright") for package in [*owners, *HEADER_PACKAGES]}
    for package, notice in notices.items():
        if notice.exists():
            copy(notice, folder / package / "copyright")
    copy(Path("/usr/share/common-licenses"), folder / "common-licenses")  # the packages' notices refer to these


def copy_wheel(name: str, wanted: str, folder: Path) -> None:
    """The files that match, and the wheel's metadata, which has its licences and tells others of its version."""
    try:
        files = metadata.files(name) or []
    except metadata.PackageNotFoundError:
        fail(f"{name} is not installed. Run scripts/setup --tests.")
    for file in files:
        if re.search(rf"\.dist-info/|{wanted}", str(file)):
            copy(Path(file.locate()), folder / file)


def fill(folder: Path, build: Path) -> None:
    programs = [build / "bin" / name for name in PROGRAMS]
    libraries = libraries_of(programs)
    if "libtorch_cuda.so" not in libraries:
        fail(f"{build} is for the CPU. Leave out --no-build.")
    torch = libraries["libtorch_cuda.so"].parents[1]
    if not (torch / "version.py").exists():
        fail(f"the build's LibTorch, in {torch}, is not a wheel's. Unset CMAKE_PREFIX_PATH.")
    built_with = identify(torch)

    for source in SOURCES:
        copy(ROOT / source, folder / source)
    packed = folder / "build"
    for program in programs:
        copy(program, packed / "bin" / program.name)
        subprocess.run(["strip", packed / "bin" / program.name], check=True)
    (packed / "packed.json").write_text(json.dumps(built_with))

    wheels = {torch, torch.with_name("nvidia")}
    bundled = {name: path for name, path in libraries.items() if wheels.isdisjoint(path.parents)}
    bundled = {name: path for name, path in bundled.items() if not THE_MACHINES.match(name)}
    for name, path in bundled.items():
        copy(path, packed / "lib/finetune" / name)
    copy_system_notices([path for path in bundled.values() if path.parent.name != "pyarrow"], packed / "notices")
    for notice in [*build.glob("xgrammar/*/LICENSE"), *build.glob("xgrammar/*/NOTICE")]:
        copy(notice, packed / "notices/xgrammar" / notice.name)
    copy_wheel("pyarrow", r"^pyarrow/(LICENSE|NOTICE)", packed / "notices")

    cuda = built_with["cuda"].replace(".", "")
    copy_wheel("bitsandbytes", rf"\.py$|_(cpu|cuda{cuda})\.so$", packed / "python")
    copy_wheel("liger-kernel", r"^(?!.*/_ascend/).*\.py$", packed / "python")


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main(build: Path, output: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, archive = Path(name) / "finetune-gpu", Path(name) / "archive"
        fill(folder, build)
        with tarfile.open(archive, "w:gz", compresslevel=6) as tar:  # a bare machine has gzip, and may have no xz
            tar.add(folder, folder.name, filter=without_owner)
        mib = archive.stat().st_size / 2**20
        if mib > MOST_MIB:
            fail(f"the archive would take {mib:.1f} MiB, of {MOST_MIB} at most. Move large files out of {SOURCES}.")
        try:
            copy(archive, output)
        except OSError as error:
            fail(f"cannot write {output}: {error.strerror}. Name another file with --output.")
    print(f"{output}: {mib:.1f} MiB. On the machine with the card, run:")
    print(f"  tar -xzf {output.name} && {folder.name}/scripts/test-gpu --packed --output results")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
