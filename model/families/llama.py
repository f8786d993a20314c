"""The model: Llama's forward pass as a list of ops over preallocated buffers."""

import math

import torch
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.memory.batch import Batch, Field
from llamita.kernels.memory.paged import LayerCache
from llamita.kernels.ops import Attention, Embed, Gather, Linear, Op, RopeStore
from llamita.model.capacity import StepShape
from llamita.model.config import Config
from llamita.model.families.base import CacheShape
from llamita.model.families.llama_tensors import matrices as matrices
from llamita.model.families.llama_tensors import vectors as vectors
from llamita.model.packed import PackedModel
from llamita.model.rope import rotation_tables


class Activations:
    """Every layer of every step works in these. A smaller step uses their first rows."""

    def __init__(self, config: Config, device: Device, dtype: torch.dtype, most: StepShape) -> None:
        def buffer(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return device.reserve(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

        rows, logit_rows, context = most
        self.residual = buffer(rows, config.hidden, dtype=torch.float32)
        self.rotations = rotation_tables(config, context, self.residual.device.type)
        self.qkv = buffer(rows, config.heads + 2 * config.kv_heads, config.head_dim)
        self.attended = buffer(rows, config.heads * config.head_dim)
        self.gated = buffer(rows, config.intermediate)
        self.last_residual = buffer(logit_rows, config.hidden, dtype=torch.float32)
        self.last_attended = buffer(logit_rows, config.heads * config.head_dim)
        self.logits = buffer(logit_rows, config.vocab, dtype=torch.float32)

        by_row = self.residual, self.qkv, self.attended, self.gated
        by_logit_row = self.last_residual, self.last_attended, self.logits
        self.row_bytes = sum(each[0].nbytes for each in by_row)
        self.logit_row_bytes = sum(each[0].nbytes for each in by_logit_row)


def cache_shape(config: Config) -> CacheShape:
    return CacheShape(config.layers, config.kv_heads, config.head_dim)


def forward(
    model: PackedModel,
    buffers: Activations,
    caches: list[LayerCache],
    batch: Batch,
    shape: StepShape,
) -> list[Op]:
    """From the batch's tokens to the last hidden state of each row that needs logits."""
    x, attended = buffers.residual[: shape.rows], buffers.attended[: shape.rows]
    ops = embed(model, buffers, batch, shape)
    last = len(caches) - 1
    for index in range(last):
        ops += layer(model, index, buffers, caches[index], batch, shape)
    ops += _attention(model, last, buffers, caches[last], batch, shape)

    # All the KV is stored by now, so only the rows that need logits go on.
    last_x = buffers.last_residual[: shape.logit_rows]
    last_attended = buffers.last_attended[: shape.logit_rows]
    ops += [Gather(x, last_x, batch), Gather(attended, last_attended, batch)]
    return ops + _feed_forward(model, last, last_x, last_attended, buffers.gated, batch.logit_rows)


def embed(model: PackedModel, buffers: Activations, batch: Batch, shape: StepShape) -> list[Op]:
    return [Embed(model.embedding, buffers.residual[: shape.rows], batch)]


def head(model: PackedModel, buffers: Activations, batch: Batch, rows: int) -> Linear:
    x, logits = buffers.last_residual[:rows], buffers.logits[:rows]
    norm = model.norm("final_norm")
    return Linear("head", x, model.weights["head"], logits, batch.logit_rows, norm)


def layer(
    model: PackedModel,
    index: int,
    buffers: Activations,
    cache: LayerCache,
    batch: Batch,
    shape: StepShape,
) -> list[Op]:
    x, attended = buffers.residual[: shape.rows], buffers.attended[: shape.rows]
    ops = _attention(model, index, buffers, cache, batch, shape)
    return ops + _feed_forward(model, index, x, attended, buffers.gated, batch.rows)


def _attention(
    model: PackedModel,
    index: int,
    buffers: Activations,
    cache: LayerCache,
    batch: Batch,
    shape: StepShape,
) -> list[Op]:
    x, qkv = buffers.residual[: shape.rows], buffers.qkv[: shape.rows]
    queries = qkv[:, : model.config.heads]
    weight, norm = model.weights[f"{index}.qkv"], model.norm(f"{index}.attention_norm")
    head_norm = model.norm(f"{index}.head_norm") if model.config.head_norms else None
    return [
        Linear("qkv", x, weight, qkv.flatten(1), batch.rows, norm),
        RopeStore(qkv, buffers.rotations[index], cache, batch, head_norm),
        Attention(queries, cache, buffers.attended[: shape.rows], batch, shape.context),
    ]


def _feed_forward(
    model: PackedModel, index: int, x: Tensor, attended: Tensor, gated: Tensor, live: Field
) -> list[Op]:
    gated, norm = gated[: len(x)], model.norm(f"{index}.mlp_norm")
    output, gate_up, down = (
        model.weights[f"{index}.{name}"] for name in ("output", "gate_up", "down")
    )
    return [
        Linear("output", attended, output, x, live, epilogue="add"),
        Linear("gate_up", x, gate_up, gated, live, norm, epilogue="swiglu"),
        Linear("down", gated, down, x, live, epilogue="add"),
    ]
