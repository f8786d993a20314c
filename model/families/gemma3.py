"""Gemma 3's text models: sliding windows, a GELU gate, and a norm after each half of a layer. Gains are 1 + w."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from llamita.kernels.batch import Field
from llamita.kernels.errors import LlamitaError
from llamita.kernels.ops import AddNorm, Op
from llamita.model.config import Config
from llamita.model.families import llama_tensors
from llamita.model.families.base import Vectors, VectorSpec
from llamita.model.families.family import Family
from llamita.model.families.llama import Llama
from llamita.model.families.model_types import AsLlama, ModelType
from llamita.model.utils.json_files import Json, count, flag, positive, require, without_nulls

NORMS = {
    "output_norm": "post_attention",
    "mlp_norm": "pre_feedforward",
    "down_norm": "post_feedforward",
}


class Gemma3(Llama):
    def allocate(self, config: Config) -> None:
        super().allocate(config)
        self.branch = self.per_row(config.hidden, dtype=torch.float32)  # before its norm

    def output_and_mlp(self, index: int, x: Tensor, mixer_out: Tensor, live: Field) -> list[Op]:
        gated, branch = self.gated[: len(x)], self.branch[: len(x)]
        return [
            self.linear(index, "output", mixer_out, branch, live),
            AddNorm(branch, self.model.norm(f"{index}.output_norm"), x, live),
            self.linear(index, "gate_up", x, gated, live, "mlp_norm", epilogue="geglu"),
            self.linear(index, "down", gated, branch, live),
            AddNorm(branch, self.model.norm(f"{index}.down_norm"), x, live),
        ]


def _layer_vectors(config: Config, index: int) -> Vectors:
    specs = llama_tensors.layer_vectors(config, index, shift=1)
    for role, module in NORMS.items():
        gain = f"model.layers.{index}.{module}_layernorm.weight"
        specs[role] = VectorSpec({gain: config.hidden}, shift=1)
    return specs


def _read(stated: Json, as_llama: AsLlama) -> Config:
    raw = without_nulls(stated)
    require(raw, "hidden_activation", "gelu_pytorch_tanh")
    for name in raw.keys() & {"attn_logit_softcapping", "final_logit_softcapping"}:
        raise LlamitaError(f"{name} is set, and capped logits are not supported")
    every = count(raw, "sliding_window_pattern", 6)
    layer_types = [
        "sliding_attention" if (index + 1) % every else "full_attention"
        for index in range(count(raw, "num_hidden_layers"))
    ]
    full, sliding = _ropes(raw)
    handled = dict.fromkeys(("hidden_act", "rope_scaling", "use_bidirectional_attention"))
    config = as_llama({"layer_types": layer_types} | raw | handled | {"rope_parameters": full})
    if "sliding_attention" in raw.get("layer_types", layer_types):
        count(raw, "sliding_window")  # or they would pass for full layers
    if flag(raw, "use_bidirectional_attention"):  # the window is then centred on the token
        # A width is even. An odd number is width // 2 + 1 already, as older transformers saved it.
        window = config.window if config.window % 2 else config.window // 2 + 1
        config = replace(config, causal=False, window=window)
    return replace(
        config,
        sliding_rope_theta=positive(raw | sliding, "rope_theta"),
        embedding_scale=math.sqrt(config.hidden),
        score_scale=math.sqrt(config.head_dim / positive(raw, "query_pre_attn_scalar", 256)),
    )


def _ropes(raw: Json) -> tuple[Json, Json]:
    """Of the full layers and of the sliding ones. transformers 4 has only scaling and two thetas."""
    ropes = raw.get("rope_parameters", {})
    if not isinstance(ropes, dict):
        raise LlamitaError(f"rope_parameters must be an object, not {ropes!r}")
    parts = ropes.get("full_attention"), raw.get("rope_scaling"), ropes.get("sliding_attention")
    full, scaling, sliding = (each or {} for each in parts)
    if not all(isinstance(each, dict) for each in (full, scaling, sliding)):
        raise LlamitaError(
            "rope_scaling, and each kind of layer's rope_parameters, must be objects"
        )
    require(sliding, "rope_type", "default")
    return full | scaling, {"rope_theta": raw.get("rope_local_base_freq", 10000.0)} | sliding


MODEL_TYPE = ModelType(
    "Gemma3ForCausalLM",
    ("attention_bias", "sliding_window", "layer_types"),
    {"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072}
    | {"tie_word_embeddings": True, "sliding_window": 4096, "rope_theta": 1e6},
    head_norms=True,
    read=_read,
    headless="Gemma3TextModel",
)
FAMILY = Family(Gemma3, vectors=partial(llama_tensors.vectors, of_layer=_layer_vectors, shift=1))
