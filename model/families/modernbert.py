"""ModernBERT: RoPE, attention both ways, mostly in a window, a GELU gate, and a layer norm before each half."""

import torch

from llamita.kernels.batch import Batch
from llamita.kernels.dispatch.buckets import StepShape
from llamita.kernels.ops import Embed, Linear, Op
from llamita.model.config import Config
from llamita.model.families import bert
from llamita.model.families.base import (
    Cache,
    MatrixSpec,
    Vectors,
    dense_vectors,
    norm_vectors,
)
from llamita.model.families.bert import layer_norm
from llamita.model.packed import PackedModel

ARCHITECTURE = "ModernBertModel"


class ModernBertBuffers(bert.BertBuffers):
    def allocate(self, config: Config) -> None:
        super().allocate(config)
        self.normed = self.per_row(config.hidden, dtype=torch.float32)


def embed(
    model: PackedModel, buffers: ModernBertBuffers, batch: Batch, shape: StepShape
) -> list[Op]:
    x = buffers.residual[: shape.rows]
    return [Embed(model.embedding, x, batch), layer_norm(model, "embedding_norm", x, batch.rows)]


def layer(
    model: PackedModel,
    index: int,
    buffers: ModernBertBuffers,
    cache: Cache,
    batch: Batch,
    shape: StepShape,
) -> list[Op]:
    """The gate's GELU is the approximation by tanh, which is within 0.0005 of the model's own."""
    x, normed = buffers.residual[: shape.rows], buffers.normed[: shape.rows]
    output, gate_up, down = (
        model.weights[f"{index}.{role}"] for role in ("output", "gate_up", "down")
    )
    ops: list[Op] = []
    if index:  # the first layer reads the embedding's norm
        ops.append(layer_norm(model, f"{index}.attention_norm", x, batch.rows, normed))
    ops += bert.attention(model, index, buffers, normed if index else x, cache, batch, shape)
    gathers, x, attended, live = bert.needed_rows(model.config, index, buffers, batch, shape)
    normed, gated = normed[: len(x)], buffers.expanded[: len(x)]
    ops += [
        *gathers,
        Linear("output", attended, output, x, live, epilogue="add"),
        layer_norm(model, f"{index}.mlp_norm", x, live, normed),
        Linear("gate_up", normed, gate_up, gated, live, epilogue="geglu"),
        Linear("down", gated, down, x, live, epilogue="add"),
    ]
    if index == model.config.layers - 1:
        ops.append(layer_norm(model, "last_norm", x, live))
    return ops


def matrices(config: Config) -> dict[str, MatrixSpec]:
    hidden, width = config.hidden, config.intermediate
    attention_bias, mlp_bias = config.attention_bias, config.mlp_bias
    specs = {"embedding": MatrixSpec({"model.embeddings.tok_embeddings": config.vocab}, hidden)}
    for index in range(config.layers):
        name = f"model.layers.{index}"
        specs |= {
            f"{index}.qkv": MatrixSpec({f"{name}.attn.Wqkv": 3 * hidden}, hidden, attention_bias),
            f"{index}.output": MatrixSpec({f"{name}.attn.Wo": hidden}, hidden, attention_bias),
            f"{index}.gate_up": MatrixSpec(
                {f"{name}.mlp.Wi": 2 * width}, hidden, mlp_bias, gated=True
            ),
            f"{index}.down": MatrixSpec({f"{name}.mlp.Wo": hidden}, width, mlp_bias),
        }
    return specs


def vectors(config: Config) -> Vectors:
    norms = {"embedding_norm": "model.embeddings.norm", "last_norm": "model.final_norm"}
    for index in range(config.layers):
        norms[f"{index}.mlp_norm"] = f"model.layers.{index}.mlp_norm"
        if index:
            norms[f"{index}.attention_norm"] = f"model.layers.{index}.attn_norm"
    specs = dense_vectors(config)
    for name, module in norms.items():
        specs |= norm_vectors(name, module, config.hidden, config.norm_bias)
    return specs


cache_shape = bert.cache_shape
make_buffers = ModernBertBuffers
