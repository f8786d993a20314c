"""BERT, RoBERTa and DistilBERT: learned positions, attention both ways, GELU, and a layer norm after each residual."""

from typing import NamedTuple

from torch import Tensor

from llamita.kernels.batch import Field
from llamita.kernels.ops import AddRows, LayerNorm, Op, StepShape
from llamita.model.config import Config
from llamita.model.families.base import MatrixSpec, TableSpec, Vectors, dense_vectors, norm_vectors
from llamita.model.families.family import Family
from llamita.model.families.llama import Llama
from llamita.model.families.network import Cache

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


class Bert(Llama):
    def embed(self, shape: StepShape) -> list[Op]:
        ops, x = super().embed(shape), self.residual[: shape.rows]
        config, batch, vectors = self.config, self.batch, self.model.vectors
        if config.token_types:
            ops.append(AddRows(vectors["token_types"], batch.token_types, x, batch.rows))
        if config.positions:
            positions = vectors["positions"][config.first_position :]
            ops.append(AddRows(positions, batch.positions, x, batch.rows))
        return [*ops, self.layer_norm("embedding_norm", x, batch.rows)]

    def mixer(self, index: int, cache: Cache, shape: StepShape) -> tuple[list[Op], Tensor]:
        return self.attention(index, self.residual[: shape.rows], cache, shape)

    def output_and_mlp(self, index: int, x: Tensor, mixer_out: Tensor, live: Field) -> list[Op]:
        expanded = self.gated[: len(x)]
        return [
            self.linear(index, "output", mixer_out, x, live, epilogue="add"),
            self.layer_norm(f"{index}.attention_norm", x, live),
            self.linear(index, "up", x, expanded, live, epilogue="gelu"),
            self.linear(index, "down", expanded, x, live, epilogue="add"),
            self.layer_norm(f"{index}.mlp_norm", x, live),
        ]

    def layer_norm(self, name: str, x: Tensor, live: Field, out: Tensor | None = None) -> LayerNorm:
        return LayerNorm(x, self.model.norm(name), self.model.vectors[f"{name}_bias"], live, out)


def _matrices(config: Config) -> dict[str, MatrixSpec]:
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


def _vectors(config: Config) -> Vectors:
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


FAMILY = Family(Bert, _matrices, _vectors)
