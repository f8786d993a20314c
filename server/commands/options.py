"""Command-line options that the commands share. A list is written with commas or with spaces."""

import argparse
import math
import os
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.output import Json
from llamita.server.commands.urls import key_for
from llamita.server.settings import Settings, flag
from llamita.server.settings.config_file import MODEL_SETTINGS

# Of a model in this process, for the commands that can also ask a server.
MODEL_FLAGS = (*MODEL_SETTINGS, "device", "threads", "cache_dir", "config")
# Of the servers that --vary starts. Variables give their other settings.
SERVER_FLAGS = (
    *("device", "weights", "attention", "linear", "threads"),
    *("kv_format", "kv_cache_mb", "speculate", "config"),
)
JSON_FLAG: Json = {"action": "store_true", "help": "print one JSON document"}


def at_least(low: float, kind: type = int) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with suppress(ValueError):
            if low <= (number := kind(text.removesuffix(".0"))) < math.inf:
                return number
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {noun} from {low} up")

    return parse


def one_of(names: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (name := text.strip().lower()) not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")
        return name

    return parse


def split_list(text: str) -> list[str]:
    """A comma after a limit belongs to a rule: `naive:128,native,sdpa` is two items."""
    return re.findall(r"(?:[^,:]*:[^,]*,+)*[^,]+", text) or [""]


def count(help: str, least: int = 1) -> Json:
    """Keywords for `add_argument`, as the next two give."""
    return {"type": at_least(least), "metavar": "N", "help": help}


def file(help: str, metavar: str = "FILE") -> Json:
    return {"type": Path, "metavar": metavar, "help": help}


def list_of(parse: Callable[[str], object], metavar: str, help: str) -> Json:
    class SplitList(argparse.Action):
        def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
            items = split_list(",".join(values))
            try:
                setattr(namespace, self.dest, list(dict.fromkeys(map(parse, items))))
            except argparse.ArgumentTypeError as error:
                raise argparse.ArgumentError(self, str(error)) from None

    return {"nargs": "+", "action": SplitList, "metavar": metavar, "help": help}


def refuse(args: argparse.Namespace, names: Iterable[str], reason: str) -> None:
    """Any of these flags, since it would be ignored."""
    for name in names:
        if getattr(args, name) is not None:
            raise LlamitaError(f"{flag(name)} {reason}")


def fill_in(args: argparse.Namespace, defaults: Json) -> None:
    """Those that depend on other flags."""
    for name, value in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def api_key(args: argparse.Namespace) -> str | None:
    """For --url."""
    own = Settings.read(os.environ, args).api_key
    return key_for(args.url, args.api_key and args.api_key.strip(), own)


def add_reply_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--temperature", type=float, metavar="T", help="default: the model's")
    parser.add_argument("--max-tokens", **count("in a reply"))
    parser.add_argument("--seed", type=int, metavar="N", help="of the sampling")


def reply_options(args: argparse.Namespace) -> Json:
    """As fields of a request."""
    given = {name: getattr(args, name) for name in ("temperature", "max_tokens", "seed")}
    return {name: value for name, value in given.items() if value is not None}
