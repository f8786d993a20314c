"""How each family of models writes a tool call."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

NAME_KEY = '{"name":'
CALL_START = f'{NAME_KEY} "'


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `marker`, `opening`, JSON objects with `separator` between them, and `closing`."""

    marker: str
    opening: str
    separator: str | None  # None if a reply holds only one call
    closing: str
    arguments_key: str = "arguments"
    bare: bool = False  # the marker is optional, and a reply that starts like a call is one

    @property
    def markers(self) -> tuple[str, ...]:
        """What a tokenizer may hold as special tokens."""
        return self.marker, self.closing.strip("\n]")

    @property
    def after_name(self) -> str:
        return f'", "{self.arguments_key}": '

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        calls = ({"name": each["name"], self.arguments_key: each["arguments"]} for each in functions)
        joined = (self.separator or "\n").join(json.dumps(call, ensure_ascii=False) for call in calls)
        return joined if self.bare else self.marker + self.opening + joined + self.closing


QWEN = CallSyntax("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
LLAMA3 = CallSyntax("<|python_tag|>", "", None, "", "parameters", bare=True)
GRANITE = CallSyntax("<|tool_call|>", "[", ", ", "]")
SMOLLM2 = CallSyntax("<tool_call>", "[", ", ", "]</tool_call>")
