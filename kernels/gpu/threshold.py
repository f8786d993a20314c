# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A threshold on a row of logits, by bisection and with no sort."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


@triton.jit
def _mass(logits, vocab, peak, sharpness, floor, PART: tl.constexpr):
    """The weight of the logits from `floor` up, the least of those logits, and the largest of the others."""
    mass = tl.full((PART,), 0.0, tl.float32)
    above, below = mass + INF, mass - INF
    for start in range(0, vocab, PART):
        token = start + tl.arange(0, PART)
        x = tl.load(logits + token, token < vocab, -INF)
        kept = x >= floor
        mass += _weight(x, peak, sharpness, floor)
        above, below = (
            tl.minimum(above, tl.where(kept, x, INF)),
            tl.maximum(below, tl.where(kept, -INF, x)),
        )
    return tl.sum(mass, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def threshold(logits, vocab, peak, sharpness, low, wanted, PART: tl.constexpr):
    """The largest logit, from `low` up, that keeps the wanted mass. Each pass moves one bound onto another logit."""
    high = peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        mass, above, below = _mass(
            logits, vocab, peak, sharpness, tl.where(middle > low, middle, high), PART
        )
        low, high = tl.where(mass >= wanted, above, low), tl.where(mass >= wanted, high, below)
    return low


@triton.jit
def _weight(x, peak, sharpness, floor):
    return tl.where(x >= floor, tl.exp((tl.maximum(x, floor) - peak) * sharpness), 0.0)
