"""Tool calls in a chat: their wire format, what is enforced, and what is refused."""

import json
from datetime import datetime, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any, Literal

import jsonschema_rs
import openai
import pytest
from pydantic import UUID4, BaseModel, Field, HttpUrl, create_model

from api.calls import (
    HELLO,
    chat_both_ways,
    complete,
    error_of,
    function,
    post,
    record,
    say,
    tokenize,
)

FLAG = function("flag", record(on={"type": "boolean"}))
PING = function("ping")
WEATHER = function("get_weather", record(city={"type": "string"}))
WILD = {"seed": 0, "top_k": 0, "temperature": 5, "max_tokens": 1000}


def named(name):
    return {"type": "function", "function": {"name": name}}


def prompt_of(server, **body):
    response = server.http.post("/tokenize", json=body)
    assert response.status_code == 200, response.text
    return server.http.post("/detokenize", json=response.json()).json()["prompt"]


def called(arguments='{"city": "Zürich"}', **message):
    call = {
        "id": "a",
        "type": "function",
        "function": {"name": "get_weather", "arguments": arguments},
    }
    return {"role": "assistant", "tool_calls": [call], **message}


def test_the_default_model_calls_a_tool_and_reads_its_result(server):
    messages = [{"role": "user", "content": "What's the weather in Paris?"}]
    options = {"tools": [WEATHER], "temperature": 0, "max_tokens": 60}
    (choice,) = complete(server, messages=messages, tool_choice="required", **options)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert call["function"] == {"name": "get_weather", "arguments": '{"city": "Paris"}'}
    messages += [
        choice["message"],
        {"role": "tool", "tool_call_id": call["id"], "content": "Sunny, 21 C"},
    ]
    (answer,) = chat_both_ways(server, messages=messages, **options)
    assert "21" in answer["content"] and "<" not in answer["content"] and not answer["calls"]


def test_required_gives_calls_that_count_up_from_zero(tiny):
    replies = chat_both_ways(
        tiny, messages=HELLO, tools=[FLAG, PING], tool_choice="required", n=4, **WILD
    )
    assert {(reply["finish_reason"], reply["content"]) for reply in replies} == {("tool_calls", "")}
    assert max(len(reply["calls"]) for reply in replies) > 1
    allowed = {("ping", "{}"), ("flag", '{"on": true}'), ("flag", '{"on": false}')}
    assert {call for reply in replies for call in reply["calls"]} <= allowed


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"tool_choice": named("ping")}, {"ping"}),
        ({"tool_choice": named("ping"), "stop": ["tool", "}"]}, {"ping"}),
        ({"tool_choice": named("ping"), "response_format": {"type": "json_object"}}, {"ping"}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"ping", "flag"}),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [named("flag")]},
                },
                "parallel_tool_calls": False,
            },
            {"flag"},
        ),
    ],
)
def test_choices_that_allow_exactly_one_call(tiny, options, names):
    for reply in chat_both_ways(tiny, messages=HELLO, tools=[FLAG, PING], n=4, **WILD, **options):
        ((name, _),) = reply["calls"]
        assert name in names and reply["finish_reason"] == "tool_calls"


def test_none_keeps_the_prompt_and_its_cached_prefix_and_makes_no_call(granite):
    options = {
        "messages": [{"role": "user", "content": "What is the weather in Oslo?"}],
        "tools": [WEATHER],
    }
    options |= {"temperature": 0, "max_tokens": 40}
    auto, none = complete(granite, **options), complete(granite, tool_choice="none", **options)
    assert auto["choices"][0]["finish_reason"] == "tool_calls"
    assert (
        none["usage"]["prompt_tokens_details"]["cached_tokens"]
        > auto["usage"]["prompt_tokens"] - 33
    )
    message = none["choices"][0]["message"]
    assert "tool_calls" not in message and "tool_call" not in message["content"]


@pytest.mark.parametrize(("city", "written"), [("Oslo", '"Oslo"'), ("Zürich", '"Z\\u00f')])
def test_granite_calls_a_tool_unasked_as_it_would_with_no_grammar_and_reads_the_result(
    granite, city, written
):
    """The escape's last digit is the model's own toss-up between ü and ö, which rounding decides."""
    parameters = {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    }
    messages = [{"role": "user", "content": f"What is the weather in {city}?"}]
    options = {"tools": [function("get_weather", parameters)], "temperature": 0, "max_tokens": 80}
    message = complete(granite, messages=messages, **options)["choices"][0]["message"]
    (call,) = message["tool_calls"]
    prompt = granite.http.post("/tokenize", json={"messages": messages, **options}).json()["tokens"]
    assert (
        written
        in call["function"]["arguments"]
        in say(granite, prompt=prompt, temperature=0, max_tokens=80)
    )
    messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": "Snow, -3 C"}]
    (answer,) = chat_both_ways(granite, messages=messages, **options)
    assert "-3" in answer["content"] and not answer["calls"]


def test_none_gives_words_where_a_marker_is_several_tokens(server):
    result = {"role": "tool", "tool_call_id": "a", "content": "Sunny"}
    messages = [*HELLO, called(), result, {"role": "user", "content": "And in Rome?"}]
    reply = say(
        server, messages=messages, tools=[WEATHER], tool_choice="none", temperature=0, max_tokens=12
    )
    assert reply and "tool" not in reply.lower()


def test_granite_gives_arguments_in_its_own_order(granite):
    properties = {"days": {"type": "integer"}, "city": {"type": "string"}}
    tools = [
        function("get_forecast", {"type": "object", "properties": properties, "required": ["city"]})
    ]
    messages = [{"role": "user", "content": "Get the forecast for Oslo for 3 days."}]
    (reply,) = chat_both_ways(granite, messages=messages, tools=tools, temperature=0, max_tokens=60)
    assert json.loads(reply["calls"][0][1]) == {"city": "Oslo", "days": 3}


def test_under_auto_a_call_is_enforced_from_its_marker_which_may_be_a_special_token(thinker):
    (marker,) = tokenize(thinker, "<|tool_call|>")
    options = {
        "messages": HELLO,
        "tools": [FLAG],
        "logit_bias": {marker: 20},
        "parallel_tool_calls": False,
    }
    replies = chat_both_ways(thinker, n=4, **WILD, **options)
    assert any(reply["content"] for reply in replies)
    calls = [call for reply in replies for call in reply["calls"]]
    assert calls and set(calls) <= {("flag", '{"on": true}'), ("flag", '{"on": false}')}
    for reply in replies:
        assert "tool_call" not in reply["content"]
        assert reply["finish_reason"] == ("tool_calls" if reply["calls"] else "stop")


def test_a_cut_call_is_never_passed_off_as_whole(server):
    options = {"messages": HELLO, "tools": [FLAG], "tool_choice": named("flag"), "temperature": 0}
    length = complete(server, **options)["usage"]["completion_tokens"]
    cuts = [{"max_tokens": limit} for limit in (0, 2, length - 8, length - 1)]
    for cut in (*cuts, {"stop_token_ids": tokenize(server, "on")}):
        (reply,) = chat_both_ways(server, **options, **cut)
        assert (reply["finish_reason"], reply["content"]) == ("length", "")


def test_arguments_keep_their_characters_and_may_hold_markers(server):
    text = 'é語 "}]</tool_call>\\'
    tools = [function("say", record(text={"const": text}))]
    (reply,) = chat_both_ways(server, messages=HELLO, tools=tools, tool_choice=named("say"), seed=0)
    assert [(name, json.loads(arguments)) for name, arguments in reply["calls"]] == [
        ("say", {"text": text})
    ]


def test_tools_may_define_the_same_names(tiny):
    tools = [
        function(name, record(v={"$ref": "#/$defs/V"}) | {"$defs": {"V": {"const": name}}})
        for name in "ab"
    ]
    replies = chat_both_ways(tiny, messages=HELLO, tools=tools, tool_choice="required", n=4, **WILD)
    assert {call for reply in replies for call in reply["calls"]} == {
        ("a", '{"v": "a"}'),
        ("b", '{"v": "b"}'),
    }


def test_the_sdks_stream_helper_parses_a_call(server):
    class GetWeather(BaseModel):
        city: Literal["Paris", "Rome"]

    options = {
        "tools": [openai.pydantic_function_tool(GetWeather)],
        "tool_choice": "required",
        "temperature": 0,
    }
    messages = [{"role": "user", "content": "What's the weather in Rome?"}]
    with (
        openai.OpenAI(
            base_url=f"{server.url}/v1", api_key="unused", _strict_response_validation=True
        ) as client,
        client.chat.completions.stream(model="", messages=messages, **options) as events,
    ):
        (call,) = events.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == GetWeather(city="Rome")


def test_a_template_without_tools_gets_them_and_past_calls_as_text(server):
    result = {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "Sunny"}]}
    messages = [{"role": "system", "content": "Be brief."}, *HELLO, called(content=None), result]
    system, _, call, answer, _ = prompt_of(server, messages=messages, tools=[WEATHER]).split(
        "<|im_end|>"
    )
    assert "Be brief." in system and f"<tools>{json.dumps([WEATHER])}</tools>" in system
    assert call.endswith(
        '<tool_call>[{"name": "get_weather", "arguments": {"city": "Zürich"}}]</tool_call>'
    )
    assert "Sunny" in answer


def test_forms_of_a_past_call_that_mean_the_same(server):
    prompts = {
        prompt_of(server, messages=[*HELLO, called(arguments)])
        for arguments in ("{}", "", {}, None)
    }
    assert len(prompts) == 1 and '"arguments": {}}' in prompts.pop()


def test_a_call_that_was_cut_can_be_sent_back(server):
    arguments = r'{"city": "Z\u00fcrich", "days": [1, true]}'
    prompts = [
        prompt_of(server, messages=[*HELLO, called(arguments[:end])])
        for end in range(len(arguments))
    ]
    assert any('{"city": "Zür"}' in prompt for prompt in prompts)


class Tree(BaseModel):
    children: list["Tree"] = Field(max_length=1)


PYDANTIC_TYPES = [
    Decimal,
    Path,
    UUID4,
    IPv4Address,
    datetime,
    timedelta,
    bytes,
    tuple[int, bool],
    Any,
    Tree,
    HttpUrl,
]
PYDANTIC_TYPES += [set[int], dict[str, int], dict[Literal["a"], int], float | None]
ZOD_SCHEMAS = [
    {
        "type": "string",
        "format": "email",
        "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$",
    },
    {"type": "string", "format": "starts_with", "pattern": "^a.*"},
    {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
    {
        "type": "object",
        "propertyNames": {"type": "string"},
        "additionalProperties": {"type": "number"},
    },
    {"type": "array", "items": {"anyOf": [{"not": {}}, {"type": "string"}]}},
    {
        "type": "array",
        "items": [{"type": "string"}, {"type": "number"}],
        "minItems": 2,
        "maxItems": 2,
    },
    {"allOf": [{"properties": {name: {"type": "null"}}, "required": [name]} for name in "ab"]},
    {"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 3}]},
]


def test_what_pydantic_and_zod_write_is_accepted(thinker):
    schemas = [create_model("It", v=kind).model_json_schema() for kind in PYDANTIC_TYPES]
    schemas += [Tree.model_json_schema(), *(record(v=schema) for schema in ZOD_SCHEMAS)]
    tools = [function(f"t{index}", schema) for index, schema in enumerate(schemas)]
    assert complete(thinker, messages=HELLO, tools=tools, tool_choice="required", max_tokens=1)[
        "choices"
    ]


@pytest.mark.parametrize(
    "schema",
    [
        {
            "anyOf": [
                {"enum": [1.5]},
                {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"},
            ]
        },
        {"type": "object", "properties": {"a": {"type": "null"}}},
        {"type": "string", "format": "uuid4"},
        {"type": "string", "format": "path", "maxLength": 2},
        {"anyOf": [{"not": {}}, {"type": "boolean"}]},
        {"type": "string", "format": "e164", "pattern": r"^\+[1-9]\d{6}$"},
        {
            "type": "object",
            "propertyNames": {"enum": ["a", "b"]},
            "additionalProperties": {"type": "null"},
        },
    ],
    ids=str,
)
def test_random_weights_follow_a_schema_that_was_rewritten(tiny, schema):
    tools = [function("f", record(v=schema), strict=True)]
    for reply in chat_both_ways(
        tiny, messages=HELLO, tools=tools, tool_choice=named("f"), n=4, **WILD
    ):
        value = json.loads(reply["calls"][0][1])["v"]
        jsonschema_rs.validate(schema, value)
        if schema.get("format") == "uuid4":
            create_model("It", v=UUID4)(v=value)


def test_a_map_keeps_to_the_keys_of_an_enum(tiny):
    model = create_model(
        "It", v=(dict[Enum("Key", {"a": "a", "b": "b"}), bool], Field(min_length=1))
    )
    tools = [function("f", model.model_json_schema(), strict=True)]
    for reply in chat_both_ways(
        tiny, messages=HELLO, tools=tools, tool_choice=named("f"), n=4, **WILD
    ):
        assert model.model_validate_json(reply["calls"][0][1]).v


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "jwt"}, "jwt"),
        ({"type": "string", "pattern": "(?=a)"}, "look-ahead"),
        ({"type": "string", "pattern": r"\bword"}, "lookarounds"),
        ({"type": "string", "not": {"const": "a"}}, "not"),
        ({"$ref": "#/$defs/absent"}, "points at nothing"),
        ({"type": "string", "pattern": "("}, "unclosed group"),
        ({"type": "object", "properties": None}, "properties cannot be None"),
        ({"type": "float"}, "type cannot be"),
        ({"const": 2**60}, "beyond 2^53"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_only_when_strict(tiny, schema, cause):
    complete(tiny, messages=HELLO, tools=[function("f", record(v=schema))], max_tokens=1)
    error = error_of(
        post(tiny, messages=HELLO, tools=[PING, function("f", record(v=schema), strict=True)])
    )
    assert (
        error["param"] == "tools"
        and error["message"].startswith("tools: f:")
        and cause in error["message"]
    )


CHAIN = {f"d{link}": {"$ref": f"#/$defs/d{link + 1}"} for link in range(3400)} | {
    "d3400": {"type": "object"}
}
BAD = {
    "tools": [
        [PING, PING],
        [function("")],
        [function('a"b')],
        [{"type": "function"}],
        [{"type": "web_search"}],
        [function("f", {"type": "string"})],
        [function("f", {"properties": 5}, strict=True)],
        [
            function(
                "f",
                {"$defs": CHAIN, "allOf": [{"$ref": "#/$defs/d0"}, {"type": "object"}]},
                strict=True,
            )
        ],
        [function("f", record(v={"enum": list(map(str, range(30000)))}))],
        [function(f"f{index}") for index in range(129)],
    ],
    "tool_choice": ["sometimes", named("absent"), {"type": "function"}],
    "messages": [
        [*HELLO, called("{,")],
        [*HELLO, called("{}{}")],
        [*HELLO, called("[1]")],
        [*HELLO, called('{"a": "\\ud800"}')],
        [*HELLO, called("[" * 100_000)],
        [called(role="user", content="a")],
        [*HELLO, called(), {"role": "tool", "content": "a"}],
        [*HELLO, called(), {"role": "tool", "content": "a", "tool_call_id": "b"}],
    ],
    "response_format": [{"type": "json_schema", "schema": {"type": "nonsense"}}],
    "structured_outputs": [{"regex": "a+"}],
}


@pytest.mark.parametrize("field", BAD)
def test_bad_tools_and_histories_get_a_400_that_names_the_field(tiny, field):
    for value in BAD[field]:
        assert (
            error_of(post(tiny, **{"messages": HELLO, "tools": [PING], field: value}))["param"]
            == field
        ), value


def test_a_tool_that_fails_while_decoding_is_blamed(tiny):
    tools = [function("f", record(inner={"$ref": "#"}))]
    assert (
        error_of(post(tiny, messages=HELLO, tools=tools, tool_choice="required"))["param"]
        == "tools"
    )
