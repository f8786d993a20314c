"""Parts generated text into reasoning, content and tool calls as it arrives. How the text is split never matters."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

import regex

from llamita.model.grammar.notations import JSON
from llamita.model.replies.call_translator import CallTranslator
from llamita.model.replies.reply_format import END_THINK, THINK, WHITESPACE, ReplyFormat, Thinking
from llamita.model.replies.tool_syntax import escaped, is_word, loose_head

JSON_PUNCTUATION = regex.compile(r'\\.|\\$|["{}]', regex.DOTALL)
NAME_OR_ARGUMENTS = regex.compile(r'"name": ?"(?P<name>[^"]*)"|"(arguments|parameters)": ?(?=\{)')
THOUGHT_END = regex.compile(END_THINK)


@dataclass
class CallPiece:
    index: int
    id: str | None = None  # this and the name are only in a call's first piece
    name: str | None = None
    arguments: str = ""  # the next part of their JSON
    complete: bool = False


@dataclass
class ParsedText:
    reasoning: str = ""
    text: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class ReplyParser:
    """It relies on the format's grammar for the shape of calls. Each state takes what it can, and may name the next."""

    def __init__(self, format: ReplyFormat) -> None:
        self._format = format
        starts = {
            Thinking.NEVER: self._answer,
            Thinking.ALLOWED: self._start,
            Thinking.BEGUN: self._before_thought,
        }
        self._state: Callable[[], None] = starts[format.thinking]
        self._translator = None
        if format.tools and format.syntax.notation is not JSON:
            self._translator = CallTranslator(format, self._name_call, self._add_arguments)
        self._held = ""
        self._last = False
        self._parts = ParsedText()
        self._calls = 0  # that are whole
        self._name: str | None = None  # of the call under way
        self._unsent = ""  # its arguments, which wait for its name
        self._has_arguments = False
        self._at_line_start = True
        self._depth = 0  # of braces in the arguments
        self._in_string = False
        self._added = 0  # characters
        # Where in them the content starts, once there is any. It is one stretch.
        self.text_start: int | None = None

    @property
    def thinking(self) -> bool:
        return self._state in (self._before_thought, self._thought)

    @property
    def is_plain(self) -> bool:
        """Whether all further text is content, as it comes."""
        return self._state == self._text

    @property
    def finish(self) -> str:
        """The finish reason, if the model stopped here. A call that is cut, or owed, counts as `length`."""
        if self._state not in (self._call, self._arguments):
            return "length" if self._format.must_call else "stop"
        under_way = self._name or self._has_arguments or self._depth
        return "tool_calls" if self._calls and not under_way else "length"

    def split(self, text: str, last: bool) -> tuple[str, str, str]:
        """In place of `add`: the text that is now understood, as its content and what surrounds that."""
        pending, position = self._held + text, self._added - len(self._held)
        content = self.add(text, last).text
        taken = pending if last else pending[: len(pending) - len(self._held)]
        start = max((self.text_start or 0) - position, 0) if content else 0
        return taken[:start], content, taken[start + len(content) :]

    def add(self, text: str, last: bool = False) -> ParsedText:
        self._held, self._last, self._parts = self._held + text, last, ParsedText()
        self._added += len(text)
        while True:
            state = self._state
            state()
            if self._state == state:
                return self._parts

    def _start(self) -> None:
        begun = self._held.lstrip(WHITESPACE)
        if begun.startswith(THINK):
            self._held, self._state = begun.removeprefix(THINK), self._before_thought
        elif self._last or not THINK.startswith(begun):
            self._state = self._answer

    def _before_thought(self) -> None:
        self._held = self._held.lstrip(WHITESPACE)
        if self._held:
            self._state = self._thought

    def _thought(self) -> None:
        text, ended = self._take_until(THOUGHT_END)
        self._parts.reasoning += text
        if ended:
            self._held, self._state = self._held.removeprefix(END_THINK), self._after_thought

    def _after_thought(self) -> None:
        self._held = self._held.lstrip("\n")
        if self._held:
            self._state = self._answer

    def _answer(self) -> None:
        format, begun = self._format, self._held.lstrip(WHITESPACE)
        if not format.tools:
            self._state = self._text
        elif format.must_call:
            self._state = self._call
        elif format.content or format.syntax.bare:
            if format.content:  # from which a bare call could not be told
                opening = "|".join(map(escaped, format.syntax.openers))
            else:
                opening = loose_head(list(format.tools))
            found = regex.match(opening, begun, partial=not self._last)
            if not found:
                self._state = self._text if format.content else self._text_before_calls
            elif not found.partial:
                self._state = self._call
        else:
            self._state = self._text_before_calls

    def _text(self) -> None:
        self._add_text(self._held, self._added - len(self._held))
        self._held = ""

    def _text_before_calls(self) -> None:
        start = self._added - len(self._held)
        syntax, openings = self._format.syntax, []
        line_start = r"(?<=(^|\n)[ \t]*)" if self._at_line_start else r"(?<=\n[ \t]*)"
        for marker in syntax.openers:
            openings.append((line_start if is_word(marker) else "") + escaped(marker))
            openings.append(escaped(syntax.first_call(marker)))
        text, ended = self._take_until(regex.compile("|".join(openings)))
        self._add_text(text, start)
        self._at_line_start &= not text  # whitespace at its end is held back
        if ended:
            self._state = self._call

    def _add_text(self, text: str, start: int) -> None:
        self._parts.text += text
        if text and self.text_start is None:
            self.text_start = start

    def _call(self) -> None:
        """Outside a call's arguments, if they are JSON."""
        if self._translator:
            self._translator.add(self._held)
            self._held = ""
        while self._state == self._call and (found := NAME_OR_ARGUMENTS.search(self._held)):
            self._held = self._held[found.end() :]
            if found["name"] is None:
                self._state = self._arguments
            else:
                self._name_call(found["name"])
                self._add_arguments("", self._has_arguments)

    def _name_call(self, name: str) -> None:
        self._name = name
        self._parts.calls.append(CallPiece(self._calls, f"call_{uuid.uuid4().hex[:24]}", name))

    def _arguments(self) -> None:
        end = len(self._held)
        for found in JSON_PUNCTUATION.finditer(self._held):
            if found[0] == "\\":  # what it escapes has not come
                end = found.start()
            elif found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    end, self._state = found.end(), self._call
                    break
        text, self._held = self._held[:end], self._held[end:]
        self._add_arguments(text, complete=self._state == self._call)

    def _add_arguments(self, text: str, complete: bool = False) -> None:
        self._unsent, self._has_arguments = self._unsent + text, complete
        if self._name is None or not self._unsent:
            return
        if not self._parts.calls or self._parts.calls[-1].complete:
            self._parts.calls.append(CallPiece(self._calls))
        piece = self._parts.calls[-1]
        piece.arguments += self._unsent
        piece.complete, self._unsent = complete, ""
        if complete:
            self._calls, self._name, self._has_arguments = self._calls + 1, None, False

    def _take_until(self, marker: regex.Pattern[str]) -> tuple[str, bool]:
        """The text that is surely before the marker and the whitespace at it, and whether the marker has come."""
        text = self._held
        if found := marker.search(text):
            self._held = text[found.start() :]
            return text[: found.start()].rstrip(WHITESPACE), True
        begun = marker.search(text, partial=True)
        sure = text if self._last else text[: begun.start() if begun else None].rstrip(WHITESPACE)
        self._held = text[len(sure) :]
        return sure, False
