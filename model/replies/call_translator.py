"""Turns calls in a notation other than JSON into names and JSON, as their text arrives."""

import codecs
import json
from collections.abc import Callable

import regex

from llamita.model.grammar.notations import PARAMETER, PYTHON_WORDS, XML, Notation, Quoting
from llamita.model.grammar.parameter_types import json_starts
from llamita.model.replies.reply_format import ReplyFormat
from llamita.model.replies.tool_syntax import escaped

JSON_WORDS = {python: word for word, python in PYTHON_WORDS.items()}
SCALAR = r"[-+.\w]+(?=[^-+.\w])"  # what follows shows that it is whole
JSON_ESCAPE = r'\\(["\\/bfnrt]|u\p{AHex}{4})'
PYTHON_ESCAPE = r"\\('|x\p{AHex}{2}|U00(0\p{AHex}|10)\p{AHex}{4})"


class CallTranslator:
    """It relies on the grammar for the shape of calls. Each state takes one step, or else waits for more text."""

    def __init__(
        self, format: ReplyFormat, name_call: Callable[[str], None], write: Callable[..., None]
    ) -> None:
        """`write` takes the next part of the arguments' JSON, and whether that completes it."""
        self._name_call, self._write = name_call, write
        self._notation = format.syntax.notation
        self._types = format.parameter_types
        start, bracket = escaped(format.syntax.call_start), escaped(self._notation.open)
        names = "|".join(map(escaped, format.tools))
        self._head = regex.compile(f"{start}(?P<name>{names}){bracket}")
        self._state: Callable[[], bool] = self._call
        self._held = ""
        self._name = ""
        # For each open bracket, the notation if it is an object with bare keys.
        self._open: list[Notation | None] = []
        self._has_members = False  # whether the innermost has any yet
        self._json_starts: list[str] = []  # of the XML parameter under way
        self._quoting = PARAMETER  # of the string under way

    def add(self, text: str) -> None:
        self._held += text
        while self._state():
            pass

    def _call(self) -> bool:
        if not (found := self._head.search(self._held)):
            return False
        self._held, self._name = self._held[found.end() :], found["name"]
        self._name_call(self._name)
        return self._begin("{", self._notation)

    def _key(self) -> bool:
        notation = self._open[-1]
        assert notation and notation.bare_keys
        # A parameter that is JSON has left its closing tag.
        gap = f"(?:{escaped(PARAMETER.end if notation is XML else notation.comma)})?+"
        if self._take(gap + escaped(notation.close)):
            return self._end("}")
        start, end = escaped(notation.bare_keys.start), escaped(notation.bare_keys.end)
        if not (found := self._take(f"{gap}{start}(?P<key>.+?){end}")):
            return False
        self._write(f'{", " * self._has_members}"{_in_string(found["key"])}": ')
        self._state = self._value
        if notation is XML and "string" in (types := self._types[self._name].of(found["key"])):
            self._state, self._json_starts = self._string_or_json, json_starts(types)
        return True

    def _string_or_json(self) -> bool:
        for start in self._json_starts:
            if regex.match(start, self._held):
                self._state = self._value
                return True
        if any(regex.match(start, self._held, partial=True) for start in self._json_starts):
            return False
        return self._begin_string(PARAMETER)

    def _value(self) -> bool:
        """Also whatever is between the values of an array, or of an object whose keys are strings."""
        notation = self._notation.values
        for quoting in notation.strings:
            if self._take(escaped(quoting.start)):
                return self._begin_string(quoting)
        if found := self._take(SCALAR):
            self._write(JSON_WORDS.get(found[0], found[0]))
            return self._after_value()
        if found := self._take(r"[\[{]"):
            has_bare_keys = found[0] == "{" and notation.bare_keys
            return self._begin(found[0], notation if has_bare_keys else None)
        if found := self._take(r"[\]}]"):
            return self._end(found[0])
        if found := self._take(f"{escaped(notation.comma)}|: "):
            self._write(f"{found[0][0]} ")
        return bool(found)

    def _begin_string(self, quoting: Quoting) -> bool:
        self._write('"')
        self._quoting, self._state = quoting, self._string
        return True

    def _string(self) -> bool:
        end = escaped(self._quoting.end)
        if self._take(end):
            self._write('"')
            return self._after_value()
        if self._quoting.escapes:
            if found := self._take(JSON_ESCAPE):
                self._write(found[0])
                return True
            if found := self._take(PYTHON_ESCAPE):
                self._write(_in_string(codecs.decode(found[0], "unicode_escape")))
                return True
            end += r"|\\"
        # Up to what is, or may yet become, its end or an escape.
        found = regex.search(end, self._held, partial=True)
        text = self._held[: found.start() if found else None]
        self._held = self._held[len(text) :]
        self._write(_in_string(text))
        return bool(text)

    def _begin(self, bracket: str, notation: Notation | None) -> bool:
        self._write(bracket)
        self._open.append(notation)
        self._has_members, self._state = False, self._key if notation else self._value
        return True

    def _end(self, bracket: str) -> bool:
        self._open.pop()
        self._write(bracket, complete=not self._open)
        return self._after_value()

    def _after_value(self) -> bool:
        self._has_members = True
        if not self._open:
            self._state = self._call
        else:
            self._state = self._key if self._open[-1] else self._value
        return True

    def _take(self, pattern: str) -> regex.Match[str] | None:
        if found := regex.match(pattern, self._held):
            self._held = self._held[found.end() :]
        return found


def _in_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
