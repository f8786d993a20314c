"""Command-line options that the tools share. A list is written with commas or with spaces."""

import argparse
import re
from collections.abc import Callable, Collection
from typing import Any


def at_least(low: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < low:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} up")
        return int(text)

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


def list_of(parse: Callable[[str], object]) -> dict[str, Any]:
    """Keywords for `add_argument`."""

    class Split(argparse.Action):
        def __call__(
            self, parser: Any, namespace: Any, values: Any, option_string: Any = None
        ) -> None:
            items = split_list(",".join(values))
            try:
                setattr(namespace, self.dest, list(dict.fromkeys(map(parse, items))))
            except argparse.ArgumentTypeError as error:
                raise argparse.ArgumentError(self, str(error)) from None

    return {"nargs": "+", "action": Split}


def add_reply_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--temperature", type=float, metavar="T", help="default: the model's")
    parser.add_argument("--max-tokens", type=at_least(1), metavar="N", help="in a reply")
    parser.add_argument("--seed", type=int, metavar="N", help="of the sampling")


def reply_options(args: argparse.Namespace) -> dict[str, Any]:
    """As fields of a request."""
    given = {name: getattr(args, name) for name in ("temperature", "max_tokens", "seed")}
    return {name: value for name, value in given.items() if value is not None}
