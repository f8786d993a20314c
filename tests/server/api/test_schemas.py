"""`response_format`: a reply that stops fits the schema, and a schema that cannot be enforced is refused."""

import json
import socket
from typing import Annotated, Literal

import jsonschema_rs
import pytest
from pydantic import BaseModel, Field

from api.calls import (
    CAT,
    HELLO,
    both_ways,
    complete,
    error_of,
    events_of,
    post,
    record,
    say,
    tokenize,
)


def following(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
    }


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"]


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog"]
    good: bool


class Owner(BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


SCHEMAS = {
    "label": {"enum": ["the work", " spaced", "naïve 🦙"]},
    "record": record(
        name={"type": "string", "maxLength": 4},
        age={"type": "integer", "minimum": 7, "maximum": 99},
    ),
    "list": {"type": "array", "items": {"type": ["boolean", "null"]}, "minItems": 2, "maxItems": 3},
    "pattern": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"},
    "date": {"type": "string", "format": "date"},
    "special tokens as text": {"const": "a</s>b<|im_end|>c"},
    "int64": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    "bounds that no double holds": {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 7},
    "a property named const": record(const={"type": "integer", "minimum": 0, "maximum": 2**63 - 1}),
    "keywords that forbid nothing": {
        "type": "object",
        "propertyNames": {"type": "string"},
        "properties": {"file": {"type": "string", "format": "path", "maxLength": 2}},
        "additionalProperties": False,
    },
    "tagged union": Owner.model_json_schema(),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_even_random_weights_follow_a_schema(tiny, name):
    choices, _ = both_ways(
        tiny, messages=HELLO, n=4, seed=0, top_k=0, temperature=5, **following(SCHEMAS[name])
    )
    for choice in choices:
        assert choice["finish_reason"] == "stop"
        jsonschema_rs.validate(SCHEMAS[name], json.loads(choice["text"]), validate_formats=True)


@pytest.mark.parametrize(
    "options",
    [
        CAT,
        {"ignore_eos": True},
        {"min_tokens": 40},
        {"logit_bias": {2: 100}},
        {"logit_bias": {2: -100}},
    ],
)
def test_other_options_cannot_break_a_schema(server, options):
    reply = say(server, prompt="A", max_tokens=40, **following({"const": "a<|im_end|>"}), **options)
    assert json.loads(reply) == "a<|im_end|>"


@pytest.mark.parametrize(
    ("idle", "forbidding"),
    [
        ({"not": False}, {"not": {"maxItems": 0}}),
        ({"unevaluatedProperties": True, "unevaluatedItems": {}}, {"unevaluatedProperties": False}),
        (
            {"dependencies": {}, "dependentRequired": {}, "dependentSchemas": {}},
            {"dependentRequired": {"if": ["a"]}},
        ),
        ({"minContains": 2, "maxContains": 3}, {"contains": {"const": 1}, "minContains": 2}),
        ({"if": {"const": 1}, "then": True}, {"if": {"const": 1}, "then": False}),
        ({"then": False, "else": False}, {"if": {"const": 1}, "else": False}),
        ({"propertyNames": {"minLength": 0, "title": "Key"}}, {"minProperties": 2}),
        ({"uniqueItems": True, "maxItems": 1}, {"uniqueItems": True, "maxItems": 2}),
        ({"not": {"type": "null"}}, {"not": {"type": "null"}}),
        ({"contains": {"const": 1}, "minContains": 0}, {"contains": {"const": 1}}),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_only_where_it_forbids_something(
    tiny, idle, forbidding
):
    assert say(tiny, messages=HELLO, **following({"const": []} | idle)) == "[]"
    assert (
        "cannot be enforced"
        in error_of(post(tiny, messages=HELLO, **following(forbidding)))["message"]
    )


def test_json_object_gives_an_object(server):
    # Greedy, since a draw may open a key, which the bias then fills with braces to the end of the context.
    closes = {
        "logit_bias": dict.fromkeys(tokenize(server, "}"), 100),
        "temperature": 0,
        "max_tokens": 8,
    }
    assert (
        json.loads(say(server, messages=HELLO, response_format={"type": "json_object"}, **closes))
        == {}
    )


def test_a_reply_cut_short_says_so(tiny):
    reply = complete(tiny, messages=HELLO, max_tokens=2, **following(SCHEMAS["record"]))
    assert reply["choices"][0]["finish_reason"] == "length"


CHAIN = {f"d{link}": {"$ref": f"#/$defs/d{link + 1}"} for link in range(3400)} | {
    "d3400": {"type": "null"}
}
BAD_SCHEMAS = {
    "unknown type": {"type": "nonsense"},
    "bad pattern": {"type": "string", "pattern": "("},
    "missing reference": {"$ref": "#/$defs/absent"},
    "endless reference": {"$ref": "#"},
    "unsatisfiable": {"type": "integer", "minimum": 2, "maximum": 1},
    "unenforceable keyword": {"type": "array", "uniqueItems": True},
    "asks for leniency": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
    "overflows the compiler's stack": {
        "$defs": CHAIN,
        "allOf": [{"$ref": "#/$defs/d0"}, {"type": "null"}],
    },
    "too large": {"enum": [str(number) for number in range(30000)]},
    "not an object": "a string",
    "absent": None,
}


@pytest.mark.parametrize("name", BAD_SCHEMAS)
def test_a_schema_that_cannot_be_enforced_is_refused(tiny, name):
    for stream in (False, True):
        error = error_of(post(tiny, messages=HELLO, stream=stream, **following(BAD_SCHEMAS[name])))
        assert error["param"] == "response_format"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (BAD_SCHEMAS["bad pattern"], "unclosed group"),
        (BAD_SCHEMAS["endless reference"], "no token can follow"),
        (record(id={"enum": [1, 2**53 + 1]}), "9007199254740993 is beyond 2^53"),
        ({"anyOf": [{"const": {"id": [-(2**60)]}}]}, "-1152921504606846976 is beyond 2^53"),
        ({"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 1}, "Unsatisfiable"),
    ],
)
def test_a_refusal_gives_its_cause(tiny, schema, cause):
    message = error_of(post(tiny, messages=HELLO, **following(schema)))["message"]
    assert cause in message and len(message) < 200


def test_a_schema_that_fails_while_decoding_ends_in_an_error(tiny):
    endless = following(record(inner={"$ref": "#"}))
    assert error_of(post(tiny, messages=HELLO, **endless))["param"] == "response_format"
    response = post(tiny, messages=HELLO, stream=True, **endless)
    begun = response.status_code == 200  # if its first token was sent before the failure
    assert (events_of(response)[-1]["error"] if begun else error_of(response))[
        "param"
    ] == "response_format"


def test_what_the_vocabulary_cannot_spell_is_escaped_in_json_and_refused_elsewhere(server):
    text = "a\U00050000"  # SmolLM2 lacks the byte 0xf1
    assert json.loads(say(server, prompt="A", max_tokens=30, **following({"const": text}))) == text
    error = error_of(post(server, prompt="A", structured_outputs={"choice": [text]}))
    assert error["param"] == "structured_outputs"
    assert "Traceback" not in error["message"]


def test_references_are_never_fetched(tiny, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as mock:
        for target in (
            f"http://127.0.0.1:{mock.getsockname()[1]}/schema.json",
            (tmp_path / "schema.json").as_uri(),
        ):
            assert (
                error_of(post(tiny, messages=HELLO, **following({"$ref": target})))["param"]
                == "response_format"
            )
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()
