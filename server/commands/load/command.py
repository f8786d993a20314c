"""The command's flags, and the delivery of its report."""

import argparse
import asyncio
import json

import uvloop

from llamita.kernels.errors import LlamitaError
from llamita.server.commands import plots
from llamita.server.commands.files import write_text
from llamita.server.commands.load import traffic
from llamita.server.commands.load.plot import draw, draw_comparison
from llamita.server.commands.load.prompt_file import read_prompts
from llamita.server.commands.load.tables import print_comparison, print_tables, read_reports
from llamita.server.commands.load.workload import DEFAULT_PROMPT_TOKENS
from llamita.server.commands.options import (
    JSON_FLAG,
    SERVER_FLAGS,
    at_least,
    count,
    file,
    fill_in,
    refuse,
)
from llamita.server.commands.output import Json
from llamita.server.settings import add_flags

DEFAULT_ROUNDS = 3
DEFAULT_URL = "http://127.0.0.1:8000"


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
    add("--concurrency", **_several("streams, each sending as its last reply ends (default: 1)"))
    arrivals = "requests a second, as Poisson arrivals that wait for no reply"
    add("--rate", **_several(arrivals, "R,...", 0.001, float))

    requests = parser.add_argument_group("requests")
    add = requests.add_mutually_exclusive_group().add_argument
    add("--prompt-tokens", **_several(f"of synthetic prompts (default: {DEFAULT_PROMPT_TOKENS})"))
    add("--prompts", **file("text with a prompt a line, or JSON Lines; by default, each once"))
    add = requests.add_argument
    add("--output-tokens", **_several("of each reply (default: 128)"), default=[128])
    add("--texts", **_several("in each request for embeddings (default: 1)"))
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


def run(args: argparse.Namespace) -> int:
    _settle_flags(args)
    if args.plot:
        plots.check(args.plot)
    if args.compare:
        _deliver({"variants": read_reports(args.compare)}, args)
        return 0
    prompts = read_prompts(args.prompts) if args.prompts else []
    if args.save and (args.save.is_dir() or not args.save.parent.is_dir()):
        raise LlamitaError(f"cannot write {args.save}: name a file in a folder that exists")
    if args.save and args.prompts and args.save.resolve() == args.prompts.resolve():
        raise LlamitaError(f"--save would overwrite the prompts in {args.prompts}")
    sweep = traffic.sweep
    if args.vary:
        from llamita.server.commands.load import vary  # here, since it loads torch

        sweep = vary.alternate
    report: Json = {}
    try:
        uvloop.run(sweep(args, prompts, report))
    except asyncio.CancelledError:  # by SIGTERM
        raise KeyboardInterrupt from None
    finally:
        if report:
            _deliver(report, args)
    return int(report["failed"] > 0)


def _settle_flags(args: argparse.Namespace) -> None:
    """Refuses those that would be ignored, and fills in the defaults that depend on --vary."""
    reason = "--vary, which starts servers of its own"
    if args.vary:
        refuse(args, ("url", "api_key", "compare"), f"does not go with {reason}")
    else:
        refuse(args, ("rounds", *SERVER_FLAGS), f"is for {reason}")
    if args.compare and (args.json or args.save):
        raise LlamitaError(
            "--compare makes no JSON document, so it takes neither --json nor --save"
        )
    fill_in(args, {"url": DEFAULT_URL, "rounds": DEFAULT_ROUNDS, "warmup": 1 if args.vary else 0})


def _deliver(report: Json, args: argparse.Namespace) -> None:
    document, variants = json.dumps(report, indent=2), report.get("variants")
    if args.json:
        print(document)
    elif variants:
        print_comparison(variants)
    else:
        print_tables(report)
    if args.save:
        write_text(args.save, f"{document}\n")
    if args.plot:
        (draw_comparison if variants else draw)(report, args.plot)


def _several(help: str, metavar: str = "N,...", least: float = 1, kind: type = int) -> Json:
    parse = at_least(least, kind)
    return {
        "type": lambda text: list(map(parse, text.split(","))),
        "metavar": metavar,
        "help": help,
    }


def _object(text: str) -> Json:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""not a JSON object, such as '{"top_p": 0.9}'""")
    return value
