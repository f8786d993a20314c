"""The model: Llama's forward pass as a list of ops over preallocated buffers."""

import torch
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.memory.batch import Batch
from llamita.kernels.ops import Attention, Embed, Gather, Linear, Op, RopeStore
from llamita.model.config import Config
from llamita.model.kv import KVPool
from llamita.model.parameters import Parameters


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
    model: Parameters,
    buffers: Activations,
    rotation: Tensor,
    kv: KVPool,
    batch: Batch,
    rows: int,
    logit_rows: int,
    context: int,
) -> list[Op]:
    """The ops of a step with up to this many token rows, rows that need logits, and tokens of context."""
    x, qkv, attended, gated = (each[:rows] for each in (buffers.residual, buffers.qkv, buffers.attended, buffers.gated))
    query, flat_qkv = qkv[:, : -2 * kv.layers[0].kv_heads], qkv.flatten(1)
    live = batch.rows

    ops: list[Op] = [Embed(model.embedding, x, batch)]
    for layer, cache in zip(model.layers, kv.layers, strict=True):
        ops += [
            Linear("qkv", x, layer.qkv, flat_qkv, live, layer.attention_norm),
            RopeStore(qkv, rotation, cache, batch),
            Attention(query, cache, attended, batch, context),
        ]
        if layer is model.layers[-1]:  # all KV is stored by now, so only the rows that need logits go on
            last_x, last_attended = buffers.last_residual[:logit_rows], buffers.last_attended[:logit_rows]
            ops += [Gather(x, last_x, batch), Gather(attended, last_attended, batch)]
            x, attended, gated, live = last_x, last_attended, gated[:logit_rows], batch.logit_rows
        ops += [
            Linear("output", attended, layer.output, x, live, epilogue="add"),
            Linear("gate_up", x, layer.gate_up, gated, live, layer.mlp_norm, epilogue="swiglu"),
            Linear("down", gated, layer.down, x, live, epilogue="add"),
        ]
    return [*ops, Linear("head", x, model.head, buffers.logits[:logit_rows], live, model.final_norm)]
