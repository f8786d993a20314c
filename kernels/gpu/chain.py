# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Programmatic dependent launch, from sm_90: a kernel is started while the one before it still runs.

Every kernel calls `follow` before it touches memory or returns, so its end implies that of all before it. In an
ordinary launch, `follow` does nothing.
"""

import triton
import triton.language as tl


@triton.jit
def follow():
    """Waits for the kernel before to end, and then lets the next one start."""
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers):
    """Into the L2 cache. It may come before `follow`, for memory that no kernel writes."""
    if tl.target_info.cuda_capability_geq(9):
        fetch: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(
            fetch, "=r,l", [pointers.to(tl.int64)], tl.int32, is_pure=False, pack=1
        )
