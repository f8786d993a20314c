"""Conversations that go on: stored responses, and truncation."""

import json
import time

import pytest
from servers import serving, wait_until

from api.calls import complete, named_events, post
from llamita.server.engine import RequestError
from llamita.server.http.protocols.responses_store import Store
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
    small, brief = Store(1, 1000), Store(1, 0.01)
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
        [Message.model_validate(each) for each in chat], 3, len, lambda kept: len(kept) <= most
    )
    assert "".join(each.role[0] for each in kept) == roles and cut.messages == len(chat) - len(kept)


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
