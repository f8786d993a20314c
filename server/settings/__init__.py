"""Every setting: its default, its meaning and its valid values. Each is an environment variable and a flag."""

import argparse
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic.dataclasses import dataclass
from pydantic.fields import FieldInfo
from pydantic_core import ArgsKwargs

from llamita.kernels import formats
from llamita.kernels.cpu.isas import ISAS
from llamita.kernels.errors import LlamitaError
from llamita.server.settings.config_file import read_config_file
from llamita.server.settings.stray_variables import check_stray, is_service_link

T = TypeVar("T")

DEFAULT_WEIGHTS = "fp8"
DEFAULT_KV_MEGABYTES = 1024
MAX_PROMPT_CHARACTERS = 4096  # of an encoder's, which is tokenized with every text


class ValidValues(NamedTuple):
    description: str
    constraints: Mapping[str, Any] = {}  # pydantic's


def one_of(*names: str) -> ValidValues:
    return ValidValues(f"one of {', '.join(names)}", {"pattern": f"(?i)^({'|'.join(names)})$"})


def between(low: float, high: float | None = None, noun: str = "a whole number") -> ValidValues:
    end = "up" if high is None else f"to {high}"
    return ValidValues(f"{noun} from {low} {end}", {"ge": low, "le": high})


def text_for(description: str) -> ValidValues:
    return ValidValues(description, {"min_length": 1})


def setting(default: T, values: ValidValues, help: str) -> T:
    field: T = Field(default, title=values.description, description=help, **values.constraints)
    return field


def _as_browsers_send(origin: str) -> str:
    """Origins are matched letter for letter."""
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.rstrip("/"))


Name = Annotated[str, StringConstraints(to_lower=True)]
Host = Annotated[Name, Field(pattern=r"(?i)^(\*|[a-z0-9_.-]+)$")]
Origin = Annotated[
    Name,
    Field(pattern=r"(?i)^(\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+/*)$"),
    AfterValidator(_as_browsers_send),
]
Several = Annotated[
    tuple[T, ...],
    BeforeValidator(lambda text: [part.strip() for part in text.split(",") if part.strip()]),
]

BOOLEAN = ValidValues("true or false")
AUTO_BOOLEAN = one_of("auto", "true", "false")
BACKEND = ValidValues("auto, a backend or a rule")  # kernels/dispatch/rules.py checks them
MODEL = text_for("a hub id, repo:QUANT, a folder or a GGUF file")
MODELS = text_for(
    f"{MODEL.description}; [several](serving.md), with commas, each as name=source or not"
)
FORMAT = one_of(*formats.NAMES)
ORIGINS = ValidValues("scheme://host:port, with commas between several, or *")
HOSTS = ValidValues("names without scheme or port, with commas between several, or *")
NAMES = ValidValues("names, with commas between several")
AMOUNT = between(0, noun="a number")


@dataclass(frozen=True, config=ConfigDict(allow_inf_nan=False))
class Settings:
    model: str | None = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        MODELS,
        "The checkpoints, GGUF files, adapters or packed models; beside an adapter, by default its base",
    )
    device: Name = setting("auto", one_of("auto", "cpu", "cuda"), "Where the model runs")
    weights: Name | None = setting(
        None,
        FORMAT,
        "Weight format; unset, the model's own, int8 to embed or rerank, bf16 to classify, or else fp8",
    )
    attention: str = setting("auto", BACKEND, "Attention backend, or a rule by context length")
    linear: str = setting("auto", BACKEND, "Linear backend, or a rule by token rows in a step")
    isa: Name = setting("auto", one_of("auto", *ISAS), "Instruction set of the native backends")
    threads: int | None = setting(
        None,
        between(1, 1024),
        "CPU threads; unset, [as many as help](performance.md#threads)",
    )
    max_context: int | None = setting(
        None, between(1), "Prompt plus output, in tokens; unset, the model's"
    )
    max_batch: int | None = setting(
        None, between(1, 1024), "Sequences in one step; unset, 64, or 256 on a GPU"
    )
    max_queue: int = setting(256, between(0), "Waiting sequences; past it, 429")
    kv_cache_mb: float | None = setting(
        None,
        AMOUNT,
        "Size of the KV pools together, in MiB; unset, 1024 or what fits, and [more on a GPU](gpu.md#defaults)",
    )
    prefix_cache: bool = setting(True, BOOLEAN, "Reuse the KV of shared prefixes")
    speculate: Name = setting(
        "auto", one_of("auto", "off"), "Draft tokens from a grammar, n-grams and any draft model"
    )
    host: str = setting("127.0.0.1", text_for("an address or a host name"), "Where to listen")
    port: int = setting(8000, between(0, 65535), "Port to listen on; 0 takes a free one")
    api_key: str | None = setting(
        None,
        text_for("text that is not empty"),
        "Bearer token or x-api-key, for all but /health and /",
    )
    cors_origins: Several[Origin] = setting(
        (), ORIGINS, "Origins that browsers may call from; unset, none"
    )
    stream_interval_ms: float | None = setting(
        None,
        between(0, 1000, "a number"),
        "Streamed tokens closer than this share a write; unset, it follows the load",
    )
    shutdown_seconds: float = setting(20, AMOUNT, "How long running requests get after SIGTERM")
    stall_seconds: float = setting(
        120, between(0.1, noun="a number"), "When a step counts as hung, or a reader as gone"
    )
    cache_dir: str | None = setting(
        None,
        text_for("a folder, or off"),
        "For converted models and tuning tables; unset, ~/.cache/llamita",
    )
    share_weights: bool = setting(
        True, BOOLEAN, "Map a CPU's weights from their file, so that servers share them"
    )
    kv_format: Name = setting(
        "auto",
        one_of("auto", "bf16", "int8"),
        "Format of the KV cache. `auto` is `int8` on the CPU kernels, if that suits the model",
    )
    model_names: Several[str] = setting(
        (), NAMES, "More names that the model answers to; * accepts any"
    )
    reasoning: Name = setting("auto", AUTO_BOOLEAN, "Part a <think> block from a chat's content")
    adapter: str | None = setting(
        None,
        text_for("a hub id or a folder; several, with commas, each as name=source or not"),
        "PEFT LoRA [adapters](serving.md#adapters) that requests choose by name; a lone one with no name is merged",
    )
    allowed_hosts: Several[Host] = setting(
        (), HOSTS, "More host names that the server may be reached by"
    )
    keepalive_seconds: float = setting(
        15, AMOUNT, "A stream that is silent for this long gets a comment; 0, never"
    )
    draft_model: str | None = setting(
        None, MODEL, "A smaller model with the same vocabulary, to guess tokens ahead"
    )
    draft_weights: Name | None = setting(
        None, FORMAT, "The draft model's weight format; unset, its own, or else int8"
    )
    self_check: Name = setting(
        "auto", AUTO_BOOLEAN, "Hold the backends to the reference at start-up; auto, on a GPU"
    )
    warm_up: Name = setting(
        "auto", AUTO_BOOLEAN, "Run the usual sizes of step at start-up; auto, on a GPU"
    )
    config: str | None = setting(
        None,
        text_for("a TOML file"),
        "[Settings for each model](serving.md#the-config-file), and defaults for all",
    )
    store_mb: float = setting(
        64, AMOUNT, "Memory for [stored responses](api.md#stored-responses), in MiB; 0 stores none"
    )
    store_seconds: float = setting(3600, AMOUNT, "How long a response stays after its last use")
    log_level: Name = setting(
        "info", one_of("debug", "info", "warning", "error"), "The least that is logged"
    )
    log_format: Name = setting(
        "text", one_of("text", "json"), "Of [the log](deployment.md#the-log)"
    )
    default_prompt: str | None = setting(
        None,
        ValidValues("up to 4096 characters", {"max_length": MAX_PROMPT_CHARACTERS}),
        "An encoder's [prompt](embeddings.md#defaults-for-a-model), unless a request says; unset, the model's",
    )
    default_prompt_name: str | None = setting(
        None, text_for("one of the model's prompts"), "The same, by its name"
    )
    truncate: Name = setting(
        "auto",
        AUTO_BOOLEAN,
        "Whether an encoder cuts a long text, unless a request says; auto, only to rerank",
    )
    truncation_side: Name = setting(
        "right", one_of("right", "left"), "The side that such a cut drops, unless a request says"
    )

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: ArgsKwargs) -> ArgsKwargs:
        """From the top of the config file. An adapter, or that file's tables, can stand in for the model."""
        named = dict(given.kwargs or {})
        if path := named.get("config"):
            taken = list(FIELDS)[: len(given.args)]
            for name, value in read_config_file(str(path).strip(), FIELDS).settings.items():
                if name not in taken and named.get(name) is None:
                    named[name] = value
        if not given.args and named.get("model") is None:
            named["model"] = None if named.get("adapter") or path else cls.model
        return ArgsKwargs(given.args, named)

    @field_validator("*", mode="wrap")
    @classmethod
    def _read_as_text(
        cls, value: Any, parse: ValidatorFunctionWrapHandler, about: ValidationInfo
    ) -> Any:
        """So a value means the same in Python as in a variable."""
        name = str(about.field_name)
        if value is None and name != "model":
            return FIELDS[name].default
        if isinstance(value, Mapping):
            value = [f"{key}={each}" for key, each in value.items()]
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip()
        if name == "default_prompt":  # its spaces count
            text = value
        try:
            return None if value is None else parse(text)
        except ValidationError:
            problem = f"{variable(name)} ({flag(name)}) is {value!r}"
            valid = _without_markdown(str(FIELDS[name].title))
            raise LlamitaError(f"{problem}: use {valid}") from None

    @classmethod
    def read(cls, environment: Mapping[str, str], flags: argparse.Namespace | None = None) -> Self:
        known = {variable(each.name): each.name for each in fields(cls)}
        given: dict[str, Any] = {}
        for key, text in environment.items():
            if is_service_link(key, text):
                continue
            if key not in known:
                check_stray(key, known)
            # Compose passes an unset variable as empty. But a key that failed to load must not
            # open the server.
            elif text.strip() or known[key] == "api_key":
                given[known[key]] = text
        for name in known.values():
            if (value := getattr(flags, name, None)) is not None:
                given[name] = value
        if models := getattr(flags, "named_models", None):
            if getattr(flags, "model", None) not in (None, models):
                found = f"MODEL is {','.join(models)!r} and --model is {','.join(given['model'])!r}"
                raise LlamitaError(f"{found}: give one of them")
            given["model"] = models
        return cls(**given)


FIELDS: Mapping[str, FieldInfo] = Settings.__pydantic_fields__  # type: ignore[attr-defined]


def variable(name: str) -> str:
    return f"LLAMITA_{name.upper()}"


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _without_markdown(text: str) -> str:
    """The same words are a row of the manual."""
    return re.sub(r"\[(.*?)\]\(.*?\)", r"\1", text).replace("`", "")


def name_variables(message: str) -> str:
    """The layers below know a setting as `max_batch`, and users as LLAMITA_MAX_BATCH."""
    return re.sub(f"`({'|'.join(FIELDS)})`", lambda found: variable(found[1]), message)


@contextmanager
def errors_naming_variables() -> Iterator[None]:
    try:
        yield
    except LlamitaError as error:
        error.args = (name_variables(str(error)),)
        raise


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    """`llamita serve MODEL`, beside --model."""
    parser.add_argument("named_models", nargs="*", metavar="MODEL", help="the same as --model")


def add_flags(parser: argparse.ArgumentParser, names: Collection[str] | None = None) -> None:
    about = "Each flag overrides its variable: --max-batch is LLAMITA_MAX_BATCH."
    group = parser.add_argument_group("settings", about)
    for name, field in FIELDS.items():
        if names is None or name in names:
            default = "" if field.default in (None, ()) else f"; default: {field.default}"
            help = _without_markdown(f"{field.description} ({field.title}{default})")
            is_switch = field.title in (BOOLEAN.description, AUTO_BOOLEAN.description)
            bare: dict[str, Any] = {"nargs": "?", "const": "true"} if is_switch else {}
            action = "append" if name in ("model", "adapter") else "store"
            group.add_argument(flag(name), action=action, metavar="VALUE", help=help, **bare)
