"""Holds each candidate's output for an op against the reference's, and against the default's bits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from llamita.kernels.dispatch.plan import Plan
from llamita.kernels.dispatch.selection import KernelChoice, Selection
from llamita.kernels.ops import Attention, Linear

# A row's error over its size. Rounding activations to bf16 leaves about 0.003, and rounding them to FP8 about 0.04.
CLOSE, WRONG = 0.02, 0.1


class Check(NamedTuple):
    error: float
    same_bits: bool  # as the first candidate, which is the default


def check(
    selection: Selection, op: Linear | Attention, candidates: Sequence[KernelChoice]
) -> dict[KernelChoice, Check]:
    """On the rows that are live in the batch now."""
    exact: Linear | Attention
    if isinstance(op, Linear):
        op.x.normal_()
        rows, exact, reference = int(op.live.host[0]), op, KernelChoice("reference")
    else:
        op.query.normal_()
        rows, reference = int(op.batch.rows.host[0]), KernelChoice("naive")
        exact = replace(op, query=op.query.float())
    before = torch.randn_like(op.out) / 4

    def output(op: Linear | Attention, choice: KernelChoice) -> Tensor:
        op.out.copy_(before)
        Plan([selection.assign(op, choice)], selection.device).program.run()
        return op.out[:rows].to(torch.float32, copy=True)

    expected = output(exact, reference)
    checks, default = {}, None
    for choice in candidates:
        actual = expected if choice == reference and exact is op else output(op, choice)
        default = actual if default is None else default
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
        checks[choice] = Check(float(errors.nan_to_num(1, 1).max()), torch.equal(actual, default))
    return checks
