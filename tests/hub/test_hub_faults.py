"""Tokens, refusals, and networks that misbehave."""

import ssl
import subprocess
import threading
import time

import pytest
from fake_hub import Reply, refusal

TOKEN = "hf_madeUpForTests"


def setting(**values):
    return lambda reply: vars(reply).update(values)


def ranges(hub):
    return [request.headers["Range"] for request in hub.downloads()]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_gated_model_says_what_to_do(hub, fetch, model):
    hub.tokens["org/model"] = TOKEN
    assert "gated model. Ask for access at https://huggingface.co/org/model" in fetch.error(3, "model", "org/model")
    assert "set HF_TOKEN" in fetch.log
    assert "check that the token" in fetch.error(3, "model", "org/model", HF_TOKEN="hf_other")
    assert "gated" in fetch.error(3, "model", "org/model", HF_TOKEN=TOKEN, HF_HUB_DISABLE_IMPLICIT_TOKEN=1)


@pytest.mark.parametrize("source", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "file"])
def test_the_token_goes_to_the_hub_alone(hub, fetch, model, source):
    hub.tokens["org/model"] = TOKEN
    if source == "HF_TOKEN":
        hub.files_url = hub.serve("files")  # another port is another host too
    if source == "file":
        fetch.cache.mkdir(parents=True)
        (fetch.cache.parent / "token").write_text(TOKEN + "\n")
    assert fetch.files("model", "org/model", **{source: TOKEN}) == model
    assert [request.headers["Authorization"] for request in hub.downloads()] == [None]
    assert TOKEN not in fetch.log


@pytest.mark.parametrize(
    ("reply", "code", "message"),
    [
        (refusal(401, message="Invalid credentials in Authorization header"), 3, "rejects the token"),
        (refusal(401, message="in other words"), 3, "rejects the token (HTTP 401, in other words)"),
        (refusal(401, "GatedRepo"), 3, "is a gated model"),
        (refusal(401, "RepoNotFound"), 3, "no such model, or it is private"),
        (refusal(404, "RepoNotFound"), 3, "no such model, or it is private"),
        (refusal(403, message=f"{TOKEN} may not \x1b[2J"), 3, r"*** may not \x1b[2J"),
        (refusal(503, message=TOKEN), 4, "HTTP 503, ***"),
        (refusal(418), 4, "HTTP 418"),
        (Reply(200, body=b"a login page"), 4, "no valid commit, etag and size"),
        (Reply(302, {"Location": "config.json"}), 4, "redirects more than"),
        (Reply(302, {"Location": "file:///nothing"}), 4, "not a web address"),
    ],
)
def test_refusals(hub, fetch, model, reply, code, message):
    hub.fault("HEAD", "", reply)
    assert message in fetch.error(code, "model", "org/model", HF_TOKEN=TOKEN)
    assert TOKEN not in fetch.log


@pytest.mark.parametrize(
    "variables", [{"HF_TOKEN": f"{TOKEN}\nX-Other: 1"}, {"HF_ENDPOINT": "nonsense"}, {"HF_HUB_ETAG_TIMEOUT": "soon"}]
)
def test_bad_settings_are_named(hub, fetch, variables):
    assert next(iter(variables)) in fetch.error(2, "model", "org/model", **variables)
    assert TOKEN not in fetch.log
    assert not hub.requests


@pytest.mark.parametrize("header", ["ETag", "X-Repo-Commit"])
@pytest.mark.parametrize("value", ["../../../escaped", "..", ""])
def test_names_from_the_server_stay_in_the_cache(hub, fetch, model, tmp_path, header, value):
    hub.fault("HEAD", "config.json", lambda reply: reply.headers.update({header: value}))
    assert "no valid commit" in fetch.error(4, "model", "org/model")
    assert not list(tmp_path.iterdir())


def test_files_of_two_commits_are_never_mixed(hub, fetch, model):
    hub.fault("HEAD", "tokenizer.json", lambda reply: reply.headers.update({"X-Repo-Commit": "0" * 40}))
    assert "from commit 0000" in fetch.error(4, "model", "org/model")


def test_a_renamed_model_is_followed_with_its_token(hub, fetch, model):
    hub.tokens["org/model"] = TOKEN
    commit = hub.revisions["org/model", "main"]
    for method in ("HEAD", "GET"):
        for path in ["main/config.json", *(f"{commit}/{name}" for name in model)]:
            hub.fault(method, f"/old/resolve/{path}", Reply(307, {"Location": f"/org/model/resolve/{path}"}))
    hub.publish("org/old", {}, commit)
    assert fetch.files("model", "org/old", HF_TOKEN=TOKEN) == model


def test_passing_faults_are_retried(hub, fetch, model):
    hub.fault("HEAD", "config.json", refusal(429), times=2)
    hub.fault("GET", "config.json", refusal(502), times=2)
    hub.fault("GET", ".blob", refusal(403), times=1)  # a signed link that expired
    assert fetch.files("model", "org/model") == model


def test_no_connection_is_a_network_error(hub, fetch, model):
    hub.stop()
    assert "Check the network" in fetch.error(4, "model", "org/model")


def test_a_download_resumes_for_as_long_as_it_advances(hub, fetch, model):
    hub.fault("GET", ".blob", setting(cut_at=14_000))
    assert fetch.files("model", "org/model") == model
    assert ranges(hub) == [None] + [f"bytes={first}-" for first in range(14_000, 100_000, 14_000)]


@pytest.mark.parametrize("answer", ["whole file", "wrong part", "refusal"])
def test_a_server_that_cannot_resume_starts_over(hub, fetch, model, answer):
    weights = model["model.safetensors"]
    replies = {
        "whole file": Reply(200, body=weights),
        "wrong part": Reply(206, {"Content-Range": "bytes 7-99999/100000"}, weights[7:]),
        "refusal": refusal(416),
    }
    hub.fault("GET", ".blob", Reply(200, body=weights, cut_at=500), times=1)
    hub.fault("GET", ".blob", replies[answer], times=1)
    assert fetch.files("model", "org/model") == model
    assert ranges(hub)[:2] == [None, "bytes=500-"]
    assert "checksum" not in fetch.log


def test_a_stalled_download_times_out(hub, fetch, model):
    hold = threading.Event()
    hub.fault("GET", ".blob", setting(cut_at=0, hold=hold), times=1)
    assert fetch.files("model", "org/model", HF_HUB_DOWNLOAD_TIMEOUT=0.5, HF_HUB_ETAG_TIMEOUT=1e30) == model
    assert "too slow" in fetch.log
    hold.set()


def test_a_killed_download_is_finished_by_a_process_that_waited(hub, fetch, model):
    hold = threading.Event()
    hub.fault("GET", ".blob", setting(cut_at=60_000, hold=hold), times=1)
    first = fetch.start("model", "org/model", HF_HUB_DOWNLOAD_TIMEOUT=100)
    wait_until(lambda: [file.stat().st_size for file in fetch.cache.glob(f"*/blobs/{'?' * 64}.*")] == [60_000])
    others = [fetch.start("model", "org/model") for _ in range(3)]
    for process in others:
        assert "Waiting for another process" in process.stderr.readline()
    first.kill()
    fetch.finish(first, -9)
    hold.set()
    assert len({tuple(fetch.finish(process)) for process in others}) == 1
    assert ranges(hub) == [None, "bytes=60000-"]
    assert fetch.files("model", "org/model") == model


@pytest.mark.parametrize(("suffix", "name"), [(".blob", "model.safetensors"), ("tokenizer.json", "tokenizer.json")])
def test_corrupt_bytes_never_enter_the_cache(hub, fetch, model, suffix, name):
    hub.fault("GET", suffix, setting(body=model[name][::-1]), times=3)
    assert f"{name} does not match its checksum" in fetch.error(4, "model", "org/model")
    assert all(blob.read_bytes() in model.values() for blob in fetch.cache.glob("*/blobs/*"))
    assert fetch.files("model", "org/model") == model


@pytest.mark.parametrize(("body", "message"), [(b"{}!", "more than"), (b"{", "only 1 of 2")])
def test_the_size_is_checked_when_the_etag_is_no_checksum(hub, fetch, model, body, message):
    hub.fault("HEAD", "/config.json", lambda reply: reply.headers.update({"ETag": '"version-1"'}))
    hub.fault("GET", "/config.json", setting(body=body), times=1)
    assert fetch.files("model", "org/model") == model
    assert message in fetch.log


def test_a_cache_that_cannot_be_written_is_named(fetch, model, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write" in fetch.error(4, "model", "org/model", HF_HUB_CACHE=tmp_path / "file/hub")


def test_a_proxy_is_used(hub, fetch, model):
    fetch("description", "org/model", http_proxy=hub.serve("hub"))
    assert hub.requests
    assert all(request.headers["Proxy-Connection"] for request in hub.requests)


def test_certificates_are_checked(hub, fetch, model, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    fetch.environment["HF_ENDPOINT"] = hub.serve("hub", tls=tls) + "/"
    assert "SSL_CERT_FILE" in fetch.error(4, "model", "org/model")
    for variable in ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"):
        assert fetch.files("model", "org/model", HF_HOME=tmp_path / variable, **{variable: certificate}) == model


def test_the_hubs_rate_limit_is_waited_out(hub, fetch, model):
    hub.fault("HEAD", "config.json", Reply(429, {"RateLimit": '"resolvers";r=0;t=1'}), times=1)
    assert fetch.files("model", "org/model") == model
    assert "Trying again in 2.0 s" in fetch.log
