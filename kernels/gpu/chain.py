# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Programmatic dependent launch, from sm_90: a kernel is started while those before it still run.

Only a GPU shows a breach of these rules as a wrong answer, so the tests look for one in each kernel.

1. A graph's first kernel is an ordinary launch. So all that came before the step has ended, and is visible.
2. Before its wait, a kernel writes nothing, and reads only what no kernel of the graph writes: weights, the batch's
   inputs, and KV blocks that lie wholly before a sequence's first new token. Several kernels run ahead at once.
3. Every program waits, also one that has no work, so that a kernel's end implies the end of all before it.
4. A library's call has no wait, and is an ordinary launch. It may stand anywhere in the chain.
5. Places past a context may hold NaN, so values are zeroed, and not only weighted by zero.

In an ordinary launch, the wait returns at once.
"""

from collections.abc import Mapping, Sequence

import triton
import triton.language as tl

from llamita.kernels.gpu.launch import Calls, Kernel, Launches
from llamita.kernels.program import Program


class Chain(Program):
    def __init__(
        self,
        launches: Sequence[Launches],
        chained: Sequence[Calls],
        capturable: bool,
        substitutes: Mapping[object, str],
    ) -> None:
        """The kernels in `chained` start early, but for the program's first."""
        super().__init__(launches, capturable, substitutes)
        self._kernels = [call for calls in chained for call in calls if isinstance(call, Kernel)]
        for kernel in self._kernels:
            if kernel is not launches[0].calls[0]:
                kernel.start_early()

    def follow(self) -> None:
        for kernel in self._kernels[:1]:
            kernel.start_early()


@triton.jit
def start_next():
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous():
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()


@triton.jit
def follow():
    """For a kernel that has nothing to load early."""
    wait_for_previous()
    start_next()
