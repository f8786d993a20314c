"""Parts generated text into reasoning, content and tool calls as it arrives. How the text is split never matters."""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from llamita.model.text.reply_form import END_THINK, THINK, WHITESPACE, ReplyForm, Thinking
from llamita.model.text.tool_syntax import CALL_START, NAME_KEY

_JSON_PUNCTUATION = re.compile(r'\\.|\\$|["{}]', re.DOTALL)


@dataclass
class CallPiece:
    index: int
    id: str | None = None  # this and the name are only in a call's first piece
    name: str | None = None
    arguments: str = ""  # the next part of their JSON
    complete: bool = False


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class ReplyParser:
    """It relies on the form's grammar for the shape of calls. Each state takes what it can, and may name the next."""

    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        starts = {Thinking.NEVER: self._answer, Thinking.ALLOWED: self._start, Thinking.BEGUN: self._before_thought}
        self._state: Callable[[], None] = starts[form.thinking]
        self._held = ""
        self._last = False
        self._parts = Parts()
        self._calls = 0
        self._depth = 0  # of braces in the arguments
        self._in_string = False
        self._added = 0  # characters
        self.text_start: int | None = None  # where in them the content starts, once there is any. It is one stretch

    @property
    def thinking(self) -> bool:
        return self._state in (self._before_thought, self._thought)

    @property
    def finish(self) -> str:
        """The finish reason, if the model stopped here. A call that is cut, or owed, counts as `length`."""
        if self._calls and self._state == self._before_call:
            return "tool_calls"
        calling = self._state in (self._before_call, self._name, self._before_arguments, self._arguments)
        return "length" if calling or self._form.must_call else "stop"

    def add(self, text: str, last: bool = False) -> Parts:
        self._held, self._last, self._parts = self._held + text, last, Parts()
        self._added += len(text)
        while True:
            state = self._state
            state()
            if self._state == state:
                return self._parts

    def _start(self) -> None:
        if self._starts_with(THINK):
            self._held, self._state = self._held.partition(THINK)[2], self._before_thought
        elif not self._may_start_with(THINK):
            self._state = self._answer

    def _before_thought(self) -> None:
        self._held = self._held.lstrip(WHITESPACE)
        if self._held:
            self._state = self._thought

    def _thought(self) -> None:
        text, ended = self._take_until(END_THINK)
        self._parts.reasoning += text
        if ended:
            self._state = self._after_thought

    def _after_thought(self) -> None:
        self._held = self._held.lstrip("\n")
        if self._held:
            self._state = self._answer

    def _answer(self) -> None:
        form = self._form
        opening = NAME_KEY if form.takes_bare_call else form.syntax.marker
        if not form.tools:
            self._state = self._text
        elif form.must_call or self._starts_with(opening):
            self._state = self._before_call
        elif not self._may_start_with(opening):
            self._state = self._text if form.content else self._text_before_calls

    def _text(self) -> None:
        self._add_text(self._held, self._added - len(self._held))
        self._held = ""

    def _text_before_calls(self) -> None:
        start = self._added - len(self._held)
        text, ended = self._take_until(self._form.syntax.marker)
        self._add_text(text, start)
        if ended:
            self._state = self._before_call

    def _add_text(self, text: str, start: int) -> None:
        self._parts.text += text
        if text and self.text_start is None:
            self.text_start = start

    def _before_call(self) -> None:
        if CALL_START in self._held:
            self._held, self._state = self._held.partition(CALL_START)[2], self._name

    def _name(self) -> None:
        if (end := self._held.find('"')) >= 0:
            self._parts.calls.append(CallPiece(self._calls, f"call_{uuid.uuid4().hex[:24]}", self._held[:end]))
            self._calls += 1
            self._state = self._before_arguments

    def _before_arguments(self) -> None:
        if (start := self._held.find("{")) >= 0:
            self._held, self._state = self._held[start:], self._arguments

    def _arguments(self) -> None:
        end = len(self._held)
        for found in _JSON_PUNCTUATION.finditer(self._held):
            if found[0] == "\\":  # what it escapes has not come
                end = found.start()
            elif found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    end, self._state = found.end(), self._before_call
                    break
        if end:
            if not self._parts.calls or self._parts.calls[-1].complete:
                self._parts.calls.append(CallPiece(self._calls - 1))
            piece = self._parts.calls[-1]
            piece.arguments, piece.complete, self._held = self._held[:end], not self._depth, self._held[end:]

    def _starts_with(self, marker: str) -> bool:
        return self._held.lstrip(WHITESPACE).startswith(marker)

    def _may_start_with(self, marker: str) -> bool:
        return not self._last and marker.startswith(self._held.lstrip(WHITESPACE))

    def _take_until(self, marker: str) -> tuple[str, bool]:
        """The text that is surely before the marker and the whitespace at it, and whether the marker has come."""
        text, found, self._held = self._held.partition(marker)
        if found or self._last:
            return text.rstrip(WHITESPACE) if found else text, bool(found)
        begun = next((size for size in range(len(marker), 0, -1) if text.endswith(marker[:size])), 0)
        sure = text[: len(text) - begun].rstrip(WHITESPACE)
        self._held = text[len(sure) :]
        return sure, False
