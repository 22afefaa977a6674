"""`finetune serve`, through the official client."""

import contextlib
import json
import os
import pty
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import requests
import tiny
import torch
from byte_model import BOS, write_byte_model
from jobs import Job, wait_until

openai = pytest.importorskip("openai", reason="its pinned version needs Python 3.11")

TOOLS = [{"type": "function", "function": {"name": "f"}}]
ANSWERS = {
    "hi": "héllo there. Bye",
    "qwen": 'So\n<tool_call>{"name":"f","arguments":{"x":1}}</tool_call>',
    "llama": '{"name":"f","parameters":{"x":";"}}',
}
ENDLESS = {"model": "base", "prompt": "go on", "max_tokens": 4000, "temperature": 0}


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def runs(train, tmp_path_factory):
    """A chat run that gives ANSWERS, a classifier with a template, and a reward model."""
    folder = tmp_path_factory.mktemp("served")
    common = {
        "base_model": write_byte_model(folder / "model"),
        "validation_set": None,
        "quantization": None,
        "adapter.dropout": 0,
    }

    def make(name, rows, changes):
        data = tiny.write_rows(folder / f"{name}.jsonl", rows)
        return train(common | {"training_set": data} | changes, directory=folder / name)

    chats = [
        {"messages": [*user(text), {"role": "assistant", "content": answer}], "tools": None if text == "hi" else TOOLS}
        for text, answer in ANSWERS.items()
    ]
    chat = {"prompt.chat.column": "messages", "trainer.epochs": 250, "adapter.r": 16, "generation.do_sample": False}
    rows = [{"prompt": "x", "answer": "no", "rejected": "yes"}, {"prompt": "y", "answer": "yes", "rejected": "no"}]
    return [
        make("chat", chats, chat),
        make(
            "labels",
            rows,
            {"output_features": [{"name": "answer", "type": "category"}], "prompt.template": "{prompt}?"},
        ),
        make("scorer", rows, {"trainer.type": "reward"}),
    ]


@pytest.fixture(scope="module")
def serve(programs, environment, runs, tmp_path_factory):
    @contextlib.contextmanager
    def start(*args, env=None):
        models = [word for run in runs for word in ("--model_path", run.directory)]
        command = list(map(str, [programs / "finetune", "serve", *models, "--port", 0, *args]))
        job = Job(command, tmp_path_factory.mktemp("server"), environment | (env or {}))
        try:
            wait_until(lambda: "serving" in job.log or job.process.poll() is not None)
            assert "serving" in job.log, job.log
            job.url = job.log.split(" at ")[-1].strip()
            job.client = openai.OpenAI(base_url=f"{job.url}/v1", api_key="secret", max_retries=0)
            yield job
        finally:
            job.close()

    return start


@pytest.fixture(scope="module")
def server(serve):
    with serve() as job:
        yield job


def gauge(server, name):
    text = requests.get(f"{server.url}/metrics").text
    return int(next(line for line in text.splitlines() if line.startswith(f"finetune_{name} ")).split()[1])


def test_models_share_one_base(server):
    assert [model.id for model in server.client.models.list()] == ["chat", "labels", "scorer", "base"]
    assert "base of its own" not in server.log and server.log.count("loading 100%") == 1


def test_chat_whole_and_streamed(server):
    create = server.client.chat.completions.create
    whole = create(model="chat", messages=user("hi"))
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (ANSWERS["hi"], "stop")
    assert whole.usage.completion_tokens == len(ANSWERS["hi"].encode()) + 1
    assert whole.usage.prompt_tokens == 2 + len("[user]\n\nhi[assistant]\n\n")
    *chunks, last = create(model="chat", messages=user("hi"), stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == ANSWERS["hi"]
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason, last.usage) == (
        "assistant",
        "stop",
        whole.usage,
    )

    short = create(model="chat", messages=user("hi"), max_completion_tokens=4).choices[0]
    assert (short.message.content, short.finish_reason) == ("hél", "length")
    stop = ["e. B", "lo tx"]
    assert create(model="chat", messages=user("hi"), stop=stop).choices[0].message.content == "héllo ther"
    streamed = create(model="chat", messages=user("hi"), stop=stop, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in streamed) == "héllo ther"


@pytest.mark.parametrize(("text", "content", "arguments"), [("qwen", "So", {"x": 1}), ("llama", None, {"x": ";"})])
def test_tool_calls(server, text, content, arguments):
    request = {"model": "chat", "messages": user(text), "tools": TOOLS}
    with server.client.chat.completions.stream(**request) as stream:
        choices = [
            stream.get_final_completion().choices[0],
            server.client.chat.completions.create(**request).choices[0],
        ]
    for choice in choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", content)
        assert (call.function.name, json.loads(call.function.arguments)) == ("f", arguments)
    history = [*user(text), choices[1].message, {"role": "tool", "tool_call_id": call.id, "content": "2"}]
    assert server.client.chat.completions.create(**request | {"messages": history}, max_tokens=2).choices


def test_log_probabilities_are_transformers(server, runs):
    base = reference.load_base(runs[0].directory.parent / "model")
    request = {"model": "base", "max_tokens": 5, "temperature": 0, "logprobs": 3}
    ids = [BOS, *b"plain"]
    choice, by_ids = (
        server.client.completions.create(prompt=prompt, **request).choices[0] for prompt in ("plain", ids)
    )
    expected = []
    for _ in range(5):
        best = base(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(3)
        ids.append(best.indices[0].item())
        expected.append(best.values.tolist())
    assert choice == by_ids
    tiny.assert_close(choice.logprobs.token_logprobs, [row[0] for row in expected], 1e-4)

    chat = server.client.chat.completions.create(model="chat", messages=user("hi"), logprobs=True, top_logprobs=2)
    entries = chat.choices[0].logprobs.content
    assert "".join(entry.token for entry in entries[3:]) == ANSWERS["hi"][2:]
    assert all(entry.top_logprobs[0].logprob == entry.logprob > entry.top_logprobs[1].logprob for entry in entries)


def test_concurrent_answers_are_those_given_alone_and_share_their_prefix(server):
    settings = [
        {"temperature": 0},
        {"temperature": 1},
        {"top_p": 0.7},
        {"temperature": 1.5, "extra_body": {"top_k": 5}},
    ]
    all_requests = [
        {
            "model": ["base", "chat"][i % 2],
            "prompt": "a shared start " * (i % 3) + str(i),
            "seed": i,
            "n": 1 + i % 3,
            "max_tokens": 5 + i,
        }
        | settings[i % 4]
        for i in range(32)
    ]

    def ask(request):
        return [choice.text for choice in server.client.completions.create(**request).choices]

    alone = list(map(ask, all_requests))
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(ask, all_requests)) == alone
    assert len(set(alone[5])) == 3

    before = gauge(server, "computed_tokens_total")
    ask({"model": "base", "prompt": "x" * 99, "n": 8, "max_tokens": 1, "temperature": 1})
    ask({"model": "base", "prompt": "x" * 99, "n": 8, "max_tokens": 3, "temperature": 1})
    assert gauge(server, "computed_tokens_total") - before <= 2 * (100 + 8 * 3)


@pytest.mark.parametrize(
    ("change", "status", "parameter"),
    [
        ({"frequency_penalty": 1}, 400, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"tools": TOOLS, "tool_choice": "required"}, 400, "tool_choice"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"messages": [{"content": "who?"}]}, 400, "messages"),
        ({"model": "labels", "messages": user("a") * 2}, 400, "messages"),
        ({"max_tokens": 4096}, 400, None),
        ({"messages": user("x" * 5000)}, 400, None),
        ({"messages": user("x" * 5_000_000)}, 413, None),
        ({"model": "other"}, 404, "model"),
    ],
)
def test_refusals_are_in_openais_form(server, change, status, parameter):
    with pytest.raises(openai.APIStatusError) as refusal:
        server.client.chat.completions.create(
            **{"model": "chat", "messages": user("hi"), "presence_penalty": 0} | change
        )
    assert (refusal.value.status_code, refusal.value.param, refusal.value.type) == (
        status,
        parameter,
        "invalid_request_error",
    )


def test_ludwigs_routes(server, runs, finetune):
    expected = json.loads(finetune("predict", "-m", runs[1].directory, "--prompt", "x", "--json").stdout)
    address = f"{server.url}/predict?model=labels"
    for body in ({"data": {"prompt": "x"}}, {"files": {"prompt": (None, "x")}}, {"json": {"prompt": "x"}}):
        fields = requests.post(address, **body).json()
        assert fields["answer_predictions"] == expected["response"]
        assert fields["answer_probabilities_no"] == pytest.approx(expected["probabilities"]["no"], rel=1e-4)
    missing = requests.post(address, data={"other": "x"})
    assert missing.status_code == 400 and "no column 'prompt'" in missing.json()["error"]

    table = {"columns": ["messages"], "index": [7, 9], "data": [[user("hi")]] * 2}
    answered = requests.post(f"{server.url}/batch_predict", data={"dataset": json.dumps(table)}).json()
    assert answered == {
        "index": [7, 9],
        "columns": ["answer_predictions", "answer_response"],
        "data": [[ANSWERS["hi"]] * 2] * 2,
    }
    table = {"columns": ["prompt", "answer"], "data": [["x", "no"], ["x", "yes"]]}
    good, bad = requests.post(f"{server.url}/batch_predict?model=scorer", json={"dataset": table}).json()["data"]
    assert good > bad


def hold(server, body):
    """A request whose answer is not read."""
    connection = socket.create_connection(server.url.removeprefix("http://").split(":"))
    text = json.dumps(body)
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
    )
    return connection


def test_a_full_queue_and_clients_that_leave(serve):
    with serve("--max_requests", 2, "--batch_size", 1) as server:
        held = [hold(server, ENDLESS | {"n": 100, "stream": stream}) for stream in (False, True)]
        wait_until(lambda: gauge(server, "requests") == 2)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(**ENDLESS)
        for connection in held:
            connection.close()
        wait_until(
            lambda: (
                gauge(server, "requests") == gauge(server, "answers_waiting") == gauge(server, "answers_running") == 0
            ),
            5,
        )


@pytest.mark.parametrize("nproc", [1, 2])
def test_sigterm_lets_answers_finish(serve, nproc):
    with serve("--nproc", nproc) as server:
        stream = server.client.completions.create(
            **ENDLESS | {"max_tokens": 500}, stream=True, stream_options={"include_usage": True}
        )
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        *_, end, last = stream
        assert end.choices[0].finish_reason == "length" and last.usage.completion_tokens == 500
        server.expect(128 + signal.SIGTERM)


def test_the_key(serve, finetune, runs):
    assert "--no_auth" in finetune("serve", "-m", runs[0].directory, "--host", "0.0.0.0", code=2).stderr
    with serve(env={"FINETUNE_API_KEY": "secret"}) as server:
        assert requests.get(f"{server.url}/health").status_code == 200
        for method, route in [
            ("GET", "metrics"),
            ("GET", "v1/models"),
            ("POST", "predict"),
            ("POST", "v1/completions"),
        ]:
            wrong = {"Authorization": "Bearer secre"}
            assert requests.request(method, f"{server.url}/{route}", headers=wrong, json={}).status_code == 401
        assert server.client.chat.completions.create(model="labels", messages=user("x")).choices[0].message.content in (
            "no",
            "yes",
        )
        assert "secret" not in server.log


def test_a_terminal_is_a_conversation(programs, environment, runs, server, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    flags = [
        "--system",
        "Be kind.",
        "--tools",
        tmp_path / "tools.json",
        "--set",
        "generation.max_new_tokens=9",
        "--json",
    ]
    ours, theirs = pty.openpty()
    os.write(ours, b"hi\nand?\n/clear\nand?\n\x04")
    command = [programs / "finetune", "predict", "-m", runs[0].directory, *flags]
    output = subprocess.run(command, stdin=theirs, capture_output=True, env=os.environ | environment, timeout=60).stdout
    first, second, alone = (json.loads(line)["response"] for line in output.splitlines())

    def served(*turns):
        messages = [{"role": "system", "content": "Be kind."}, *turns]
        return (
            server.client.chat.completions.create(model="chat", messages=messages, tools=TOOLS, max_tokens=9)
            .choices[0]
            .message.content
        )

    assert first == served(*user("hi"))
    assert second == served(*user("hi"), {"role": "assistant", "content": first}, *user("and?"))
    assert alone == served(*user("and?"))
