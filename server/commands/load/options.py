"""The command's flags, and the runs that they ask for."""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.options import JSON_FLAG, at_least, count, file, first_given
from llamita.server.commands.output import Json, counted
from llamita.server.settings import add_flags

DEFAULT_PROMPT_TOKENS = 128
DEFAULT_REQUESTS = 32
DEFAULT_REQUESTS_A_STREAM = 4
DEFAULT_ROUNDS = 3
DEFAULT_URL = "http://127.0.0.1:8000"
# Of the servers that --vary starts. Variables give their other settings.
SERVER_FLAGS = (
    *("device", "weights", "attention", "linear", "threads"),
    *("kv_format", "kv_cache_mb", "speculate", "config"),
)


@dataclass(frozen=True)
class Run:
    """One point of a sweep. It has a concurrency or a rate."""

    requests: int
    concurrency: int | None
    rate: float | None
    prompt_tokens: int | None  # None when the prompts come from a file
    output_tokens: int
    texts: int = 0  # in a request for embeddings, which has no output tokens

    def __str__(self) -> str:
        return f"{self.load()}, {self.lengths()}"

    def load(self) -> str:
        return f"{self.rate:g}/s" if self.rate else counted(self.concurrency or 1, "stream")

    def lengths(self) -> str:
        prompt = f"{self.prompt_tokens} in, " if self.prompt_tokens else ""
        return prompt + (counted(self.texts, "text") if self.texts else f"{self.output_tokens} out")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    server = parser.add_argument_group("server")
    add = server.add_argument
    add("--url", help=f"with or without /v1 (default: {DEFAULT_URL})")
    add(
        "--model",
        help="default: the first that the server lists for the job. With --vary, the one to serve",
    )
    add("--api-key", metavar="KEY", help="Bearer token (default: on loopback, LLAMITA_API_KEY)")
    seconds = at_least(0.001, float)
    add("--timeout", type=seconds, default=300, metavar="SECONDS", help="for a whole request")
    add = server.add_mutually_exclusive_group().add_argument
    add("--chat", action="store_true", help="use /v1/chat/completions, not /v1/completions")
    add("--embeddings", action="store_true", help="use /v1/embeddings")

    load = parser.add_argument_group(
        "load", "A list, such as 1,4,16, is a sweep: one run for each combination."
    )
    load.add_argument("--requests", **count("in each run (default: 32, or 4 a stream if more)"))
    load.add_argument(
        "--warmup",
        **count("unmeasured requests before each (default: 0, or 1 with --vary)", least=0),
    )
    add = load.add_mutually_exclusive_group().add_argument
    add("--concurrency", **_counts("streams, each sending as its last reply ends (default: 1)"))
    arrivals = "requests a second, as Poisson arrivals that wait for no reply"
    add("--rate", type=_several(at_least(0.001, float)), metavar="R,...", help=arrivals)

    requests = parser.add_argument_group("requests")
    add = requests.add_mutually_exclusive_group().add_argument
    add("--prompt-tokens", **_counts(f"of synthetic prompts (default: {DEFAULT_PROMPT_TOKENS})"))
    add("--prompts", **file("text with a prompt a line, or JSON Lines; by default, each once"))
    add = requests.add_argument
    add("--output-tokens", **_counts("of each reply (default: 128)"), default=[128])
    add("--texts", **_counts("in each request for embeddings (default: 1)"))
    add("--allow-eos", action="store_true", help="let replies end early: do not send ignore_eos")
    add("--temperature", type=at_least(0, float), default=1.0, metavar="T", help="default: 1")
    add(
        "--extra-body",
        type=_object,
        default={},
        metavar="JSON",
        help="more request fields; null leaves a field out",
    )
    add("--seed", type=int, default=0, help="of prompts, arrivals and sampling (default: 0)")

    add = parser.add_argument_group("report").add_argument
    add("--json", **JSON_FLAG)
    add("--compare", **file("send nothing, and show these saved reports side by side"), nargs="+")
    add("--save", **file("write the JSON document to a file"))
    add("--plot", **file("draw latency against throughput, or a comparison, as .png, .svg or .pdf"))

    about = (
        "--vary starts a server for each value, with the settings below and any LLAMITA_ variables."
    )
    add = parser.add_argument_group("comparing settings", about).add_argument
    add(
        "--vary",
        action="append",
        metavar="SETTING=VALUE,...",
        help="such as attention=naive,sdpa,native or attention=naive:128,native,sdpa; repeat it for each combination",
    )
    add("--rounds", **count(f"of each run (default: {DEFAULT_ROUNDS})"))
    add_flags(parser, SERVER_FLAGS)


def settle_flags(args: argparse.Namespace) -> None:
    """Refuses those that would be ignored, and fills in the defaults that depend on --vary."""
    unfit = ("url", "api_key", "compare") if args.vary else ("rounds", *SERVER_FLAGS)
    if given := first_given(args, *unfit):
        fault = "does not go with" if args.vary else "is for"
        raise LlamitaError(f"{given} {fault} --vary, which starts servers of its own")
    if args.compare and (args.json or args.save):
        raise LlamitaError(
            "--compare makes no JSON document, so it takes neither --json nor --save"
        )
    defaults = {"url": DEFAULT_URL, "rounds": DEFAULT_ROUNDS, "warmup": 1 if args.vary else 0}
    for name, value in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def runs_of(args: argparse.Namespace, prompts_in_file: int, embeddings: bool) -> list[Run]:
    if args.texts and not embeddings:
        raise LlamitaError("--texts is for --embeddings")
    loads = product([None] if args.rate else args.concurrency or [1], args.rate or [None])
    prompt_lengths = [None] if prompts_in_file else args.prompt_tokens or [DEFAULT_PROMPT_TOKENS]
    outputs, batches = ([0], args.texts or [1]) if embeddings else (args.output_tokens, [0])
    runs = []
    for prompt, output, texts, (streams, rate) in product(prompt_lengths, outputs, batches, loads):
        requests = (
            args.requests
            or math.ceil(prompts_in_file / (texts or 1))
            or max(DEFAULT_REQUESTS, DEFAULT_REQUESTS_A_STREAM * (streams or 0))
        )
        runs.append(Run(requests, streams, rate, prompt, output, texts))
    return runs


def _several(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: list(map(parse, text.split(",")))


def _counts(help: str) -> Json:
    return {"type": _several(at_least(1)), "metavar": "N,...", "help": help}


def _object(text: str) -> Json:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""not a JSON object, such as '{"top_p": 0.9}'""")
    return value
