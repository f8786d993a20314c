"""The `cublas` linear backend, for many rows: torch's product on a bf16 copy of each weight, between small kernels.

A product leaves its add to the norm of the next, if that is its neighbour, and otherwise finishes it itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.gpu.between import add_and_norm, swiglu
from llamita.kernels.gpu.chain_backend import ChainBackend
from llamita.kernels.gpu.gluon.backend import Gluon
from llamita.kernels.gpu.launch import Calls, Scratch
from llamita.kernels.gpu.low_rank import low_rank
from llamita.kernels.gpu.stages import Stage, same
from llamita.kernels.layouts.dense import DenseCopies
from llamita.kernels.layouts.weights import Weight
from llamita.kernels.ops import Gather, Linear, Op
from llamita.kernels.program import Program

FEW_GATHERED_ROWS = 16  # reading the quantized weights for them beats reading the copy


class Cublas(ChainBackend):
    computes_dead_rows = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._copies = DenseCopies(device, torch.bfloat16)
        self._added = Scratch(device)  # which outlasts the op that writes it
        self._gluon = Gluon(device) if device.arch == "sm_90" else None

    def declines(self, op: Op) -> str | None:
        if reason := super().declines(op):
            return reason
        if isinstance(op, Linear) and op.epilogue == "store" and op.out.dtype == torch.float32:
            return None if op.weight.bias is None else "a bias on float32 outputs"
        return None

    def copy_weights(self, ops: Sequence[Op]) -> int:
        weights = [op.weight for op in ops if isinstance(op, Linear) and not self.declines(op)]
        return sum(self._matrix(each).nbytes for each in weights if each.format != "bf16")

    def compile(self, ops: Sequence[Op], configs: Sequence[str | None] = ()) -> Program:
        """After a long step's gathers, a few rows go on in `gluon`."""
        cut = len(ops)
        for end, op in enumerate(ops, 1):
            if isinstance(op, Gather) and len(op.out) <= FEW_GATHERED_ROWS < len(op.x):
                cut = end
        if not self._gluon or cut == len(ops):
            return super().compile(ops, configs)
        program = super().compile(ops[:cut], configs[:cut])
        rest = self._gluon.compile(ops[cut:], configs[cut:])
        rest.follow()
        program.launches = [*program.launches, *rest.launches]
        handed_over: dict[object, str] = dict.fromkeys(ops[cut:], "gluon")
        program.substitutes = {**program.substitutes, **handed_over, **rest.substitutes}
        return program

    def fuse(self, stage: Stage, before: Stage | None, after: Stage | None) -> Calls:
        if not self.takes(stage):
            return []
        op, calls = stage.op, list[Callable[[], object]]()
        x, y = op.x, op.out
        if op.norm:
            x = self.scratch.take(torch.bfloat16, *op.x.shape)
            added = self._added_to(op.x) if self._leaves_add(before, stage) else None
            calls.append(add_and_norm(op.x, added, op.norm, x))
        if op.epilogue == "add":
            y = self._added_to(op.out)
        elif op.epilogue == "swiglu":
            y = self.scratch.take(torch.bfloat16, len(x), op.weight.outputs)
        calls.append(self._multiply(x, op.weight, y))
        if stage.low_rank:
            calls.append(low_rank(replace(stage.low_rank, out=y)))
        if op.epilogue == "add" and not self._leaves_add(stage, after):
            calls.append(add_and_norm(op.out, y, None, None))
        if stage.gated.epilogue == "swiglu":
            calls.append(swiglu(y, stage.gated.out))
        return [*calls, *(self.calls(stage.rope) if stage.rope else ())]

    def _leaves_add(self, writer: Stage | None, reader: Stage | None) -> bool:
        if not (self.takes(writer) and self.takes(reader)):
            return False
        adds, norms = writer.op.epilogue == "add", reader.op.norm is not None
        return adds and norms and same(writer.op.out, reader.op.x)

    def _added_to(self, residual: Tensor) -> Tensor:
        self._added.taken = 0
        return self._added.take(torch.bfloat16, *residual.shape)

    def _matrix(self, weight: Weight) -> Tensor:
        return weight.copies["rows"].data if weight.format == "bf16" else self._copies[weight]

    def _multiply(self, x: Tensor, weight: Weight, out: Tensor) -> Callable[[], object]:
        matrix, bias = self._matrix(weight).T, weight.bias
        if bias is not None:
            bias = self.scratch.constant(bias, bias.bfloat16)
            return partial(torch.addmm, bias, x, matrix, out=out)
        if out.dtype == x.dtype:
            return partial(torch.mm, x, matrix, out=out)
        return partial(torch.mm, x, matrix, out_dtype=out.dtype, out=out)
