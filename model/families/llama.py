"""The model: Llama's forward pass as a list of ops over preallocated buffers."""

import torch
from torch import Tensor

from llamita.kernels.batch import Field
from llamita.kernels.layouts.paged import LayerCache
from llamita.kernels.ops import Attention, Embed, Gather, Linear, Op, RopeStore, StepShape
from llamita.model.config import Config
from llamita.model.families.network import Cache, Network, first_rows


class Llama(Network):
    """A layer is a token mixer, here attention, and then the rest. Another family overrides either half."""

    def allocate(self, config: Config) -> None:
        width = max(self.model.weights[f"{index}.output"].inputs for index in range(config.layers))
        self.qkv = self.per_row(config.heads + 2 * config.kv_heads, config.head_dim)
        self.mixer_out = self.per_row(width)
        self.gated = self.per_row(config.intermediate)
        self.last_mixer_out = self.per_logit_row(width)
        if not config.pooling:
            self.logits = self.per_logit_row(config.vocab, torch.float32)

    def embed(self, shape: StepShape) -> list[Op]:
        return [Embed(self.model.embedding, self.residual[: shape.rows], self.batch)]

    def mixer(self, index: int, cache: Cache, shape: StepShape) -> tuple[list[Op], Tensor]:
        """The ops, and where they leave their result."""
        return self.attention(index, self.residual[: shape.rows], cache, shape, "attention_norm")

    def attention(
        self, index: int, x: Tensor, cache: Cache, shape: StepShape, norm: str | None = None
    ) -> tuple[list[Op], Tensor]:
        assert isinstance(cache, LayerCache)
        config, batch, qkv = self.config, self.batch, self.qkv[: shape.rows]
        queries, window = qkv[:, : config.heads], config.window_of(index)
        mixer_out = first_rows(self.mixer_out, shape.rows, config.heads * config.head_dim)
        head_norm = self.model.norm(f"{index}.head_norm") if config.head_norms else None
        return [
            self.linear(index, "qkv", x, qkv.flatten(1), batch.rows, norm),
            RopeStore(qkv, self.rotations[index], cache, batch, head_norm),
            Attention(
                queries, cache, mixer_out, batch, shape.context, config.causal, window, shape.mix
            ),
        ], mixer_out

    def output_and_mlp(self, index: int, x: Tensor, mixer_out: Tensor, live: Field) -> list[Op]:
        gated = self.gated[: len(x)]
        return [
            self.linear(index, "output", mixer_out, x, live, epilogue="add"),
            self.linear(index, "gate_up", x, gated, live, "mlp_norm", epilogue="swiglu"),
            self.linear(index, "down", gated, x, live, epilogue="add"),
        ]

    def layer(self, index: int, cache: Cache, shape: StepShape) -> list[Op]:
        ops, mixer_out = self.mixer(index, cache, shape)
        x = self.residual[: shape.rows]
        if not shape.needs_gather or index < self.config.layers - 1:
            return ops + self.output_and_mlp(index, x, mixer_out, self.batch.rows)

        # The caches are filled by now, so only the rows that need logits, or are pooled, go on.
        last_x = self.last_residual[: shape.logit_rows]
        last_mixer_out = first_rows(self.last_mixer_out, shape.logit_rows, mixer_out.shape[1])
        ops += [Gather(x, last_x, self.batch), Gather(mixer_out, last_mixer_out, self.batch)]
        return ops + self.output_and_mlp(index, last_x, last_mixer_out, self.batch.logit_rows)

    def forward(self, caches: list[Cache], shape: StepShape) -> list[Op]:
        """From the batch's tokens to their last hidden states."""
        ops = self.embed(shape)
        for index, cache in enumerate(caches):
            ops += self.layer(index, cache, shape)
        return ops

    def head(self, shape: StepShape) -> Linear:
        logits, norm = self.logits[: shape.logit_rows], self.model.norm("final_norm")
        x, live = self.residual, self.batch.rows
        if shape.needs_gather:
            x, live = self.last_residual, self.batch.logit_rows
        return Linear("head", x[: len(logits)], self.model.weights["head"], logits, live, norm)
