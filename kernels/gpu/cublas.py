"""The `cublas` linear backend, for GPUs that Triton cannot serve: torch's product on a float16 copy of each weight.

Every GPU with tensor cores has them for float16, while bf16 starts at sm_80.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.memory.weights import SLICE_VALUES, Weight, row_slices
from llamita.kernels.ops import Embed, Launch, Linear, Op
from llamita.kernels.reference import Reference, finish_linear

HEADROOM = 16  # inputs are divided by it, since a model's few massive activations come near the end of float16


class Cublas(Reference):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._copies: dict[Weight, Tensor] = {}

    def unavailable(self, format: str) -> str | None:
        if self.device.kind != "cuda":
            return "it needs a GPU"
        return "it would round f32 weights" if format == "f32" else None

    def bind(self, op: Op, config: str | None = None) -> Launch:
        match op:
            case Embed() if "rows" in op.table.copies or op.table.rotated:
                return partial(_embed, op)
            case Linear():
                return partial(_linear, op, self._float16(op.weight))
        return super().bind(op)

    def _float16(self, weight: Weight) -> Tensor:
        if weight not in self._copies:
            outputs = len(weight.scale)
            copy = (
                self.device.reserve(2 * outputs * weight.inputs)
                .view(torch.float16)
                .view(outputs, -1)
            )
            for rows in row_slices(outputs, weight.inputs, 16 * SLICE_VALUES):
                copy[rows] = weight.dense(rows)
            self._copies[weight] = copy
        return self._copies[weight]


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
