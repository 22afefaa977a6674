"""Answers of random models under schemas and forced calls, checked with jsonschema."""

import importlib.util
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import byte_model
import pytest
import requests
import tiny
from servers import starter, user
from tokenizers import Tokenizer

jsonschema = pytest.importorskip("jsonschema", reason="its pinned version needs Python 3.11")

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SHORT = {"type": "string", "minLength": 2, "maxLength": 6}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


BOOKING = record(
    name=SHORT, guests={"type": "integer", "minimum": 1, "maximum": 12}, day={"enum": ["mon", "tué", None]}
)
SCHEMAS = [
    BOOKING,
    record(a={"type": "number"}, b={"exclusiveMinimum": 0, "maximum": 0.5}, c={"type": ["boolean", "null"]}),
    record(a={"pattern": "^[^a]{2} \\w\\d.$"}, b={"pattern": '^(é|"|\\\\)[à-ü]{1,2}$'}, c={"format": "uuid"}),
    {
        "required": ["x"],
        "properties": {"y": {"const": 'a"\n'}},
        "additionalProperties": {"enum": [1, "a"], "type": "string"},
    },
    {
        "prefixItems": [{"type": "integer", "multipleOf": 3}, SHORT],
        "items": {"type": "null"},
        "minItems": 2,
        "maxItems": 4,
    },
    {
        "$defs": {
            "cat": record(kind={"const": "cat", "type": "string"}),
            "dog": record(kind={"const": "dog"}, name=SHORT),
        },
        "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}],
        "discriminator": {"propertyName": "kind"},
    },
    record(value={"type": "boolean"}, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"type": "boolean"}, "maxProperties": 2},
    {"type": "string"},
]


def write_model(folder, template=None, markers=""):
    byte_model.write_byte_tokenizer(folder)
    if template:
        (folder / "chat_template.jinja").write_text((TEMPLATES / f"{template}.jinja").read_text())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*markers.split(), "<unused>"])
    tokenizer.add_tokens(
        ['",', '"}', "\n</parameter>\n"]
    )  # as in real vocabularies; they also end a random text sooner
    tokenizer.save(str(folder / "tokenizer.json"))
    return tiny.write_llama(
        folder, vocab_size=tokenizer.get_vocab_size() + 3, num_hidden_layers=2, bos_token_id=256, eos_token_id=257
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("schemas") / "random")


@pytest.fixture(scope="module")
def server(programs, environment, tmp_path_factory, model):
    with starter(programs, environment, tmp_path_factory, model)() as running:
        yield running


def ask(server, route="chat/completions", **parameters):
    body = {"model": "base", "temperature": 1, "seed": 1, "max_tokens": 400}
    body |= {"messages": user("Hi")} if route.startswith("chat") else {"prompt": "Hi"}
    return requests.post(f"{server.url}/v1/{route}", json=body | parameters)


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def finished(response, reason="stop"):
    assert response.status_code == 200, response.text
    return [choice["message"] for choice in response.json()["choices"] if choice["finish_reason"] == reason]


def test_a_thousand_answers_to_several_schemas_in_one_batch_are_valid(server):
    def answers(schema):
        return finished(ask(server, response_format=format_of(schema), n=128))

    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        by_schema = list(pool.map(answers, SCHEMAS))
    for schema, messages in zip(SCHEMAS, by_schema, strict=True):
        assert len({message["content"] for message in messages}) > 5, schema
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        for message in messages:
            validator.validate(json.loads(message["content"]))
    assert sum(map(len, by_schema)) >= 1000


def test_an_answer_does_not_depend_on_the_others_in_its_batch(server):
    formats = [format_of(BOOKING), {"type": "text"}, format_of(SCHEMAS[1])]

    def answer(response_format):
        return ask(server, response_format=response_format, n=4, max_tokens=150).json()["choices"]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, formats)) == list(map(answer, formats))


def test_json_objects_streams_and_plain_completions(server):
    messages = finished(ask(server, response_format={"type": "json_object"}, n=128))
    assert messages and all(isinstance(json.loads(message["content"]), dict) for message in messages)
    chunks = server.client.chat.completions.create(
        model="base", messages=user("Hi"), response_format=format_of(BOOKING), stream=True
    )
    jsonschema.validate(json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)), BOOKING)
    [choice] = ask(server, "completions", response_format=format_of(BOOKING)).json()["choices"]
    jsonschema.validate(json.loads(choice["text"]), BOOKING)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (record(tags={"type": "array", "uniqueItems": True}), "`uniqueItems` at #/properties/tags"),
        ({"not": {"type": "null"}}, "`not`"),
        ({"type": "object", "require": ["a"]}, "`require`.*Write `required`"),
        ({"allOf": [SHORT, {"pattern": "a"}]}, "`allOf`"),
        ({"enum": ["a", "bb"], "minLength": 2}, "`minLength`.*beside `enum`"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "number", "multipleOf": 0.1}, "multipleOf"),
        ({"pattern": "^a+$", "maxLength": 3}, "maxLength"),
        ({"pattern": "^(?=a).$"}, "[Ll]ookahead"),
        ({"pattern": "^(a)\\1$"}, "[Bb]ackreference"),
        ({"type": "string", "format": "phone"}, "`format`"),
        ({"$ref": "https://example.com/schema.json"}, r"`\$ref`"),
        ({"required": ["a"], "additionalProperties": False}, "`required`"),
        ({"properties": {"a": "string"}}, "#/properties/a must be a schema"),
        ({"enum": list(range(20000))}, "the limit is 64"),
        ({"minimum": 2, "maximum": 1}, "cannot be enforced"),
        ({"properties": {"a": {"type": "str"}}}, "`type` at #/properties/a must be object, array, string"),
        ({"items": {"minimum": "2"}}, "`minimum` at #/items must be a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(server, schema, named):
    response = ask(server, response_format=format_of(schema))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "response_format")
    tiny.assert_says(response.json()["error"]["message"], named)


def test_a_costly_schema_is_stopped_and_holds_up_no_other_request(server):
    costly = record(**{f"p{i}": {"pattern": f"^(.{{0,30}}{i}){{0,30}}$"} for i in range(900)})
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(ask, server, response_format=format_of(costly))
        time.sleep(0.2)
        assert ask(server, max_tokens=2).status_code == 200 and not pending.done()
        assert "compiling the schema takes more than" in pending.result().json()["error"]["message"]


def tool(name, parameters=None):
    return {
        "type": "function",
        "function": {"name": name, "description": "D."} | ({"parameters": parameters} if parameters else {}),
    }


PLAIN = record(unit={"type": "string", "enum": ["c", "1"]}, days={"type": "integer"}, at=record(x={"type": "number"}))
PLAIN["properties"]["note"] = {"type": "string"}
TOOLS = [tool("weather", PLAIN), tool("book", BOOKING), tool("ping")]
FAMILIES = {
    "qwen2_5": "<|im_start|> <|im_end|> <tool_call> </tool_call>",
    "qwen3_5_think": "<|im_start|> <|im_end|> <think> </think>",
    "llama3_1": "<|start_header_id|> <|end_header_id|> <|eot_id|>",
    "gptoss": "<|return|> <|call|> <|start|> <|end|> <|channel|> <|message|>",
    "gemma4": '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
}


@pytest.mark.parametrize("template", FAMILIES)
def test_forced_calls_have_valid_arguments_in_every_format(programs, environment, tmp_path_factory, template):
    model = write_model(tmp_path_factory.mktemp(template), template, FAMILIES[template])
    schemas = {"weather": PLAIN, "book": BOOKING, "ping": record()}
    with starter(programs, environment, tmp_path_factory, model)() as server:
        named = {"type": "function", "function": {"name": "weather"}}
        for choice, names in [("required", set(schemas)), (named, {"weather"})]:
            response = ask(server, tools=TOOLS, tool_choice=choice, n=64)
            assert not finished(response)
            calls = [call["function"] for message in finished(response, "tool_calls") for call in message["tool_calls"]]
            assert {call["name"] for call in calls} == names
            for call in calls:
                jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]])
        awkward = record(**{"<a>": {"const": "</parameter>"}, "b:c": {"type": "integer", "multipleOf": 7}})
        for schema in (awkward, record(id={"type": "integer", "multipleOf": 7})):
            response = ask(server, tools=[tool("f", schema)], tool_choice="required", parallel_tool_calls=False, n=32)
            assert not finished(response)
            for message in finished(response, "tool_calls"):
                jsonschema.validate(json.loads(message["tool_calls"][0]["function"]["arguments"]), schema)
        [message] = finished(ask(server, response_format=format_of(BOOKING)))
        jsonschema.validate(json.loads(message["content"]), BOOKING)


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice"),
        ({"tools": [tool("f", {"not": {}})], "tool_choice": "required"}, "tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, "stop"),
    ],
)
def test_formats_that_cannot_be_obeyed_are_refused(server, parameters, named):
    response = ask(server, **parameters)
    assert (response.status_code, response.json()["error"]["param"]) == (400, named)


def test_a_pipeline_gives_one_ranks_answers(programs, environment, tmp_path_factory, model, server):
    with starter(programs, environment, tmp_path_factory, model)("--nproc", 2) as pipeline:
        parameters = {"response_format": format_of(BOOKING), "n": 4}
        assert finished(ask(pipeline, **parameters)) == finished(ask(server, **parameters)) != []


def test_predict_takes_a_schema_as_people_save_it(finetune, model, tmp_path):
    def predict(text, *args, encoding="utf-8", code=0):
        (tmp_path / "schema.json").write_text(text, encoding=encoding)
        arguments = ["-m", model, "--prompt", "Hi", "--schema", tmp_path / "schema.json", "--json"]
        return finetune("predict", *arguments, *args, code=code)

    clean = predict(json.dumps(BOOKING)).stdout
    jsonschema.validate(json.loads(json.loads(clean)["response"]), BOOKING)
    assert (
        predict(
            json.dumps(format_of(BOOKING), indent=2, ensure_ascii=False).replace("\n", "\r\n"), encoding="utf-16"
        ).stdout
        == clean
    )
    cut = predict(json.dumps(BOOKING), "--set", "generation.max_new_tokens=5")
    assert json.loads(cut.stdout)["cut_short"] and "may not obey the schema" in cut.stderr
    tiny.assert_says(predict('{"if": {}}', code=2).stderr, "schema.json: `if`")
    tiny.assert_says(predict('{"type": }', code=3).stderr, "schema.json")
    tiny.assert_says(predict('{"$ref": "#"}', code=2).stderr, "schema")
