"""What `gluon` and `cublas` share: each takes only what it is known to support, and leaves the rest to `triton`."""

from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.formats.base import GROUP
from llamita.kernels.gpu.backend import Triton
from llamita.kernels.gpu.between import rope_heads
from llamita.kernels.gpu.launch import Calls, capability
from llamita.kernels.gpu.stages import Product, Stage
from llamita.kernels.layouts.paged import Int8Cache, LayerCache
from llamita.kernels.layouts.rotated import TILE
from llamita.kernels.ops import (
    GATED,
    Attention,
    Embed,
    Gate,
    Gather,
    Linear,
    LowRank,
    Op,
    ProcessLogits,
    RopeStore,
    Sample,
    TopLogprobs,
)

HEAD_DIMS = (64, 128)


class ChainBackend(Triton):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.chains = capability(device) >= 90

    def declines(self, op: Op) -> str | None:
        return _unsupported(op)

    def takes(self, stage: Stage | None) -> TypeGuard[Product]:
        return isinstance(stage, Product) and not self.declines(stage.gated)

    def configs(self, op: Op) -> Sequence[str]:
        return super().configs(op) if self.declines(op) else ()

    def calls(self, op: Op, config: str | None = None) -> Calls:
        if isinstance(op, RopeStore) and not self.declines(op):
            return [rope_heads(op)]
        return super().calls(op, config)


def _unsupported(op: Op) -> str | None:
    match op:
        case Linear(weight=weight):
            if "rows" not in weight.copies:
                return "rotated weights"
            filled = op.out.shape[1] * (2 if op.epilogue in GATED else 1)
            if weight.outputs % TILE or weight.inputs % GROUP or weight.outputs != filled:
                return "sizes that are no whole number of tiles"
            if op.epilogue in ("gelu", "geglu"):
                return "GELU"
            return None if op.norm else _type_of(op.x)
        case RopeStore(qkv, rotation, cache):
            if rotation[0].numel() < cache.head_dim:
                return "partial RoPE"
            return _heads_of(cache) or _type_of(qkv)
        case Attention(query, cache):
            if op.window:
                return "a window"
            if not op.causal:
                return "attention that is not causal"
            return _heads_of(cache) or _type_of(query)
        case Gate(epilogue="geglu"):
            return "GELU"
        # All GPU backends share these.
        case Embed() | Gather() | LowRank() | Gate() | ProcessLogits() | Sample() | TopLogprobs():
            return None
    return f"the {type(op).__name__} op"


def _type_of(x: Tensor) -> str | None:
    return None if x.dtype == torch.bfloat16 else "float32 inputs"


def _heads_of(cache: LayerCache) -> str | None:
    if isinstance(cache, Int8Cache):
        return "the int8 KV"
    if cache.head_dim not in HEAD_DIMS:
        return f"a head of {cache.head_dim}"
    return None if cache.pack == 1 else "a CPU's KV"
