"""Conversations that go on: stored responses, and truncation."""

import asyncio
import json
import threading
import time

import pytest
from servers import serving, wait_until

from api.calls import complete, error_of, named_events, post
from llamita.server.engine import RequestError
from llamita.server.http.intake import MEDIUM_BYTES, SMALL_BYTES, Intake
from llamita.server.http.protocols.responses_request import ResponsesRequest
from llamita.server.http.protocols.responses_store import ResponseStore
from llamita.server.requests.caller import Caller
from llamita.server.requests.messages import Message
from llamita.server.requests.truncation import truncate

ROUTE = "/v1/responses"
BRIEF = {"temperature": 0, "max_output_tokens": 12}


def respond(server, **body):
    response = server.http.post(ROUTE, json=BRIEF | body)
    assert response.status_code == 200, response.text
    return response.json()


def gist(response):
    return response["usage"]["input_tokens"], response["output"][0]["content"]


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def short(tiny_model):
    with serving(model=tiny_model, threads=1, max_context=1024, log_format="json") as server:
        yield server


def test_three_ways_to_go_on_give_one_reply(server):
    opening, question = user("My name is Ada."), user("What is my name?")
    first = respond(server, input=[opening], instructions="This is not carried over.")
    (item,) = first["output"]
    whole = respond(server, input=[opening, item, question])
    second = respond(server, input=question["content"], previous_response_id=first["id"])
    assert (
        first["store"]
        and second["previous_response_id"] == first["id"]
        and gist(second) == gist(whole)
    )
    for reference in ({"type": "item_reference", "id": item["id"]}, {"id": item["id"]}):
        assert gist(respond(server, input=[opening, reference, question])) == gist(whole)
    third = respond(server, input="Thanks.", previous_response_id=second["id"])
    assert gist(third) == gist(
        respond(server, input=[opening, item, question, *whole["output"], user("Thanks.")])
    )


def test_a_streamed_call_is_answered_by_its_id(granite):
    tools = [
        {
            "type": "function",
            "name": "get_weather",
            "parameters": {"properties": {"city": {"type": "string"}}},
        }
    ]
    body = {
        "input": "What is the weather in Paris?",
        "tools": tools,
        "temperature": 0,
        "stream": True,
    }
    first = named_events(granite.http.post(ROUTE, json=body))[-1]["response"]
    result = {
        "type": "function_call_output",
        "call_id": first["output"][0]["call_id"],
        "output": "21 C",
    }
    second = respond(
        granite, input=[result], tools=tools, previous_response_id=first["id"], max_output_tokens=40
    )
    assert "21" in second["output"][0]["content"][0]["text"]


def test_what_is_not_stored_or_is_deleted_gets_a_404(server):
    kept, unkept = respond(server, input="Hi"), respond(server, input="Hi", store=False)
    assert server.http.get(f"{ROUTE}/{kept['id']}").json() == kept and not unkept["store"]
    assert server.http.delete(f"{ROUTE}/{kept['id']}").json()["deleted"]
    for gone in (kept, unkept):
        for response in (
            server.http.get(f"{ROUTE}/{gone['id']}"),
            server.http.post(ROUTE, json={"input": "Hi", "previous_response_id": gone["id"]}),
            server.http.post(ROUTE, json={"input": [{"id": gone["output"][0]["id"]}]}),
        ):
            assert response.status_code == 404 and "has expired, or was not stored" in response.text


def test_the_store_is_bounded_in_bytes_and_in_age():
    small, brief = ResponseStore(1, 1000), ResponseStore(1, 0.01)
    for id in "abc":
        small.put("item", id, bytes(400_000))
        assert small.get("item", "a", None, "")
    brief.put("item", "b", b"1")
    time.sleep(0.02)
    for store in (small, brief):
        with pytest.raises(RequestError, match="has expired"):
            store.get("item", "b", None, "")


def test_references_cannot_multiply_a_body(short):
    item = respond(short, input="Hi", max_output_tokens=900, ignore_eos=True)["output"][0]
    response = short.http.post(ROUTE, json={"input": [{"id": item["id"]}] * 4000})
    assert response.status_code == 400 and "the stored conversation has over" in response.text


def test_only_a_digest_of_the_id_is_shown(server):
    id = respond(server, input="Hi")["id"]
    listing = server.http.get("/stats/requests")
    shown = listing.json()["data"][0]["id"]
    assert id[5:] not in listing.text + server.log.read_text() and shown in server.log.read_text()
    assert server.http.get(f"/stats/requests/{id}").json() == listing.json()["data"][0] | {"id": id}
    assert (
        server.http.post(ROUTE, json={"input": "Hi", "previous_response_id": shown}).status_code
        == 404
    )


def test_a_long_chat_is_cut_seldom_so_the_cache_hits(short):
    messages, replies = [{"role": "system", "content": "Be brief."}], []
    for turn in range(60):
        messages.append(user(f"{turn}: " + "the work " * 10))
        replies.append(complete(short, messages=messages, max_tokens=4, truncation="auto"))
        messages.append({"role": "assistant", "content": "of the license"})
    dropped = [reply["truncated"]["messages"] for reply in replies]
    assert dropped == sorted(dropped) and dropped[0] == 0 and 3 < len(set(dropped)) < 12
    for reply, before, now in zip(replies[1:], dropped, dropped[1:], strict=False):
        assert reply["usage"]["prompt_tokens"] <= 1020
        assert before != now or reply["timings"]["prompt_n"] < 110
    kept = complete(short, messages=[messages[0], *messages[1 + dropped[-1] : -1]], max_tokens=4)
    assert (
        kept["usage"]["prompt_tokens"] == replies[-1]["usage"]["prompt_tokens"]
        and "truncated" not in kept
    )
    assert post(short, messages=messages).json()["error"]["code"] == "context_length_exceeded"
    response = respond(short, input=messages[:-1], max_output_tokens=4, truncation="auto")
    assert (response["truncation"], response["truncated"]) == ("auto", replies[-1]["truncated"])
    last_alone = post(short, messages=[*messages, user("the " * 2000)], truncation="auto")
    assert last_alone.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(("most", "roles"), [(8, "suautaua"), (7, "sua"), (1, "sua")])
def test_a_call_goes_only_with_its_result(most, roles):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
    result, reply = (
        {"role": "tool", "tool_call_id": "1", "content": "r"},
        {"role": "assistant", "content": "a"},
    )
    chat = [
        {"role": "system", "content": "s"},
        user("1"),
        reply,
        user("2"),
        call,
        user("3"),
        result,
        reply,
        user("4"),
        reply,
    ]
    kept, cut = truncate(
        [Message.model_validate(each) for each in chat], 1000, len, lambda kept: len(kept) <= most
    )
    assert "".join(each.role[0] for each in kept) == roles and cut["messages"] == len(chat) - len(
        kept
    )


def steps(count, between=()):
    for number in range(count):
        call = {"id": str(number), "function": {"name": "read"}}
        yield {"role": "assistant", "tool_calls": [call]}
        yield {
            "role": "tool",
            "tool_call_id": str(number),
            "content": f"{number} " + "the work " * 40,
        }
        yield from between


def kept_of(chat, room):
    def fits(messages):
        return sum(len(each.content) for each in messages) <= room

    kept, _ = truncate([Message.model_validate(each) for each in chat], room, len, fits)
    assert fits(kept)
    return [each.content[:4] for each in kept if each.content]


@pytest.mark.parametrize(
    "between", [[], [user("Go on.")], [{"role": "assistant", "content": "So"}]]
)
def test_a_long_task_keeps_its_words_and_loses_its_earliest_calls(between):
    earlier = [user("Old"), {"role": "assistant", "content": "Done"}]
    kept = kept_of([*earlier, user("Rule"), user("Task"), *steps(10, between)], 1500)
    results = [each for each in kept if each[0].isdigit()]
    assert kept[:2] == ["Rule", "Task"] and 1 < len(results) < 5
    assert results == [f"{number} th" for number in range(10 - len(results), 10)]


def test_a_task_that_fits_loses_no_call():
    for size in range(400, 4000, 400):
        chat = [
            user("a" * size),
            {"role": "assistant", "content": "Done"},
            user("Task"),
            *steps(10),
        ]
        assert len(kept_of(chat, 4000)) == 11


def test_a_long_task_is_cut_on_every_route(short):
    chat = [user("Task"), *steps(14)]
    items, turns = chat[:1], chat[:1]
    for result in chat[2::2]:
        id, text = result["tool_call_id"], result["content"]
        items.append({"type": "function_call", "call_id": id, "name": "read"})
        items.append({"type": "function_call_output", "call_id": id, "output": text})
        call = {"type": "tool_use", "id": id, "name": "read", "input": {}}
        turns.append({"role": "assistant", "content": [call]})
        turns.append(user([{"type": "tool_result", "tool_use_id": id, "content": text}]))
    options = {"max_tokens": 2, "truncation": "auto"}
    dropped = complete(short, messages=chat, **options)["truncated"]
    assert 0 < dropped["messages"] < 26 and dropped["messages"] % 2 == 0
    response = respond(short, input=items, max_output_tokens=2, truncation="auto")
    message = short.http.post("/v1/messages", json={"messages": turns, **options}).json()
    assert response["truncated"] == message["truncated"] == dropped


@pytest.mark.parametrize("turns", [1, 1000])
def test_what_is_dropped_is_not_tokenized(turns):
    turn = [user("word " * (700_000 // turns)), {"role": "assistant", "content": "Yes"}]
    chat, read = [Message.model_validate(each) for each in [*turn * turns, user("more")]], []

    def count(text):
        read.append(len(text))
        return len(text.split())

    kept, dropped = truncate(
        chat, 2000, count, lambda kept: sum(count(each.content) for each in kept) <= 2000
    )
    assert kept[-1].content == "more" and sum(read) < 100_000
    assert dropped["tokens"] == pytest.approx(700_000, rel=0.02)


@pytest.mark.parametrize(
    ("size", "lane"), [(10, "_plain"), (SMALL_BYTES, "_medium"), (MEDIUM_BYTES, "_large")]
)
@pytest.mark.parametrize("body", [{"previous_response_id": "a"}, {"input": [{"id": "a"}]}])
def test_a_request_is_queued_by_what_it_recalls(body, size, lane):
    store, intake = ResponseStore(8, 1000), Intake(lambda: None, 1)
    for kind in ("history", "item"):
        store.put(kind, "a", json.dumps([user("a" * size)]).encode())

    def work(request, caller):
        request.recall(store, caller)
        return threading.current_thread()

    sent = bytearray(json.dumps(body).encode())
    thread = asyncio.run(intake._prepare(sent, ResponsesRequest, work, Caller(may_wait=False)))
    assert thread in getattr(intake, lane)._threads._threads


def test_a_response_can_be_continued_with_no_input(short):
    first = respond(short, input="Hi")
    expected = gist(respond(short, input=[user("Hi"), *first["output"]]))
    for nothing in ({}, {"input": []}):
        assert gist(respond(short, previous_response_id=first["id"], **nothing)) == expected
        assert error_of(short.http.post(ROUTE, json=nothing))["param"] == "input"


def test_what_a_stored_response_only_repeats_is_bounded(short):
    most = {f"{number:064}": "v" * 512 for number in range(16)}
    assert respond(short, input="Hi", metadata=most)["metadata"] == most
    long = "v" * 200_000
    for field, value in [
        *(
            ("metadata", each)
            for each in (most | {"a": "b"}, {"k" * 65: "v"}, {"k": "v" * 513}, {"k": [long]})
        ),
        ("text", {"format": {"type": "json_schema", "schema": {}, "name": long}}),
        ("tool_choice", {"type": "allowed_tools", "mode": "auto", "tools": [], "more": long}),
    ]:
        assert (
            error_of(short.http.post(ROUTE, json={"input": "Hi", field: value}))["param"] == field
        )


def test_a_response_is_json_whatever_numbers_it_repeats(short):
    format = '{"type": "json_schema", "schema": {"type": "number", "maximum": 1e999}}'
    body = f'{{"input": "Hi", "max_output_tokens": 2, "text": {{"format": {format}}}}}'
    response = short.http.post(ROUTE, content=body)
    assert response.status_code == 200 and "Infinity" not in response.text


def test_the_log_as_json_has_the_callers_ids_and_a_refusals_code(short):
    trace = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
    headers = {"x-request-id": "mine status=200", "traceparent": trace}
    for name in (None, "other"):
        short.http.post("/v1/completions", json={"model": name, "prompt": "a"}, headers=headers)
    wait_until(lambda: short.log.read_text().count('"traceparent"') == 2)
    *_, done, refused = map(json.loads, short.log.read_text().splitlines())
    for line in (done, refused):
        assert (line["caller_id"], line["traceparent"], line["level"]) == (
            "mine%20status%3D200",
            trace,
            "info",
        )
        assert line["time"].startswith(time.strftime("%Y-", time.gmtime()))
    assert (done["outcome"], done["prompt_n"]) == ("completed", 2)
    assert (refused["status"], refused["code"]) == (404, "model_not_found")


@pytest.mark.parametrize(("reminder", "all_stay"), [("note", True), ("note" * 25, False)])
def test_late_system_messages_go_only_if_they_cannot_all_stay(reminder, all_stay):
    turn = [user("word " * 30), {"role": "assistant", "content": "ok"}]
    turn.append({"role": "system", "content": reminder})
    kept = kept_of([{"role": "system", "content": "lead"}, *turn * 20, user("last")], 900)
    assert (kept[0], kept[-1]) == ("lead", "last") and "word" in kept
    assert (kept.count("note") == 20) == all_stay
