"""A checkpoint's chat template, rendered in Jinja's sandbox with the helpers that transformers gives it."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llamita.kernels.errors import LlamitaError
from llamita.model.utils.json_files import refusing
from llamita.model.utils.json_text import json_text

# Shows where a message ends, and whether the template trims spaces there.
END_OF_MESSAGE = "\ue000end "


class ChatTemplate:
    """`tool_source`, if there is one, serves in place of `source` when there are tools."""

    def __init__(
        self, source: str, named_tokens: Mapping[str, str], tool_source: str | None = None
    ) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        helpers: dict[str, Callable[[str], str]] = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        shared = {**named_tokens, **helpers}
        self._template = environment.from_string(source, shared)
        self._tool_template = (
            environment.from_string(tool_source, shared) if tool_source else self._template
        )

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        unfinished: bool = False,
    ) -> str:
        """The text has all its special tokens, so encode it without adding any.

        If `unfinished`, it ends with the last message's content, for the model to go on from there.
        """
        template = self._template if tools is None else self._tool_template
        given = {"add_generation_prompt": True, "documents": None, **(variables or {})}
        if unfinished:
            *earlier, last = messages
            messages = [*earlier, {**last, "content": last["content"] + END_OF_MESSAGE}]
            given["add_generation_prompt"] = False
        # A template is a program, and can fail in any way.
        with refusing("the model's chat template refused these messages", Exception):
            text = template.render({**given, "messages": messages, "tools": tools})
        if not unfinished:
            return text
        before, found, after = text.rpartition(END_OF_MESSAGE.rstrip())
        if not found:
            raise LlamitaError(
                "the model's chat template leaves out the last message, so it cannot be continued"
            )
        return before if after.startswith(" ") else before.rstrip()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """With transformers' order of arguments. Jinja's own filter would escape HTML."""
    return json_text(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
