"""Requests as the tests make them, and the checks that every reply must pass."""

import json
import socket
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families
from servers import wait_until

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
CAT = {"logit_bias": {"2644": 100}}  # SmolLM2 then says " cat cat cat"
HELLO = [{"role": "user", "content": "Hello"}]


def route(body):
    if "input" in body:
        return "/v1/embeddings"
    return CHAT if "messages" in body else TEXT


def post(server, **body):
    return server.http.post(route(body), content=json.dumps(body))


def complete(server, **body):
    response = post(server, **body)
    assert response.status_code == 200, response.text
    return response.json()


def text_of(choice):
    return (
        choice["text"]
        if "text" in choice
        else (choice.get("message") or choice["delta"]).get("content", "")
    )


def say(server, **body):
    (choice,) = complete(server, **body)["choices"]
    return text_of(choice)


def events_of(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "text/event-stream"
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") and len(event.splitlines()) == 1 for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


def named_events(response):
    """Of a protocol whose events have names."""
    assert response.status_code == 200, response.text
    events = []
    for text in response.text.split("\n\n")[:-1]:
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def stream(server, **body):
    return events_of(post(server, stream=True, **body))


def join(choices):
    """Whole choices or their chunks, as one record for each index."""
    joined = {}
    for choice in choices:
        whole = joined.setdefault(
            choice["index"], {"text": "", "logprobs": {}, "finish_reason": None}
        )
        assert whole["finish_reason"] is None, "a chunk came after its choice had finished"
        whole["text"] += text_of(choice)
        whole["finish_reason"] = choice["finish_reason"]
        for name, values in (choice["logprobs"] or {}).items():
            whole["logprobs"].setdefault(name, []).extend(values or [])
    return [joined[index] for index in range(len(joined))]


def both_ways(server, **body):
    """The choices and the usage, having checked that a stream gives the same as a whole reply."""
    whole = complete(server, **body)
    events = stream(server, stream_options={"include_usage": True}, **body)
    choices = join(whole["choices"])
    assert join(choice for event in events for choice in event["choices"]) == choices
    for count in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert events[-1]["usage"][count] == whole["usage"][count]
    return choices, whole["usage"]


def error_of(response, status=400):
    assert response.status_code == status, response.text[:500]
    assert response.headers["content-type"] == "application/json"
    assert response.headers["x-request-id"]
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def tokenize(server, prompt):
    return server.http.post(
        "/tokenize", json={"prompt": prompt, "add_special_tokens": False}
    ).json()["tokens"]


def stats(server):
    return server.http.get("/stats").json()


def metrics(server):
    """Values by a sample's name and its labels' values."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (each.name, *each.labels.values()): each.value
        for family in families
        for each in family.samples
    }


def wait_until_idle(server):
    def idle():
        now = stats(server)
        return (
            now["requests"]["running"]
            == now["requests"]["waiting"]
            == now["kv"]["blocks_in_use"]
            == 0
        )

    wait_until(idle)


@contextmanager
def raw_request(server, body, declared_length=None):
    """A connection that has sent a request and reads nothing unless the test does. Leaving it hangs up."""
    content, url = json.dumps(body), httpx.URL(server.url)
    head = f"POST {route(body)} HTTP/1.1\r\nHost: llamita\r\nContent-Length: {declared_length or len(content)}\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect((url.host, url.port))
        connection.sendall(
            f"{head}Authorization: {server.http.headers.get('authorization')}\r\n\r\n{content}".encode()
        )
        yield connection


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def function(name, parameters=None, **more):
    return {
        "type": "function",
        "function": {"name": name, **({"parameters": parameters} if parameters else {}), **more},
    }


def chat_both_ways(server, **body):
    """Each choice's reasoning, content, calls and finish reason, having checked that its chunks join to the same."""
    replies, ids = [], []
    for choice in complete(server, **body)["choices"]:
        message = choice["message"]
        calls = [
            (each["function"]["name"], each["function"]["arguments"])
            for each in message.get("tool_calls", [])
        ]
        texts = {
            "reasoning": message.get("reasoning_content", ""),
            "content": message["content"] or "",
        }
        replies.append(texts | {"calls": calls, "finish_reason": choice["finish_reason"]})
    joined = [{"reasoning": "", "content": "", "calls": []} for _ in replies]
    for choice in (choice for event in stream(server, **body) for choice in event["choices"]):
        whole, delta = joined[choice["index"]], choice["delta"]
        whole["reasoning"] += delta.get("reasoning_content", "")
        whole["content"] += delta.get("content", "")
        whole["finish_reason"] = choice["finish_reason"]
        for call in delta.get("tool_calls", []):
            opens = call["index"] == len(whole["calls"])
            assert ("id" in call, "type" in call, "name" in call["function"]) == (opens,) * 3
            if opens:
                ids.append(call["id"])
                whole["calls"].append((call["function"]["name"], ""))
            name, arguments = whole["calls"][call["index"]]
            whole["calls"][call["index"]] = name, arguments + call["function"]["arguments"]
    assert joined == replies and len(set(ids)) == len(ids)
    return replies
