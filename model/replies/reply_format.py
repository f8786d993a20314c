"""What a reply may consist of. The grammar that enforces it is written here, and ReplyParser reads it back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from llamita.model.grammar.notations import GAP, JSON, XML
from llamita.model.grammar.parameter_types import ParameterTypes, parameter_types
from llamita.model.grammar.spec import GrammarSpec, literal
from llamita.model.replies.tool_syntax import (
    CALL_START,
    LINE_START,
    SMOLLM2,
    CallSyntax,
    escaped,
    is_word,
    loose_head,
)

THINK, END_THINK = "<think>", "</think>"
WHITESPACE = " \t\r\n"
SPACE, ANY = r"[ \t\r\n]*", "(?s:.*)"


class Thinking(Enum):
    NEVER = auto()
    ALLOWED = auto()
    BEGUN = auto()  # by the prompt


@dataclass(frozen=True)
class ReplyFormat:
    """Reasoning, content and calls, in that order. Content that has a spec comes in place of calls."""

    content: GrammarSpec | None = None  # None allows any text
    thinking: Thinking = Thinking.NEVER
    tools: Mapping[str, GrammarSpec] = field(default_factory=dict)  # of their arguments, by name
    syntax: CallSyntax = SMOLLM2
    must_call: bool = False
    parallel: bool = True
    forbidden: tuple[str, ...] = ()  # the names of tools that the prompt has, if none may be called
    marker_is_token: bool = False

    @property
    def constrained(self) -> bool:
        return bool(self.content or self.tools or self.forbidden)

    @property
    def markers(self) -> frozenset[str]:
        thoughts = () if self.thinking is Thinking.NEVER else (THINK, END_THINK)
        return frozenset((*thoughts, *(self.syntax.markers if self.tools else ())))

    @cached_property  # a request's choices share it
    def parameter_types(self) -> dict[str, ParameterTypes]:
        """By a tool's name, if the notation does not show which values are strings."""
        if self.syntax.notation is not XML:
            return {}
        return {name: parameter_types(spec.body) for name, spec in self.tools.items()}

    def specs(self) -> dict[str, GrammarSpec]:
        """The first are for the whole reply, and refer to the content's and to each tool's by name."""
        content = {"content": self.content} if self.content else {}
        if content and not self.tools and self.thinking is Thinking.NEVER:
            return content
        lines = [*self._reasoning(), *self._answer(), *self._calls(), f"TEXT: /{ANY}/"]
        notation = self.syntax.notation.name
        arguments = {
            f"arguments{index}": spec._replace(indented=self._is_loose, notation=notation)
            for index, spec in enumerate(self.tools.values())
        }
        return {"reply": GrammarSpec("grammar", "\n".join(lines)), **content, **arguments}

    @property
    def _is_loose(self) -> bool:
        """A call that has no marker may be well under way before the grammar can hold it to a layout."""
        return self.syntax.bare and not self.must_call

    def _reasoning(self) -> list[str]:
        if self.thinking is Thinking.NEVER:
            return ["start: answer"]
        free = not (self.content or self.must_call)
        return [
            f"start: {'thought' if self.thinking is Thinking.BEGUN else '(think thought)?'} answer",
            f"think[lazy]: /{SPACE if free else ''}{THINK}/",
            r"thought: until_end /\n{1,2}/?",
            f"until_end[lazy]: TEXT {literal(END_THINK)}",
        ]

    def _answer(self) -> list[str]:
        syntax = self.syntax
        if not self.tools:
            return ["answer: @content"] if self.content else self._text_without_calls()
        calls = f"{literal(syntax.opening)} calls"
        if self.must_call:
            return ["answer: calls" if syntax.bare else f"answer: {literal(syntax.marker)} {calls}"]
        if self.content:
            return [f"answer: @content | ({' | '.join(map(literal, syntax.openers))}) {calls}"]

        # A lazy lexeme wins over TEXT as soon as it matches.
        options = ["TEXT", f"opened {calls}"]
        lexemes = [f"opened[lazy]: /{self._up_to_marker()}/"]
        for word in filter(is_word, syntax.openers):
            options.append("begun begun_calls")
            lexemes.append(f"begun[lazy]: TEXT {literal(syntax.first_call(word))}")
        for index, name in enumerate(self.tools) if syntax.bare else ():
            options.append(f"bare{index} after_head{index}")
            lexemes.append(f"bare{index}[lazy]: /{SPACE}{loose_head([name])}/")
        return [f"answer: {' | '.join(options)}", *lexemes]

    def _up_to_marker(self) -> str:
        openers = self.syntax.openers
        return "|".join((LINE_START if is_word(each) else ANY) + escaped(each) for each in openers)

    def _text_without_calls(self) -> list[str]:
        syntax = self.syntax
        starts = [self._up_to_marker(), SPACE + loose_head(self.forbidden)]
        # Once it has begun one, the model finds another way to write it.
        if not self.marker_is_token:
            starts.append(SPACE + escaped(syntax.marker[0]))
        starts += [
            ANY + escaped(syntax.first_call(word)) for word in filter(is_word, syntax.openers)
        ]
        return ["answer: NO_CALL", f"NO_CALL: TEXT & ~/({'|'.join(starts)}){ANY}/"]

    def _calls(self) -> list[str]:
        if not self.tools:
            return []
        syntax, names = self.syntax, list(enumerate(self.tools))
        if self._is_loose:
            calls = (f"/{loose_head([name])}/ after_head{index}" for index, name in names)
            rests = [rf'after_head{index}: " "? arguments{index} /{GAP}\}}/' for index, _ in names]
            return [f"calls: {' | '.join(calls)}", *rests]
        end = "}" if syntax.notation is JSON else ""  # of the object around a name and arguments
        more = ""
        if self.parallel and syntax.separator:
            more = f"({literal(end + syntax.separator + syntax.call_start)} call)*"
        return [
            f"calls: {literal(syntax.call_start)} begun_calls",
            f"begun_calls: call {more} {literal(end + syntax.closing)}",
            f"call: {' | '.join(self._call_options())}",
        ]

    def _call_options(self) -> list[str]:
        """From after its start to the end of its arguments, or of its name if that is last."""
        syntax, names = self.syntax, list(enumerate(self.tools))
        if syntax.notation is not JSON:
            return [f"{literal(name)} arguments{index}" for index, name in names]
        key = f'"{syntax.arguments_key}": '
        after_name = f'", {key}'
        by_name = (f"{literal(name + after_name)} arguments{index}" for index, name in names)
        options = [f"{literal(CALL_START[1:])} ({' | '.join(by_name)})"]
        if syntax.arguments_first and not self.must_call:
            ends = (f"arguments{index} " + literal(f', "name": "{name}"') for index, name in names)
            options.append(f"{literal(key)} ({' | '.join(ends)})")
        return options
