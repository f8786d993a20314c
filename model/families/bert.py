"""BERT, RoBERTa and DistilBERT: learned positions, attention both ways, GELU, and a layer norm after each residual."""

from typing import NamedTuple

from torch import Tensor

from llamita.kernels.batch import Batch, Field
from llamita.kernels.dispatch.buckets import StepShape
from llamita.kernels.layouts.paged import LayerCache
from llamita.kernels.ops import AddRows, Attention, Embed, Gather, LayerNorm, Linear, Op, RopeStore
from llamita.model.config import Config
from llamita.model.families.base import (
    Buffers,
    Cache,
    CacheShape,
    MatrixSpec,
    TableSpec,
    Vectors,
    dense_vectors,
    norm_vectors,
)
from llamita.model.packed import PackedModel

BERT, DISTILBERT = "BertModel", "DistilBertModel"


class LayerNames(NamedTuple):
    """Of a layer's modules in a checkpoint."""

    layers: str
    qkv: tuple[str, str, str]
    output: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str


NAMES = {
    BERT: LayerNames(
        "encoder.layer",
        ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention.output.dense",
        "attention.output.LayerNorm",
        "intermediate.dense",
        "output.dense",
        "output.LayerNorm",
    ),
    DISTILBERT: LayerNames(
        "transformer.layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention.out_lin",
        "sa_layer_norm",
        "ffn.lin1",
        "ffn.lin2",
        "output_layer_norm",
    ),
}


class BertBuffers(Buffers):
    def allocate(self, config: Config) -> None:
        self.qkv = self.per_row(3 * config.heads, config.head_dim)
        self.attended = self.per_row(config.hidden)
        self.expanded = self.per_row(config.intermediate)
        self.last_attended = self.per_logit_row(config.hidden)


def cache_shape(config: Config) -> CacheShape:
    return CacheShape(config.layers, config.heads, config.head_dim)


def embed(model: PackedModel, buffers: BertBuffers, batch: Batch, shape: StepShape) -> list[Op]:
    x = buffers.residual[: shape.rows]
    positions = model.vectors["positions"][model.config.first_position :]
    ops: list[Op] = [Embed(model.embedding, x, batch)]
    if model.config.token_types:
        ops.append(AddRows(model.vectors["token_types"], batch.token_types, x, batch.rows))
    ops.append(AddRows(positions, batch.positions, x, batch.rows))
    return [*ops, layer_norm(model, "embedding_norm", x, batch.rows)]


def layer(
    model: PackedModel,
    index: int,
    buffers: BertBuffers,
    cache: Cache,
    batch: Batch,
    shape: StepShape,
) -> list[Op]:
    ops = attention(model, index, buffers, buffers.residual[: shape.rows], cache, batch, shape)
    gathers, x, attended, live = needed_rows(model.config, index, buffers, batch, shape)
    expanded = buffers.expanded[: len(x)]
    weights = {role: model.weights[f"{index}.{role}"] for role in ("output", "up", "down")}
    return [
        *ops,
        *gathers,
        Linear("output", attended, weights["output"], x, live, epilogue="add"),
        layer_norm(model, f"{index}.attention_norm", x, live),
        Linear("up", x, weights["up"], expanded, live, epilogue="gelu"),
        Linear("down", expanded, weights["down"], x, live, epilogue="add"),
        layer_norm(model, f"{index}.mlp_norm", x, live),
    ]


def needed_rows(
    config: Config, index: int, buffers: BertBuffers, batch: Batch, shape: StepShape
) -> tuple[list[Op], Tensor, Tensor, Field]:
    """The ops that gather them, their residual, their attention's result, and their count.

    If the step gathers, only the rows that are pooled go on from the last attention.
    """
    x, attended = buffers.residual[: shape.rows], buffers.attended[: shape.rows]
    if not shape.gathers or index < config.layers - 1:
        return [], x, attended, batch.rows
    count = min(shape.logit_rows, shape.rows)
    last_x, last_attended = buffers.last_residual[:count], buffers.last_attended[:count]
    gathers: list[Op] = [Gather(x, last_x, batch), Gather(attended, last_attended, batch)]
    return gathers, last_x, last_attended, batch.logit_rows


def attention(
    model: PackedModel,
    index: int,
    buffers: BertBuffers,
    x: Tensor,
    cache: Cache,
    batch: Batch,
    shape: StepShape,
) -> list[Op]:
    """From x to `buffers.attended`."""
    assert isinstance(cache, LayerCache)
    qkv, attended = buffers.qkv[: shape.rows], buffers.attended[: shape.rows]
    queries, window = qkv[:, : model.config.heads], model.config.window_of(index)
    return [
        Linear("qkv", x, model.weights[f"{index}.qkv"], qkv.flatten(1), batch.rows),
        RopeStore(qkv, buffers.rotations[index], cache, batch),
        Attention(queries, cache, attended, batch, shape.context, causal=False, window=window),
    ]


def layer_norm(
    model: PackedModel, name: str, x: Tensor, live: Field, out: Tensor | None = None
) -> LayerNorm:
    return LayerNorm(x, model.norm(name), model.vectors[f"{name}_bias"], live, out)


def matrices(config: Config) -> dict[str, MatrixSpec]:
    hidden, width, names = config.hidden, config.intermediate, NAMES[config.architecture]
    specs = {"embedding": MatrixSpec({"embeddings.word_embeddings": config.vocab}, hidden)}
    for index in range(config.layers):
        name = f"{names.layers}.{index}"
        qkv = {f"{name}.{part}": hidden for part in names.qkv}
        specs |= {
            f"{index}.qkv": MatrixSpec(qkv, hidden, bias=True),
            f"{index}.output": MatrixSpec({f"{name}.{names.output}": hidden}, hidden, bias=True),
            f"{index}.up": MatrixSpec({f"{name}.{names.up}": width}, hidden, bias=True),
            f"{index}.down": MatrixSpec({f"{name}.{names.down}": hidden}, width, bias=True),
        }
    return specs


def vectors(config: Config) -> Vectors:
    hidden, names, specs = config.hidden, NAMES[config.architecture], dense_vectors(config)
    specs["positions"] = TableSpec("embeddings.position_embeddings", config.positions, hidden)
    if types := config.token_types:
        specs["token_types"] = TableSpec("embeddings.token_type_embeddings", types, hidden)
    norms = {"embedding_norm": "embeddings.LayerNorm"}
    for index in range(config.layers):
        norms[f"{index}.attention_norm"] = f"{names.layers}.{index}.{names.attention_norm}"
        norms[f"{index}.mlp_norm"] = f"{names.layers}.{index}.{names.mlp_norm}"
    for name, module in norms.items():
        specs |= norm_vectors(name, module, hidden, bias=True)
    return specs


make_buffers = BertBuffers
