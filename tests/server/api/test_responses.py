"""`/v1/responses`. Every reply and event is validated by the openai SDK's own types."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from api.calls import CAT, HELLO, complete, error_of, function, record, tokenize
from api.faults import fault
from llamita.server.http.protocols.responses_request import ResponsesRequest

ROUTE = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)
FLAG = {"type": "function", **function("flag", record(on={"type": "boolean"}))["function"]}
WILD = {"seed": 0, "top_k": 0, "temperature": 5}


def events_of(server, **body):
    response = server.http.post(ROUTE, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {EVENT.validate_python(events[-1]).type}"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def text_of(item):
    return (
        item["content"][0]["text"]
        if "content" in item
        else item.get("arguments", item.get("input"))
    )


def respond(server, **body):
    """The whole response, having checked that a stream tells of each of its items in full, and ends with the same."""
    response = server.http.post(ROUTE, json=body)
    assert response.status_code == 200, response.text
    Response.model_validate(whole := response.json())
    created, started, *middle, last = events_of(server, **body)
    streamed = last["response"]
    assert (created["type"], started["type"]) == ("response.created", "response.in_progress")
    assert (last["type"], streamed["id"]) == (
        f"response.{whole['status']}",
        created["response"]["id"],
    )
    assert [event["output_index"] for event in middle] == sorted(
        event["output_index"] for event in middle
    )
    for index, (item, same) in enumerate(zip(streamed["output"], whole["output"], strict=True)):
        added, *inner, done = (event for event in middle if event["output_index"] == index)
        assert (added["type"], added["item"]["id"], done["item"]) == (
            "response.output_item.added",
            item["id"],
            item,
        )
        assert {event["item_id"] for event in inner} == {item["id"]}
        assert "".join(event.get("delta", "") for event in inner) == text_of(item) == text_of(same)
        ends = [event["type"].rpartition(".")[2] for event in inner if "delta" not in event]
        assert ends == (["done"] if "call_id" in item else ["added", "done", "done"])
        assert item["status"] == same["status"]
    assert streamed["usage"]["output_tokens"] == whole["usage"]["output_tokens"]
    assert all(
        name in reply for reply in (whole, streamed) for name in ("timings", "memory", "backends")
    )
    return whole


def test_text_and_items_mean_what_a_chat_does(server):
    options = {"seed": 1, "max_tokens": 6}
    chat = complete(
        server, messages=[{"role": "system", "content": "Be brief."}, *HELLO], **options
    )
    parts = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]}
    ]
    for given in ("Hello", HELLO, parts):
        reply = respond(server, input=given, instructions="Be brief.", seed=1, max_output_tokens=6)
        assert list(map(text_of, reply["output"])) == [chat["choices"][0]["message"]["content"]]
        assert reply["usage"]["total_tokens"] == chat["usage"]["total_tokens"]
    assert server.http.get(f"/stats/requests/{reply['id']}").json()["timings"] == reply["timings"]


def test_a_cut_reply_is_incomplete_and_an_empty_one_still_has_a_message(server):
    cut = respond(server, input="Hello", max_output_tokens=2, **CAT)
    assert (cut["status"], cut["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [(text_of(item), item["status"]) for item in cut["output"]] == [
        (" cat cat", "incomplete")
    ]
    empty = respond(server, input="Hello", logit_bias={2: 100})
    assert (empty["status"], list(map(text_of, empty["output"]))) == ("completed", [""])


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "flag"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "flag"}],
        },
    ],
    ids=["required", "named", "allowed"],
)
def test_a_tool_choice_is_enforced(tiny, choice):
    reply = respond(tiny, input="Hello", tools=[FLAG], tool_choice=choice, **WILD)
    assert reply["status"] == "completed" and reply["tool_choice"] == choice
    assert {
        (item["name"], type(json.loads(item["arguments"])["on"])) for item in reply["output"]
    } == {("flag", bool)}


def test_reasoning_and_calls_are_items_that_come_back_as_input(thinker):
    (end,) = tokenize(thinker, "</think>")
    options = {
        "tools": [FLAG],
        "tool_choice": {"type": "function", "name": "flag"},
        "logit_bias": {end: 10},
        **WILD,
    }
    options["chat_template_kwargs"] = {"opening": "<think>"}
    whole = respond(thinker, input="Hello", **options)
    cut = respond(
        thinker, input="Hello", max_output_tokens=whole["usage"]["output_tokens"] - 6, **options
    )
    assert (
        0
        < whole["usage"]["output_tokens_details"]["reasoning_tokens"]
        < whole["usage"]["output_tokens"]
    )
    for reply, status in ((whole, "completed"), (cut, "incomplete")):
        thought, call = reply["output"]
        assert (thought["type"], call["status"]) == ("reasoning", status)
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Done"}
        again = respond(
            thinker,
            input=[*HELLO, thought, call, result],
            tools=[FLAG],
            max_output_tokens=1,
            seed=0,
        )
        made = {"id": "a", "function": {"name": "flag", "arguments": call["arguments"]}}
        messages = [*HELLO, {"role": "assistant", "tool_calls": [made]}]
        messages.append({"role": "tool", "tool_call_id": "a", "content": "Done"})
        chat = complete(
            thinker, messages=messages, tools=[function("flag", FLAG["parameters"])], max_tokens=1
        )
        assert again["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]


PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "regex", "definition": '[a"]\n'},
}
SWITCHES = {"type": "namespace", "name": "mcp__home", "description": "The house.", "tools": [FLAG]}
CODEX = [{"type": "web_search"}, PATCH, SWITCHES]


def test_namespace_and_custom_tools_make_a_round_trip_and_hosted_ones_are_left_out(tiny):
    options = {"tools": CODEX, **WILD}
    custom, member = (
        respond(tiny, input="Hello", tool_choice=choice, **options)
        for choice in ({"type": "custom", "name": "patch"}, {"type": "function", "name": "flag"})
    )
    assert [tool["type"] for tool in custom["tools"]] == ["custom", "namespace"]
    (patch,), (flag,) = custom["output"], member["output"]
    assert (patch["type"], patch["name"]) == ("custom_tool_call", "patch") and patch["input"] in (
        "a\n",
        '"\n',
    )
    assert (flag["type"], flag["namespace"], flag["name"]) == ("function_call", "mcp__home", "flag")
    results = [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "Done"}
        for call in (patch, flag)
    ]
    history = {"input": [*HELLO, patch, flag, *results], "max_output_tokens": 1, "seed": 0}
    with_hosted, without = (respond(tiny, tools=tools, **history) for tools in (CODEX, CODEX[1:]))
    assert with_hosted["usage"]["input_tokens"] == without["usage"]["input_tokens"]


def test_reasoning_items_in_a_row_are_all_kept():
    thoughts = [
        {"type": "reasoning", "content": "One."},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Two."}]},
    ]
    request = ResponsesRequest(input=[*HELLO, *thoughts, {"role": "assistant", "content": "Hi"}])
    assert request.as_request().messages[1].reasoning_content == "One.\n\nTwo."


def test_hints_and_unknown_keys_are_accepted(tiny):
    hints = {
        "n": 1,
        "store": True,
        "truncation": "auto",
        "service_tier": "flex",
        "prompt_cache_key": "a",
        "later": 1,
    }
    assert respond(
        tiny, input="Hello", max_output_tokens=1, seed=0, reasoning={"effort": "low"}, **hints
    )["output"]


def test_the_sdks_helpers_parse_a_format_and_take_back_a_message(server):
    class Person(BaseModel):
        name: str
        age: int

    asked = [{"role": "user", "content": "As JSON: Alice is 31."}]
    options = {"model": "", "text_format": Person, "temperature": 0}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        with client.responses.stream(input=asked, **options) as events:
            first = events.get_final_response()
        second = client.responses.parse(
            input=[*asked, *first.output, {"role": "user", "content": "Bob is 40."}], **options
        )
    assert (first.output_parsed, second.output_parsed) == (
        Person(name="Alice", age=31),
        Person(name="Bob", age=40),
    )


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("conversation", "conv_1", "use previous_response_id"),
        ("background", True, "not supported"),
        ("tool_choice", {"type": "web_search"}, "hosted"),
        ("n", 2, "not supported"),
        ("logprobs", True, "not supported"),
        ("tools", [FLAG, FLAG], "two have"),
        ("tools", [{"type": "function", "name": "a b"}], "name"),
        ("tool_choice", "required", "no tool"),
        ("input", [], "at least 1"),
        ("input", [{"type": "computer_call"}], "computer_call"),
        ("input", [{"role": "user", "content": [{"type": "input_image"}]}], "input_image"),
        (
            "input",
            [{"type": "function_call_output", "call_id": "a", "output": ""}],
            "no earlier call",
        ),
        (
            "input",
            [{"type": "function_call", "call_id": "a", "name": "f", "arguments": "{,"}],
            "arguments",
        ),
        ("input", "cat " * 5000, "maximum context length"),
        (
            "text",
            {"format": {"type": "json_schema", "name": "it", "schema": {"type": "nonsense"}}},
            "nonsense",
        ),
        (
            "text",
            {"format": {"type": "json_schema", "schema": record(inner={"$ref": "#"})}},
            "cannot be enforced",
        ),
        ("max_output_tokens", -1, "max_output_tokens"),
        ("top_logprobs", 2, "logprobs"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_names_the_field_and_the_cause(tiny, field, value, words):
    error = error_of(tiny.http.post(ROUTE, json={"input": "Hello", field: value}))
    assert error["param"] == field and words in error["message"], error


def test_a_stream_that_has_begun_ends_as_failed(tiny):
    with fault(tiny, "raise", 2000):
        *_, error, last = events_of(tiny, input="Hello", ignore_eos=True, max_output_tokens=3000)
    assert (error["type"], last["type"], last["response"]["status"]) == (
        "error",
        "response.failed",
        "failed",
    )
    assert "an injected fault" in last["response"]["error"]["message"]


@pytest.mark.parametrize(
    ("field", "value", "own_name"),
    [
        ("response_format", {"type": "json_object"}, "text.format"),
        ("max_completion_tokens", 2, "max_output_tokens"),
    ],
)
def test_a_chats_field_is_refused_with_its_name_here(server, field, value, own_name):
    reply = server.http.post("/v1/responses", json={"input": "Hello", field: value})
    assert reply.status_code == 400 and own_name in reply.json()["error"]["message"]
