"""Servers on loopback, and requests to them that the client times."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import httpx
from tokenizers import Tokenizer

from llamita.model.sources.hub import locate
from llamita.server.settings import Settings

OUTPUT_TOKENS = 128
SAMPLING = {"temperature": 0.8, "top_p": 0.95, "max_tokens": OUTPUT_TOKENS}


class Server(NamedTuple):
    http: httpx.Client
    log: IO[bytes]
    pid: int


class Timed(NamedTuple):
    prefill: float  # tokens a second
    decode: float


@contextmanager
def serving(command: Sequence[object], environment: Mapping[str, str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("LLAMITA_")
    }
    with (
        TemporaryFile("a+b") as log,
        subprocess.Popen(
            arguments, env={**inherited, **environment}, stdout=log, stderr=log
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as http,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get("/v1/models").is_success:
                        break
                time.sleep(0.05)
            else:
                log.seek(0)
                sys.exit(f"{' '.join(arguments)} stopped:\n{log.read().decode()}")
            yield Server(http, log, process.pid)
        finally:
            process.kill()


def llamita(
    threads: int | None, source: Path | None = None, **settings: object
) -> AbstractContextManager[Server]:
    """`source` holds another build's package."""
    settings = {
        "device": "cpu",
        "threads": threads,
        "speculate": "off",
        "prefix_cache": False,
        "share_weights": False,
    } | settings
    environment = {
        f"LLAMITA_{name.upper()}": str(value)
        for name, value in settings.items()
        if value is not None
    }
    environment |= {"PYTHONPATH": str(source)} if source else {}
    return serving([sys.executable, "-m", "llamita.server.cli", "serve"], environment)


@cache
def prompt(tokens: int, number: int, model: str = Settings.model) -> str:
    """Prose of exactly this many tokens. Each number starts differently, so that no cache helps."""
    tokenizer = Tokenizer.from_file(str(locate(model) / "tokenizer.json"))
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split() * 8
    text = tokenizer.decode(
        tokenizer.encode(f"{number % 10}. {' '.join(words[37 * number % 1000 :])}").ids[:tokens]
    )
    assert len(tokenizer.encode(text).ids) == tokens
    return text


def stream(
    server: Server,
    prompt_tokens: int,
    number: int,
    max_tokens: int = OUTPUT_TOKENS,
    tokenizer_of: str = Settings.model,
    **extra: object,
) -> Timed:
    """Prefill runs to the first chunk, and decode from there to the last. Only a full-length reply counts."""
    while True:
        body = {
            "prompt": prompt(prompt_tokens, number, tokenizer_of),
            "stream": True,
            "seed": number,
            **SAMPLING,
            **extra,
        }
        body["max_tokens"] = max_tokens
        start = time.perf_counter()
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            response.raise_for_status()
            lines = [
                (time.perf_counter(), line)
                for line in response.iter_lines()
                if line.startswith("data: {")
            ]
        times, last_chunk = (
            [arrived for arrived, _ in lines],
            json.loads(lines[-1][1].removeprefix("data: ")),
        )
        if last_chunk["choices"][0]["finish_reason"] == "length":
            decode = (max_tokens - 1) / (times[-1] - times[0])
            return Timed(prompt_tokens / (times[0] - start), decode)
        number += 13


def together(server: Server, prompts: Sequence[str], **extra: object) -> float:
    """Tokens a second from the last stream's first token to the first stream's last, when all of them are decoding."""
    body = {"prompt": prompts, "stream": True, "ignore_eos": True, **SAMPLING, **extra}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        lines = [
            (time.perf_counter(), line)
            for line in response.iter_lines()
            if line.startswith("data: {")
        ]
    times: list[list[float]] = [[] for _ in prompts]
    for arrived, line in lines:
        for choice in json.loads(line.removeprefix("data: "))["choices"]:
            if not choice["finish_reason"]:
                times[choice["index"]].append(arrived)
    start, stop = max(each[0] for each in times), min(each[-1] for each in times)
    return sum(start < arrived <= stop for each in times for arrived in each) / (stop - start)
