"""The decimal numbers between two bounds, as a Lark terminal.

llguidance's own ranges let an excluded end through, and lose numbers that are shorter than a bound.
"""

import math
from decimal import Decimal

UNSIGNED = r"/(0|[1-9][0-9]*)(\.[0-9]+)?/"
REST = "[0-9.]*"


def decimals(low: float, high: float) -> str:
    """Both ends are included, and either may be infinite."""
    options = [_unsigned(low, high)] if high >= 0 else []
    if low < 0:
        options.append(f'"-" {_unsigned(-high, -low)}')
    return " | ".join(options)


def _unsigned(low: float, high: float) -> str:
    limits = [UNSIGNED]
    if low > 0:
        limits.append(_above(low, or_equal=True))
    if high < math.inf:
        limits.append("~" + _above(abs(high), or_equal=False))
    return f"({' & '.join(limits)})"


def _above(bound: float, or_equal: bool) -> str:
    """A number is larger if its whole part is longer, or else by the first digit that differs."""
    whole, _, fraction = f"{Decimal(repr(bound)):f}".partition(".")
    digits = f"{whole}.{fraction}".rstrip("0").rstrip(".")
    starts = [digits if or_equal else f"{digits}{'' if '.' in digits else '.'}0*[1-9]"]
    significant = digits.lstrip("0.")
    zeros = len(digits) - len(significant)
    if zeros > len("0."):  # in one option, since there may be hundreds
        starts += ["[1-9]", f"0.0{{0,{zeros - len('0.0')}}}[1-9]"]
    first = zeros if zeros > len("0.") else 0
    starts += [
        f"{digits[:place]}[{int(digit) + 1}-9]"
        for place, digit in enumerate(digits[first:], first)
        if digit not in ".9"
    ]
    larger = "|".join(starts).replace(".", r"\.")
    as_long = rf"/[0-9]{{{len(whole)}}}(\.[0-9]*)?/"
    return f"(/[0-9]{{{len(whole) + 1}}}{REST}/ | ({as_long} & /({larger}){REST}/))"
