"""The model: Llama's forward pass as a list of ops over preallocated buffers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from llamita.kernels.batch import Batch, Field
from llamita.kernels.dispatch.buckets import StepShape
from llamita.kernels.layouts.paged import LayerCache
from llamita.kernels.ops import Attention, Embed, Gather, Linear, Op, RopeStore
from llamita.model.config import Config
from llamita.model.families.base import Buffers, Cache, CacheShape, first_rows
from llamita.model.families.llama_tensors import matrices as matrices
from llamita.model.families.llama_tensors import vectors as vectors
from llamita.model.packed import PackedModel


class LlamaBuffers(Buffers):
    def allocate(self, config: Config) -> None:
        self.qkv = self.per_row(config.heads + 2 * config.kv_heads, config.head_dim)
        self.mixed = self.per_row(self.mixed_width(config))
        self.gated = self.per_row(config.intermediate)
        self.last_mixed = self.per_logit_row(self.mixed_width(config))
        self.logits = self.per_logit_row(config.vocab, torch.float32)

    def mixed_width(self, config: Config) -> int:
        return config.heads * config.head_dim


def cache_shape(config: Config) -> CacheShape:
    return CacheShape(config.layers, config.kv_heads, config.head_dim)


def embed(model: PackedModel, buffers: LlamaBuffers, batch: Batch, shape: StepShape) -> list[Op]:
    return [Embed(model.embedding, buffers.residual[: shape.rows], batch)]


def attention(
    model: PackedModel,
    index: int,
    buffers: LlamaBuffers,
    cache: Cache,
    batch: Batch,
    shape: StepShape,
) -> tuple[list[Op], Tensor]:
    """The ops, and where they leave their result."""
    assert isinstance(cache, LayerCache)
    config, x, qkv = model.config, buffers.residual[: shape.rows], buffers.qkv[: shape.rows]
    queries = qkv[:, : config.heads]
    mixed = first_rows(buffers.mixed, shape.rows, config.heads * config.head_dim)
    weight, norm = model.weights[f"{index}.qkv"], model.norm(f"{index}.attention_norm")
    head_norm = model.norm(f"{index}.head_norm") if config.head_norms else None
    window = config.window_of(index)
    return [
        Linear("qkv", x, weight, qkv.flatten(1), batch.rows, norm),
        RopeStore(qkv, buffers.rotations[index], cache, batch, head_norm),
        Attention(queries, cache, mixed, batch, shape.context, config.causal, window, shape.mix),
    ], mixed


def feed_forward(
    model: PackedModel, index: int, buffers: LlamaBuffers, x: Tensor, mixed: Tensor, live: Field
) -> list[Op]:
    gated, norm = buffers.gated[: len(x)], model.norm(f"{index}.mlp_norm")
    output, gate_up, down = (
        model.weights[f"{index}.{name}"] for name in ("output", "gate_up", "down")
    )
    return [
        Linear("output", mixed, output, x, live, epilogue="add"),
        Linear("gate_up", x, gate_up, gated, live, norm, epilogue="swiglu"),
        Linear("down", gated, down, x, live, epilogue="add"),
    ]


def head(model: PackedModel, buffers: LlamaBuffers, batch: Batch, shape: StepShape) -> Linear:
    logits, norm = buffers.logits[: shape.logit_rows], model.norm("final_norm")
    x, live = buffers.residual, batch.rows
    if shape.gathers:
        x, live = buffers.last_residual, batch.logit_rows
    return Linear("head", x[: len(logits)], model.weights["head"], logits, live, norm)


class Layers(NamedTuple):
    """A layer mixes its tokens, and then takes each alone. Another family may replace either half."""

    mix: Callable[..., tuple[list[Op], Tensor]] = attention
    feed_forward: Callable[..., list[Op]] = feed_forward

    def layer(
        self,
        model: PackedModel,
        index: int,
        buffers: LlamaBuffers,
        cache: Cache,
        batch: Batch,
        shape: StepShape,
    ) -> list[Op]:
        ops, mixed = self.mix(model, index, buffers, cache, batch, shape)
        x = buffers.residual[: shape.rows]
        return ops + self.feed_forward(model, index, buffers, x, mixed, batch.rows)

    def forward(
        self,
        model: PackedModel,
        buffers: LlamaBuffers,
        caches: list[Cache],
        batch: Batch,
        shape: StepShape,
    ) -> list[Op]:
        """From the batch's tokens to the last hidden state of each row that needs logits."""
        ops, last = embed(model, buffers, batch, shape), len(caches) - 1
        for index in range(last):
            ops += self.layer(model, index, buffers, caches[index], batch, shape)
        if not shape.gathers:
            return ops + self.layer(model, last, buffers, caches[last], batch, shape)
        mixing, mixed = self.mix(model, last, buffers, caches[last], batch, shape)

        # The caches are filled by now, so only the rows that need logits go on.
        x, last_x = buffers.residual[: shape.rows], buffers.last_residual[: shape.logit_rows]
        last_mixed = first_rows(buffers.last_mixed, shape.logit_rows, mixed.shape[1])
        ops += [*mixing, Gather(x, last_x, batch), Gather(mixed, last_mixed, batch)]
        return ops + self.feed_forward(model, last, buffers, last_x, last_mixed, batch.logit_rows)


layer, forward = Layers().layer, Layers().forward
make_buffers = LlamaBuffers
