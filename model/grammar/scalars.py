"""The numbers and strings that a schema's parts allow, in Lark. llguidance does multiples and formats."""

import json
import math
import sys
from fractions import Fraction
from functools import cache

import llguidance

from llamita.kernels.errors import LlamitaError
from llamita.model.grammar import strings
from llamita.model.grammar.formats import FORMATS
from llamita.model.grammar.notations import JSON_QUOTES, Quotings
from llamita.model.grammar.ranges import decimals
from llamita.model.grammar.schemas import (
    BOUNDS,
    Parts,
    Schema,
    SchemaReader,
    Unsatisfiable,
    count_range,
    values_of,
)

INTEGER = "/-?(0|[1-9][0-9]*)/"
NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
EXPONENTS = range(100)
EXACT = 2**53
BYTES = llguidance.LLTokenizer("byte")
IDLE_FORMATS = ("path", "file-path", "directory-path", "binary", "password")
# pydantic's own formats, as a part of each that llguidance knows.
NARROWED_FORMATS = {"ipvanyaddress": {"format": "ipv4"}, "name-email": {"format": "email"}} | {
    f"uuid{version}": {"format": "uuid", "pattern": f"^.{{14}}{version}.{{4}}[89ab]"}
    for version in range(1, 9)
}


def numbers(parts: Parts, whole: bool, reader: SchemaReader) -> list[str]:
    """An expression for plain numbers, and perhaps another for those with exponents."""
    bounds = []
    for part in parts:
        for name in filter(part.__contains__, BOUNDS):
            value = part[name]
            if value is True:  # draft 4 has a flag beside the bound
                value = part.get(name.removeprefix("exclusive").lower(), False)
            if not isinstance(value, bool):
                bounds.append((name, value))
    if not bounds:
        return [INTEGER if whole else NUMBER]
    steps = [value for name, value in bounds if name == "multipleOf"]
    if whole or steps:
        on_steps = (_on_a_step(name, value, steps) for name, value in bounds)
        within = [_within_doubles(*each) for each in on_steps]
        schema = {"type": "integer" if whole else "number", "allOf": within}
        return [_checked(_through_llguidance(schema), reader) or (INTEGER if whole else NUMBER)]
    low = max((_included(*each) for each in bounds if "inimum" in each[0]), default=-math.inf)
    high = min((_included(*each) for each in bounds if "aximum" in each[0]), default=math.inf)
    if not low <= high or low == math.inf or high == -math.inf:
        raise Unsatisfiable("no number is within its bounds")
    return [decimals(low, high), *_with_exponents(bounds)]


def _included(keyword: str, bound: float) -> float:
    """The outermost double that a bound allows. A client would round a nearer number onto the bound."""
    inward = math.inf if "inimum" in keyword else -math.inf
    if abs(bound) >= sys.float_info.max:
        return math.inf if bound > 0 else -math.inf
    if keyword.startswith("exclusive") or abs(bound) > EXACT:
        return math.nextafter(bound, inward)
    return bound


def _on_a_step(keyword: str, bound: float, steps: list[float]) -> tuple[str, float]:
    """An exclusive bound as the first multiple inside it, since llguidance may let the bound through."""
    if not (keyword.startswith("exclusive") and steps and 0 < steps[0] < EXACT > abs(bound)):
        return keyword, bound
    step = Fraction(str(steps[0]))
    count = Fraction(str(bound)) / step
    if keyword == "exclusiveMinimum":
        return "minimum", float((math.floor(count) + 1) * step)
    return "maximum", float((math.ceil(count) - 1) * step)


def _with_exponents(bounds: list[tuple[str, float]]) -> list[str]:
    """Without them, 6.02e23 would end as 6.02.

    The digits must be in bounds by themselves too, or they would force an exponent on the model.
    """
    low = max((value for name, value in bounds if "inimum" in name), default=-math.inf)
    high = min((value for name, value in bounds if "aximum" in name), default=math.inf)
    expressions = []
    for sign, least, most in (("", low, high), ("-", -high, -low)):
        if least < 1 and most >= 10:
            down = "|".join(str(power) for power in EXPONENTS if least < 10.0**-power)
            up = "|".join(str(power) for power in EXPONENTS if most >= 10.0 ** (power + 1))
            expressions.append(rf"/{sign}[1-9](\.[0-9]+)?[eE](-0?({down})|\+?0?({up}))/")
    return expressions


def fixed_number(value: float) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        raise LlamitaError(f"a const or an enum has {value}, which is not a finite number")
    if isinstance(value, int) and abs(value) > EXACT:
        raise LlamitaError(f"{value!s:.40} is beyond 2^53, where clients round; make it a string")
    variants = {json.dumps(value), json.dumps(int(value) if value % 1 == 0 else value)}
    return " | ".join(f'"{each}"' for each in sorted(variants))


def string(parts: Parts, reader: SchemaReader, quotings: Quotings = JSON_QUOTES) -> str:
    """A terminal, unless it is JSON's and has a format."""
    least, most = count_range(parts, "Length")
    patterns: dict[str, str] = {}
    for pattern in values_of(parts, "pattern"):
        if terminal := matching(pattern, reader, quotings):
            patterns[pattern] = terminal
    formats: list[Schema] = []
    for name in values_of(parts, "format"):
        if name in FORMATS or (name in NARROWED_FORMATS and not patterns):
            formats.append(NARROWED_FORMATS.get(name, {"format": name}))
        elif name not in IDLE_FORMATS and not values_of(parts, "pattern"):  # zod names its patterns
            reader.cannot_enforce(f"the format {name!r:.40} is not known")

    if formats and quotings == JSON_QUOTES:  # they are in ASCII, so no escape is ever begun
        lengths = {"minLength": least} | ({} if most is None else {"maxLength": most})
        others = [lengths, *({"pattern": each} for each in patterns)]
        if formatted := _checked(
            _through_llguidance({"type": "string", "allOf": formats + others}), reader
        ):
            return formatted
    limits = list(patterns.values())
    for each in formats if quotings != JSON_QUOTES else ():
        limits += [strings.plain_string(source, quotings) for source in FORMATS[each["format"]]]
        limits += [strings.matching_string(each["pattern"], quotings)] if "pattern" in each else []
    if not limits:
        return strings.any_string(least, most, quotings)
    if least or most is not None:
        limits.append(strings.any_string(least, most, quotings))
    terminal = " & ".join(limits)
    if is_empty(terminal):
        raise Unsatisfiable("no string matches the pattern and has the length")
    return terminal


def matching(pattern: str, reader: SchemaReader, quotings: Quotings = JSON_QUOTES) -> str | None:
    """None for a pattern that is left to the model."""
    try:
        return _checked(strings.matching_string(pattern, quotings), reader)
    except LlamitaError:
        if reader.strict:
            raise
        return None


def accepts(expression: str, value: str | float) -> bool:
    matcher, text = _matcher(expression).deep_copy(), json.dumps(value, ensure_ascii=False).encode()
    return matcher.consume_tokens(list(text)) and matcher.is_accepting()


def is_empty(expression: str) -> bool:
    matcher = _matcher(expression).deep_copy()
    firsts = [byte for byte, allowed in enumerate(matcher.compute_logit_bias()[:256]) if allowed]
    return not (
        firsts and matcher.consume_token(firsts[0]) and any(matcher.compute_logit_bias()[:256])
    )


def is_terminal(expression: str) -> bool:
    return not expression.startswith("%json")


def _checked(expression: str, reader: SchemaReader) -> str | None:
    if not (error := _matcher(expression).get_error()):
        return expression
    _, unsatisfiable, reason = error.partition("Unsatisfiable schema: ")
    if unsatisfiable:
        raise Unsatisfiable(reason.splitlines()[0])
    reader.cannot_enforce(" ".join(error.split())[:300])
    return None


@cache
def _matcher(expression: str) -> llguidance.LLMatcher:
    name = "VALUE" if is_terminal(expression) else "value"
    return llguidance.LLMatcher(BYTES, f"start: {name}\n{name}: {expression}", log_level=0)


def _through_llguidance(schema: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})


def _within_doubles(keyword: str, bound: float) -> Schema:
    """llguidance reads numbers as doubles, so a large bound, such as int64's, moves inward."""
    inward = math.inf if "inimum" in keyword else -math.inf
    if keyword == "multipleOf" or abs(bound) < EXACT:
        return {keyword: bound}
    if abs(bound) <= 2**64:  # its JSON parser rounds long fractions loosely
        return {keyword: int(math.nextafter(bound, inward))}
    if (bound < 0) == (inward > 0):  # such as the range of a float
        return {keyword: -EXACT if bound < 0 else EXACT}
    return {keyword: bound}
