"""The logic of set-up, on a pretended machine whose PATH holds only basic tools and stand-ins."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
REAL = "awk bash cat cmp cp dirname env flock grep ln mkdir nproc realpath rm sed sha256sum tee timeout touch tr true"
PRETENDED = "apt-cache apt-get ccache cmake ctest dpkg-query g++ id ninja openssl pkg-config python3 shellcheck sudo"
PROGRAM_RAN = 7


class Machine:
    def __init__(self, home):
        self.home, self.build = home, home / "my build"
        self.site = home / ".cache/finetune/venv/site"
        (home / "bin").mkdir()
        (home / "installed").touch()
        for name in REAL.split():
            (home / "bin" / name).symlink_to(shutil.which(name))
        self.add(*PRETENDED.split())
        self.variables = {"HOME": home, "PATH": home / "bin", "FINETUNE_BUILD": self.build, "CUDA_HOME": home / "cuda"}

    def add(self, *names):
        for name in names:
            shutil.copy(HERE / "stand_in.sh", self.home / "bin" / name)

    def start(self, script, *args, **variables):
        environment = {name: str(value) for name, value in (self.variables | variables).items()}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([HERE.parents[1] / "scripts" / script, *args], cwd=self.home, env=environment, **pipes)

    def run(self, script="finetune", *args, code=PROGRAM_RAN, **variables):
        """Returns standard error."""
        (self.home / "calls").write_text("")
        process = self.start(script, *args, **variables)
        self.output, errors = process.communicate("typed", timeout=120)
        assert process.returncode == code, errors
        return errors

    def calls(self, start):
        return [line for line in (self.home / "calls").read_text().splitlines() if line.startswith(start)]

    def changes(self):
        return self.calls(("apt-get", "python3 -m venv", "python -m pip", "cmake"))


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_first_run_installs_only_what_running_needs_and_a_second_nothing(machine):
    said = machine.run("finetune", "--set", "a=b c")
    assert machine.output.splitlines() == [str(machine.home), "--set", "a=b c", "typed"]
    assert "installing with apt: libcurl4-openssl-dev" in said
    assert "for the CPU only" in said
    assert "catch2" not in said
    assert [call.split()[-1] for call in machine.calls("python -m pip")] == ["pyarrow", "torch"]
    assert machine.calls("ninja")[0].endswith(" finetune")

    assert len(machine.run().splitlines()) == 1  # that it is for the CPU
    assert not machine.changes()


def test_without_root_the_packages_are_printed(machine):
    (machine.home / "bin/ninja").unlink()
    (machine.home / "installed").write_text("libfmt-dev\nlibcurl4-gnutls-dev\n")
    said = machine.run(code=4, FAKE_USER=1000)
    assert "sudo apt-get install ninja-build ca-certificates libcli11-dev libexif-dev libjpeg-dev" in said
    assert not machine.changes()
    machine.add("ninja")
    machine.run(FAKE_USER=1000, FAKE_MAY_BE_ROOT=1)
    assert len(machine.calls("sudo -n env")) == len(machine.calls("apt-get")) == 2


@pytest.mark.parametrize(("offered", "tidy"), [("clang-tidy-22", "clang-tidy-22"), ("", "clang-tidy")])
def test_the_pinned_linter_is_installed_where_there_is_one(machine, offered, tidy):
    machine.run("setup", "--tests", code=0, FAKE_OFFERED=offered)
    assert machine.calls("apt-get")[-1].endswith(f" catch2 clang-format {tidy}")
    machine.run("setup", "--tests", code=0, FAKE_OFFERED=offered)
    assert not machine.changes()


def test_several_at_once_do_each_step_once(machine):
    processes = [machine.start("finetune") for _ in range(4)]
    for process in processes:
        errors = process.communicate("", timeout=120)[1]
        assert process.returncode == PROGRAM_RAN, errors
    assert len(machine.changes()) == len(set(machine.changes())) == 6


@pytest.mark.parametrize(("fault", "step"), [("FAKE_PIP_FAILS", "python -m pip"), ("FAKE_BUILD_FAILS", "ninja")])
def test_a_failed_step_stops_the_run_and_is_tried_again(machine, fault, step):
    machine.run(code=4, **{fault: 1})
    [failed] = machine.calls(step)
    machine.run()
    assert failed in machine.calls(step)


@pytest.mark.parametrize(
    ("cuda", "driver", "compiler", "message"),
    [
        ("13.0", None, "bin/nvcc", ""),
        ("13.0", "550.54.15", "bin/nvcc", "driver is version 550.54.15, and CUDA 13 needs 580"),
        (None, "580.65.06", "cu13/bin/nvcc", "has a GPU and no CUDA toolkit"),
        ("12.4", "580.65.06", "cu13/bin/nvcc", "nvcc is too old"),
        (None, "NVIDIA-SMI has failed", None, "for the CPU only"),
    ],
)
def test_the_cuda_compiler(machine, cuda, driver, compiler, message):
    machine.add(*["nvcc"] * bool(cuda), *["nvidia-smi"] * bool(driver))
    said = machine.run(FAKE_CUDA=cuda, FAKE_DRIVER=driver)
    assert message in said
    assert ("needs 580" in said) == (driver == "550.54.15")
    from_wheels = compiler == "cu13/bin/nvcc"
    folder = machine.site / "nvidia" if from_wheels else machine.home
    assert (f"CUDA_COMPILER={folder / compiler} " if compiler else "FINETUNE_CUDA=OFF") in machine.calls("cmake")[0]
    assert (machine.site / "nvidia/cu13/lib64/libcudart.so").exists() == from_wheels


def test_an_older_driver_gets_cuda_12(machine):
    machine.add("nvcc", "nvidia-smi")
    older = {"FAKE_CUDA": "12.4", "FAKE_DRIVER": "550.54.15"}
    assert "for CUDA 12" in machine.run(**older)
    assert [call.split()[-1] for call in machine.calls("python -m pip")] == ["pyarrow", "torch==2.10.0"]
    assert "/cuda12/torch;" in machine.calls("cmake")[0]
    assert not machine.run(**older) and not machine.changes()


def test_other_choices_configure_afresh(machine):
    machine.add("nvcc")
    machine.run(FAKE_CUDA="13.0")
    machine.run(FAKE_CUDA="13.0", FINETUNE_CUDA_ARCHITECTURES="75,90")
    assert "-DCMAKE_CUDA_ARCHITECTURES=75;90 " in machine.calls("cmake")[0]


def test_a_given_libtorch_is_not_downloaded(machine):
    libtorch = machine.home / "libtorch"
    (libtorch / "lib").mkdir(parents=True)
    (libtorch / "lib/libtorch_cpu.so").touch()
    assert "has no CUDA" in machine.run(CMAKE_PREFIX_PATH=f"{machine.home}:{libtorch}/share/cmake")
    assert [call.split()[-1] for call in machine.calls("python -m pip")] == ["pyarrow"]
    assert f"-DCMAKE_PREFIX_PATH={libtorch};" in machine.calls("cmake")[0]


def test_a_wheel_is_built_for_every_card_even_with_no_toolkit(machine):
    machine.run("pack-wheel", "--output", "wheels", code=0)
    [configured] = machine.calls("cmake")
    assert "/cu13/bin/nvcc " in configured and "ARCHITECTURES" not in configured
    assert machine.calls("python /")[0].endswith(f"make_wheel.py {machine.build} wheels")


def test_a_wheel_is_not_built_on_a_libtorch_without_cuda(machine):
    (machine.home / "lib").mkdir()
    (machine.home / "lib/libtorch_cpu.so").touch()
    assert "Unset CMAKE_PREFIX_PATH" in machine.run("pack-wheel", code=4, CMAKE_PREFIX_PATH=machine.home)


def test_pip_is_told_which_packages_are_missing(machine):
    hook = [sys.executable, "-c", "import backend; backend.build_wheel('wheels')"]
    variables = machine.variables | {"FAKE_USER": "1000", "PYTHONPATH": HERE.parents[1] / "scripts/pack"}
    result = subprocess.run(hook, env=variables, capture_output=True, text=True)
    assert result.returncode == 4 and "sudo apt-get install libcurl4-openssl-dev" in result.stderr


def test_running_and_testing_share_their_flags(machine):
    machine.run()
    assert "-DFINETUNE_WERROR=ON -DFINETUNE_TESTS=OFF" in machine.calls("cmake")[0]
    machine.run("setup", "--tests", code=0)
    assert "-DFINETUNE_TESTS=ON" in machine.calls("cmake")[0]
    machine.run()
    assert not machine.changes()


def test_a_warning_fails_the_tests_but_not_a_run(machine):
    assert "without treating them as errors" in machine.run(FAKE_WARNING=1)
    assert "the build failed" in machine.run("test", code=4, FAKE_WARNING=1)


def test_a_failed_stage_fails_the_tests_after_the_rest_have_run(machine):
    machine.run("setup", "--tests", code=0)
    (machine.build / "compile_commands.json").touch()
    shutil.copy(HERE / "stand_in.sh", machine.site.parent / "bin/ruff")
    assert "all passed" in machine.run("../.ci/run", code=0)
    assert "failed: ctest" in machine.run("test", code=1, FAKE_CTEST_FAILS=1)
    assert machine.calls("python -m pytest")
    assert machine.calls(f"python {HERE.parents[1].resolve()}/scripts/linting/lint.py")


def test_a_first_command_builds_for_the_cards_present_and_set_up_for_all(machine):
    def built_for(*args, cards="", **options):
        machine.run(*args, FAKE_CUDA="13.0", FAKE_DRIVER="580.65.06", FAKE_CARDS=cards, **options)
        return [call.partition("ARCHITECTURES=")[2].split(" ")[0] or "all" for call in machine.calls("cmake")]

    machine.add("nvcc", "nvidia-smi")
    assert built_for(cards=r"9.0\n9.0") == ["90"]
    assert built_for(cards="8.6") == ["90;86"]
    assert built_for(cards="9.0") == built_for() == []
    assert built_for("setup", code=0) == ["all"]
    assert built_for(cards="7.5") == []
