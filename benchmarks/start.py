"""The table of docs/performance.md: what a first start and a later one cost, and that they give the same answer."""

import argparse
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx

from benchmarks.servers import llamita
from llamita.kernels.device import probe
from llamita.model.sources.hub import locate
from llamita.server.commands.output import markdown, name_device

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B")}
REQUEST = {
    "prompt": "The capital of France is",
    "max_tokens": 16,
    "temperature": 0,
    "logprobs": 5,
    "ignore_eos": True,
}


class Started(NamedTuple):
    http: httpx.Client
    seconds: float
    logprobs: object
    weights: int
    resident: int  # after the request
    peak: int


@contextmanager
def start(size: str, **settings: object) -> Iterator[Started]:
    began = time.perf_counter()
    with llamita(None, model=MODELS[size], **settings) as server:
        seconds = time.perf_counter() - began
        reply = server.http.post("/v1/completions", json=REQUEST).json()
        logprobs, weights = reply["choices"][0]["logprobs"], reply["memory"]["weights_bytes"]
        status = Path(f"/proc/{server.pid}/status").read_text()
        memory = (
            1024 * int(re.search(rf"{name}:\s*(\d+)", status)[1]) for name in ("VmRSS", "VmHWM")
        )
        yield Started(server.http, seconds, logprobs, weights, *memory)


def once(size: str, **settings: object) -> Started:
    with start(size, **settings) as started:
        return started


def decode_rate(server: Started) -> float:
    return server.http.post("/v1/completions", json=REQUEST).json()["timings"][
        "predicted_per_second"
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="fp8")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    for model in MODELS.values():
        locate(model)  # downloads are not on the clock
    columns: dict[str, dict[str, str]] = {}
    with TemporaryDirectory() as cache:
        given = {"cache_dir": cache, "weights": options.weights}
        for size in MODELS:
            with ExitStack() as running:
                first, *others = (
                    running.enter_context(start(size, **given, share_weights=share))
                    for share in (False, False, True)
                )
                rates = [
                    [decode_rate(each) for each in (first, *others)]
                    for _ in range(3 * options.rounds)
                ]
            columns[size] = {
                "Weights, MB": f"{first.weights / 1e6:,.0f}",
                "First start, s": f"{first.seconds:.0f}",
                "Its peak memory, MB": f"{first.peak / 1e6:,.0f}",
                "Resident after it and one request, MB": f"{first.resident / 1e6:,.0f}",
                "Resident after a later start and one request, MB": f"{others[0].resident / 1e6:,.0f}",
                "Logprobs equal the first start's": "yes"
                if all(o.logprobs == first.logprobs for o in others)
                else "NO",
                "Decode after a later start, against the first": f"{median(each[1] / each[0] for each in rates):.2f}",
                "The same with shared weights": f"{median(each[2] / each[0] for each in rates):.2f}",
            }
        for name, share in (
            ("Later start, s", False),
            ("Later start with shared weights, s", True),
        ):
            turns = [
                [once(size, **given, share_weights=share).seconds for size in MODELS]
                for _ in range(options.rounds)
            ]
            for size, seconds in zip(MODELS, zip(*turns, strict=True), strict=True):
                columns[size][name] = f"{median(seconds):.1f}"
    print(f"{name_device(probe('cpu'))}; {options.weights}")
    print(
        markdown(
            ("", *MODELS),
            ([name, *(each[name] for each in columns.values())] for name in columns["135M"]),
        )
    )
