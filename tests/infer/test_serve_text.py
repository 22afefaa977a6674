"""How `finetune serve` turns tokens into text and calls."""

import json

import numpy as np
import pytest
import requests
import tiny
import tokenizer_samples
from safetensors.numpy import load_file, save_file
from servers import starter, user
from text_runs import responses
from tokenizers import Tokenizer, decoders, models

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("erase", "list")]
TOOLS[1]["function"]["parameters"] = {"properties": {"text": {"type": "string"}}}
ERASE = '<tool_call>{"name": "erase", "arguments": {}}</tool_call>'
LIST = '<tool_call>{"name": "list", "arguments": {"x": "</tool_call> </think> <think> \\" ;"}}</tool_call>'
SPECIALS = ["<s>", "</s>", "<think>", "</think>"]
# By the prompt's last letter. A text is cut into tokens anywhere, and a list gives the tokens or texts in turn.
SCRIPTS = {
    "a": f"<think>Not {ERASE} yet.</think>\n{LIST}",
    "b": f"<think>Perhaps {ERASE} will do",
    "c": f"Never {ERASE}, then.</think>{LIST}",
    "d": f"Here {LIST}",
    "e": ["<think>", f"Or {ERASE} instead?", "</think>"],
    "f": ["▁two", "▁words"],
    "g": ["▁so", "<0xF0>", "<0x9F>", "<0x98>", "<0x80>", "<0x0A>", "<0xC3>", "<0xA9>", "▁end"],
    "h": "So <tool_call>\n<function=list>\n<parameter=text>\n12\n</parameter>\n<parameter=size>\n[3]\n</parameter>\n"
    "<parameter=note>\na <b>\n\n</parameter>\n</function>\n</tool_call>",
}


def cut_into_new_tokens(text, vocabulary):
    pieces = [""]
    for letter in text.replace(" ", "▁"):
        if len(pieces[-1]) > 2 and pieces[-1] not in vocabulary and pieces[-1] not in pieces[:-1]:
            pieces.append("")
        pieces[-1] += letter
    while pieces[-1] in vocabulary or pieces[-1] in pieces[:-1]:
        pieces[-2:] = ["".join(pieces[-2:])]
    return pieces


def write_scripted_model(folder):
    """With Llama 2's kind of tokenizer. The layers add nothing, so each token alone decides the next."""
    vocabulary = [*SPECIALS, *map(chr, range(33, 127)), "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    following = {}
    for last, script in SCRIPTS.items():
        for part in [*([script] if isinstance(script, str) else script), "</s>"]:
            for token in cut_into_new_tokens(part, vocabulary) if " " in part else [part]:
                vocabulary += [] if token in vocabulary else [token]
                following[last], last = token, token
    ids = {token: index for index, token in enumerate(vocabulary)}
    tiny.write_llama(folder, vocab_size=len(ids), hidden_size=256, num_hidden_layers=1, bos_token_id=0, eos_token_id=1)
    weights = load_file(folder / "model.safetensors")
    for name in ("lm_head", "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj"):
        weights[f"{name}.weight"] = np.zeros_like(weights[f"{name}.weight"])
    for place, (token, after) in enumerate(following.items()):
        weights["model.embed_tokens.weight"][ids[token]] = np.eye(256)[place]
        weights["lm_head.weight"][ids[after], place] = 4
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    tokenizer = Tokenizer(models.BPE(ids, [], byte_fallback=True))
    tokenizer.normalizer = tokenizer_samples.LEGACY
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ tools | tojson if tools }}{% for m in messages if m.role != 'aside' %}{{ m.content }}{% endfor %}"
    template += "{{ '<think>' if thinks }}"
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def client(programs, environment, tmp_path_factory):
    model = write_scripted_model(tmp_path_factory.mktemp("scripted") / "model")
    with starter(programs, environment, tmp_path_factory, model)() as server:
        yield server.client


def whole_and_streamed(client, **request):
    request = {"model": "base", "temperature": 0} | request
    with client.chat.completions.stream(**request) as stream:
        return stream.get_final_completion().choices[0], client.chat.completions.create(**request).choices[0]


@pytest.mark.parametrize(
    ("letter", "content", "called"),
    [
        ("a", f"<think>Not {ERASE} yet.</think>", True),
        ("b", SCRIPTS["b"], False),
        ("c", f"Never {ERASE}, then.</think>", True),
        ("d", "Here", True),
        ("e", "".join(SCRIPTS["e"]), False),
    ],
)
def test_only_calls_outside_reasoning_are_calls(client, letter, content, called):
    arguments = {"x": '</tool_call> </think> <think> " ;'}
    for choice in whole_and_streamed(client, messages=user(letter), tools=TOOLS):
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
        assert (choice.message.content, calls) == (content, [("list", arguments)] * called)
        assert choice.finish_reason == ("tool_calls" if called else "stop")


def test_qwen3_5s_calls_take_their_types_from_the_tool(client):
    for choice in whole_and_streamed(client, messages=user("h"), tools=TOOLS):
        (call,) = choice.message.tool_calls
        assert (choice.message.content, call.function.name) == ("So", "list")
        assert json.loads(call.function.arguments) == {"text": "12", "size": [3], "note": "a <b>\n"}


def test_reasoning_that_the_template_opens(client):
    thinks = {"extra_body": {"chat_template_kwargs": {"thinks": True}}}
    for choice in whole_and_streamed(client, messages=user("x"), tools=TOOLS, stop="?", **thinks):
        assert (choice.message.content, choice.message.tool_calls) == (f"Or {ERASE} instead", None)


def test_a_completion_keeps_its_leading_space_and_a_chat_does_not(client):
    request = {"model": "base", "prompt": "of", "temperature": 0}
    assert client.completions.create(**request).choices[0].text == " two words"
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)) == " two words"
    assert {choice.message.content for choice in whole_and_streamed(client, messages=user("f"))} == {"two words"}


def test_log_probabilities_have_each_tokens_own_bytes(client):
    for choice in whole_and_streamed(client, messages=user("g"), logprobs=True, top_logprobs=1):
        entries = choice.logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == " so😀\né end"
        assert [entry.top_logprobs[0].bytes for entry in entries] == [entry.bytes for entry in entries]
    plain = client.completions.create(model="base", prompt="g", temperature=0, logprobs=0).choices[0]
    assert plain.text[plain.logprobs.text_offset[-1] :] == " end"


def test_a_stop_string_among_byte_tokens_ends_the_answer_at_once(client):
    completion = client.completions.create(model="base", prompt="g", temperature=0, stop="\n")
    assert (completion.choices[0].text, completion.usage.completion_tokens) == (" so😀", 6)


def test_a_role_that_the_template_names_is_taken(client):
    messages = [{"role": "aside", "content": "x"}, {"role": "developer", "content": "y"}, *user("f")]
    assert whole_and_streamed(client, messages=messages)[0].message.content == "two words"


@pytest.mark.parametrize("family", ["llama2", "smollm2", "unknown", "sentencepiece"])
def test_random_tokens_read_as_when_decoded_at_once(programs, environment, tmp_path_factory, finetune, family):
    """Many of them are parts of characters."""
    folder = tmp_path_factory.mktemp(family) / "model"
    folder.mkdir()
    if family == "sentencepiece":
        (folder / "tokenizer.model").write_bytes(tokenizer_samples.sentencepiece_model())
    else:
        tokenizer_samples.family(family).save(str(folder / "tokenizer.json"))
    size = 420 if family == "sentencepiece" else tokenizer_samples.family(family).get_vocab_size()
    tiny.write_llama(folder, vocab_size=size + 3)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    sampled = ["--set", "generation={do_sample: true, temperature: 2, top_k: 0, max_new_tokens: 30}"]
    data = tiny.write_rows(folder.parent / "rows.jsonl", [{"messages": user("the")}] * 40)
    expected = responses(finetune("predict", "-m", folder, "--dataset", data, "--json", *sampled))

    with starter(programs, environment, tmp_path_factory, folder)(*sampled) as server:
        table = {"columns": ["messages"], "data": [[user("the")]] * 40}
        assert [row[0] for row in requests.post(f"{server.url}/batch_predict", json=table).json()["data"]] == expected

        request = {"model": "base", "messages": user("the"), "n": 40, "seed": 0}
        chunks = [chunk.choices[0] for chunk in server.client.chat.completions.create(**request, stream=True)]
        assert [(choice.index, choice.delta.role) for choice in chunks[:40]] == [(i, "assistant") for i in range(40)]
        for whole in server.client.chat.completions.create(**request).choices:
            assert "".join(one.delta.content for one in chunks if one.index == whole.index) == whole.message.content
