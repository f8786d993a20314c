"""The settings of each server of `--vary`, checked before any starts."""

import argparse
import difflib
import os
from itertools import product
from typing import NamedTuple

from llamita.kernels.dispatch.rules import Rule
from llamita.kernels.errors import LlamitaError
from llamita.server.commands.options import SERVER_FLAGS, split_list
from llamita.server.commands.output import KINDS
from llamita.server.settings import FIELDS, Settings, flag, variable
from llamita.server.settings.model_list import list_models

RESERVED = ("host", "port", "api_key")


class Variant(NamedTuple):
    settings: dict[str, str]  # those that vary; an empty value is unset
    environment: dict[str, str]
    cache_dir: str | None

    @property
    def name(self) -> str:
        return " ".join(f"{name}={value or 'unset'}" for name, value in self.settings.items())


def variants_of(args: argparse.Namespace) -> list[Variant]:
    """One for each combination of values."""
    values: dict[str, list[str]] = {}
    for text in args.vary:
        name, more = _parse(text)
        values[name] = list(dict.fromkeys(values.get(name, []) + more))
    fixed = {name: value for name in ("model", *SERVER_FLAGS) if (value := getattr(args, name))}
    if both := sorted(fixed.keys() & values.keys()):
        raise LlamitaError(f"{flag(both[0])} and --vary both set {both[0]}: give one of them")

    inherited = {
        key: text for key, text in os.environ.items() if key not in map(variable, RESERVED)
    }
    variants = []
    for combination in product(*values.values()):
        varied = dict(zip(values, combination, strict=True))
        own = {variable(name): value for name, value in (fixed | varied).items()}
        settings = Settings.read(inherited | own)
        _check(settings, varied)
        variants.append(Variant(varied, inherited | own, settings.cache_dir))
    return variants


def _parse(text: str) -> tuple[str, list[str]]:
    given, _, values = text.partition("=")
    name = given.strip().lower().replace("-", "_").removeprefix("llamita_")
    if not name or not values.strip():
        raise LlamitaError(
            f"--vary is {text!r}: write a setting and its values, such as attention=naive,sdpa,native"
        )
    if name not in FIELDS:
        close = difflib.get_close_matches(name, FIELDS, n=1)
        hint = f"is it {close[0]}?" if close else "`llamita serve --help` lists them"
        raise LlamitaError(f"--vary: {given!r} is not a setting; {hint}")
    if name in RESERVED:
        raise LlamitaError(f"--vary cannot set {name}: it chooses its servers' address and key")
    if ";" in values:
        parts = values.removesuffix(";").split(";")
    else:
        parts = split_list(values) if name in KINDS else values.split(",")
    return name, [part.strip() for part in parts]


def _check(settings: Settings, varied: dict[str, str]) -> None:
    for listing in list_models(settings):
        for kind in KINDS:
            if (rule := getattr(listing.settings, kind)).lower() != "auto":
                Rule.parse(kind, rule)
        # The table would win, and every server would be the same.
        if overridden := sorted(listing.own & varied.keys() - {"model"}):
            table = f"{settings.config} [models.{listing.name}]"
            raise LlamitaError(f"--vary cannot change {overridden[0]}, since {table} sets it")
