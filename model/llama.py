"""The model: Llama's forward pass as a list of ops over preallocated buffers."""

import torch
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.memory.batch import Batch, Field
from llamita.kernels.memory.paged import LayerCache
from llamita.kernels.ops import Attention, Embed, Gather, Linear, NormedRopeStore, Op, RopeStore
from llamita.model.config import Config
from llamita.model.kv import KVPool
from llamita.model.packed import Layer, PackedModel


class Activations:
    """Every layer and every plan works in these."""

    def __init__(self, config: Config, device: Device, dtype: torch.dtype, max_rows: int, max_logit_rows: int) -> None:
        def buffer(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return device.reserve(torch.Size(shape).numel() * dtype.itemsize).view(dtype).view(shape)

        self.residual = buffer(max_rows, config.hidden, dtype=torch.float32)
        self.qkv = buffer(max_rows, config.heads + 2 * config.kv_heads, config.head_dim)
        self.attended = buffer(max_rows, config.heads * config.head_dim)
        self.gated = buffer(max_rows, config.intermediate)
        self.last_residual = buffer(max_logit_rows, config.hidden, dtype=torch.float32)
        self.last_attended = buffer(max_logit_rows, config.heads * config.head_dim)
        self.logits = buffer(max_logit_rows, config.vocab, dtype=torch.float32)
        self.row_bytes = sum(each[0].nbytes for each in (self.residual, self.qkv, self.attended, self.gated))
        self.logit_row_bytes = sum(each[0].nbytes for each in (self.last_residual, self.last_attended, self.logits))


def forward(
    model: PackedModel,
    buffers: Activations,
    rotations: list[Tensor],
    kv: KVPool,
    batch: Batch,
    rows: int,
    logit_rows: int,
    context: int,
) -> list[Op]:
    """The ops of a step with up to this many token rows, rows that need logits, and tokens of context."""
    x, qkv, attended, gated = (each[:rows] for each in (buffers.residual, buffers.qkv, buffers.attended, buffers.gated))
    live = batch.rows

    ops: list[Op] = [Embed(model.embedding, x, batch)]
    for index, cache in enumerate(kv.layers):
        layer = model.layer(index)
        ops += attend(layer, x, qkv, attended, rotations[index], cache, batch, context)
        if cache is kv.layers[-1]:  # all KV is stored by now, so only the rows that need logits go on
            last_x, last_attended = buffers.last_residual[:logit_rows], buffers.last_attended[:logit_rows]
            ops += [Gather(x, last_x, batch), Gather(attended, last_attended, batch)]
            x, attended, gated, live = last_x, last_attended, gated[:logit_rows], batch.logit_rows
        ops += feed_forward(layer, x, attended, gated, live)
    return [*ops, Linear("head", x, model.weights["head"], buffers.logits[:logit_rows], live, model.norm("final_norm"))]


def attend(
    layer: Layer, x: Tensor, qkv: Tensor, out: Tensor, rotation: Tensor, cache: LayerCache, batch: Batch, context: int
) -> list[Op]:
    rope = RopeStore(qkv, rotation, cache, batch)
    return [
        Linear("qkv", x, layer.qkv, qkv.flatten(1), batch.rows, layer.attention_norm),
        NormedRopeStore(rope, layer.head_norm) if layer.head_norm else rope,
        Attention(qkv[:, : -2 * cache.kv_heads], cache, out, batch, context),
    ]


def feed_forward(layer: Layer, x: Tensor, attended: Tensor, gated: Tensor, live: Field) -> list[Op]:
    return [
        Linear("output", attended, layer.output, x, live, epilogue="add"),
        Linear("gate_up", x, layer.gate_up, gated, live, layer.mlp_norm, epilogue="swiglu"),
        Linear("down", gated, layer.down, x, live, epilogue="add"),
    ]
