"""Gets every message and tool into a prompt, making up for whatever a chat template ignores.

What a template can do is learnt by rendering examples.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.prompts import history
from llamita.model.prompts.gemma_tools import flat_tools, with_keywords_hidden
from llamita.model.prompts.history import Message
from llamita.model.prompts.markers import Markers
from llamita.model.replies.tool_syntax import (
    FUNCTION_GEMMA,
    GRANITE,
    LFM2,
    LLAMA3,
    MISTRAL,
    QWEN,
    QWEN_XML,
    SMOLLM2,
    CallSyntax,
)
from llamita.model.tokenizer.chat_template import ChatTemplate
from llamita.model.utils.json_files import Json
from llamita.model.utils.json_text import json_text

INSTRUCTIONS = """\
You have access to the following tools:
<tools>{tools}</tools>

To use tools, reply with nothing but a list of calls, in this format:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>
If no tool is needed, or you have its result, answer in plain words."""
# Google's guide says that FunctionGemma needs these words to call tools. Its template lacks them.
GEMMA_INSTRUCTIONS = "You are a model that can do function calling with the following functions"

_FUNCTION = {"name": "probed_call", "arguments": {"key": "value"}}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key"}},
    "required": [],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "probed_tool", "description": "A", "parameters": _PARAMETERS},
    }
]
_QUESTION = {"role": "user", "content": "Hello"}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "a" * 9, "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "content": "probed_result", "tool_call_id": "a" * 9}


class Repair(Enum):
    """From the least change to the most."""

    SHORT_IDS = auto()
    ONE_SYSTEM_MESSAGE = auto()
    LATE_SYSTEM_FROM_USER = auto()
    CALLS_AS_CONTENT = auto()
    NO_SYSTEM_ROLE = auto()
    RESULTS_FROM_USER = auto()
    ALTERNATING = auto()
    USER_FIRST = auto()


class ChatPrompt:
    """A template whose syntax for calls is not known is treated as having no tools."""

    def __init__(self, template: ChatTemplate, markers: Markers) -> None:
        self._template = template
        self._markers = markers
        self._own_syntax = self._find_syntax()
        self.syntax = self._own_syntax or SMOLLM2
        # R1's opens no turn after a result.
        exchange = [_QUESTION, {"role": "assistant", "content": "Hi"}, _RESULT]
        stays_silent = self._opens_turn([_QUESTION]) and not self._opens_turn(exchange)
        self._always = [Repair.RESULTS_FROM_USER] if stays_silent and not self._own_syntax else []

    def render(
        self,
        messages: list[Message],
        tools: list[Json],
        variables: Mapping[str, Any],
        unfinished: bool = False,
    ) -> str:
        """Text for `Markers.encode`. If `unfinished`, it ends inside the last message."""
        escape = self._markers.escape
        # A variable may open a block of reasoning, as the model's own words may.
        variables = {
            name: self._markers.escape_but_reasoning(value)
            if isinstance(value, str)
            else escape(value)
            for name, value in variables.items()
        }
        repairs = self._choose_repairs(messages, bool(tools), variables)
        escaped = [self._escaped(message) for message in messages]
        is_gemma = self.syntax is FUNCTION_GEMMA
        tools = with_keywords_hidden(escape(flat_tools(tools))) if is_gemma else escape(tools)
        return self._template.render(*self._fit(escaped, tools, repairs), variables, unfinished)

    def _escaped(self, message: Message) -> Message:
        escaped: Message = self._markers.escape(message)
        if message["role"] == "assistant":
            escaped["content"] = self._markers.escape_but_reasoning(message["content"])
        return escaped

    def _fit(
        self, messages: list[Message], tools: list[Json], repairs: Collection[Repair]
    ) -> tuple[list[Message], list[Json] | None]:
        """The messages and the tools to give to the template."""
        messages = history.results_in_order(messages)
        if self.syntax is FUNCTION_GEMMA:
            messages = history.with_turns_closed(history.with_named_results(messages))
            if tools and messages[0]["role"] != "system":
                messages = history.with_instructions(messages, GEMMA_INSTRUCTIONS)
        if self.syntax is LFM2:
            messages = history.with_reasoning_as_thinking(messages)
        if Repair.SHORT_IDS in repairs:
            messages = history.with_short_ids(messages)
        if Repair.CALLS_AS_CONTENT in repairs or not self._own_syntax:
            messages = history.with_calls_as_content(messages, self.syntax)
        if Repair.ONE_SYSTEM_MESSAGE in repairs:
            messages = history.with_one_system_message(messages)
        if Repair.LATE_SYSTEM_FROM_USER in repairs:
            messages = history.with_late_system_from_user(messages)
        if Repair.RESULTS_FROM_USER in repairs:
            messages = history.with_worded_results(messages, "user")
        elif not self._own_syntax:
            messages = history.with_worded_results(messages, "tool")
        if tools and not self._own_syntax:
            listed = json_text(tools, ensure_ascii=False)
            messages = history.with_instructions(messages, INSTRUCTIONS.format(tools=listed))
            tools = []
        if Repair.NO_SYSTEM_ROLE in repairs:
            messages = history.without_system_role(messages)
        if Repair.ALTERNATING in repairs:
            messages = history.alternating(messages)
        if Repair.USER_FIRST in repairs:
            messages = history.with_user_first(messages)
        return messages, tools or None

    def _choose_repairs(
        self, messages: list[Message], has_tools: bool, variables: Json
    ) -> list[Repair]:
        """The fewest with which the template writes all of a chat that has this shape."""
        probes, tools = [_probe(*each) for each in enumerate(messages)], _TOOLS if has_tools else []
        expected = set(_tags(json.dumps([probes, tools])))

        def problem(repairs: list[Repair]) -> str | None:
            try:
                text = self._template.render(
                    *self._fit(probes, tools, self._always + repairs), variables
                )
            except LlamitaError as error:
                return str(error)
            written = _tags(text)
            if not (missing := sorted(expected - written.keys())):
                return _moved_system_message(messages, written)
            part = (
                "the tools" if missing[0] == "tool" else f"message {missing[0].partition('_')[0]}"
            )
            return f"the model's chat template leaves out {part}"

        repairs: list[Repair] = []
        first_problem = latest = problem(repairs)
        for repair in Repair:
            if latest:
                latest = problem(repairs := [*repairs, repair])
        if latest:
            raise LlamitaError(first_problem)
        for repair in repairs[-2::-1]:
            if not problem(fewer := [each for each in repairs if each is not repair]):
                repairs = fewer
        return self._always + repairs

    def _find_syntax(self) -> CallSyntax | None:
        offer = self._try([_QUESTION], _TOOLS)
        if "probed_tool" not in offer:
            return None
        written = self._try([_QUESTION, _CALL, _RESULT], _TOOLS)
        # FunctionGemma's refuses a result with no name.
        written = written or self._try([_QUESTION, _CALL, _RESULT | {"name": "a"}], _TOOLS)
        written = "".join(written.split())
        # Its templates differ in their quotes, and some leave only the vocabulary to tell by.
        if LFM2.marker in written:
            return LFM2
        if "probed_call" not in written:
            if LFM2.marker in self._markers.tokens:
                return LFM2
            return next((syntax for syntax in (QWEN, GRANITE) if syntax.marker in offer), None)
        # The model need not write the id.
        written = written.replace(f',"id":"{_RESULT["tool_call_id"]}"', "")
        for syntax in (QWEN, GRANITE, SMOLLM2, MISTRAL, LLAMA3, QWEN_XML, FUNCTION_GEMMA):
            if "".join(syntax.write([_FUNCTION]).split()) in written:
                return syntax
        return None

    def _opens_turn(self, messages: Sequence[Message]) -> bool:
        return self._try(messages) != self._try(
            messages, variables={"add_generation_prompt": False}
        )

    def _try(
        self,
        messages: Sequence[Message],
        tools: list[Json] | None = None,
        variables: Json | None = None,
    ) -> str:
        try:
            return self._template.render(messages, tools, variables)
        except LlamitaError:  # a refusal answers the question too
            return ""


def _probe(index: int, message: Message) -> Message:
    """The message with a tag in place of each text that must not be lost."""
    probe = message | {"content": f"probed_{index}_content" if message["content"].strip() else ""}
    if "tool_calls" in message:
        probe["tool_calls"] = [
            call | {"function": _FUNCTION | {"name": f"probed_{index}_{place}_call"}}
            for place, call in enumerate(message["tool_calls"])
        ]
    return {key: value for key, value in probe.items() if key != "reasoning_content"}


def _tags(text: str) -> dict[str, int]:
    """With where each is last written."""
    found = re.finditer(r"probed_(\d+_content|\d+_\d+_call|tool)", text)
    return {each[1]: each.start() for each in found}


def _moved_system_message(messages: list[Message], written: dict[str, int]) -> str | None:
    """The problem, if one is written before the words of a turn that it follows."""
    latest = -1
    for index, message in enumerate(messages):
        if (place := written.get(f"{index}_content")) is None:
            continue
        if message["role"] == "system" and place < latest:
            return f"the model's chat template moves message {index}"
        if message["role"] in ("user", "assistant"):
            latest = place
    return None
