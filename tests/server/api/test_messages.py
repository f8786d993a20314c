"""Anthropic's protocol. `make clients-check` also runs its SDK."""

import json
import re
from types import SimpleNamespace

import httpx
import pytest

from api.calls import CAT, HELLO, complete, named_events, record
from llamita.model.replies.parser import CallPiece
from llamita.server.http.protocols.messages import MessagesFormatter
from llamita.server.http.protocols.messages_request import MessagesRequest
from llamita.server.requests.events import Delta, Summary, Usage

ROUTE = "/v1/messages"
WEATHER = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "input_schema": record(city={"type": "string"}),
}


def both_ways(server, **body):
    """The whole message, having checked that its stream builds the same."""
    body = {"messages": HELLO, "max_tokens": 60, "temperature": 0} | body
    response = server.http.post(ROUTE, json=body)
    assert response.status_code == 200, response.text
    message, blocks, is_open = response.json(), [], False
    start, *events, ending, stop = named_events(
        server.http.post(ROUTE, json=body | {"stream": True})
    )
    assert (start["type"], start["message"]["content"], stop) == (
        "message_start",
        [],
        {"type": "message_stop"},
    )
    for event in events:
        assert is_open == (event["type"] != "content_block_start")
        is_open = event["type"] != "content_block_stop"
        blocks += [event["content_block"]] if "content_block" in event else []
        assert event["index"] == len(blocks) - 1
        for field in event.get("delta", {}).keys() - {"type"}:
            blocks[-1][field] = blocks[-1].get(field, "") + event["delta"][field]
    for block, whole in zip(blocks, message["content"], strict=True):
        if block["type"] == "tool_use":
            block |= {"input": json.loads(block.pop("partial_json")), "id": whole["id"]}
        assert block == whole
    assert not is_open and ending["delta"].items() <= message.items()
    assert ending["usage"]["output_tokens"] == message["usage"]["output_tokens"]
    assert ending["timings"]["predicted_n"] == message["timings"]["predicted_n"]
    return message


def test_a_message_is_the_chats_reply_and_its_tokens_can_be_counted(server):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    message = both_ways(server, messages=question, system=system)
    chat = complete(
        server, messages=[{"role": "system", "content": "Be brief."}, *question], temperature=0
    )
    assert message["content"] == [
        {"type": "text", "text": chat["choices"][0]["message"]["content"]}
    ]
    assert (message["role"], message["stop_reason"]) == ("assistant", "end_turn")
    counted = server.http.post(
        f"{ROUTE}/count_tokens", json={"messages": question, "system": system}
    )
    usage = message["usage"]
    assert counted.json() == {"input_tokens": chat["usage"]["prompt_tokens"]}
    assert (
        usage["input_tokens"] + usage["cache_read_input_tokens"] == chat["usage"]["prompt_tokens"]
    )


def test_why_it_stopped(server, tiny):
    assert both_ways(server, max_tokens=2, **CAT)["stop_reason"] == "max_tokens"
    message = both_ways(server, stop_sequences=["dog", "t ca"], **CAT)
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "t ca")
    assert message["content"] == [{"type": "text", "text": " ca"}]
    long = [{"role": "user", "content": "the " * 4050}]
    message = both_ways(tiny, messages=long, max_tokens=32000, ignore_eos=True)
    assert message["stop_reason"] == "model_context_window_exceeded"


def test_a_last_turn_of_the_assistant_is_continued(server):
    turns = [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "The capital of France is"},
    ]
    assert both_ways(server, messages=turns)["content"][0]["text"].startswith(" Paris")


def test_a_tool_round_trip(granite):
    question = {"role": "user", "content": "What is the weather in Paris?"}
    tools = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]
    message = both_ways(granite, messages=[question], tools=tools)
    (call,) = message["content"]
    assert (message["stop_reason"], call["name"], call["input"]) == (
        "tool_use",
        "get_weather",
        {"city": "Paris"},
    )
    result = {
        "type": "tool_result",
        "tool_use_id": call["id"],
        "content": [{"type": "text", "text": "21 C"}],
    }
    turns = [
        question,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    assert "21" in both_ways(granite, messages=turns, tools=tools)["content"][0]["text"]
    never = both_ways(granite, messages=[question], tools=tools, tool_choice={"type": "none"})
    assert [block["type"] for block in never["content"]] == ["text"]


def test_a_format(server):
    format = {"type": "json_schema", "schema": record(happy={"type": "boolean"})}
    (block,) = both_ways(server, output_config={"format": format})["content"]
    assert json.loads(block["text"]).keys() == {"happy"}


def test_thinking_is_a_block_that_can_be_sent_back(thinker):
    begun = [*HELLO, {"role": "assistant", "content": "<think>"}]
    message = both_ways(
        thinker, messages=begun, max_tokens=5, ignore_eos=True, thinking={"type": "adaptive"}
    )
    (block,) = message["content"]
    assert block["type"] == "thinking" and block["thinking"]
    both_ways(
        thinker, messages=[*HELLO, {"role": "assistant", "content": [block]}, *HELLO], max_tokens=2
    )


@pytest.mark.parametrize(
    ("body", "status", "kind", "words"),
    [
        ({"messages": []}, 400, "invalid_request_error", "messages"),
        ({"model": "claude"}, 404, "not_found_error", "LLAMITA_MODEL_NAMES"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            400,
            "invalid_request_error",
            "'image'",
        ),
        ({"tool_choice": {"type": "any"}}, 400, "invalid_request_error", "no tool to call"),
    ],
)
def test_errors_have_anthropics_form(server, body, status, kind, words):
    response = server.http.post(ROUTE, json={"messages": HELLO, "max_tokens": 1} | body)
    reply = response.json()
    assert (response.status_code, reply["type"], reply["error"]["type"]) == (status, "error", kind)
    assert words in reply["error"]["message"] and response.headers["request-id"]


def count(server, **body):
    return server.http.post(f"{ROUTE}/count_tokens", json=body).json()["input_tokens"]


def text_blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_claude_codes_billing_header_is_not_in_the_prompt(tiny):
    header = "x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch=fa690;"
    plain = count(tiny, messages=HELLO, system="Be brief.")
    forms = (
        text_blocks(header, "Be brief."),
        text_blocks("Be brief.", header),
        f"{header}\nBe brief.",
    )
    for system in forms:
        assert count(tiny, messages=HELLO, system=system) == plain
        chat = complete(
            tiny, messages=[{"role": "system", "content": system}, *HELLO], max_tokens=1
        )
        assert chat["usage"]["prompt_tokens"] == plain
    assert count(tiny, messages=HELLO, system=header) == count(tiny, messages=HELLO)
    assert count(tiny, messages=[{"role": "user", "content": header}]) > plain


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_is_refused_in_the_words_that_clients_know(tiny, stream):
    def refusal(words):
        body = {"messages": [{"role": "user", "content": "the " * words}], "stream": stream}
        error = tiny.http.post(ROUTE, json=body | {"max_tokens": 32000}).json()["error"]
        return int(
            re.fullmatch(r"prompt is too long: (\d+) tokens > 4096 maximum", error["message"])[1]
        )

    around = count(tiny, messages=[{"role": "user", "content": "the " * 10}]) - 10
    assert (refusal(5000), refusal(4096 - around)) == (5000 + around, 4097)
    assert refusal(100_000) == pytest.approx(100_000, rel=0.01)


def test_search_results_and_tool_references_are_text():
    found = {
        "type": "search_result",
        "title": "Oslo",
        "source": "atlas",
        "content": text_blocks("Cold", "Wet"),
    }
    blocks = [found, {"type": "tool_reference", "tool_name": "get_weather"}]
    turns = [
        {"role": "user", "content": blocks},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "find", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": blocks}],
        },
    ]
    question, _, result = MessagesRequest(messages=turns).as_request().messages
    assert question.content == result.content == "Oslo (atlas)\nCold\nWet\nTool: get_weather"


def test_a_number_beyond_doubles_is_written_as_json():
    arguments = '{"a":[1e999,-1e999],"b":"Infinity \\" NaN"}'
    call = CallPiece(0, "call_1", "f", arguments, True)
    delta, usage = Delta(0, True, 1, "", "", False, [call], None, None), Usage(1, 0, 1)
    job = SimpleNamespace(events=lambda limit, runs: [delta], usage=lambda tokens: usage)
    formatter = MessagesFormatter(MessagesRequest(messages=HELLO), job, "model")
    assert f'"input":{arguments}' in formatter.whole(Summary(usage, {}))


def test_the_key_may_come_as_x_api_key(tiny):
    def post(key):
        body = {"messages": HELLO, "max_tokens": 1}
        return httpx.post(tiny.url + ROUTE, json=body, headers={"x-api-key": key}, trust_env=False)

    assert post("sesame").status_code == 200
    assert post("barley").json()["error"]["type"] == "authentication_error"
