"""The `cublas` linear backend where Triton cannot run: torch's product on a float16 copy of each weight.

Every GPU with tensor cores has them for float16, while bf16 starts at sm_80.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.layouts.dense import DenseCopies
from llamita.kernels.ops import Backend, Embed, Launch, Linear, Op
from llamita.kernels.reference import Reference, finish_linear

HEADROOM = 16  # inputs are divided by it, since a model's few massive activations come near the end of float16


def cublas_for(device: Device) -> Backend:
    with suppress(ImportError):  # Triton is optional
        from llamita.kernels.gpu.cublas_bf16 import Cublas

        if not (backend := Cublas(device)).unavailable("bf16"):
            return backend
    return CublasFloat16(device)


class CublasFloat16(Reference):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._copies = DenseCopies(device, torch.float16)

    def unavailable(self, format: str) -> str | None:
        if self.device.kind != "cuda":
            return "it needs a GPU"
        return "it would round f32 weights" if format == "f32" else None

    def bind(self, op: Op, config: str | None = None) -> Launch:
        match op:
            case Embed() if "rows" in op.table.copies or op.table.rotated:
                return partial(_embed, op)
            case Linear():
                return partial(_linear, op, self._copies[op.weight])
        return super().bind(op)

    def copy_weights(self, ops: Sequence[Op]) -> int:
        return sum(self._copies[op.weight].nbytes for op in ops if isinstance(op, Linear))


def _embed(op: Embed) -> int:
    rows = int(op.batch.rows.host[0])
    op.out[:rows] = values = op.table.take(op.batch.tokens.device[:rows])
    return values.nbytes


def _linear(op: Linear, matrix: Tensor) -> int:
    x = op.x[: int(op.live.host[0])]
    if op.norm:
        x = F.rms_norm(x.float(), x.shape[1:], *op.norm)
    halves = torch.mul(x, 1 / HEADROOM, out=torch.empty_like(x, dtype=torch.float16))
    y = F.linear(halves, matrix).float().mul_(HEADROOM)
    finish_linear(op, y if op.weight.bias is None else y.add_(op.weight.bias))
    return (x.nbytes if op.norm else 0) + halves.nbytes + y.nbytes * 3 // 2
