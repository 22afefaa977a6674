"""archive.py BUILD OUTPUT: writes the archive of scripts/pack-gpu, a checkout cut down to what a GPU's tests need.

build/finetune*    the wheel, unpacked, with the NCCL test's worker and with Arrow
build/bin          a link to its programs
build/python       bitsandbytes and Liger
"""

import re
import shutil
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

from bundle import copy, deliver, fail, libraries_of, make_wheel, needs_of

ROOT = Path(__file__).resolve().parents[2]
MOST_MIB = 55
FOLDERS = ["scripts", "tests", "configs"]
FILES = [".pytest.ini", "docs/gpu-run.md"]
NOT_NEEDED = shutil.ignore_patterns("__pycache__", "*.cpp", "*.h", "CMakeLists.txt", "cmake")


def copy_wheel(name: str, wanted: str, folder: Path) -> None:
    """The files that match, and the wheel's metadata, which has its licences and tells others of its version."""
    try:
        files = metadata.files(name) or []
    except metadata.PackageNotFoundError:
        fail(f"{name} is not installed. Run scripts/setup --tests.")
    for file in files:
        if re.search(rf"\.dist-info/|{wanted}", str(file)):
            copy(Path(file.locate()), folder / file)


def fill(folder: Path, build: Path, scratch: Path) -> None:
    libraries = libraries_of(build / "bin/finetune")
    if "libtorch_cuda.so" not in libraries:
        fail(f"{build} is for the CPU. Leave out --no-build.")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=NOT_NEEDED)
    for name in FILES:
        copy(ROOT / name, folder / name)

    packed = folder / "build"
    shutil.unpack_archive(make_wheel(build, scratch, build / "bin/dist_worker", compression=0), packed, "zip")
    (packed / "bin").symlink_to("finetune/bin")
    for program in (packed / "bin").iterdir():
        program.chmod(0o755)

    own_libraries = packed / "finetune/lib/finetune"
    own_libraries.mkdir(parents=True)
    for name, path in libraries.items():
        if path.parent.name == "pyarrow":
            copy(path, own_libraries / name)
    copy_wheel("pyarrow", r"^pyarrow/(LICENSE|NOTICE)", packed / "finetune/share/doc/finetune/notices")

    cuda = str(needs_of(libraries)["cuda"]).replace(".", "")
    copy_wheel("bitsandbytes", rf"\.py$|_(cpu|cuda{cuda})\.so$", packed / "python")
    copy_wheel("liger-kernel", r"^(?!.*/_ascend/).*\.py$", packed / "python")


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main(build: Path, output: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        folder, archive = scratch / "finetune-gpu", scratch / "archive"
        fill(folder, build, scratch)
        with tarfile.open(archive, "w:gz", compresslevel=6) as tar:  # a bare machine has gzip, and may have no xz
            tar.add(folder, folder.name, filter=without_owner)
        mib = deliver(archive, output, MOST_MIB)
    print(f"{output}: {mib:.1f} MiB. On the machine with the card, run:")
    print(f"  tar -xzf {output.name} && {folder.name}/scripts/test-gpu --packed --output results")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
