"""How the commands report: results on stdout, as Markdown tables or as JSON."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from llamita.kernels.device import Device

Json = dict[str, Any]

KINDS = ("attention", "linear")  # of op, each with its own backends
FORMAT_VERSION = 1  # of the JSON documents; it rises when a field changes its meaning or goes


def describe_device(device: "Device") -> Json:
    import torch  # not at the top, since `llamita load` shares this module

    from llamita.kernels.cpu.backend import Native

    return asdict(device) | {"isa": Native(device).isa, "torch": str(torch.__version__)}


def name_device(device: "Device") -> str:
    if device.kind == "cuda":
        return f"{device.name}, {device.arch}"
    isa = describe_device(device)["isa"]
    return f"{device.name}, {counted(device.threads, 'thread')}, {isa}".removesuffix(", auto")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def backends_used(steps: Collection[Mapping[str, list[str]]]) -> dict[str, list[str]]:
    """By kind, each once."""
    return {
        kind: list(dict.fromkeys(name for each in steps for name in each[kind])) for kind in KINDS
    }


def value_at(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps({"format_version": FORMAT_VERSION, **document}, indent=2, allow_nan=False))


def markdown_of(rows: Sequence[Mapping[str, str]], labels: int = 1) -> str:
    """Each row has its cells by their columns."""
    return markdown(list(rows[0]), (list(row.values()) for row in rows), labels)


def markdown(columns: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are words, and the rest figures. No line is wrapped, so that it can be pasted."""
    table = Table(box=box.MARKDOWN)
    for index, name in enumerate(columns):
        table.add_column(name, justify="left" if index < labels else "right")
    for row in rows:
        table.add_row(*row)
    console = Console(width=1000, color_system=None, markup=False, emoji=False)
    with console.capture() as captured:
        console.print(table)
    return f"\n{captured.get().strip()}\n"
