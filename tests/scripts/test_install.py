"""The installed program, its package and its completions. The large `libraries` component is left out, for time."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import tiny

ROOT = Path(__file__).parents[2].resolve()


@pytest.fixture(scope="module")
def prefix(programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    subprocess.run(["cmake", "--install", programs.parent, "--component", "program", "--prefix", folder], check=True)
    return folder


def shell(prefix, script, **options):
    variables = os.environ | {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "FINETUNE_CACHE": str(prefix / "cache")}
    return subprocess.run(
        ["bash", "-ec", script], env=variables, text=True, stdout=subprocess.PIPE, check=True, **options
    ).stdout


def test_the_package_trains_from_another_folder(programs, tiny_config, tmp_path):
    only_the_program = f"CPACK_INSTALL_CMAKE_PROJECTS={programs.parent};finetune;program;/"
    config = programs.parent / "CPackConfig.cmake"
    subprocess.run(["cpack", "--config", config, "-G", "TGZ", "-B", tmp_path, "-D", only_the_program], check=True)
    [package] = tmp_path.glob("*.tar.gz")
    subprocess.run(["tar", "-xf", package, "--strip-components=1", "-C", tmp_path], check=True)
    tiny.write_config(tmp_path / "config.yaml", tiny_config)
    assert json.loads(shell(tmp_path, "finetune --config config.yaml --json", cwd=tmp_path))["updates"] == 8
    assert str(ROOT) not in shell(tmp_path, "ldd $(command -v finetune)")


def test_bundled_libraries_come_with_their_notices(programs, tmp_path):
    subprocess.run(["cmake", "--install", programs.parent, "--component", "notices", "--prefix", tmp_path], check=True)
    notices = tmp_path / "share/doc/finetune/notices"
    for pattern in ("torch-*/**/LICENSE", "torch-*/**/NOTICE", "pyarrow-*/**/NOTICE*", "nvidia_cublas*/**/License*"):
        assert any(notices.glob(pattern)), pattern


def test_no_library_comes_from_the_working_directory(finetune, tmp_path):
    (tmp_path / "libstdc++.so.6").write_text("not a library")
    assert finetune("--version", cwd=tmp_path).stdout.startswith("finetune ")


def test_cublas_and_cublaslt_are_found_by_one_search_path(programs):
    needed = subprocess.check_output(["readelf", "--dynamic", programs / "finetune"], text=True)
    if "libtorch_cuda" not in needed:
        pytest.skip("the build is for the CPU")
    assert "[libcublas.so" in needed
    assert "[libcublasLt.so" in needed


def test_the_example_configs_are_installed_and_valid(prefix):
    for name in ("quickstart", "qlora", "lora"):
        resolved = json.loads(
            shell(prefix, f"finetune validate --json --config {prefix}/share/finetune/configs/{name}.yaml")
        )
        assert name != "quickstart" or Path(resolved["dataset"]).read_text() == shell(
            prefix, f"python3 {ROOT}/scripts/make_quickstart_data.py"
        )


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("e", "evaluate export"),
        ("export --fo", "--format"),
        ("--max_t", "--max_time"),
        ("export --format g", "gguf gguf-adapter"),
    ],
)
def test_bash_completion(prefix, typed, expected):
    script = f"source {prefix}/share/bash-completion/completions/finetune; COMP_WORDS=(finetune {typed}); "
    script += f"COMP_CWORD={len(typed.split())}; _finetune; echo ${{COMPREPLY[*]}}"
    assert shell(prefix, script).strip() == expected
