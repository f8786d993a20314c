"""ModernBERT: RoPE, attention both ways, mostly in a window, a GELU gate, and a layer norm before each half."""

import torch
from torch import Tensor

from llamita.kernels.batch import Field
from llamita.kernels.ops import Op, StepShape
from llamita.model.config import Config
from llamita.model.families.base import MatrixSpec, Vectors, dense_vectors, norm_vectors
from llamita.model.families.bert import Bert
from llamita.model.families.family import Family
from llamita.model.families.network import Cache

ARCHITECTURE = "ModernBertModel"


class ModernBert(Bert):
    def allocate(self, config: Config) -> None:
        super().allocate(config)
        self.normed = self.per_row(config.hidden, dtype=torch.float32)

    def mixer(self, index: int, cache: Cache, shape: StepShape) -> tuple[list[Op], Tensor]:
        if not index:  # the first layer reads the embedding's norm
            return super().mixer(index, cache, shape)
        x, normed = self.residual[: shape.rows], self.normed[: shape.rows]
        ops, mixer_out = self.attention(index, normed, cache, shape)
        return [
            self.layer_norm(f"{index}.attention_norm", x, self.batch.rows, normed),
            *ops,
        ], mixer_out

    def output_and_mlp(self, index: int, x: Tensor, mixer_out: Tensor, live: Field) -> list[Op]:
        """The gate's GELU is the approximation by tanh, which is within 0.0005 of the model's own."""
        normed, gated = self.normed[: len(x)], self.gated[: len(x)]
        ops: list[Op] = [
            self.linear(index, "output", mixer_out, x, live, epilogue="add"),
            self.layer_norm(f"{index}.mlp_norm", x, live, normed),
            self.linear(index, "gate_up", normed, gated, live, epilogue="geglu"),
            self.linear(index, "down", gated, x, live, epilogue="add"),
        ]
        if index == self.config.layers - 1:
            ops.append(self.layer_norm("last_norm", x, live))
        return ops


def _matrices(config: Config) -> dict[str, MatrixSpec]:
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


def _vectors(config: Config) -> Vectors:
    norms = {"embedding_norm": "model.embeddings.norm", "last_norm": "model.final_norm"}
    for index in range(config.layers):
        norms[f"{index}.mlp_norm"] = f"model.layers.{index}.mlp_norm"
        if index:
            norms[f"{index}.attention_norm"] = f"model.layers.{index}.attn_norm"
    specs = dense_vectors(config)
    for name, module in norms.items():
        specs |= norm_vectors(name, module, config.hidden, config.norm_bias)
    return specs


FAMILY = Family(ModernBert, _matrices, _vectors)
