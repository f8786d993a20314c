"""The plans that have been compiled so far. A step's sizes are rounded up to buckets, so that few are needed."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from llamita.kernels.dispatch.plan import Plan
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.ops import Mix, Op

MIN_CONTEXT_BUCKET = 256
# Share a plan, or each mix of prompts and streams would bind its own, of 0.2 MB.
FEW_LOGIT_ROWS = 16
MANY_ROWS = 128  # more fill a GPU, whose kernels then have no use for the length of the context


class StepShape(NamedTuple):
    rows: int  # one for each token
    logit_rows: int
    context: int  # of the longest sequence
    gathers: bool = True  # false only if every row needs logits
    mix: Mix | None = None
    only_drawn: bool = False  # whether nothing but a draw reads its logits


class Plans:
    """Of one bucket. Each is compiled at its first use."""

    def __init__(self, ops: Sequence[Op], plan: Callable[[Sequence[Op]], Plan]) -> None:
        self.ops, self.plan = ops, plan
        self.sampling: dict[object, Plan] = {}  # in place of the last op, by what the draws need

    @cached_property
    def whole(self) -> Plan:
        return self.plan(self.ops)

    @cached_property
    def forward(self) -> Plan:
        return self.plan(self.ops[:-1])


class Buckets:
    def __init__(self, selection: Selection, max_context: int) -> None:
        self._selection = selection
        self._longest = power_of_two(max(max_context, MIN_CONTEXT_BUCKET))
        self._plans: dict[tuple[StepShape, str, str], Plans] = {}

    def plans(self, step: StepShape, ops: Callable[[StepShape], Sequence[Op]]) -> Plans:
        selection = self._selection
        attention, linear = selection.pick(step.rows, step.context)
        bucket = StepShape(
            power_of_two(step.rows),
            power_of_two(max(step.logit_rows, min(step.rows, FEW_LOGIT_ROWS))),
            power_of_two(max(step.context, MIN_CONTEXT_BUCKET)),
            only_drawn=step.only_drawn,
        )
        if selection.device.kind == "cuda":
            bucket = self._for_gpu(step, bucket, linear)
        if (key := (bucket, attention, linear)) not in self._plans:
            self._plans[key] = Plans(
                ops(bucket), lambda some: selection.plan(some, attention, linear)
            )
        return self._plans[key]

    def _for_gpu(self, step: StepShape, bucket: StepShape, linear: str) -> StepShape:
        """Each bucket costs a graph, so sizes are told apart only where that saves time."""
        rows = bucket.rows
        if self._selection.registry.get("linear", linear).computes_dead_rows:
            rows = quarter_octave(step.rows)
        assert step.mix
        streams, prompts = step.mix.stream_rows, step.mix.prompts
        most = max(step.logit_rows, streams, prompts, FEW_LOGIT_ROWS)
        few = min(_power_of_four(most), rows)
        if rows <= Mix.FEW_ROWS:
            mix = None
        elif not prompts:
            mix = Mix(rows, 0)
        else:
            mix = Mix(0, 1) if (streams, prompts) == (0, 1) else Mix(few, few)
        late_prompt = step.gathers and bucket.context > MIN_CONTEXT_BUCKET
        context = self._longest if rows > MANY_ROWS or late_prompt else bucket.context
        return StepShape(rows, few if step.gathers else rows, context, step.gathers, mix)


def doubling(first: int, last: int) -> list[int]:
    """A size for each power of two, from `first` to `last`."""
    return [size for power in range(32) if (size := first << power) < last] + [last]


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def quarter_octave(size: int) -> int:
    """As `power_of_two`, but with four buckets in each doubling of a large size."""
    step = power_of_two(size) // (8 if size > MANY_ROWS else 1)
    return -(-size // step) * step


def _power_of_four(size: int) -> int:
    return 1 << ((size - 1).bit_length() + 1) // 2 * 2
