"""The model: Llama's forward pass as a list of ops over preallocated buffers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from llamita.kernels.batch import Field
from llamita.kernels.dispatch.buckets import StepShape
from llamita.kernels.layouts.paged import LayerCache
from llamita.kernels.ops import Attention, Embed, Gather, Linear, Op, RopeStore
from llamita.model.config import Config
from llamita.model.families import llama_tensors
from llamita.model.families.base import Cache, MatrixSpec, Network, Vectors, first_rows


class Llama(Network):
    """A layer mixes its tokens, and then takes each alone. Another family overrides either half."""

    def allocate(self, config: Config) -> None:
        width = max(self.model.weights[f"{index}.output"].inputs for index in range(config.layers))
        self.qkv = self.per_row(config.heads + 2 * config.kv_heads, config.head_dim)
        self.mixed = self.per_row(width)
        self.gated = self.per_row(config.intermediate)
        self.last_mixed = self.per_logit_row(width)
        if not config.pooling:
            self.logits = self.per_logit_row(config.vocab, torch.float32)

    def embed(self, shape: StepShape) -> list[Op]:
        return [Embed(self.model.embedding, self.residual[: shape.rows], self.batch)]

    def mix(self, index: int, cache: Cache, shape: StepShape) -> tuple[list[Op], Tensor]:
        """The ops, and where they leave their result."""
        return self.attention(index, self.residual[: shape.rows], cache, shape, "attention_norm")

    def attention(
        self, index: int, x: Tensor, cache: Cache, shape: StepShape, norm: str | None = None
    ) -> tuple[list[Op], Tensor]:
        assert isinstance(cache, LayerCache)
        config, batch, qkv = self.config, self.batch, self.qkv[: shape.rows]
        queries, window = qkv[:, : config.heads], config.window_of(index)
        mixed = first_rows(self.mixed, shape.rows, config.heads * config.head_dim)
        head_norm = self.model.norm(f"{index}.head_norm") if config.head_norms else None
        return [
            self.linear(index, "qkv", x, qkv.flatten(1), batch.rows, norm),
            RopeStore(qkv, self.rotations[index], cache, batch, head_norm),
            Attention(
                queries, cache, mixed, batch, shape.context, config.causal, window, shape.mix
            ),
        ], mixed

    def feed_forward(self, index: int, x: Tensor, mixed: Tensor, live: Field) -> list[Op]:
        gated = self.gated[: len(x)]
        return [
            self.linear(index, "output", mixed, x, live, epilogue="add"),
            self.linear(index, "gate_up", x, gated, live, "mlp_norm", epilogue="swiglu"),
            self.linear(index, "down", gated, x, live, epilogue="add"),
        ]

    def layer(self, index: int, cache: Cache, shape: StepShape) -> list[Op]:
        ops, mixed = self.mix(index, cache, shape)
        x = self.residual[: shape.rows]
        if not shape.gathers or index < self.config.layers - 1:
            return ops + self.feed_forward(index, x, mixed, self.batch.rows)

        # The caches are filled by now, so only the rows that need logits, or are pooled, go on.
        last_x = self.last_residual[: shape.logit_rows]
        last_mixed = first_rows(self.last_mixed, shape.logit_rows, mixed.shape[1])
        ops += [Gather(x, last_x, self.batch), Gather(mixed, last_mixed, self.batch)]
        return ops + self.feed_forward(index, last_x, last_mixed, self.batch.logit_rows)

    def forward(self, caches: list[Cache], shape: StepShape) -> list[Op]:
        """From the batch's tokens to their last hidden states."""
        ops = self.embed(shape)
        for index, cache in enumerate(caches):
            ops += self.layer(index, cache, shape)
        return ops

    def head(self, shape: StepShape) -> Linear:
        logits, norm = self.logits[: shape.logit_rows], self.model.norm("final_norm")
        x, live = self.residual, self.batch.rows
        if shape.gathers:
            x, live = self.last_residual, self.batch.logit_rows
        return Linear("head", x[: len(logits)], self.model.weights["head"], logits, live, norm)


class Family(NamedTuple):
    network: type[Llama] = Llama
    matrices: Callable[[Config], dict[str, MatrixSpec]] = llama_tensors.matrices
    vectors: Callable[[Config], Vectors] = llama_tensors.vectors
    # Of one sequence, in each layer that has no attention.
    state_floats: Callable[[Config], int] = lambda config: 0
