"""The plans that have been compiled so far. A step's sizes are rounded up to buckets, so that few are needed."""

from collections.abc import Callable, Sequence
from functools import cached_property

from llamita.kernels.dispatch.gpu_buckets import gpu_bucket
from llamita.kernels.dispatch.plan import Plan
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.ops import Op, StepShape
from llamita.kernels.sizes import FEW_LOGIT_ROWS, MIN_CONTEXT_BUCKET, power_of_two


class BucketPlans:
    """Of one bucket. Each is compiled at its first use."""

    def __init__(self, ops: Sequence[Op], plan: Callable[[Sequence[Op]], Plan]) -> None:
        self.ops, self.plan = ops, plan  # which gives each op to its backend, and makes a Plan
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
        attention, linear = selection.pick(step.rows, step.context)  # backends, by their rules
        bucket = StepShape(
            power_of_two(step.rows),
            power_of_two(max(step.logit_rows, min(step.rows, FEW_LOGIT_ROWS))),
            power_of_two(max(step.context, MIN_CONTEXT_BUCKET)),
            only_sampled=step.only_sampled,
        )
        if selection.device.kind == "cuda":
            fine_rows = selection.registry.get("linear", linear).computes_dead_rows
            bucket = gpu_bucket(step, bucket, fine_rows, self._longest)
        if (key := (bucket, attention, linear)) not in self._plans:
            self._plans[key] = BucketPlans(
                ops(bucket), lambda some: selection.plan(some, attention, linear)
            )
        return self._plans[key]
