"""The wheel, installed in a fresh environment and run outside the checkout, with no compiler and no privileges.

The environment reaches torch and pyarrow through a .pth file, so they are in another site-packages, as in a notebook.
"""

import json
import os
import re
import signal
import ssl
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import tiny
from byte_model import write_byte_model
from jobs import wait_until

ROOT = Path(__file__).parents[2].resolve()
SITE = Path(sysconfig.get_path("platlib"))
MANYLINUX = {
    "ld",
    *(f"lib{name}" for name in ("c", "m", "dl", "rt", "pthread", "resolv", "util", "stdc++", "gcc_s", "z")),
}
QUICKSTART = ["--config", "quickstart", "--device", "cpu", "--set", "trainer.max_updates=3", "--json"]


def works(*command):
    return subprocess.run(["sh", "-c", '"$@"', "sh", *command], capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def wheel(programs, tmp_path_factory):
    if f"{SITE}/torch/" not in subprocess.check_output(["ldd", programs / "finetune"], text=True):
        pytest.skip("the build does not use the pinned torch")
    command = [ROOT / "scripts/pack-wheel", "--no-build", "--output", tmp_path_factory.mktemp("wheel")]
    return Path(subprocess.check_output(command, text=True).strip())


@pytest.fixture(scope="module")
def package(wheel, tmp_path_factory):
    """The installed package. With no index, pip succeeds only if the pinned torch and pyarrow meet its requirements."""
    venv = tmp_path_factory.mktemp("a venv")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    [site] = venv.glob("lib/python*/site-packages")
    (site / "torch.pth").write_text(str(SITE))
    install = [venv / "bin/python", "-m", "pip", "--isolated", "install", "--quiet", "--no-index", wheel]
    subprocess.run(install, env={"PATH": str(venv / "bin")}, check=True)
    subprocess.run(["chmod", "-R", "a-w", venv], check=True)
    yield site / "finetune"
    subprocess.run(["chmod", "-R", "u+w", venv], check=True)


@pytest.fixture(scope="module")
def needs(package):
    return json.loads((package / "needs.json").read_text())


@pytest.fixture
def run(package, tmp_path):
    """A folder with the model's name takes precedence over the hub, so a tiny model stands in for the quickstart's."""
    model = write_byte_model(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct") / "config.json"
    model.write_text(json.dumps(json.loads(model.read_text()) | {"max_position_embeddings": 512}))
    ordinary_user = ["/usr/bin/unshare", "--map-user=1000", "--map-group=1000"]
    user = ordinary_user if os.getuid() == 0 and works(*ordinary_user, "true") else []

    def run(*arguments, code=0, prefix=(), **variables):
        variables |= {"PATH": package.parents[3] / "bin", "HOME": tmp_path, "OMP_NUM_THREADS": "1"}
        command = [*prefix, *user, "finetune", *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert result.returncode == code, result.stderr
        return result

    return run


def test_it_is_a_small_manylinux_wheel_that_needs_the_pinned_torch_and_pyarrow(wheel, needs):
    assert re.fullmatch(r"finetune-[\d.]+-py3-none-manylinux_2_\d+_\w+\.whl", wheel.name)
    assert wheel.stat().st_size < 100 * 2**20
    with zipfile.ZipFile(wheel) as files:
        [metadata] = (files.read(name).decode() for name in files.namelist() if name.endswith(".dist-info/METADATA"))
    pins = (ROOT / "scripts/install/pins.txt").read_text().splitlines()
    assert sorted(re.findall(r"Requires-Dist: (.*)", metadata)) == [p for p in pins if re.match("(torch|pyarrow)=", p)]


def test_the_quickstart_trains_in_one_process_and_in_two(run, tmp_path):
    runs = []
    for nproc in "12":
        result = run(*QUICKSTART, "--nproc", nproc, "--run_directory", nproc, "--set", "trainer.precision=float32")
        assert json.loads(result.stdout)["updates"] == 3
        runs.append(tiny.Run(tmp_path / nproc, result.stderr))
    tiny.assert_same_training(*runs)


def test_only_the_c_and_cpp_libraries_and_zlib_come_from_the_machine(run, package):
    program = package / "bin/finetune"
    [search_path] = re.findall(r"\(RPATH\).*\[(.*)\]", subprocess.check_output(["readelf", "-d", program], text=True))
    assert all(folder.startswith("$ORIGIN/") for folder in search_path.split(":"))
    log = run("--version", LD_DEBUG="libs").stderr
    log = log[log.index("find library=libgomp") :]  # what came before is Python's
    loaded = [Path(path).resolve() for path in re.findall(r"calling init: (.*)", log)]
    from_wheels = {path for path in loaded if {package.parent, SITE.resolve()} & set(path.parents)}
    assert any(path.name.startswith("libcurl-") for path in from_wheels)
    others = {re.match(r"[a-z_+]+", path.name)[0] for path in set(loaded) - from_wheels}
    assert others <= MANYLINUX


def test_every_bundled_library_has_its_licence(package):
    [sbom] = package.parent.glob("finetune-*.dist-info/sboms/auditwheel.cdx.json")
    owners = {part["name"] for part in json.loads(sbom.read_text())["components"]} - {"finetune"}
    notices = package / "share/doc/finetune/notices"
    assert {"libonig5", "libexif12"} <= owners <= {path.parent.name for path in notices.glob("*/copyright")}
    assert (notices / "xgrammar/LICENSE").exists()


def test_a_file_wins_over_the_example_of_its_name(run, package, tmp_path):
    (tmp_path / "lora").write_text((package / "share/finetune/configs/quickstart.yaml").read_text())
    assert "SmolLM2" in run("validate", "--config", "lora").stdout
    assert "SmolLM2" not in run("validate", "--config", "qlora").stdout


@pytest.mark.parametrize("users_path", [False, True])
def test_a_reward_command_gets_the_users_environment(run, needs, tmp_path, users_path):
    """And the machine's own copies of the libraries, here broken, are not loaded."""
    (tmp_path / "cuda").mkdir()
    for library in needs["libraries"]:
        (tmp_path / "cuda" / Path(library).name).write_text("not a library")
    variables = {"LD_LIBRARY_PATH": f"{tmp_path}/cuda"} if users_path else {}
    reward = "export -p >variables; while read -r line; do echo 1; done"
    grpo = ["--set", "trainer.type=grpo", "--set", "generation={max_new_tokens: 2}", "--reward_command", reward]
    run(*QUICKSTART, *grpo, **variables)
    seen = dict(re.findall(r"export (\w+)=['\"](.*)['\"]", (tmp_path / "variables").read_text()))
    assert {name: value for name, value in seen.items() if re.search("LIBRARY_PATH|^LC_", name)} == variables


def test_the_program_replaces_the_launcher_and_does_not_inherit_pythons_signals(package):
    command = [package.parents[3] / "bin/finetune", "validate", "--config", "/dev/stdin"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        wait_until(lambda: Path(f"/proc/{process.pid}/exe").samefile(package / "bin/finetune"))
        status = Path(f"/proc/{process.pid}/status").read_text()
    assert not int(re.search(r"SigIgn:\s*(\w+)", status)[1], 16) >> (signal.SIGXFSZ - 1) & 1


@pytest.mark.parametrize(
    ("release", "cuda", "found"),
    [
        ("2.9.1+cu128", "12.8", "torch 2.9.1 for CUDA 12.8"),
        ("{torch}+cu126", "12.6", "torch {torch} for CUDA 12.6"),
        ("{torch}+cpu", None, "torch {torch} without CUDA"),
        (None, None, "no torch"),
    ],
)
def test_another_torch_is_refused(run, needs, tmp_path, release, cuda, found):
    (tmp_path / "site/torch").mkdir(parents=True)
    (tmp_path / "site/torch/__init__.py").write_text("raise SystemExit('imported')")
    if release:
        (tmp_path / "site/torch/version.py").write_text(f"__version__, cuda = {release.format(**needs), cuda}")
    said = run("--version", code=4, PYTHONPATH=tmp_path / "site").stderr
    assert f"has {found.format(**needs)}." in said and said.endswith(f"--force-reinstall torch=={needs['torch']}\n")


@pytest.mark.parametrize(("absent", "wheel_name"), [("nvidia", "torch"), ("pyarrow", "pyarrow")])
def test_a_missing_library_is_named(package, needs, tmp_path, absent, wheel_name):
    for folder in (package, *(SITE / name for name in {"torch", "nvidia", "pyarrow"} - {absent})):
        (tmp_path / folder.name).symlink_to(folder)
    result = subprocess.run([sys.executable, "-S", "-m", "finetune"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 4 and f"has no {absent}/" in result.stderr
    assert result.stderr.endswith(f"{wheel_name}=={needs[wheel_name]}\n")


def test_certificates_are_found_where_suse_keeps_them(run, hub, tmp_path):
    namespace = ["/usr/bin/unshare", "--map-root-user", "--mount"]
    if not works(*namespace, "true"):
        pytest.skip("this machine has no mount namespaces, in which /etc/ssl is replaced")
    (tmp_path / "ssl").mkdir()
    key, certificate = tmp_path / "key.pem", tmp_path / "ssl/ca-bundle.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    prefix = [*namespace, "/bin/sh", "-c", '/bin/mount --bind ssl /etc/ssl && exec "$@"', "sh"]
    download = ["download", "--config", "quickstart", "--set", "base_model=org/absent"]
    endpoint = hub.serve("hub", tls=tls)
    assert "Cannot trust" in run(*download, code=4, HF_ENDPOINT=endpoint).stderr and not hub.requests
    run(*download, code=3, prefix=prefix, HF_ENDPOINT=endpoint)
    assert hub.requests
