"""`finetune serve`, through the official client."""

import json
import os
import pty
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import requests
import tiny
import torch
from byte_model import BOS, EOS, write_byte_model
from jobs import wait_until
from safetensors.numpy import load_file, save_file
from servers import ENDLESS, openai, starter, user
from text_runs import config_of

TOOLS = [{"type": "function", "function": {"name": "f"}}]
ANSWERS = {
    "hi": "héllo there. Bye",
    "qwen": 'So\n<tool_call>{"name":"f","arguments":{"x":1}}</tool_call>',
    "llama": '{"name":"f","parameters":{"x":";"}}',
}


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
    return starter(programs, environment, tmp_path_factory, *(run.directory for run in runs))


@pytest.fixture(scope="module")
def server(serve):
    with serve() as job:
        yield job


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
    assert b"".join(bytes(entry.bytes) for entry in entries) == ANSWERS["hi"].encode()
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

    before = server.gauge("computed_tokens_total")
    ask({"model": "base", "prompt": "x" * 99, "n": 8, "max_tokens": 1, "temperature": 1})
    ask({"model": "base", "prompt": "x" * 99, "n": 8, "max_tokens": 3, "temperature": 1})
    assert server.gauge("computed_tokens_total") - before <= 2 * (100 + 8 * 3)


@pytest.mark.parametrize(
    ("change", "status", "parameter"),
    [
        ({"frequency_penalty": 1}, 400, "frequency_penalty"),
        ({"response_format": {"type": "xml"}}, 400, "response_format"),
        ({"tools": TOOLS, "tool_choice": "any"}, 400, "tool_choice"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"messages": [{"content": "who?"}]}, 400, "messages"),
        ({"model": "labels", "messages": user("a") * 2}, 400, "messages"),
        ({"model": "labels", "tools": TOOLS}, 400, "tools"),
        ({"tools": {"name": "f"}}, 400, "tools"),
        ({"extra_body": {"chat_template_kwargs": [1]}}, 400, "chat_template_kwargs"),
        ({"stream_options": 1}, 400, "stream_options"),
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


def test_refusals_name_their_cause(server):
    with pytest.raises(openai.BadRequestError, match="turn 2: the role `usr` is unknown"):
        server.client.chat.completions.create(model="chat", messages=[*user("a"), {"role": "usr", "content": "b"}])
    with pytest.raises(openai.BadRequestError, match="`top_logprobs` needs `logprobs` to be true"):
        server.client.chat.completions.create(model="chat", messages=user("hi"), top_logprobs=2)


@pytest.mark.parametrize("key", ["prompt.template", "prompt.chat.user"])
def test_a_chat_gives_every_column_of_a_template(train, runs, programs, environment, tmp_path_factory, tmp_path, key):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "x", "context": "y", "answer": "z"}])
    changes = {"base_model": config_of(runs[0])["base_model"], "training_set": rows, "validation_set": None}
    if key == "prompt.chat.user":
        changes |= {"prompt.chat.assistant": "{answer}", "input_features": None, "output_features": None}
    changes |= {key: "{prompt} in {context}:", "generation.do_sample": False, "generation.max_new_tokens": 8}
    run = train(changes, directory=tmp_path / "two")
    with starter(programs, environment, tmp_path_factory, run.directory)() as server:

        def ask(turns=None, **others):
            return server.client.chat.completions.create(
                model="two", messages=turns or user("what"), extra_body={"chat_template_kwargs": others}
            )

        with pytest.raises(openai.BadRequestError, match=r"fills only .*prompt.*context.*TEXT"):
            ask()
        assert ask(context="the shop").usage.prompt_tokens - ask(context="").usage.prompt_tokens == len("the shop")
        if key == "prompt.chat.user":  # which copies the column into each turn
            before = server.status("VmHWM")
            turns = [*user("a"), {"role": "assistant", "content": "b"}] * 500 + user("a")
            with pytest.raises(openai.BadRequestError, match="`chat_template_kwargs`, in every turn, is too long"):
                ask(turns, context="x" * 100_000)
            assert server.status("VmHWM") - before < 20 * 1024
        whole = requests.post(f"{server.url}/predict", json={"prompt": "what", "context": "the shop"}).json()
        assert [ask(context="the shop").choices[0].message.content] == [
            text for name, text in whole.items() if name.endswith("_response")
        ]


def test_forms_are_read_as_json_is(server):
    address = f"{server.url}/predict?model=labels"
    for text in ("a=b+c & é%\r\n--" * 100, ""):
        fields = {"other": "x" * 20000, "prompt": text}
        expected = requests.post(address, json=fields).json()
        assert "answer_predictions" in expected
        assert requests.post(address, data=fields).json() == expected
        assert requests.post(address, files={name: (None, text) for name, text in fields.items()}).json() == expected
    as_typed = requests.post(address, "prompt=1=1", headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert as_typed.json() == requests.post(address, json={"prompt": "1=1"}).json()
    assert requests.post(address, "x", headers={"Content-Type": "multipart/form-data; boundary=b"}).status_code == 400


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


def test_a_full_queue_and_clients_that_leave(serve):
    with serve("--max_requests", 2, "--batch_size", 1) as server:
        held = [server.hold(ENDLESS | {"n": 100, "stream": stream}) for stream in (False, True)]
        wait_until(lambda: server.gauge("requests") == 2)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(**ENDLESS)
        for connection in held:
            connection.close()
        server.wait_until_idle()
        assert server.gauge("generated_tokens_total") < 100 * ENDLESS["max_tokens"]


@pytest.mark.parametrize("model", ["labels", "scorer"])
def test_a_table_is_scored_between_other_requests_and_only_while_its_client_stays(server, model):
    rows = [[f"{row} " + "word " * 100, "no"] for row in range(4096)]
    before = server.gauge("computed_tokens_total")
    with server.hold({"columns": ["prompt", "answer"], "data": rows}, f"/batch_predict?model={model}"):
        wait_until(lambda: server.gauge("computed_tokens_total") > before)
        assert server.client.completions.create(**ENDLESS | {"max_tokens": 20}).usage.completion_tokens == 20
        assert requests.post(f"{server.url}/predict?model={model}", json={"prompt": "x", "answer": "no"}).ok
        assert server.gauge("answers_waiting") > len(rows) / 2
    server.wait_until_idle()
    assert server.gauge("computed_tokens_total") - before < len(rows) * 500 / 2


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_row_whose_labels_take_several_micro_batches(serve, server, nproc):
    table = {"columns": ["prompt"], "data": [["x" * length] for length in (1, 29, 2, 28, 3)]}
    alone = [requests.post(f"{server.url}/predict?model=labels", json={"prompt": row[0]}) for row in table["data"]]
    with serve("--max_length", 32, "--set", "trainer.pass_tokens=32", "--nproc", nproc) as narrow:
        answered = requests.post(f"{narrow.url}/batch_predict?model=labels", json=table).json()
    for row, expected in zip(answered["data"], alone, strict=True):
        values = list(expected.json().values())
        assert row[:2] == values[:2] and row[2:] == pytest.approx(values[2:], rel=1e-4)


def with_end_logit(folder, weight):
    """A byte model whose head has that weight throughout EOS's row."""
    weights = load_file(write_byte_model(folder) / "model.safetensors")
    weights["lm_head.weight"][EOS] = weight
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def test_a_failure_after_the_status_is_told_in_the_stream(programs, environment, tmp_path_factory, tmp_path):
    with starter(programs, environment, tmp_path_factory, with_end_logit(tmp_path / "nan", float("nan")))() as server:
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.client.completions.create(**ENDLESS, stream=True))
        server.wait_until_idle()


def test_a_request_with_all_the_slots_gives_some_up_and_its_answers_stay_the_same(
    programs, environment, tmp_path_factory, tmp_path
):
    serve = starter(programs, environment, tmp_path_factory, with_end_logit(tmp_path / "endless", 0))
    many = ENDLESS | {"n": 4, "max_tokens": 1000, "temperature": 1, "seed": 1, "extra_body": {"top_k": 2}}
    with serve("--batch_size", 4, "--device", "cpu") as server, ThreadPoolExecutor(1) as pool:
        alone = server.client.completions.create(**many).choices
        assert len({choice.text for choice in alone}) == 4
        before = server.gauge("computed_tokens_total")
        interrupted = pool.submit(server.client.completions.create, **many)
        wait_until(lambda: server.gauge("answers_running") == 4)
        server.client.completions.create(**ENDLESS | {"n": 2, "max_tokens": 3})
        assert not interrupted.done()
        assert interrupted.result().choices == alone
        assert server.gauge("computed_tokens_total") - 2 * before > 2 * (6 + 2)  # some were prefilled again


def test_long_prompts_are_prefilled_between_the_tokens_of_others(server):
    prompts = [f"{row} " + "x" * 2100 for row in range(128)]
    before = server.gauge("computed_tokens_total")
    with server.hold(ENDLESS | {"prompt": prompts, "max_tokens": 1000}):
        wait_until(lambda: server.gauge("computed_tokens_total") > before)
        server.client.completions.create(**ENDLESS | {"max_tokens": 3})
        assert server.gauge("computed_tokens_total") - before < len(prompts) * 2100 / 2
    server.wait_until_idle()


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
