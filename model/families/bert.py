"""BERT and RoBERTa: learned positions, attention both ways, a plain GELU, and a layer norm after each residual."""

import torch
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.dispatch.buckets import StepShape
from llamita.kernels.memory.batch import Batch
from llamita.kernels.memory.paged import LayerCache
from llamita.kernels.ops import AddRows, Attention, Embed, LayerNorm, Linear, Op, RopeStore
from llamita.model.config import Config
from llamita.model.families.base import (
    Cache,
    CacheShape,
    MatrixSpec,
    TableSpec,
    Vectors,
    VectorSpec,
    buffer,
    dense_vectors,
)
from llamita.model.packed import PackedModel
from llamita.model.rope import rotation_table

ARCHITECTURE = "BertModel"


class Activations:
    def __init__(self, config: Config, device: Device, dtype: torch.dtype, most: StepShape) -> None:
        self.residual = buffer(device, torch.float32, most.rows, config.hidden)
        self.no_rotation = rotation_table(config, most.context, False).to(self.residual.device)
        self.qkv = buffer(device, dtype, most.rows, 3 * config.heads, config.head_dim)
        self.attended = buffer(device, dtype, most.rows, config.hidden)
        self.expanded = buffer(device, dtype, most.rows, config.intermediate)
        by_row = self.residual, self.qkv, self.attended, self.expanded
        self.row_bytes = sum(each[0].nbytes for each in by_row)


def cache_shape(config: Config) -> CacheShape:
    return CacheShape(config.layers, config.heads, config.head_dim)


def embed(model: PackedModel, buffers: Activations, batch: Batch, shape: StepShape) -> list[Op]:
    x = buffers.residual[: shape.rows]
    positions = model.vectors["positions"][model.config.first_position :]
    return [
        Embed(model.embedding, x, batch),
        AddRows(model.vectors["token_types"], batch.token_types, x, batch.rows),
        AddRows(positions, batch.positions, x, batch.rows),
        _layer_norm(model, "embedding_norm", x, batch),
    ]


def layer(
    model: PackedModel,
    index: int,
    buffers: Activations,
    cache: Cache,
    batch: Batch,
    shape: StepShape,
) -> list[Op]:
    assert isinstance(cache, LayerCache)
    x, qkv = buffers.residual[: shape.rows], buffers.qkv[: shape.rows]
    attended, expanded = buffers.attended[: shape.rows], buffers.expanded[: shape.rows]
    queries = qkv[:, : model.config.heads]
    weights = {role: model.weights[f"{index}.{role}"] for role in ("qkv", "output", "up", "down")}
    return [
        Linear("qkv", x, weights["qkv"], qkv.flatten(1), batch.rows),
        RopeStore(qkv, buffers.no_rotation, cache, batch),
        Attention(queries, cache, attended, batch, shape.context, causal=False),
        Linear("output", attended, weights["output"], x, batch.rows, epilogue="add"),
        _layer_norm(model, f"{index}.attention_norm", x, batch),
        Linear("up", x, weights["up"], expanded, batch.rows, epilogue="gelu"),
        Linear("down", expanded, weights["down"], x, batch.rows, epilogue="add"),
        _layer_norm(model, f"{index}.mlp_norm", x, batch),
    ]


def _layer_norm(model: PackedModel, name: str, x: Tensor, batch: Batch) -> LayerNorm:
    return LayerNorm(x, model.norm(name), model.vectors[f"{name}_bias"], batch.rows)


def matrices(config: Config) -> dict[str, MatrixSpec]:
    hidden, width = config.hidden, config.intermediate
    specs = {"embedding": MatrixSpec({"embeddings.word_embeddings": config.vocab}, hidden)}
    for index in range(config.layers):
        name = f"encoder.layer.{index}"
        qkv = {f"{name}.attention.self.{part}": hidden for part in ("query", "key", "value")}
        specs |= {
            f"{index}.qkv": MatrixSpec(qkv, hidden, bias=True),
            f"{index}.output": MatrixSpec({f"{name}.attention.output.dense": hidden}, hidden, True),
            f"{index}.up": MatrixSpec({f"{name}.intermediate.dense": width}, hidden, True),
            f"{index}.down": MatrixSpec({f"{name}.output.dense": hidden}, width, True),
        }
    return specs


def vectors(config: Config) -> Vectors:
    hidden = config.hidden
    specs = dense_vectors(config) | {
        "positions": TableSpec("embeddings.position_embeddings", config.positions, hidden),
        "token_types": TableSpec("embeddings.token_type_embeddings", config.token_types, hidden),
    }
    norms = {"embedding_norm": "embeddings"}
    for index in range(config.layers):
        norms[f"{index}.attention_norm"] = f"encoder.layer.{index}.attention.output"
        norms[f"{index}.mlp_norm"] = f"encoder.layer.{index}.output"
    for name, module in norms.items():
        specs[name] = VectorSpec({f"{module}.LayerNorm.weight": hidden})
        specs[f"{name}_bias"] = VectorSpec({f"{module}.LayerNorm.bias": hidden})
    return specs
