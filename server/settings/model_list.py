"""The models and adapters that the operator named, each with its own settings."""

import logging
import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from llamita.kernels.errors import LlamitaError
from llamita.model.utils.json_files import naming
from llamita.server.settings import FIELDS, Settings
from llamita.server.settings.config_file import read_config_file

log = logging.getLogger(__name__)

ANY_NAME = "*"
FIRST_MODEL_ONLY = ("adapter", "model_names", "draft_model", "draft_weights")


class NamedSource(NamedTuple):
    name: str | None
    source: str


class ModelSpec(NamedTuple):
    name: str | None  # None takes the source's
    settings: Settings  # with one model, or none for the base of its adapter
    adapters: dict[str, str]  # sources, by name
    merged: bool  # whether its one adapter becomes part of the weights
    own: frozenset[str]  # the settings that its table gives


def list_models(settings: Settings) -> list[ModelSpec]:
    tables = read_config_file(settings.config, FIELDS).models if settings.config else {}
    named = [
        NamedSource(name, source) if name or source not in tables else NamedSource(source, "")
        for name, source in split_sources(settings.model or "", "model")
    ]
    if named and (unused := tables.keys() - {name for name, _ in named}):
        log.warning("Only the models that were named are served, and not %s", ", ".join(unused))
    named = named or [NamedSource(name, "") for name in tables]
    if not named:
        named = [NamedSource(None, "" if settings.adapter else str(Settings.model))]

    specs = []
    for index, (name, source) in enumerate(named):
        table = tables.get(name or "", {})
        changes: dict[str, Any] = dict.fromkeys(FIRST_MODEL_ONLY if index else ()) | table
        changes["model"] = source or table.get("model") or (None if "adapter" in table else name)
        with naming(f"{settings.config} [models.{name}]") if table else nullcontext():
            specs.append(_spec(name, replace(settings, config=None, **changes), table))
    return specs


def only_model(settings: Settings) -> Settings:
    """For a command, which takes one model, and merges its adapter."""
    first, *others = list_models(settings)
    if others or len(first.adapters) > 1:
        setting = "model" if others else "adapter"
        raise LlamitaError(f"this command takes one {setting}: name it with --{setting}")
    return replace(first.settings, adapter=next(iter(first.adapters.values()), None))


def check_distinct(names: list[str]) -> None:
    for name, times in Counter(names).items():
        if times > 1 and name != ANY_NAME:
            advice = "give each its own, as name=source"
            raise LlamitaError(f"{times} models or adapters have the name {name!r}: {advice}")


def split_sources(text: str, setting: str) -> list[NamedSource]:
    """`name=source,source`. A path that exists is taken whole, whatever commas and equals signs it has."""
    parts, found = text.split(","), []
    while parts:
        joined = (",".join(parts[:count]).strip() for count in range(len(parts), 0, -1))
        entry = next((each for each in joined if _exists(_named(each).source)), parts[0].strip())
        del parts[: entry.count(",") + 1]
        name, source = _named(entry)
        if name is not None and not (name and source):
            raise LlamitaError(f"`{setting}` has {entry!r}: write name=source, or the source alone")
        found += [NamedSource(name, source)] if source else []
    return found


def _spec(name: str | None, settings: Settings, table: dict[str, Any]) -> ModelSpec:
    adapters = split_sources(settings.adapter or "", "adapter")
    names = [each.name or _folder_name(each.source) for each in adapters]
    check_distinct(names)
    sources = dict(zip(names, (each.source for each in adapters), strict=True))
    merged = len(adapters) == 1 and not adapters[0].name
    return ModelSpec(name, settings, sources, merged, frozenset(table))


def _named(entry: str) -> NamedSource:
    name, equals, source = entry.partition("=")
    if not equals or _exists(entry) or entry.startswith((".", "/", "~")):
        return NamedSource(None, entry)
    return NamedSource(name.strip(), source.strip())


def _folder_name(source: str) -> str:
    """A hub id stays whole."""
    path = os.path.abspath(os.path.expanduser(source))
    return os.path.basename(path) if _exists(source) else source


def _exists(source: str) -> bool:
    return os.path.exists(os.path.expanduser(source))
