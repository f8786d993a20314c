"""Gets tools, past calls and their results into a prompt, making up for whatever a chat template ignores."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.text.chat import ChatTemplate
from llamita.model.text.tool_syntax import GRANITE, LLAMA3, QWEN, SMOLLM2, CallSyntax

Json = dict[str, Any]

INSTRUCTIONS = """\
You have access to the following tools:
<tools>{tools}</tools>

To use tools, reply with nothing but a list of calls, in this format:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>
If no tool is needed, or you have its result, answer in plain words."""
# After a bare result, SmolLM2 makes the same call again. After one in tags, it copies the tags.
RESULT, AFTER_RESULTS = "Here is the result: {}", "What does that tell me?"

_FUNCTION = {"name": "probed_call", "arguments": {"key": "value"}}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "probed_tool", "description": "A", "parameters": _PARAMETERS}}]
_SYSTEM = {"role": "system", "content": "probed_system"}
_QUESTION = {"role": "user", "content": "Hello"}
_CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": "a" * 9, "type": "function", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "content": "probed_result", "tool_call_id": "a" * 9}


class ToolPrompt:
    """Learns what a template can do by rendering examples. One whose syntax is not known is treated as having none."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._own_syntax = self._find_syntax()
        self.syntax = self._own_syntax or SMOLLM2
        self._has_system = "probed_system" in self._try([_SYSTEM, _QUESTION], None)
        # By whether there are tools, since that may choose another template.
        histories = {bool(tools): self._try([_QUESTION, _CALL, _RESULT], tools) for tools in (None, _TOOLS)}
        self._writes_calls = {key: self._own_syntax and "probed_call" in text for key, text in histories.items()}
        self._writes_results = {key: "probed_result" in text for key, text in histories.items()}

    def fit(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json] | None]:
        """The messages and the tools to give to the template."""
        if not self._writes_calls[bool(tools)]:
            messages = [self._with_calls_as_content(message) for message in messages]
        writes_results = self._writes_results[bool(tools)]
        if not (self._own_syntax and writes_results):
            messages = _with_worded_results(messages, "tool" if writes_results else "user")
        if tools and not self._own_syntax:
            return self._with_instructions(messages, tools), None
        return messages, tools or None

    def _find_syntax(self) -> CallSyntax | None:
        offer = self._try([_QUESTION], _TOOLS)
        if "probed_tool" not in offer:
            return None
        history = "".join(self._try([_QUESTION, _CALL, _RESULT], _TOOLS).split())
        if "probed_call" not in history:
            return next((syntax for syntax in (QWEN, GRANITE) if syntax.marker in offer), None)
        written = {syntax: "".join(syntax.write([_FUNCTION]).split()) for syntax in (QWEN, GRANITE, SMOLLM2, LLAMA3)}
        return next((syntax for syntax, text in written.items() if text in history), None)

    def _try(self, messages: Sequence[Json], tools: list[Json] | None) -> str:
        try:
            return self._template.render(messages, tools)
        except LlamitaError:  # a refusal answers the question too
            return ""

    def _with_calls_as_content(self, message: Json) -> Json:
        if "tool_calls" not in message:
            return message
        calls = self.syntax.write([call["function"] for call in message["tool_calls"]])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": _join("\n", message["content"], calls)}

    def _with_instructions(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        instructions = INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": _join("\n\n", first["content"], instructions)}, *rest]
        if self._has_system:
            return [{"role": "system", "content": instructions}, *messages]
        return [first | {"content": _join("\n\n", instructions, first["content"])}, *rest]


def _with_worded_results(messages: list[Json], role: str) -> list[Json]:
    """Adjacent results share a turn, since some templates insist that turns alternate."""
    turns: list[Json] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = [RESULT.format(message["content"]) for message in group]
            turns.append({"role": role, "content": _join("\n", *results, AFTER_RESULTS)})
        else:
            turns += group
    return turns


def _join(gap: str, *texts: str) -> str:
    return gap.join(filter(None, texts))
