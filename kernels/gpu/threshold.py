# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A threshold on a row of logits, by bisection and with no sort."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


@triton.jit
def _count(logits, vocab, floor, PART: tl.constexpr):
    """The number of logits from `floor` up, the least of those logits, and the largest of the others."""
    count = tl.full((PART,), 0.0, tl.float32)
    above, below = count + INF, count - INF
    for start in range(0, vocab, PART):
        token = start + tl.arange(0, PART)
        x = tl.load(logits + token, token < vocab, -INF)
        kept = x >= floor
        count += tl.where(kept, 1.0, 0.0)
        above, below = (
            tl.minimum(above, tl.where(kept, x, INF)),
            tl.maximum(below, tl.where(kept, -INF, x)),
        )
    return tl.sum(count, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def threshold(logits, vocab, peak, low, wanted, PART: tl.constexpr):
    """The `wanted`-th largest logit, from `low` up. Each pass moves one bound onto another logit."""
    high = peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        count, above, below = _count(logits, vocab, tl.where(middle > low, middle, high), PART)
        low, high = tl.where(count >= wanted, above, low), tl.where(count >= wanted, high, below)
    return low
