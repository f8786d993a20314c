"""Strings as Lark terminals, raw or in every variant: `é`, `\\u00e9`, and surrogate pairs.

llguidance's own JSON strings take `\\u` beside a pattern only for control characters. That leads a
model which begins `\\u00fc` to write `\\u007f`. Here an escape can begin only if it can be finished.
"""

import json
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

import regex

from llamita.kernels.errors import LlamitaError
from llamita.model.grammar.notations import JSON_QUOTES, NOTHING, Quoting, Quotings
from llamita.model.grammar.spec import literal

Ranges = tuple[tuple[int, int], ...]  # of code points, both ends included

BASIC: Ranges = ((0, 0xD7FF), (0xE000, 0xFFFF))
ASTRAL: Ranges = ((0x10000, sys.maxunicode),)
SHORT_ESCAPES = {
    "json": dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True)),
    "python": dict(zip("\"\\'\b\f\n\r\t", "\"\\'bfnrt", strict=True)),
}
# No writer of JSON escapes these. In a fixed text they have one variant, so it can be drafted.
NEVER_ESCAPED = frozenset(map(chr, range(0x20, 0x7F))) - frozenset("\"\\/<>&'")

PATTERN_TOKEN = regex.compile(
    r"""(?P<irregular> \(\?<?[=!] | \\[1-9bBk] )
    | (?P<flags> \(\?[ims]+[:)] )
    | (?P<open> \( (?: \?: | \?P?<\w+> )? )
    | (?P<close> \) )
    | (?P<repeat> (?: [*+?] | \{\d+(?:,\d*)?\} ) ) \??
    | (?P<anchor> [\^$] | \\[AzZ] )
    | (?P<bar> \| )
    | (?P<character> \[ (?: \[:\w+:\] | \\. | [^\]\\] )* \]
        | \\[pPux]\{[^}]*\} | \\u\w{4} | \\x\w\w | \\[pPc]?. | [^\[] )
    | (?P<unclosed> \[ )""",
    regex.VERBOSE | regex.DOTALL,
)
ANCHORS = ("^", "$")
CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\t-\r\p{Zs}\u2028\u2029\ufeff"}  # JavaScript's


def is_irregular(pattern: str) -> bool:
    """Whether no automaton can follow it."""
    return any(token["irregular"] for token in PATTERN_TOKEN.finditer(pattern))


def lists_words(pattern: str) -> bool:
    """Whether it only chooses among fixed texts, as `yes|no` does."""
    inside = regex.sub(r"^\^?(\((\?:)?)?|(?<!\\)\)?\$?$", "", pattern)
    words = inside.split("|")
    return len(words) > 1 and all(
        regex.fullmatch(r"\^?(\\\W|[^\\.*+?()\[\]{}^$])+\$?", word) for word in words
    )


def any_string(least: int = 0, most: int | None = None, quotings: Quotings = JSON_QUOTES) -> str:
    count = f"{{{least},{'' if most is None else most}}}" if least or most is not None else "*"
    return _either(_enclosed(_variants(BASIC + ASTRAL, each) + count, each) for each in quotings)


def fixed_string(text: str, quotings: Quotings = JSON_QUOTES, every_variant: bool = False) -> str:
    return _either(_fixed(text, each, every_variant) for each in quotings)


def literal_string(text: str, quotings: Quotings) -> str:
    """With all or none of it escaped beyond ASCII. The lexer makes a tree of literals, so thousands are cheap."""
    variants = []
    for each in quotings:
        for ensure_ascii in (False, True):
            inside = json.dumps(text, ensure_ascii=ensure_ascii)[1:-1] if each.escapes else text
            inside = inside.replace("'", "\\'") if each.start == "'" else inside
            variants.append(literal(each.start + inside + each.end))
    return " | ".join(dict.fromkeys(variants))


def plain_string(source: str, quotings: Quotings) -> str:
    """The full matches of a regex whose characters need no escape."""
    return _either(_enclosed(f"(?:{source})", each) for each in quotings)


def matching_string(pattern: str, quotings: Quotings = JSON_QUOTES) -> str:
    """The strings in which a JavaScript pattern finds a match."""
    return _either(
        _matching_quoted(pattern, each) if each.escapes else _matching_raw(pattern, each)
        for each in quotings
    )


def _either(terminals: Iterable[str]) -> str:
    first, *others = terminals
    return f"({' | '.join([first, *others])})" if others else first


def _enclosed(body: str, quoting: Quoting) -> str:
    """A raw string's delimiters are in its terminal too, since the lexer never backtracks."""
    if quoting.escapes:
        return f"/{quoting.start}{body}{quoting.end}/"
    # With `.*` for what follows a bad start, the lexer would try every length before it gave up.
    any_bytes = f"(~/{NOTHING}/)"
    bad = f"/(?s:{quoting.bad_starts})/ {any_bytes} | /(?:{quoting.bad_texts})/"
    text = f"(/{body}/ & ~({bad}))"
    return f"({literal(quoting.start)} {text} {literal(quoting.end)})"


def _fixed(text: str, quoting: Quoting, every_variant: bool) -> str:
    if not quoting.escapes or (NEVER_ESCAPED.issuperset(text) and not every_variant):
        return literal(quoting.start + text + quoting.end)
    written = (
        f"\\x{ord(char):02x}"
        if char in NEVER_ESCAPED and not every_variant
        else _variants(((ord(char), ord(char)),), quoting)
        for char in text
    )
    return _enclosed("".join(written), quoting)


def _matching_quoted(pattern: str, quoting: Quoting) -> str:
    """The quotes stand for the pattern's anchors."""
    quote, branches = quoting.start, _branches(pattern, quoting)
    written = [[quote if part in ANCHORS else part for part in branch] for branch in branches]
    body, rest = "|".join(map("".join, written)), f"{_variants(BASIC + ASTRAL, quoting)}*"
    parts = written[0]
    if len(branches) > 1 or quote in parts[1:-1] or parts == [quote]:
        anything = any_string(quotings=(quoting,))
        return f"(/(?:{quote}{rest})?(?:{body})(?:{rest}{quote})?/ & {anything})"
    start = "" if parts[:1] == [quote] else quote + rest
    end = "" if parts[-1:] == [quote] else rest + quote
    return f"/{start}{body}{end}/"


def _matching_raw(pattern: str, quoting: Quoting) -> str:
    """No character is left to stand for an anchor, so those must be at the ends of a branch."""
    options, rest = [], f"{_variants(BASIC + ASTRAL, quoting)}*"
    for branch in _branches(pattern, quoting):
        starts, ends = branch[:1] == ["^"], branch[-1:] == ["$"]
        inside = branch[starts : len(branch) - ends]
        if any(part in ANCHORS for part in inside):
            raise LlamitaError(
                "a pattern has ^ or $ in its middle or in a group, "
                "and this model writes strings with no quotes"
            )
        options.append(("" if starts else rest) + "".join(inside) + ("" if ends else rest))
    return _enclosed(f"(?:{'|'.join(options)})", quoting)


def _branches(pattern: str, quoting: Quoting) -> list[list[str]]:
    """The pattern's outermost options, each as anchors and pieces of a regex."""
    branches: list[list[str]] = [[]]
    flags = [""]  # of each open group
    for token in PATTERN_TOKEN.finditer(pattern):
        parts = branches[-1]
        kind = str(token.lastgroup)
        text = token[kind]
        if kind == "irregular":
            raise LlamitaError(
                "a pattern has a look-ahead, other lookarounds, \\b or a back-reference"
            )
        if kind == "unclosed" or (kind == "close" and len(flags) == 1):
            raise LlamitaError(f"a pattern has an unmatched {text}")
        if kind == "repeat" and parts[-1:] in ([], ["^"], ["$"]):
            raise LlamitaError("a pattern repeats nothing")
        if kind == "flags" and text.endswith(")"):
            flags[-1] += text
        elif kind in ("open", "flags"):
            flags.append(flags[-1] + (text if kind == "flags" else ""))
            parts.append("(?:")
        elif kind == "character":
            characters = _code_points(text, "i" in flags[-1], "s" in flags[-1])
            parts.append(_variants(characters, quoting))
        elif kind == "anchor":
            parts.append("^" if text in ("^", r"\A") else "$")
        elif kind == "bar" and len(flags) == 1:
            branches.append([])
        else:
            del flags[len(flags) - (kind == "close") :]
            parts.append(text)
    if len(flags) > 1:
        raise LlamitaError("a pattern has an unclosed group")
    return branches


@cache
def _code_points(atom: str, ignore_case: bool, dot_takes_all: bool) -> Ranges:
    """Those that one character of a pattern matches, found by trying them all."""
    if atom == "[^]" or (atom == "." and dot_takes_all):
        return BASIC + ASTRAL
    if atom == "[]":
        return ()
    if len(atom) == 1 and atom != "." and not ignore_case:
        return ((ord(atom), ord(atom)),)
    if atom == ".":
        source = r"[^\n\r\u2028\u2029]"
    else:
        inside = atom[1:-1] if atom[0] == "[" else regex.escape(atom) if len(atom) == 1 else atom
        token = r"\[:\w+:\]|\\[ux]\{\w+\}|\\c[A-Za-z]|\\.|[\[&|~]"
        source = f"[{regex.sub(token, _in_python, inside, flags=regex.DOTALL)}]"
    try:
        runs = regex.compile(f"{source}+", regex.V1 | (regex.IGNORECASE if ignore_case else 0))
    except regex.error as error:
        raise LlamitaError(f"a pattern cannot be read at {atom:.40}: {error}") from error
    # Unless it names some, the first astral character stands for all, which are 16 times the work.
    names_astral = regex.search(r"\\[pP]|\\[ux]\{|[\U00010000-\U0010ffff]", atom)
    tried = _characters(sys.maxunicode + 1 if names_astral else 0x10001)
    spans = (run.span() for run in runs.finditer(tried))
    return tuple((start, sys.maxunicode if end == len(tried) else end - 1) for start, end in spans)


def _in_python(found: regex.Match[str]) -> str:
    """A token inside a JavaScript class, as the regex package writes it."""
    text = found[0]
    if len(text) == 1:
        return f"\\{text}"
    if text[1].lower() in CLASSES and len(text) == 2:
        return f"[{'^' * text[1].isupper()}{CLASSES[text[1].lower()]}]"
    if text.endswith("}") and len(text) > 2:
        return f"\\U{text[3:-1]:0>8}"
    return f"\\x{ord(text[2]) % 32:02x}" if text[1] == "c" and len(text) == 3 else text


@cache
def _characters(count: int) -> str:
    return array("I", range(count)).tobytes().decode("utf-32-le", "surrogatepass")


@cache
def _variants(characters: Ranges, quoting: Quoting) -> str:
    """A regex for any one of them, as it is or escaped."""
    options = _escapes(characters, quoting.escapes) if quoting.escapes else []
    if plain := _common(characters, _unescaped(quoting)):
        spans = (f"\\x{{{low:x}}}" + f"-\\x{{{high:x}}}" * (high > low) for low, high in plain)
        options.insert(0, f"[{''.join(spans)}]")
    return f"(?:{'|'.join(options)})" if options else NOTHING


def _unescaped(quoting: Quoting) -> Ranges:
    """The characters that may stand for themselves."""
    high = ((0x5D, 0xD7FF), (0xE000, sys.maxunicode))
    if not quoting.escapes:
        return ((0, 0x5C), *high)
    quote = ord(quoting.start)
    # LFM2's templates write tabs and line breaks as they are, so the model may.
    controls = ((0x09, 0x0A),) if quoting.escapes == "python" else ()
    return (*controls, (0x20, quote - 1), (quote + 1, 0x5B), *high)


def _escapes(characters: Ranges, language: str) -> list[str]:
    options = []
    letters = [
        f"\\x{ord(letter):02x}"
        for char, letter in SHORT_ESCAPES[language].items()
        if any(low <= ord(char) <= high for low, high in characters)
    ]
    if letters:
        options.append(rf"\\[{''.join(letters)}]")
    if basic := _common(characters, BASIC):
        options.append(rf"\\u{_hex(basic)}")
    astral = tuple((low - 0x10000, high - 0x10000) for low, high in _common(characters, ASTRAL))
    for seconds, firsts in _by_remainder(astral, 0x400).items():
        high_halves = tuple((0xD800 + each, 0xD800 + each) for each in firsts)
        low_halves = tuple((0xDC00 + low, 0xDC00 + high) for low, high in seconds)
        options.append(rf"\\u{_hex(high_halves)}\\u{_hex(low_halves)}")
    if language == "python":
        if latin := _common(characters, ((0, 0xFF),)):
            options.append(rf"\\x{_hex(latin, 2)}")
        if beyond := _common(characters, ASTRAL):
            options.append(rf"\\U{_hex(beyond, 8)}")
    return options


@cache
def _hex(numbers: Ranges, digits: int = 4) -> str:
    """A regex for them in hexadecimal, in either case."""
    if not digits:
        return ""
    options = []
    for remainders, firsts in _by_remainder(numbers, 16 ** (digits - 1)).items():
        letters = "".join(sorted({each for first in firsts for each in f"{first:x}{first:X}"}))
        options.append(
            (letters if len(letters) == 1 else f"[{letters}]") + _hex(remainders, digits - 1)
        )
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def _by_remainder(numbers: Ranges, divisor: int) -> dict[Ranges, list[int]]:
    """The quotients that go with each set of remainders."""
    remainders = defaultdict(list)
    for low, high in numbers:
        for quotient in range(low // divisor, high // divisor + 1):
            start = quotient * divisor
            remainders[quotient].append((max(low - start, 0), min(high - start, divisor - 1)))
    quotients = defaultdict(list)
    for quotient, ranges in remainders.items():
        quotients[tuple(ranges)].append(quotient)
    return quotients


def _common(first: Ranges, second: Ranges) -> Ranges:
    spans = ((max(a, c), min(b, d)) for a, b in first for c, d in second)
    return tuple((low, high) for low, high in spans if low <= high)
