"""The requests that `finetune serve` refuses, and the memory and time that refusing takes."""

import contextlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import tiny
from byte_model import BOS, EOS, write_byte_model, write_byte_tokenizer
from jobs import wait_until
from servers import openai, starter, user

BRIEF = {"model": "base", "prompt": "hi", "max_tokens": 1}
PAGE = "http://localhost:3000"
POST = "POST /predict HTTP/1.1\r\nHost: localhost\r\n"
MIB = 1024  # in the kernel's KiB


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("guarded") / "model")


@pytest.fixture(scope="module")
def serve(programs, environment, tmp_path_factory, model):
    return starter(programs, environment, tmp_path_factory, model)


@pytest.fixture(scope="module")
def server(serve):
    with serve("--allow_host", "Models.example", "--allow_origin", f"{PAGE}/") as job:
        yield job


def ask(server, **headers):
    return requests.post(f"{server.url}/v1/completions", json=BRIEF, headers=headers)


def preflight(server, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    headers["Access-Control-Request-Headers"] = "authorization,content-type"
    return requests.options(f"{server.url}/v1/completions", headers=headers)


def test_foreign_hosts_and_origins_are_refused(server):
    for host in ("localhost", "LOCALHOST.:9", "[::1]:8000", "127.0.0.2", "models.example:443"):
        assert ask(server, Host=host).status_code == 200
    for host in ("other.example:8000", "localhost.other.example", "127.0.0.1.other.example", "192.0.2.1", "other"):
        refused = ask(server, Host=host)
        assert refused.status_code == 403 and "--allow_host" in refused.json()["error"]["message"]
    assert requests.get(f"{server.url}/metrics", headers={"Host": "other.example"}).status_code == 403
    assert ask(server, Origin=server.url).status_code == 200
    for origin in ("https://other.example", "null", "http://localhost:3001"):
        for refused in (ask(server, Origin=origin), preflight(server, origin)):
            assert refused.status_code == 403 and "--allow_origin" in refused.json()["error"]["message"]
            assert "Access-Control-Allow-Origin" not in refused.headers


def test_an_allowed_origin_can_call_from_a_browser(server):
    allowed, answered = preflight(server, PAGE), ask(server, Origin=PAGE)
    missing = requests.get(f"{server.url}/v1/models/other", headers={"Origin": PAGE})
    assert [one.status_code for one in (allowed, answered, missing)] == [204, 200, 404]
    assert {one.headers["Access-Control-Allow-Origin"] for one in (allowed, answered, missing)} == {PAGE}
    assert allowed.headers["Access-Control-Allow-Headers"] == "authorization,content-type"


def test_a_key_stands_in_for_the_checks_of_host_and_origin(serve):
    with serve("--allow_origin", PAGE, env={"FINETUNE_API_KEY": "secret"}) as server:
        answered = ask(server, Host="other.example", Origin="https://other.example", Authorization="Bearer secret")
        assert answered.status_code == 200 and "Access-Control-Allow-Origin" not in answered.headers
        assert preflight(server, PAGE).headers["Access-Control-Allow-Origin"] == PAGE
        assert requests.put(f"{server.url}/predict", data="x").status_code == 401


def test_beyond_loopback_the_names_of_a_private_network_are_answered(serve):
    with serve("--host", "0.0.0.0", "--no_auth") as server:
        for host in ("192.0.2.1:8000", "[2001:db8::1]", "models:8000", "models.default.svc.cluster.local"):
            assert ask(server, Host=host).status_code == 200
        assert ask(server, Host="other.example").status_code == 403
        assert ask(server, Origin="https://other.example").status_code == 403


def test_malformed_names_and_origins_stop_the_start(finetune, model):
    for flag, value in [("--allow_host", "http://a"), ("--allow_origin", "a:80"), ("--allow_origin", f"{PAGE}/app")]:
        assert f"{flag}: `{value}`" in finetune("serve", "-m", model, flag, value, code=2).stderr


def test_no_method_or_header_makes_the_server_hold_what_is_sent(server):
    before, body = server.status("VmHWM"), b"a" * (40 << 20)
    for method, route, status in [("PUT", "predict", 405), ("GET", "health", 413), ("POST", "other", 404)]:
        assert requests.request(method, f"{server.url}/{route}", data=body).status_code == status
    assert requests.post(f"{server.url}/predict", data=iter([body])).status_code == 413  # in chunks
    chunked = f"{POST}Transfer-Encoding: chunked\r\n\r\n1;"
    for start in ("GET /", "GET /health HTTP/1.1\r\nX: ", chunked):
        with server.send(start) as connection, pytest.raises(ConnectionError):
            connection.sendall(body)
    assert server.status("VmHWM") - before < 20 * MIB

    with server.send(f"{POST}Expect: 100-continue\r\nContent-Length: 5000000\r\n\r\n") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert requests.post(f"{server.url}/predict", data="x", headers={"Content-Encoding": "gzip"}).status_code == 415


def test_many_large_chats_are_refused_in_little_memory(server):
    chats = [user("a") * 100_000, user("word " * 680_000)]
    bodies = [json.dumps({"model": "base", "messages": chat}).encode() for chat in chats]
    before = server.status("VmRSS")
    with ThreadPoolExecutor(64) as pool:
        refusals = list(pool.map(lambda body: requests.post(f"{server.url}/v1/chat/completions", body), bodies * 32))
    assert {refusal.json()["error"]["code"] for refusal in refusals} == {"context_length_exceeded"}
    assert server.status("VmHWM") - before < 512 * MIB


def test_large_uploads_share_a_limit_that_small_requests_are_outside(server):
    start = f"{POST}Content-Length: 4194304\r\n\r\n" + " " * 200_000
    large = BRIEF | {"user": "x" * 100_000}
    with contextlib.ExitStack() as uploads:
        for _ in range(64):
            uploads.enter_context(server.send(start))

        def is_full():
            """One more upload each time, since this request may have taken the last one's place."""
            uploads.enter_context(server.send(start))
            return requests.post(f"{server.url}/v1/completions", json=large).status_code == 429

        wait_until(is_full)
        assert ask(server).status_code == 200
    wait_until(lambda: requests.post(f"{server.url}/v1/completions", json=large).status_code == 200)


def test_an_object_of_very_many_keys_is_read(server):
    """Searching the keys for each new one would take minutes."""
    keys = {f"{number:05x}": 0 for number in range(300_000)}
    assert requests.post(f"{server.url}/v1/completions", json=BRIEF | {"metadata": keys}, timeout=40).ok
    assert requests.post(f"{server.url}/predict", json=keys, timeout=40).status_code == 413


def test_a_prompt_is_refused_untokenised_only_if_it_cannot_fit(server):
    for size, cause in [(5000, "has 5001 tokens"), (500_000, "`prompt` is too long")]:
        with pytest.raises(openai.BadRequestError, match=cause):
            server.client.completions.create(**BRIEF | {"prompt": "x" * size})


def test_unfinished_requests_do_not_outlast_sigterm(serve):
    with serve() as server:
        starts = ["", "GET /hea", f"{POST}Content-Length: 100000\r\n\r\n"]
        *_, upload = connections = [server.send(start) for start in starts]
        assert ask(server).ok
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionError):
            wait_until(lambda: upload.sendall(b" "))
        server.expect(128 + signal.SIGTERM)
        for connection in connections:
            connection.close()


def test_the_defaults_start_under_a_limit_on_data(programs, environment, tmp_path_factory):
    """The whole KV cache of this model would take 8 GiB."""
    folder = tmp_path_factory.mktemp("wide") / "model"
    write_byte_tokenizer(folder)
    shape = {"hidden_size": 256, "num_key_value_heads": 4, "num_hidden_layers": 4, "max_position_embeddings": 8192}
    tiny.write_llama(folder, vocab_size=258, bos_token_id=BOS, eos_token_id=EOS, **shape)
    limited = ["sh", "-c", 'ulimit -d 4000000 && exec "$@"', "sh"]
    with starter(programs, environment, tmp_path_factory, folder)("--device", "cpu", prefix=limited) as server:
        assert server.status("Threads") < 20
        with ThreadPoolExecutor(64) as pool:
            assert all(pool.map(lambda _: ask(server).ok, range(64)))
