"""The archive of scripts/pack-gpu, unpacked in an empty folder and run with the checkout and the build hidden."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from simulator import library_beside

ROOT = Path(__file__).parents[2]
GLIBC = ("c", "m", "dl", "rt", "pthread", "resolv", "util")
# What a machine with a card has besides. The sanitizer's stand-in only starts the program that follows its options.
TOOLS = {
    "nvidia-smi": 'case "$*" in *compute_cap*) echo 9.0 ;; *compute_mode*) echo Default ;; *) echo H100 ;; esac',
    "compute-sanitizer": 'while [ "${1#--}" != "$1" ]; do shift 2; done; exec "$@"',
}


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture(scope="module")
def archive(program, tmp_path_factory):
    path = tmp_path_factory.mktemp("pack") / "finetune-gpu.tar.gz"
    subprocess.run([ROOT / "scripts/pack-gpu", "--no-build", "--output", path], check=True)
    return path


@pytest.fixture
def unpacked(archive, tmp_path):
    subprocess.run(["tar", "-xzf", archive, "-C", tmp_path], check=True)
    return tmp_path / "finetune-gpu"


@pytest.fixture
def elsewhere(program, tmp_path):
    """Runs a command as on the other machine: empty folders are mounted over the checkout and the build."""
    if subprocess.run(["sh", "-c", "unshare --map-root-user --mount true"]).returncode != 0:
        pytest.skip("this machine has no mount namespaces, in which the build tree is hidden")
    (tmp_path / "tools").mkdir()
    for name, text in TOOLS.items():
        write_script(tmp_path / "tools" / name, text)
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("FINETUNE_", "PYTEST_"))}
    variables |= {"PATH": f"{tmp_path}/tools:{os.environ['PATH']}", "PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    variables |= {"FINETUNE_CACHE": str(tmp_path / "cache")}
    hide = 'mount -t tmpfs none "$0" && mount -t tmpfs none "$1" && shift && exec "$@"'

    def run(*command, code=0, **changes):
        prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", hide, program.parents[1], ROOT]
        options = {"env": variables | changes, "cwd": tmp_path, "capture_output": True, "text": True}
        result = subprocess.run([*prefix, *command], **options)
        assert result.returncode == code, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture
def with_card(unpacked, program, card, tmp_path):
    """Only the packed programs get the simulator, which would make every shell load LibTorch."""
    driver = tmp_path / "driver"
    driver.mkdir()
    shutil.copy(library_beside(program), driver)
    (driver / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    variables = card().variables() | {"LD_PRELOAD": driver / "libcuda.so.1", "LD_LIBRARY_PATH": driver}
    settings = shlex.join(f"{name}={value}" for name, value in variables.items())
    for packed in list((unpacked / "build/bin").iterdir()):
        packed.rename(packed.with_suffix(".real"))
        write_script(packed, f'exec env {settings} "$0.real" "$@"')
    return unpacked


def test_the_packed_run_writes_its_results(with_card, elsewhere, tmp_path):
    """The peers' kernels are not simulated, and `doctor` runs once, under the sanitizer's stand-in."""
    decoding = with_card / "scripts/bench/decoding.py"  # whose 256 steps of 64 rows take the simulator minutes
    decoding.write_text(decoding.read_text().replace("\nSTEPS = 256", "\nSTEPS = 24"))
    stages = ["machine", "speed", "decoding", "profile", "losses", "nccl", "memcheck"]
    command = [with_card / "scripts/test-gpu", "--packed", "--tiny", "--output", "results", *stages]
    elsewhere(*command, FINETUNE_GPU_SECONDS="3000")
    results = tmp_path / "results"
    report = (results / "gpu-report.txt").read_text()
    assert report.endswith("all passed\n") and " skipped" not in report
    *trained, decoded = map(json.loads, (results / "gpu-figures.jsonl").read_text().splitlines())
    assert [line["workload"] for line in trained] == ["dense", "dense-dropout", "dense-fp8"]
    assert all(9 < line["loss"] < 12 for line in trained)  # chance, among 32,000 tokens
    assert decoded["ms_per_token_1"] > 0 and decoded["ms_per_token_64"] > 0
    assert (results / "gpu-kernels.txt").read_text().count("us a call") == 4


def test_only_torch_zlib_and_the_c_and_cpp_libraries_come_from_the_machine(unpacked, elsewhere):
    elsewhere(unpacked / "scripts/test-gpu", "--packed", "machine")
    listing = elsewhere("ldd", *(unpacked / "build/bin").resolve().iterdir())
    paths = [line.split()[2] for line in listing.splitlines() if "=>" in line]
    outside = {Path(path).name.partition(".")[0] for path in paths if not path.startswith(str(unpacked))}
    assert "libarrow" in listing and "not found" not in listing
    assert outside - {"libstdc++", "libgcc_s", "libz"} <= {f"lib{name}" for name in GLIBC}


def test_the_trimmed_peers_load(unpacked, elsewhere):
    code = """
import bitsandbytes, liger_kernel.transformers as liger, torch
weight = torch.randn(64, 64)
error = bitsandbytes.functional.dequantize_4bit(*bitsandbytes.functional.quantize_4bit(weight)) - weight
assert error.norm() < 0.2 * weight.norm() and liger.apply_liger_kernel_to_llama
print(bitsandbytes.__file__, liger.__file__)
"""
    output = elsewhere(sys.executable, "-c", code, PYTHONPATH=str(unpacked / "build/python"))
    assert output.count(str(unpacked)) == 2
    assert list(unpacked.glob("build/python/bitsandbytes/libbitsandbytes_cuda130.so"))


def test_another_torch_is_refused(unpacked, elsewhere):
    needs = json.loads((unpacked / "build/finetune/needs.json").read_text())
    (unpacked / "build/finetune/needs.json").write_text(json.dumps(needs | {"torch": "2.9.0", "cuda": "12.8"}))
    output = elsewhere(unpacked / "scripts/test-gpu", "--packed", code=4)
    assert "needs torch 2.9.0 for CUDA 12.8" in output and "set PYTHON" in output
