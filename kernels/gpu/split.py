# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""How programs that share one sum meet, with no second launch and no floating-point atomics.

Each stores its part and counts itself in. The last to arrive adds up all the parts in their fixed order, so the
result does not depend on which program that was.
"""

import triton
import triton.language as tl


@triton.jit
def arrives_last(counter, expected):
    if tl.target_info.is_hip():  # whose barrier does not wait for stores
        tl.inline_asm_elementwise(
            "s_waitcnt vmcnt(0)", "=v,~{memory}", [], tl.int32, is_pure=False, pack=1
        )
    tl.debug_barrier()  # one thread does the atomic, and it must publish the stores of all
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == expected - 1
    tl.store(counter, 0, mask=last)
    tl.debug_barrier()
    return last


@triton.jit
def load_part(pointers, mask):
    # Past the L1 cache, which others' stores do not reach.
    return tl.load(pointers, mask, 0.0, cache_modifier=".cg")
