"""The plans that have been bound so far. Sizes are rounded up to powers of two, so that few are needed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llamita.kernels.dispatch.plan import Plan
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.ops import Op

MIN_CONTEXT_BUCKET = 256
# Share a plan, or each mix of prompts and streams would bind its own, of 0.2 MB.
FEW_LOGIT_ROWS = 16


class Plans(NamedTuple):
    whole: Plan  # the forward pass and the draw
    forward: Plan
    sample: Plan


class Buckets:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._plans: dict[tuple[int, int, int, str, str], Plans] = {}

    def plans(
        self, rows: int, logit_rows: int, context: int, ops: Callable[[int, int, int], Sequence[Op]]
    ) -> Plans:
        attention, linear = self._selection.pick(rows, context)
        logit_rows = max(logit_rows, min(rows, FEW_LOGIT_ROWS))
        buckets = _bucket(rows), _bucket(logit_rows), _bucket(max(context, MIN_CONTEXT_BUCKET))
        key = (*buckets, attention, linear)
        if key not in self._plans:
            steps = self._selection.bind(ops(*buckets), attention, linear)
            self._plans[key] = Plans(*map(self._selection.plan, (steps, steps[:-1], steps[-1:])))
        return self._plans[key]


def doubling(first: int, last: int) -> list[int]:
    """A size in each bucket, from `first` to `last`."""
    return [size for power in range(32) if (size := first << power) < last] + [last]


def _bucket(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
