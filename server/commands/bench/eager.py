"""The baselines of `bench --fusion`: the model's own ops as eager torch calls on plain weights, unfused or fused."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels.cpu.backend import Native
from llamita.kernels.device import Device
from llamita.kernels.dispatch.plan import Assignment
from llamita.kernels.dispatch.selection import KernelChoice, Selection
from llamita.kernels.layouts.weights import GATE_RUN, Weight
from llamita.kernels.ops import GATED, Backend, Launch, Linear, Op
from llamita.model.config import Config

EAGER = ("unfused", "fused")


def eager_format(device: Device) -> str:
    """Without bf16 instructions, torch in bf16 is far too slow to be a fair baseline."""
    return "bf16" if device.kind == "cuda" or "avx512" in Native(device).isas else "f32"


class Eager(Selection):
    def __init__(
        self, device: Device, format: str, attention: str, name: str, config: Config
    ) -> None:
        super().__init__(device, format, attention, "reference")
        self._products = EagerProducts(device, format, name, config)

    def assign(self, op: Op, choice: KernelChoice) -> Assignment:
        if isinstance(op, Linear):
            return Assignment(op, self._products.name, self._products)
        return super().assign(op, choice)


class EagerProducts(Backend):
    """Unfused, Q, K, V, gate and up are a product each, and the norm is a series of elementwise calls."""

    def __init__(self, device: Device, format: str, name: str, config: Config) -> None:
        super().__init__(device)
        self.name, self.config = name, config
        self._dtype = torch.bfloat16 if format == "bf16" else torch.float32
        self._parts: dict[Weight, Sequence[tuple[Tensor, Tensor | None]]] = {}

    def bind(self, op: Op, config: str | None = None) -> Launch:
        assert isinstance(op, Linear)
        if op.weight not in self._parts:
            values = torch.cat([op.weight.dense(rows) for rows in op.weight.slices()])
            bias = op.weight.bias
            matrices = self._split(op, values)
            biases = [None] * len(matrices) if bias is None else self._split(op, bias)
            self._parts[op.weight] = list(zip(matrices, biases, strict=True))
        return partial(_linear, op, self._parts[op.weight], self.name == "fused")

    def _split(self, op: Linear, rows: Tensor) -> list[Tensor]:
        """Back to the checkpoint's matrices, and then, if fused, stacked as one."""
        width, keys = op.out.shape[1], self.config.kv_heads * self.config.head_dim
        if op.epilogue in GATED:
            parts = [
                half.flatten(0, 1)[:width]
                for half in rows.view(-1, 2, GATE_RUN, *rows.shape[1:]).unbind(1)
            ]
        else:
            parts = list(
                rows[:width].split([width - 2 * keys, keys, keys] if op.name == "qkv" else width)
            )
        return [
            part.to(self._dtype).contiguous()
            for part in ([torch.cat(parts)] if self.name == "fused" else parts)
        ]


def _linear(op: Linear, parts: Sequence[tuple[Tensor, Tensor | None]], fused: bool) -> int:
    rows = int(op.live.host[0])
    x, out = op.x[:rows], op.out[:rows]
    if op.norm and fused:
        x = F.rms_norm(x, x.shape[1:], op.norm.gain, op.norm.epsilon)
    elif op.norm:
        x = x * torch.rsqrt(x.pow(2).mean(dim=1, keepdim=True) + op.norm.epsilon) * op.norm.gain
    x = x.to(parts[0][0].dtype)
    products = [F.linear(x, matrix, bias) for matrix, bias in parts]
    if op.epilogue in GATED:
        gate, up = products[0].chunk(2, dim=1) if fused else products
        gate = F.silu(gate, fused) if op.epilogue == "swiglu" else F.gelu(gate, approximate="tanh")
        y = gate.mul_(up) if fused else gate * up
    else:
        y = torch.cat(products, dim=1) if len(products) > 1 else products[0]
    (out.add_ if op.epilogue == "add" else out.copy_)(y)
    return x.nbytes + sum(product.nbytes for product in products)
