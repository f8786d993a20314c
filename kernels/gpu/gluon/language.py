# mypy: ignore-errors
"""Gluon, or in Triton's interpreter a stand-in for it. Layouts change no value, so there they are dropped."""

from types import SimpleNamespace
from typing import Any

import triton
import triton.language as tl


class Interpreted:
    def __getattr__(self, name):
        return (lambda *_: None) if name.endswith("Layout") else getattr(tl, name)

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def zeros(self, shape, dtype, layout):
        return tl.full(shape, 0, dtype)

    def zeros_like(self, values):
        return tl.full(values.shape, 0, tl.float32).to(values.dtype)

    def full(self, shape, value, dtype, layout):
        return tl.full(shape, value, dtype)

    def convert_layout(self, values, layout, assert_trivial=False):
        return values

    def allocate_shared_memory(self, dtype, shape, layout, values):
        return SimpleNamespace(load=lambda layout: values)

    def barrier(self):
        pass

    def mma_v2(self, a, b, sums):
        return tl.dot(a.to(tl.float32), b.to(tl.float32), sums)


gl: Any
barrier: Any
mma_v2: Any
if triton.knobs.runtime.interpret:
    gl, jit = Interpreted(), triton.jit
    barrier, mma_v2 = gl.barrier, gl.mma_v2
else:
    from triton.experimental.gluon import jit
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.ampere import mma_v2

    barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6

__all__ = ["axis", "barrier", "gl", "jit", "mma_v2"]


@jit
def axis(N: tl.constexpr, AXIS: tl.constexpr, L: tl.constexpr):
    """0 to N along one of three axes."""
    if AXIS == 0:
        return gl.arange(0, N, gl.SliceLayout(1, gl.SliceLayout(2, L)))[:, None][:, :, None]
    elif AXIS == 1:
        return gl.arange(0, N, gl.SliceLayout(0, gl.SliceLayout(2, L)))[None, :][:, :, None]
    else:
        return gl.arange(0, N, gl.SliceLayout(0, gl.SliceLayout(1, L)))[None, :][:, None, :]
