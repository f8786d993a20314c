"""How each family of models writes a tool call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import regex

from llamita.model.grammar.notations import GAP, GEMMA, JSON, PYTHON, XML, Notation
from llamita.model.utils.json_text import json_text

CALL_START = '{"name": "'
LINE_START = r"((?s:.*)\n)?[ \t]*"


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `marker`, `opening`, each call with `separator` between them, and `closing`.

    In JSON a call is an object. In another notation it is `call_start`, a name and the arguments.
    Its regexes are for llguidance and for Python alike.
    """

    marker: str
    opening: str
    separator: str | None  # None if a reply holds only one call
    closing: str
    arguments_key: str = "arguments"
    bare: bool = False  # the marker is optional, and a reply that starts like a call is one
    other_marker: str | None = None  # which the model writes, though its template asks for `marker`
    arguments_first: bool = False  # whether they may come before the name
    notation: Notation = JSON
    call_start: str = "{"

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.marker, self.other_marker) if self.other_marker else (self.marker,)

    @property
    def markers(self) -> tuple[str, ...]:
        """What a tokenizer may hold as special tokens."""
        delimiters = (each.start for each in self.notation.strings if not each.escapes)
        return *self.openers, self.closing.strip("\n]"), *delimiters

    def first_call(self, marker: str) -> str:
        """The text that shows a call to have begun, where the marker alone does not."""
        return marker + self.opening + self.call_start

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        calls = (self._write(each["name"], each["arguments"]) for each in functions)
        joined = (self.separator or "\n").join(calls)
        return joined if self.bare else self.marker + self.opening + joined + self.closing

    def _write(self, name: str, arguments: Mapping[str, Any]) -> str:
        if self.notation is JSON:
            return json_text({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return self.call_start + name + self.notation.write(arguments)


def is_word(marker: str) -> bool:
    """Whether prose might mention it. In mid-line, it then opens a call only if one follows."""
    return bool(regex.fullmatch(r"<\w+>", marker))


def loose_head(names: Sequence[str]) -> str:
    """A call to one of these, up to its arguments, in the ways that Llama 3 writes it."""
    kind = f'("type": ?"function",{GAP})?'
    name = f'"name": ?"({"|".join(map(escaped, names))})",{GAP}'
    return rf'\{{{GAP}{kind}{name}"(parameters|arguments)":'


def escaped(text: str) -> str:
    return "".join(char if char.isalnum() else f"\\x{ord(char):02x}" for char in text)


QWEN = CallSyntax("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
LLAMA3 = CallSyntax("<|python_tag|>", "", None, "", "parameters", bare=True)
GRANITE = CallSyntax(
    "<|tool_call|>", "[", ", ", "]", other_marker="<tool_call>", arguments_first=True
)
MISTRAL = CallSyntax("[TOOL_CALLS]", "[", ", ", "]")
SMOLLM2 = CallSyntax("<tool_call>", "[", ", ", "]</tool_call>")
QWEN_XML = replace(QWEN, notation=XML, call_start="<function=")
LFM2 = CallSyntax(
    "<|tool_call_start|>", "[", ", ", "]<|tool_call_end|>", notation=PYTHON, call_start=""
)
FUNCTION_GEMMA = CallSyntax(
    "<start_function_call>",
    "",
    "<end_function_call><start_function_call>",
    "<end_function_call>",
    notation=GEMMA,
    call_start="call:",
)
