"""The plans that have been compiled so far. A step's sizes are rounded up to buckets, so that few are needed."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from llamita.kernels.dispatch.plan import Plan
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.ops import Mix, Op
from llamita.kernels.sizes import MANY_ROWS, power_of_four, power_of_two, quarter_octave

MIN_CONTEXT_BUCKET = 256
# Share a plan, or each mix of prompts and decodes would bind its own, of 0.2 MB.
FEW_LOGIT_ROWS = 16


class StepShape(NamedTuple):
    rows: int  # one for each token
    logit_rows: int
    context: int  # of the longest sequence
    gathers: bool = True  # false only if every row needs logits
    mix: Mix | None = None
    only_sampled: bool = False  # whether nothing but Sample reads its logits


class BucketPlans:
    """Of one bucket. Each is compiled at its first use."""

    def __init__(self, ops: Sequence[Op], plan: Callable[[Sequence[Op]], Plan]) -> None:
        self.ops, self.plan = ops, plan
        self.sampling: dict[object, Plan] = {}  # in place of the last op, by what the rows ask for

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
        self._plans: dict[tuple[StepShape, str, str], BucketPlans] = {}

    def plans(self, step: StepShape, ops: Callable[[StepShape], Sequence[Op]]) -> BucketPlans:
        selection = self._selection
        attention, linear = selection.pick(step.rows, step.context)
        bucket = StepShape(
            power_of_two(step.rows),
            power_of_two(max(step.logit_rows, min(step.rows, FEW_LOGIT_ROWS))),
            power_of_two(max(step.context, MIN_CONTEXT_BUCKET)),
            only_sampled=step.only_sampled,
        )
        if selection.device.kind == "cuda":
            bucket = self._for_gpu(step, bucket, linear)
        if (key := (bucket, attention, linear)) not in self._plans:
            self._plans[key] = BucketPlans(
                ops(bucket), lambda some: selection.plan(some, attention, linear)
            )
        return self._plans[key]

    def _for_gpu(self, step: StepShape, bucket: StepShape, linear: str) -> StepShape:
        """Each bucket costs a graph, so sizes are told apart only where that saves time."""
        rows = bucket.rows
        if self._selection.registry.get("linear", linear).computes_dead_rows:
            rows = quarter_octave(step.rows)
        assert step.mix
        decodes, prompts = step.mix.decode_rows, step.mix.prompts
        most = max(step.logit_rows, decodes, prompts, FEW_LOGIT_ROWS)
        few = min(power_of_four(most), rows)
        if rows <= Mix.FEW_ROWS:
            mix = None
        elif not prompts:
            mix = Mix(rows, 0)
        else:
            mix = Mix(0, 1) if (decodes, prompts) == (0, 1) else Mix(few, few)
        late_prompt = step.gathers and bucket.context > MIN_CONTEXT_BUCKET
        context = self._longest if rows > MANY_ROWS or late_prompt else bucket.context
        return StepShape(rows, few if step.gathers else rows, context, step.gathers, mix)
