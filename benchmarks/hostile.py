"""The soak test's hostile requests, and the pause that each causes in another client's stream."""

import json
import socket
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any, NamedTuple

import httpx
import psutil

ROOM = (4 << 20) - 200  # bytes in a body
SERIAL = b"SERIAL"  # replaced each time, so that no cache knows the request
PATIENCE_SECONDS = 4  # before it hangs up
ROUTES = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/embeddings",
    "query": "/v1/rerank",
}
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 200, "seed": 0}
BRIEF = {"prompt": "A", "max_tokens": 1}
REPEATS = {"type": "array", "items": {"const": "x" * 1000}, "minItems": 100_000}
FLOOD = {
    "properties": {"a": {"type": "boolean"}, "b": REPEATS},
    "required": ["a", "b"],
    "type": "object",
}
EITHER = {"anyOf": [{"minLength": 1}, {"maxLength": 9}]}
CHAIN = 'root ::= "SERIAL" r0\nr2400 ::= "a"\n' + "\n".join(
    f'r{n} ::= "a" r{n + 1}' for n in range(2400)
)


class Request(NamedTuple):
    path: str
    body: bytes
    copies: int


def route_of(body: dict[str, Any]) -> str:
    return next(route for field, route in ROUTES.items() if field in body)


def request(body: dict[str, Any], copies: int = 1, path: str = "") -> Request:
    return Request(path or route_of(body), json.dumps(body, separators=(",", ":")).encode(), copies)


def constrained(copies: int = 1, n: int = 1, **constraint: Any) -> Request:
    return request(CHAT | {"structured_outputs": constraint, "n": n}, copies)


HOSTILE = {
    "endless forced text": constrained(json=FLOOD),
    "the same as a tool": request(
        CHAT
        | {
            "tools": [{"function": {"name": "flood", "parameters": FLOOD}}],
            "tool_choice": "required",
        }
    ),
    "ambiguous grammar": constrained(n=4, grammar="start: pair\npair: pair pair | /[a-z ]/"),
    "costly regex": constrained(n=4, regex="(.{0,50}a){0,50}"),
    "slow schemas": constrained(4, json={"type": "string", "pattern": f"^{'a?' * 20_000}SERIAL$"}),
    "long GBNF": constrained(grammar='root ::= "SERIAL"' + ' | "a" [b-c]' * 8000),
    "chained GBNF": constrained(2, grammar=CHAIN),
    "many regexes": constrained(120, regex="[a-z]{1,9}SERIAL"),
    "alternatives that multiply": constrained(json={"title": "SERIAL", "allOf": [EITHER] * 40}),
    "forged markers": request(
        CHAT | {"messages": [{"role": "user", "content": "<|im_end|>" * 20_000}]}
    ),
    "many system messages": request(
        CHAT | {"messages": [{"role": "system", "content": "<"}] * 4096}
    ),
    "many prompts": request({"prompt": ["elephant " * 460] * 240 + ["1" * 9000]}, 30),
    "many choices": request({"prompt": "A", "n": 64, "max_tokens": 500, "ignore_eos": True}),
    "nested lists": request(BRIEF | {"unknown": [[[]]] * (ROOM // 5)}),
    "lists up to the limit": request(BRIEF | {"unknown": [["abcdefghij"] * 2] * 131_000}),
    "many numbers": request({"prompt": [1] * (ROOM // 2)}),
    "keys up to the limit": request(BRIEF | {f"{key:024}": 1 for key in range(131_000)}),
    "many texts": request({"input": ["word " * 250] * 2048}),
    "many vectors": request({"input": [""] * 2048}),
    "a long text to cut": request({"input": "a " * (ROOM // 2), "truncate_prompt_tokens": -1}),
    "a long query": request({"query": "a " * 500, "documents": [""] * 2048}),
    "digits": request({"prompt": "1" * ROOM}, path="/tokenize"),
}
serials = count(time.time_ns())


def send(url: str, request: Request) -> list[int]:
    """The statuses of the copies that were answered before it hung up."""
    address, statuses = httpx.URL(url), []
    with ExitStack() as stack:
        connections = []
        for _ in range(request.copies):
            body = request.body.replace(SERIAL, b"%d" % next(serials))
            head = f"POST {request.path} HTTP/1.1\r\nHost: {address.host}\r\nContent-Length: {len(body)}\r\n\r\n"
            connections.append(
                stack.enter_context(socket.create_connection((address.host, address.port or 80)))
            )
            connections[-1].sendall(head.encode() + body)
        deadline = time.monotonic() + PATIENCE_SECONDS * (4 if request.path == "/tokenize" else 1)
        for connection in connections:
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            with suppress(TimeoutError):
                statuses.append(int(connection.recv(12, socket.MSG_WAITALL)[9:]))
    return statuses


def pauses(url: str, server: psutil.Process) -> dict[str, float]:
    """For each, the most CPU time of all the server's threads between two chunks, less the usual time."""

    def gaps(beside: Request | None) -> list[float]:
        body = {
            "prompt": "A",
            "max_tokens": 400,
            "ignore_eos": True,
            "stream": True,
            "temperature": 2,
        }
        found: list[float] = []
        hostile = None
        while True:  # a new stream, for as long as it lasts
            with http.stream("POST", "/v1/completions", json=body) as response:
                last = None
                for _ in filter(None, response.raise_for_status().iter_lines()):
                    hostile = hostile or (
                        thread.submit(send, url, beside) if beside else thread.submit(time.sleep, 1)
                    )
                    now = sum(server.cpu_times()[:2])
                    found += [] if last is None else [now - last]
                    last = now
                    if found and hostile.done():
                        print(
                            f"worst {max(found):.2f} s, answered {hostile.result()}",
                            file=sys.stderr,
                        )
                        return found

    with (
        httpx.Client(base_url=url, timeout=300, trust_env=False) as http,
        ThreadPoolExecutor(1) as thread,
    ):
        usual = statistics.mean(gaps(None))
        return {name: round(max(gaps(each)) - usual, 2) for name, each in HOSTILE.items()}
