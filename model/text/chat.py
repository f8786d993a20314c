"""A checkpoint's chat template, rendered in Jinja's sandbox with the helpers that transformers gives it."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llamita.kernels.errors import LlamitaError
from llamita.model.files import read_json


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        helpers: dict[str, Callable[[str], str]] = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        self._template = environment.from_string(source, {**named_tokens, **helpers})

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The text has all its special tokens, so encode it without adding any."""
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except Exception as error:  # a template is a program, and can fail in any way
            raise LlamitaError(f"the model's chat template refused these messages: {error}") from error


def load_chat_template(folder: Path, named_tokens: Mapping[str, str]) -> ChatTemplate | None:
    file = folder / "chat_template.jinja"
    source = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    try:
        if file.exists():
            source = file.read_text(encoding="utf-8-sig")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        return ChatTemplate(source, named_tokens) if source else None
    except (jinja2.TemplateError, OSError, ValueError, KeyError, TypeError) as error:
        raise LlamitaError(f"cannot read the chat template in {folder}: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
