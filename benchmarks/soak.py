"""Sends a running server thousands of mixed requests, a tenth of which hang up, and checks that it is none the worse.

They go to each of its models and adapters. Each is seeded, so its right answer is the one that it got alone, before the
load, from a cold cache. One more client sends hostile requests all the while. Before that, each of those runs beside
one stream, to see what it costs it.
"""

import argparse
import asyncio
import json
import random
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx
import psutil

from benchmarks.hostile import HOSTILE, pauses, route_of, send

Json = dict[str, Any]

DISTINCT_REQUESTS = 120
STAGES = 5  # the first is the warm-up. Memory is read between them, since a hostile request in flight takes 100 MB
REST_SECONDS = 3  # for the last hang-ups to be noticed
ALLOWED_GROWTH = 0.02  # of resident memory after warm-up
ALLOWED_PAUSE = 0.3  # seconds of the server's CPU that a hostile request may add between two chunks
PREAMBLE = "You answer in few words, and you are polite to everybody who asks, whatever it is that they want to know. "
TOPICS = (
    "the sea",
    "a llama 🦙",
    "naïve cats",
    "日本語",
    "the number 42",
    "one, two, one, two, one",
)
SCHEMA = {"type": "object", "properties": {"good": {"type": "boolean"}}, "required": ["good"]}
TOOLS = [{"type": "function", "function": {"name": "judge", "parameters": SCHEMA}}]


def make_request(dice: random.Random) -> Json:
    text = dice.choice(("", 2 * PREAMBLE)) + f"Tell me about {dice.choice(TOPICS)}."
    form = dice.choice(
        [
            {"prompt": text},
            {"prompt": [dice.choice(TOPICS), text]},
            {
                "prompt": [dice.randrange(10, 300) for _ in range(dice.randint(1, 8))],
                "echo": True,
                "logprobs": 1,
            },
            {"messages": [{"role": "user", "content": text}]},
            {"messages": [{"role": "user", "content": text}], "logprobs": True, "top_logprobs": 2},
        ]
    )
    option = dice.choice(
        [
            {},
            {"temperature": 0},
            {"top_k": 40, "top_p": 0.9},
            {"n": 2},
            {"stop": [" the", "."]},
            {"frequency_penalty": 1, "repetition_penalty": 1.2},
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "verdict", "schema": SCHEMA},
                }
            },
        ]
    )
    body = form | option | {"seed": dice.getrandbits(32), "max_tokens": dice.randint(1, 8)}
    if "messages" in body and dice.random() < 0.3:
        body |= {
            "tools": TOOLS,
            "tool_choice": dice.choice(("auto", "required")),
            "max_tokens": dice.randint(1, 32),
        }
    return body


def request_for(card: Json, dice: random.Random) -> Json:
    if card["task"] == "generate":
        return make_request(dice) | {"model": card["id"]}
    texts = [dice.randint(0, 3) * PREAMBLE + dice.choice(TOPICS) for _ in range(dice.randint(1, 8))]
    if card["task"] == "rerank":
        return {"model": card["id"], "query": dice.choice(TOPICS), "documents": texts}
    return {
        "model": card["id"],
        "input": texts,
        "encoding_format": dice.choice(("float", "base64")),
    }


async def ask(http: httpx.AsyncClient, body: Json) -> object:
    """The vectors, the scores, or each choice's text with its calls, logprobs and finish reason."""
    response = (await http.post(route_of(body), json=body)).raise_for_status()
    if "input" in body or "query" in body:
        return response.json()["data" if "input" in body else "results"]
    lines = response.text.splitlines()
    answer: dict[int, list[Any]] = {}
    for line in (line.removeprefix("data: ") for line in lines if line not in ("", "data: [DONE]")):
        for choice in json.loads(line)["choices"]:
            text, scores, _ = answer.get(choice["index"], ("", [], None))
            message = choice.get("message") or choice.get("delta") or {}
            text += message.get("content") or choice.get("text", "")
            text += "".join(
                part for call in message.get("tool_calls", []) for part in call["function"].values()
            )
            logprobs = choice["logprobs"] or {}
            scores += logprobs.get("content") or logprobs.get("token_logprobs") or []
            answer[choice["index"]] = [text, scores, choice["finish_reason"]]
    return answer


async def soak(http: httpx.AsyncClient, count: int, clients: int, server: psutil.Process) -> Json:
    async def stats() -> Any:
        return (await http.get("/stats")).raise_for_status().json()

    dice = random.Random(0)
    cards = (await http.get("/v1/models")).raise_for_status().json()["data"]
    bodies = [request_for(cards[number % len(cards)], dice) for number in range(DISTINCT_REQUESTS)]
    answers = [await ask(http, body | {"cache_salt": uuid.uuid4().hex}) for body in bodies]
    added = await asyncio.to_thread(pauses, str(http.base_url), server)
    before, started = await stats(), time.monotonic()
    outcomes = Counter(right=0, wrong=0, failed=0, hung_up=0, hostile=0)
    resident: list[float] = []
    mapped = 0  # resident bytes of files, as of the warm-up

    async def client(numbers: Iterator[int]) -> None:
        for number in numbers:
            which = dice.randrange(len(bodies))
            body = bodies[which] | {"stream": dice.random() < 0.5}
            try:
                if number % 10 == 9:
                    endless = body | {
                        "max_tokens": 400,
                        "ignore_eos": True,
                        "stop": None,
                        "response_format": None,
                    }
                    with suppress(TimeoutError):
                        await asyncio.wait_for(ask(http, endless), dice.uniform(0.01, 0.5))
                    outcomes["hung_up"] += 1
                else:
                    outcomes["right" if await ask(http, body) == answers[which] else "wrong"] += 1
            except (httpx.HTTPError, KeyError) as error:  # a stream's error event has no choices
                outcomes["failed"] += 1
                print(f"request {number} failed: {error!r}", file=sys.stderr)

    async def hostile_client(crowd: asyncio.Future[Any]) -> None:
        while not crowd.done():
            for request in HOSTILE.values():  # whole rounds, so that every stage ends alike
                failed = any(
                    status >= 500
                    for status in await asyncio.to_thread(send, str(http.base_url), request)
                )
                outcomes["failed" if failed else "hostile"] += 1

    for stage in range(STAGES):
        numbers = iter(range(count * stage // STAGES, count * (stage + 1) // STAGES))
        crowd = asyncio.gather(*(client(numbers) for _ in range(clients)))
        await asyncio.gather(crowd, hostile_client(crowd))
        await asyncio.sleep(REST_SECONDS)
        after = await stats()
        memory = server.memory_info()  # the system can evict mapped files, which would hide growth
        mapped = mapped or memory.shared
        resident.append(round((memory.rss - memory.shared + mapped) / 1e6, 1))
        print(f"stage {stage + 1}/{STAGES} {dict(outcomes)} {resident[-1]} MB", file=sys.stderr)
    return {
        "requests": count,
        **outcomes,
        "seconds": round(time.monotonic() - started),
        "cancelled_by_server": after["requests"]["cancelled"] - before["requests"]["cancelled"],
        "preemptions": after["kv"]["preemptions"] - before["kv"]["preemptions"],
        "added_cpu_seconds": added,
        "lost_blocks": sum(each["kv"]["blocks_in_use"] for each in after["models"]),
        "resident_mb_after_warm_up": resident[0],
        "resident_mb_at_end": resident[-1],
        "resident_mb_by_stage": resident,
    }


async def run() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--url", default="http://127.0.0.1:8000", help="a llamita server that nobody else is using"
    )
    parser.add_argument(
        "--pid", type=int, required=True, help="its process, whose CPU time and memory are read"
    )
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=16)
    args = parser.parse_args()
    if min(args.requests, args.clients) < 1:
        parser.error("--requests and --clients must be 1 or more")
    try:
        async with httpx.AsyncClient(base_url=args.url, timeout=300, trust_env=False) as http:
            result = await soak(http, args.requests, args.clients, psutil.Process(args.pid))
    except (httpx.HTTPError, psutil.Error) as error:
        print(f"soak: cannot use {args.url}: {error}", file=sys.stderr)
        return 2
    grew = result["resident_mb_at_end"] > result["resident_mb_after_warm_up"] * (1 + ALLOWED_GROWTH)
    stalled = max(result["added_cpu_seconds"].values()) > ALLOWED_PAUSE
    result["passed"] = not (
        result["wrong"] or result["failed"] or result["lost_blocks"] or grew or stalled
    )
    print(json.dumps(result, indent=2))
    return 0 if result["passed"] else 1


def main() -> int:
    return asyncio.run(run())
