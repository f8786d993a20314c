"""LFM2 and 2.5: most layers have a short gated convolution in place of attention."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from llamita.kernels.errors import LlamitaError
from llamita.kernels.ops import Conv, Op, StepShape
from llamita.model.config import Config
from llamita.model.families import llama_tensors
from llamita.model.families.base import FilterSpec, MatrixSpec, Vectors, VectorSpec
from llamita.model.families.family import Family
from llamita.model.families.llama import Llama
from llamita.model.families.model_types import AsLlama, ModelType
from llamita.model.families.network import Cache, first_rows
from llamita.model.utils.json_files import (
    Json,
    count,
    flag,
    layers_of_type,
    positive,
    without_nulls,
)


class Lfm2(Llama):
    def allocate(self, config: Config) -> None:
        super().allocate(config)
        self.projected = self.per_row(3 * config.hidden)

    def mixer(self, index: int, cache: Cache, shape: StepShape) -> tuple[list[Op], Tensor]:
        if not isinstance(cache, Tensor):
            return super().mixer(index, cache, shape)
        x, projected = self.residual[: shape.rows], self.projected[: shape.rows]
        mixer_out, vectors = (
            first_rows(self.mixer_out, shape.rows, self.config.hidden),
            self.model.vectors,
        )
        filter, bias = vectors[f"{index}.filter"], vectors.get(f"{index}.filter_bias")
        state = torch.unflatten(cache, 1, (-1, self.config.hidden))
        return [
            self.linear(index, "recurrent_in", x, projected, self.batch.rows, "attention_norm"),
            Conv(projected, filter, bias, state, mixer_out, self.batch, gated=True),
        ], mixer_out


def _layer_matrices(config: Config, index: int) -> dict[str, MatrixSpec]:
    layer, hidden, width = f"model.layers.{index}", config.hidden, config.intermediate
    if index in config.recurrent_layers:
        specs = {
            "recurrent_in": MatrixSpec(
                {f"{layer}.conv.in_proj": 3 * hidden}, hidden, config.conv_bias
            ),
            "output": MatrixSpec({f"{layer}.conv.out_proj": hidden}, hidden, config.conv_bias),
        }
    else:
        specs = llama_tensors.layer_matrices(config, index)
        specs["output"] = specs["output"]._replace(modules={f"{layer}.self_attn.out_proj": hidden})
    gate, down, up = (f"{layer}.feed_forward.w{number}" for number in (1, 2, 3))
    return specs | {
        "gate_up": MatrixSpec({gate: width, up: width}, hidden, gated=True),
        "down": MatrixSpec({down: hidden}, width),
    }


def _layer_vectors(config: Config, index: int) -> Vectors:
    layer, hidden = f"model.layers.{index}", config.hidden
    specs: Vectors = {
        "attention_norm": VectorSpec({f"{layer}.operator_norm.weight": hidden}),
        "mlp_norm": VectorSpec({f"{layer}.ffn_norm.weight": hidden}),
    }
    if index not in config.recurrent_layers:
        gains = [f"{layer}.self_attn.{letter}_layernorm.weight" for letter in "qk"]
        return specs | {"head_norm": VectorSpec(dict.fromkeys(gains, config.head_dim))}
    if config.conv_bias:
        specs["filter_bias"] = VectorSpec({f"{layer}.conv.conv.bias": hidden})
    return specs | {"filter": FilterSpec(f"{layer}.conv.conv", hidden, config.conv_taps)}


def _read(stated: Json, as_llama: AsLlama) -> Config:
    raw = without_nulls(stated)
    renamed = {
        "intermediate_size": _mlp_width(raw),
        "rms_norm_eps": positive(raw, "norm_eps", 1e-5),
        "tie_word_embeddings": raw.get("tie_embedding", raw.get("tie_word_embeddings")),
    }
    config = as_llama(raw | renamed)
    if "layer_types" in raw:
        recurrent = layers_of_type(raw, "conv", config.layers)
    elif isinstance(attending := raw.get("full_attn_idxs", range(config.layers)), list | range):
        recurrent = tuple(index for index in range(config.layers) if index not in attending)
    else:
        raise LlamitaError(f"full_attn_idxs must be a list of layers, not {attending!r}")
    taps, bias = count(raw, "conv_L_cache", 3), flag(raw, "conv_bias")
    return replace(config, recurrent_layers=recurrent, conv_taps=taps, conv_bias=bias)


def _mlp_width(raw: Json) -> int:
    width = count(raw, "block_ff_dim" if "block_ff_dim" in raw else "intermediate_size")
    if not flag(raw, "block_auto_adjust_ff_dim"):
        return width
    width = int(2 * width // 3 * positive(raw, "block_ffn_dim_multiplier", 1))
    return width + -width % count(raw, "block_multiple_of", 256)


MODEL_TYPE = ModelType(
    "Lfm2ForCausalLM",
    (),
    {"num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6}
    | {
        "tie_word_embeddings": True,
        "block_auto_adjust_ff_dim": True,
    },
    head_norms=True,
    read=_read,
    other_classes=("LFM2ForCausalLM",),
)
FAMILY = Family(
    Lfm2,
    partial(llama_tensors.matrices, of_layer=_layer_matrices),
    partial(llama_tensors.vectors, of_layer=_layer_vectors, final_norm="model.embedding_norm"),
    lambda config: (config.conv_taps - 1) * config.hidden,
)
