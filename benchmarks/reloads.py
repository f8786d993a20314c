"""Reloads a server again and again, with good files and bad, while streams run. It fails if any of them notices."""

import argparse
import json
import signal
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil

from benchmarks.servers import Server, llamita
from llamita.server.settings import Settings

MOST_GROWTH = 1.05
PROMPTS = [
    f"{subject} is a topic that people have long argued about, and to see why, one has to begin with {start}"
    for subject in ("The sea", "Bread", "Chess", "Sleep")
    for start in ("its history", "a short story")
]
# On the native kernels each of these has its own replies, which are the same under any load.
TABLES = {
    "fp8": 'weights = "fp8"',
    "int4": 'weights = "int4"',
    "bf16 KV": 'weights = "fp8"\nkv_format = "bf16"',
}
STEADY = 'weights = "int8"'  # of the other model, which shares no weights with these
BAD_TABLES = [
    'weights = "fp',
    'weights = "int3"',
    'attention = "none"',
    'adapter = "./absent"',
    "kv_cache_mb = 1e9",
]


class Reply(NamedTuple):
    model: str
    prompt: str
    text: str
    sent: float
    begun: float  # its first chunk


class Era(NamedTuple):
    """When a table may have been the one that was served."""

    table: str
    earliest: float
    latest: float


def config(model: str, table: str) -> str:
    return "".join(
        f"[models.{name}]\nmodel = {json.dumps(model)}\n{own}\n"
        for name, own in (("steady", STEADY), ("changing", table))
    )


def ask(server: Server, model: str, prompt: str, tokens: int) -> Reply:
    """The text has each token's logprob, so that no two models give the same."""
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
    body |= {"temperature": 0, "logprobs": 0, "stream": True}
    sent, begun, choices = time.time(), 0.0, []
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                begun = begun or time.time()
                choices += json.loads(line.removeprefix("data: "))["choices"]
    assert choices[-1]["finish_reason"] == "length"
    logprobs = [
        each
        for choice in choices
        if choice["logprobs"]
        for each in choice["logprobs"]["token_logprobs"]
    ]
    return Reply(
        model, prompt, "".join(each["text"] for each in choices) + str(logprobs), sent, begun
    )


def reload(server: Server, file: Path, text: str) -> dict[str, Any]:
    def state() -> dict[str, Any]:
        return server.http.get("/stats").json()["reloads"]

    before = state()["last"]
    file.write_text(text)
    psutil.Process(server.pid).send_signal(signal.SIGHUP)
    while (now := state())["last"] == before:
        time.sleep(0.02)
    return now["last"]


def memory_at_rest(server: Server) -> int:
    while server.http.get("/stats").json()["reloads"]["draining"]:
        time.sleep(0.02)
    time.sleep(1)
    return psutil.Process(server.pid).memory_info().rss


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Settings.model)
    parser.add_argument("--reloads", type=int, default=20)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    model, tokens = options.model, options.tokens
    usual = {"speculate": "auto", "prefix_cache": True, "share_weights": True}

    with TemporaryDirectory() as folder:
        file, expected = Path(folder, "llamita.toml"), {}
        for name, table in {**TABLES, "steady": STEADY}.items():  # from servers that never reload
            file.write_text(config(model, table))
            with llamita(options.threads, config=file, **usual) as server:
                expected[name] = {
                    each: ask(server, "changing", each, tokens).text for each in PROMPTS
                }
        assert len({each[PROMPTS[0]] for each in expected.values()}) == len(expected)

        file.write_text(config(model, TABLES["fp8"]))
        with (
            llamita(options.threads, config=file, **usual) as server,
            ThreadPoolExecutor(options.streams) as clients,
        ):
            done = threading.Event()

            def client(number: int) -> list[Reply]:
                replies = []
                for prompt in islice(cycle(PROMPTS), number, None):
                    replies.append(
                        ask(server, "changing" if number % 4 else "steady", prompt, tokens)
                    )
                    if done.is_set():
                        break
                return replies

            def one_round() -> int:
                done.set()
                list(clients.map(client, range(options.streams)))
                return memory_at_rest(server)

            before = one_round()
            done.clear()
            running = clients.map(client, range(options.streams))
            eras, seconds, replies = [Era("fp8", 0, float("inf"))], [], []
            good, bad = islice(cycle(TABLES), 1, None), cycle(BAD_TABLES)
            try:
                for number in range(options.reloads):
                    # So each model that is loaded gets requests, however slow the machine.
                    replies.append(ask(server, "changing", PROMPTS[0], tokens))
                    name = None if number % 5 in (1, 3) else next(good)
                    asked = time.time()
                    outcome = reload(
                        server, file, config(model, TABLES[name] if name else next(bad))
                    )
                    print(f"{outcome['seconds']:5.2f} s  {name or outcome['error']}")
                    assert (outcome["replaced"], bool(outcome["error"])) == (
                        ["changing"] * bool(name),
                        not name,
                    )
                    if name:
                        eras[-1] = eras[-1]._replace(latest=outcome["finished"])
                        eras.append(Era(name, asked, float("inf")))
                        seconds.append(outcome["seconds"])
            finally:
                done.set()
            replies += [reply for each in running for reply in each]
            reload(server, file, config(model, TABLES["fp8"]))
            after = one_round()

    answered = Counter[str]()
    for reply in replies:
        possible = [
            era.table for era in eras if era.earliest <= reply.begun and reply.sent <= era.latest
        ]
        names = ["steady"] if reply.model == "steady" else possible
        answered[
            next((name for name in names if expected[name][reply.prompt] == reply.text), "wrong")
        ] += 1
    print(f"{len(replies)} requests, none failed. Their replies: {dict(answered)}")
    print(f"A good reload took {statistics.median(seconds):.2f} s, and at most {max(seconds):.2f}")
    print(
        f"Resident memory: {before / 1e6:.0f} MB, and then {after / 1e6:.0f} ({after / before - 1:+.1%})"
    )
    return int(answered["wrong"] > 0 or after > MOST_GROWTH * before)
