# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The transform of layouts/rotation.py on whole rows, for weights that are held rotated: two small products a row."""

import triton
import triton.language as tl
from torch import Tensor

from llamita.kernels.batch import Field
from llamita.kernels.gpu.chain import follow
from llamita.kernels.gpu.launch import Kernel, Scratch
from llamita.kernels.gpu.widen import GROUP
from llamita.kernels.layouts.rotation import factors
from llamita.kernels.ops import Norm

GROUPS = tl.constexpr(16)  # that a program writes, and that it reads at a time


def rotate_rows(
    x: Tensor,
    live: Field,
    out: Tensor,
    scratch: Scratch,
    norm: Norm | None = None,
    before: Tensor | None = None,
    after: Tensor | None = None,
) -> Kernel:
    """out = rotate(rms_norm(x) * before) * after. The wider of `x` and `out` is padded to whole groups."""
    width = max(x.shape[1], out.shape[1])
    outer = scratch.constant(("outer", width), lambda: factors(width)[0])
    inner = scratch.constant(("inner", width), lambda: factors(width)[1])
    return Kernel(
        rotate_kernel,
        (len(x), triton.cdiv(len(outer), GROUPS.value)),
        *(x, x.shape[1], live, *(norm or (None, 0.0)), before, after),
        *(outer, inner, len(outer), out, out.shape[1]),
    )


@triton.jit
def rotate_kernel(
    x, inputs, live_rows, gain, epsilon, before, after, outer, inner, groups, out, out_width
):
    follow()
    row = tl.program_id(0)
    if row >= tl.load(live_rows):
        return
    each, lane = tl.arange(0, GROUPS), tl.arange(0, GROUP)
    own = tl.program_id(1) * GROUPS + each[:, None]
    mixed = tl.full((GROUPS, GROUP), 0.0, tl.float32)
    squares = tl.full((GROUPS, GROUP), 0.0, tl.float32)
    for first in range(0, groups, GROUPS):
        column = (first + each[:, None]) * GROUP + lane[None, :]
        values = tl.load(x + row * inputs + column, column < inputs, 0.0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + column, column < inputs, 0.0)
        if before is not None:
            values *= tl.load(before + column, column < inputs, 0.0)
        other = first + each[None, :]
        mixing = tl.load(outer + own * groups + other, (own < groups) & (other < groups), 0.0)
        mixed = tl.dot(mixing, values, mixed, input_precision="ieee")
    mixed = tl.dot(
        mixed, tl.load(inner + lane[:, None] * GROUP + lane[None, :]), input_precision="ieee"
    )
    target = own * GROUP + lane[None, :]
    if gain is not None:
        mixed *= tl.rsqrt(tl.sum(squares) / inputs + epsilon)
    if after is not None:
        mixed *= tl.load(after + target, target < out_width, 0.0)
    tl.store(out + row * out_width + target, mixed, target < out_width)
