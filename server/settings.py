"""Every setting: its default, its meaning and its valid values. Each is an environment variable and a flag."""

import argparse
import difflib
import logging
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from llamita.kernels import formats
from llamita.kernels.cpu.isas import ISAS
from llamita.kernels.errors import LlamitaError

log = logging.getLogger(__name__)
T = TypeVar("T")

WEIGHT_FORMATS = formats.NAMES


class Values(NamedTuple):
    description: str
    parse: Callable[[str], Any]  # raises ValueError or KeyError for a bad value


def one_of(*names: str) -> Values:
    return Values(f"one of {', '.join(names)}", lambda text: names[names.index(text.lower())])


def between(low: float, high: float = math.inf, kind: Callable[[str], float] = int) -> Values:
    def parse(text: str) -> float:
        if not low <= (value := kind(text)) <= high or value == math.inf:
            raise ValueError(text)
        return value

    noun = "a whole number" if kind is int else "a number"
    return Values(f"{noun} from {low} " + ("up" if high == math.inf else f"to {high}"), parse)


def text_for(description: str) -> Values:
    def parse(text: str) -> str:
        if not text:
            raise ValueError(text)
        return text

    return Values(description, parse)


def _origins(text: str) -> tuple[str, ...]:
    """As browsers send them, since they are matched letter for letter."""
    origins = tuple(part.strip().rstrip("/").lower() for part in text.split(",") if part.strip())
    if not all(re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin) for origin in origins):
        raise ValueError(text)
    return tuple(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins)


def _hosts(text: str) -> tuple[str, ...]:
    hosts = tuple(part.strip().lower() for part in text.split(",") if part.strip())
    if not all(re.fullmatch(r"\*|[a-z0-9_.-]+", host) for host in hosts):
        raise ValueError(text)
    return hosts


_TRUTH = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}
BOOLEAN = Values("true or false", lambda text: _TRUTH[text.lower()])
AUTO_BOOLEAN = one_of("auto", "true", "false")
BACKEND = Values("auto, a backend or a rule", str)  # kernels/dispatch/rules.py knows the names, and checks them
ORIGINS = Values("scheme://host:port, with commas between several, or *", _origins)
HOSTS = Values("names without scheme or port, with commas between several, or *", _hosts)
NAMES = Values("names, with commas between several", lambda text: tuple(filter(None, map(str.strip, text.split(",")))))


class Unstated(str):
    """A default that a model may override, told by its type from the same value given on purpose."""


class UnstatedSize(int):
    """A default that shrinks where memory is short."""


def setting(default: T, values: Values, help: str) -> T:
    return field(default=default, metadata={"values": values, "help": help})


@dataclass(frozen=True)
class Settings:
    model: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        text_for("a hub id, repo:QUANT, a folder or a GGUF file"),
        "The checkpoint, GGUF, adapter or packed model",
    )
    device: str = setting("auto", one_of("auto", "cpu", "cuda"), "Where the model runs")
    weights: str = setting(Unstated("fp8"), one_of(*WEIGHT_FORMATS), "Weight format; a model may bring its own")
    attention: str = setting("auto", BACKEND, "Attention backend, or a rule by context length")
    linear: str = setting("auto", BACKEND, "Linear backend, or a rule by token rows in a step")
    isa: str = setting("auto", one_of("auto", *ISAS), "Instruction set of the native backends")
    threads: int | None = setting(None, between(1, 1024), "CPU threads; unset, the cores that the process may use")
    max_context: int | None = setting(None, between(1), "Prompt plus output, in tokens; unset, the model's")
    max_batch: int = setting(64, between(1, 1024), "Sequences in one step")
    max_queue: int = setting(256, between(0), "Waiting sequences; past it, 429")
    kv_cache_mb: float = setting(UnstatedSize(1024), between(0, kind=float), "Size of the KV pool, in MiB")
    prefix_cache: bool = setting(True, BOOLEAN, "Reuse the KV of shared prefixes")
    speculate: str = setting("auto", one_of("auto", "off"), "Draft tokens from a grammar, n-grams and any draft model")
    tuning_dir: str | None = setting(
        None, text_for("a folder"), "For the tables of llamita tune; unset, ~/.cache/llamita"
    )
    host: str = setting("127.0.0.1", text_for("an address or a host name"), "Where to listen")
    port: int = setting(8000, between(0, 65535), "Port to listen on; 0 takes a free one")
    api_key: str | None = setting(None, text_for("text that is not empty"), "Bearer token for all but /health and /")
    cors_origins: tuple[str, ...] = setting((), ORIGINS, "Origins that browsers may call from; unset, none")
    stream_interval_ms: float = setting(0, between(0, 1000, float), "Streamed tokens closer than this share a write")
    shutdown_seconds: float = setting(20, between(0, kind=float), "How long running requests get after SIGTERM")
    stall_seconds: float = setting(120, between(0.1, kind=float), "When a step counts as hung, or a reader as gone")
    cache_dir: str | None = setting(None, text_for("a folder, or off"), "For converted models; unset, ~/.cache/llamita")
    share_weights: bool = setting(True, BOOLEAN, "Map a CPU's weights from their file, so that servers share them")
    kv_format: str = setting("bf16", one_of("bf16", "int8"), "Format of the KV cache")
    model_names: tuple[str, ...] = setting((), NAMES, "More names that the model answers to; * accepts any")
    reasoning: str = setting("auto", AUTO_BOOLEAN, "Part a <think> block from a chat's content")
    adapter: str | None = setting(None, text_for("a hub id or a folder"), "A PEFT LoRA adapter to merge into the model")
    allowed_hosts: tuple[str, ...] = setting((), HOSTS, "More host names that browsers may reach the server by")
    keepalive_seconds: float | None = setting(
        None, between(0.1, kind=float), "A stream that is silent for this long gets a comment; unset, never"
    )
    draft_model: str | None = setting(
        None,
        text_for("a hub id, repo:QUANT, a folder or a GGUF file"),
        "A smaller model with the same vocabulary, to guess tokens ahead",
    )
    draft_weights: str | None = setting(
        None, one_of(*WEIGHT_FORMATS), "The draft model's weight format; unset, its own, or else int8"
    )
    self_check: str = setting("auto", AUTO_BOOLEAN, "Hold the backends to the reference at start-up; auto, on a GPU")
    warm_up: str = setting("auto", AUTO_BOOLEAN, "Run the usual sizes of step at start-up; auto, on a GPU")
    dependent_launch: bool = setting(False, BOOLEAN, "From sm_90, start each kernel before the last one ends")

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if value is None or isinstance(value, Unstated | UnstatedSize):
                continue
            values = each.metadata["values"]
            try:
                text = ",".join(value) if isinstance(value, list | tuple) else str(value).strip()
                object.__setattr__(self, each.name, values.parse(text))
            except (ValueError, KeyError):
                names = f"{variable(each.name)} ({flag(each.name)})"
                raise LlamitaError(f"{names} is {value!r}: use {values.description}") from None

    @property
    def states_weights(self) -> bool:
        return not isinstance(self.weights, Unstated)

    def weights_for(self, own: str | None) -> str:
        """The format to ask for: the one that was given, or else the model's own, or else the default."""
        return own if own and not self.states_weights else str(self.weights)

    @classmethod
    def read(cls, environment: Mapping[str, str], flags: argparse.Namespace | None = None) -> "Settings":
        known = {variable(each.name): each.name for each in fields(cls)}
        for name in environment:
            if name.startswith("LLAMITA_") and name not in known:
                close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
                log.warning("%s is not a setting and is ignored%s", name, f"; is it {close[0]}?" if close else "")
        given: dict[str, Any] = {name: environment[key] for key, name in known.items() if key in environment}
        # Compose passes an unset variable as empty. But a key that failed to load must not open the server.
        given = {name: text for name, text in given.items() if str(text).strip() or name == "api_key"}
        given |= {name: value for name in known.values() if (value := getattr(flags, name, None)) is not None}
        if (model := getattr(flags, "named_model", None)) is not None:
            if getattr(flags, "model", None) not in (None, model):
                raise LlamitaError(f"MODEL is {model!r} and --model is {given['model']!r}: give one of them")
            given["model"] = model
        return cls(**given)


def variable(name: str) -> str:
    return f"LLAMITA_{name.upper()}"


def name_variables(message: str) -> str:
    """The layers below know a setting as `max_batch`, and users as LLAMITA_MAX_BATCH."""
    return re.sub(f"`({'|'.join(each.name for each in fields(Settings))})`", lambda found: variable(found[1]), message)


@contextmanager
def errors_naming_variables() -> Iterator[None]:
    try:
        yield
    except LlamitaError as error:
        error.args = (name_variables(str(error)),)
        raise


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    """`llamita serve MODEL`, beside --model."""
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="the same as --model")


def add_flags(parser: argparse.ArgumentParser, names: Collection[str] | None = None) -> None:
    group = parser.add_argument_group("settings", "Each flag overrides its variable: --max-batch is LLAMITA_MAX_BATCH.")
    for each in fields(Settings):
        if names is None or each.name in names:
            values = each.metadata["values"]
            default = "" if each.default in (None, ()) else f"; default: {each.default}"
            help = f"{each.metadata['help']} ({values.description}{default})"
            bare = {"nargs": "?", "const": "true"} if values in (BOOLEAN, AUTO_BOOLEAN) else {}
            group.add_argument(flag(each.name), metavar="VALUE", help=help, **bare)  # type: ignore[arg-type]
