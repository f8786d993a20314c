"""The ways in which models write a JSON value. Grammars, the reader of calls and past calls all follow these."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import regex

from llamita.model.utils.json_text import json_text

# In indented JSON. With free whitespace, a tiny model can spend its whole budget on newlines.
GAP = r"(\n[ \t]{0,32}| )?"
PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}
# Some releases of `regex` take the usual [^\s\S] to match anything.
NOTHING = r"[^\x00-\U0010ffff]"


class Quoting(NamedTuple):
    """One way to write a string. With no escapes it is raw, and some texts cannot be written."""

    start: str
    end: str
    escapes: Literal["json", "python"] | None = None
    # A raw text would be misread if it had one of these starts, or were one of these texts.
    # They are regexes for llguidance and for Python alike.
    bad_starts: str = NOTHING
    bad_texts: str = NOTHING

    def can_hold(self, text: str) -> bool:
        return not regex.fullmatch(f"({self.bad_starts}).*|{self.bad_texts}", text, regex.DOTALL)


Quotings = tuple[Quoting, ...]
JSON_QUOTES: Quotings = (Quoting('"', '"', "json"),)


@dataclass(frozen=True)
class Notation:
    name: str
    strings: Quotings = JSON_QUOTES
    bare_keys: Quoting | None = None  # None if a key is a string and a colon
    open: str = "{"
    comma: str = ", "
    close: str = "}"
    python_words: bool = True  # whether True, False and None are allowed beside JSON's words
    inner: "Notation | None" = None  # of the values in an object, if it differs

    @property
    def values(self) -> "Notation":
        return self.inner or self

    @property
    def keys(self) -> Quotings:
        return (self.bare_keys,) if self.bare_keys else self.strings

    def write(self, value: Any) -> str:
        if isinstance(value, dict):
            members = (self._member(key, each) for key, each in value.items())
            return self.open + self.comma.join(members) + self.close
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.write, value))}]"
        quoting = self.strings[0]
        if isinstance(value, str) and not quoting.escapes:
            return quoting.start + value + quoting.end
        text = json_text(value, ensure_ascii=False)
        return PYTHON_WORDS.get(text, text) if quoting.escapes == "python" else text

    def _member(self, key: str, value: Any) -> str:
        bare = self.bare_keys
        head = bare.start + key + bare.end if bare else f"{self.write(key)}: "
        if self is XML:
            return head + (value if isinstance(value, str) else JSON.write(value)) + PARAMETER.end
        return head + self.values.write(value)


def _bare_keys(end: str) -> Quoting:
    """Such a key is on one line, is not empty, and does not start like punctuation or a string."""
    return Quoting("", end, bad_starts=rf".*[\n{end}]|[ \t,\x22'<(){{}}\[\]]", bad_texts="")


JSON = Notation("json", python_words=False)
PYTHON = Notation(
    "python",
    bare_keys=_bare_keys("="),
    open="(",
    close=")",
    inner=Notation("python values", (Quoting('"', '"', "python"), Quoting("'", "'", "python"))),
)
GEMMA = Notation(
    "gemma",
    strings=(Quoting("<escape>", "<escape>", bad_starts=".*<escape>"),),
    bare_keys=_bare_keys(":"),
    comma=",",
)
# A parameter is a raw string, or else JSON.
PARAMETER = Quoting("", "\n</parameter>\n", bad_starts=r".*\n<\x2fparameter>")
XML = Notation(
    "xml",
    bare_keys=Quoting("<parameter=", ">\n", bad_starts=r".*[\n>]", bad_texts=""),
    open=">\n",  # the end of the tag that names the function
    comma="",
    close="</function>",
    inner=Notation("xml values"),
)
NOTATIONS = {each.name: each for each in (JSON, PYTHON, GEMMA, XML)}
