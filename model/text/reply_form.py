"""What a reply may consist of. The grammar that enforces it is written here, and ReplyParser reads it back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from llamita.model.text.grammar.rules import Rules, lark_rules, literal
from llamita.model.text.tool_syntax import CALL_START, NAME_KEY, SMOLLM2, CallSyntax

THINK, END_THINK = "<think>", "</think>"
WHITESPACE = " \t\r\n"
SPACE = r"/[ \t\r\n]*/"


class Thinking(Enum):
    NEVER = auto()
    ALLOWED = auto()
    BEGUN = auto()  # by the prompt


@dataclass(frozen=True)
class ReplyForm:
    """Reasoning, content and calls, in that order. Content that has rules comes in place of calls, not before them."""

    content: Rules | None = None  # None allows any text
    thinking: Thinking = Thinking.NEVER
    tools: Mapping[str, Rules] = field(default_factory=dict)  # each one's arguments, by its name
    syntax: CallSyntax = SMOLLM2
    must_call: bool = False
    parallel: bool = True

    @property
    def constrained(self) -> bool:
        return bool(self.content or self.tools)

    @property
    def takes_bare_call(self) -> bool:
        """Beside a schema it could not be told from content."""
        return self.syntax.bare and not self.content

    @property
    def markers(self) -> frozenset[str]:
        thoughts = () if self.thinking is Thinking.NEVER else (THINK, END_THINK)
        return frozenset((*thoughts, *(self.syntax.markers if self.tools else ())))

    def grammars(self) -> list[Rules]:
        """The first is the whole reply. Each tool has a grammar of its own, so their `$defs` cannot clash."""
        if self.content and not self.tools and self.thinking is Thinking.NEVER:
            return [self.content]
        named = {f"arguments{index}": rules for index, rules in enumerate(self.tools.values())}
        named |= {"content": self.content} if self.content else {}
        lines = [*self._reasoning(), *self._answer(), *self._calls(), "TEXT: /(?s:.*)/"]
        return [lark_rules("\n".join(lines)), *(rules | {"name": name} for name, rules in named.items())]

    def _reasoning(self) -> list[str]:
        if self.thinking is Thinking.NEVER:
            return ["start: answer"]
        free = not (self.content or self.must_call)
        return [
            f"start: {'thought' if self.thinking is Thinking.BEGUN else '(think thought)?'} answer",
            f"think[lazy]: {SPACE if free else ''} {literal(THINK)}",
            r"thought: until_end /\n{1,2}/?",
            f"until_end[lazy]: TEXT {literal(END_THINK)}",
        ]

    def _answer(self) -> list[str]:
        marker, start = literal(self.syntax.marker), literal(self.syntax.opening + CALL_START)
        if not self.tools:
            return ["answer: @content"]
        if self.must_call:
            return [f"answer: {literal(CALL_START) if self.takes_bare_call else f'{marker} {start}'} calls"]
        if self.content:
            return [f"answer: @content | {marker} {start} calls"]
        # A lazy lexeme wins over TEXT as soon as it matches.
        bare = f" | until_name {literal(CALL_START.removeprefix(NAME_KEY))} calls" if self.takes_bare_call else ""
        return [
            f"answer: TEXT | until_marker {start} calls{bare}",
            f"until_marker[lazy]: TEXT {marker}",
            f"until_name[lazy]: {SPACE} {literal(NAME_KEY)}",
        ]

    def _calls(self) -> list[str]:
        """From the first call's name on."""
        if not self.tools:
            return []
        syntax = self.syntax
        calls = (f"{literal(name + syntax.after_name)} @arguments{index}" for index, name in enumerate(self.tools))
        more = f"({literal('}' + syntax.separator + CALL_START)} call)*" if self.parallel and syntax.separator else ""
        return [f"calls: call {more} {literal('}' + syntax.closing)}", f"call: {' | '.join(calls)}"]
