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

import triton
import triton.language as tl

from llamita.kernels.gpu.launch import Kernel
from llamita.kernels.program import Program


class Chain(Program):
    first: Kernel | None = None  # of the kernels that may start early

    def follow(self) -> None:
        if self.first:
            self.first.start_early()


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
