"""Against another build of llamita, over HTTP: a checkout in which `make install` has run."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.rounds import Row, alternate, row
from benchmarks.servers import Server, llamita, prompt, stream, together

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Granite 4": "ibm-granite/granite-4.0-350m",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
LONG = 4096


def build(options: Namespace) -> Iterator[Row]:
    if not options.build:
        sys.exit("build needs --build")
    for name, model in MODELS.items():
        for format in ("int8", "fp8", "int4"):
            with _both(options, model, format) as servers:
                work = f"{name} in {format}"
                yield from _short(
                    options.rounds, servers, work, model, 32 if name == "1.7B" else 128
                )
                if name != "1.7B":
                    yield from _long(min(options.rounds, 3), servers, work, model)
                if name == "135M":
                    sides = (partial(_sixteen, server) for server in servers)
                    yield row(
                        f"16 streams, {work}", "that build", *alternate(options.rounds, *sides)
                    )


@contextmanager
def _both(options: Namespace, model: str, format: str) -> Iterator[list[Server]]:
    """The other has a cache of its own, since each would replace the other's conversions."""
    other = {"source": Path(options.build, "src"), "cache_dir": Path(options.build, "build/cache")}
    with ExitStack() as running:
        yield [
            running.enter_context(llamita(options.threads, model=model, weights=format, **each))
            for each in ({}, other)
        ]


def _short(rounds: int, servers: list[Server], work: str, model: str, steps: int) -> Iterator[Row]:
    """Greedy and with top-p, by turns."""

    def request(server: Server, number: int) -> object:
        greedy = {"temperature": 0} if number // 2 % 2 else {}
        return stream(server, 512, number, steps, model, ignore_eos=True, **greedy)

    runs = alternate(rounds, *(partial(request, server) for server in servers))
    yield row(
        f"Prefill of 512, {work}", "that build", *([run.prefill for run in side] for side in runs)
    )
    yield row(
        f"Decode after 512, {work}", "that build", *([run.decode for run in side] for side in runs)
    )


def _long(rounds: int, servers: list[Server], work: str, model: str) -> Iterator[Row]:
    def request(server: Server, number: int) -> object:
        return stream(server, LONG if number else 64, number, 128, model, ignore_eos=True)

    runs = alternate(rounds, *(partial(request, server) for server in servers))
    yield row(
        f"Prefill of {LONG:,}, {work}",
        "that build",
        *([run.prefill for run in side] for side in runs),
    )
    yield row(
        f"Decode after {LONG:,}, {work}",
        "that build",
        *([run.decode for run in side] for side in runs),
    )


def _sixteen(server: Server, number: int) -> float:
    return together(server, [prompt(32, 16 * number + each) for each in range(16)])
