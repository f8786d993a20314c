"""Dense Qwen3.5, as text only: gated DeltaNet in most layers, and gated attention with partial RoPE in the rest."""

import math
from dataclasses import replace
from functools import partial

from torch import Tensor

from llamita.kernels.errors import LlamitaError
from llamita.kernels.ops import Conv, DeltaRule, Op, SigmoidGate, StepShape
from llamita.model.config import Config, DeltaNetConfig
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
    require,
    without_nulls,
)

DELTA_FIELDS = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


class DeltaNetSizes:
    """Of a DeltaNet layer."""

    def __init__(self, config: Config) -> None:
        assert config.delta
        key_heads, self.heads, key_dim, self.value_dim = config.delta
        self.values = self.heads * self.value_dim
        self.qkv = 2 * key_heads * key_dim + self.values
        self.projected = self.qkv + self.values + 2 * self.heads
        # Its two states.
        self.matrices = self.heads, -(-self.value_dim // DeltaRule.STRIP), key_dim, DeltaRule.STRIP
        self.inputs = config.conv_taps - 1, self.qkv
        self.state_floats = math.prod(self.matrices) + math.prod(self.inputs)


class Qwen35(Llama):
    def allocate(self, config: Config) -> None:
        super().allocate(config)
        sizes = DeltaNetSizes(config)
        self.projected = self.per_row(sizes.projected)
        self.filtered = self.per_row(sizes.qkv)
        self.gates = self.per_row(config.heads * config.head_dim)

    def mixer(self, index: int, cache: Cache, shape: StepShape) -> tuple[list[Op], Tensor]:
        if isinstance(cache, Tensor):
            return self._delta_net(index, cache, shape.rows)
        ops, mixer_out = super().mixer(index, cache, shape)
        x, gates, live = self.residual[: shape.rows], self.gates[: shape.rows], self.batch.rows
        ops.append(self.linear(index, "attention_gate", x, gates, live, "attention_norm"))
        return [*ops, SigmoidGate(gates, mixer_out, live)], mixer_out

    def _delta_net(self, index: int, state: Tensor, rows: int) -> tuple[list[Op], Tensor]:
        model, batch, sizes = self.model, self.batch, DeltaNetSizes(self.config)
        x, projected, filtered = self.residual[:rows], self.projected[:rows], self.filtered[:rows]
        qkv, gates = projected.tensor_split([sizes.qkv], dim=1)
        mixer_out = first_rows(self.mixer_out, rows, sizes.values)
        matrices, inputs = state.tensor_split([math.prod(sizes.matrices)], dim=1)
        matrices, inputs = matrices.view(-1, *sizes.matrices), inputs.view(-1, *sizes.inputs)
        rates, delta_norm = model.vectors[f"{index}.rates"], model.norm(f"{index}.delta_norm")
        return [
            self.linear(index, "recurrent_in", x, projected, batch.rows, "attention_norm"),
            Conv(qkv, model.vectors[f"{index}.filter"], None, inputs, filtered, batch),
            DeltaRule(filtered, gates, rates, delta_norm, matrices, mixer_out, batch),
        ], mixer_out


def _layer_matrices(config: Config, index: int) -> dict[str, MatrixSpec]:
    specs, hidden = llama_tensors.layer_matrices(config, index), config.hidden
    qkv = specs.pop("qkv")
    if index in config.recurrent_layers:
        net, sizes = f"model.layers.{index}.linear_attn", DeltaNetSizes(config)
        outputs = {"qkv": sizes.qkv, "z": sizes.values, "b": sizes.heads, "a": sizes.heads}
        modules = {f"{net}.in_proj_{name}": size for name, size in outputs.items()}
        specs["output"] = MatrixSpec({f"{net}.out_proj": hidden}, sizes.values)
        return {"recurrent_in": MatrixSpec(modules, hidden)} | specs
    # In q_proj, each head's gate follows its query.
    name = f"model.layers.{index}.self_attn.q_proj"
    doubled = {name: 2 * qkv.modules[name]}
    return {
        "qkv": qkv._replace(modules=qkv.modules | doubled, halved={name: (config.head_dim, 0)}),
        "attention_gate": qkv._replace(modules=doubled, halved={name: (config.head_dim, 1)}),
    } | specs


def _layer_vectors(config: Config, index: int) -> Vectors:
    specs = llama_tensors.layer_vectors(config, index, shift=1)
    if index in config.recurrent_layers:
        net, sizes = f"model.layers.{index}.linear_attn", DeltaNetSizes(config)
        del specs["head_norm"]
        specs["filter"] = FilterSpec(f"{net}.conv1d", sizes.qkv, config.conv_taps)
        specs["rates"] = VectorSpec({f"{net}.A_log": sizes.heads, f"{net}.dt_bias": sizes.heads})
        specs["delta_norm"] = VectorSpec({f"{net}.norm.weight": sizes.value_dim})
    return specs


def _read(stated: Json, as_llama: AsLlama) -> Config:
    """A published checkpoint nests its text model beside one for images."""
    text = stated.get("text_config") or {}
    if not isinstance(text, dict):
        raise LlamitaError(f"text_config must be an object, not {text!r}")
    raw = without_nulls(stated | text)
    require(raw, "attn_output_gate", True)
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise LlamitaError(f"the RoPE parameters must be an object, not {rope!r}")
    whole = {"partial_rotary_factor": 1}
    tied = flag(stated, "tie_word_embeddings") or flag(text, "tie_word_embeddings")
    config = as_llama(raw | whole | {"rope_scaling": rope | whole, "tie_word_embeddings": tied})

    rotary_dim = int(config.head_dim * positive(raw | rope, "partial_rotary_factor", 0.25))
    if rotary_dim % 2 or not 0 < rotary_dim <= config.head_dim:
        raise LlamitaError("partial_rotary_factor must give an even part of head_dim")
    delta = DeltaNetConfig(*(count(raw, name, usual) for name, usual in DELTA_FIELDS.items()))
    if delta.value_heads % delta.key_heads:
        raise LlamitaError("linear_num_key_heads must divide linear_num_value_heads")
    if "layer_types" in raw:
        recurrent = layers_of_type(raw, "linear_attention", config.layers)
    else:
        every = count(raw, "full_attention_interval", 4)
        recurrent = tuple(index for index in range(config.layers) if (index + 1) % every)
    taps = count(raw, "linear_conv_kernel_dim", 4)
    return replace(
        config, rotary_dim=rotary_dim, recurrent_layers=recurrent, conv_taps=taps, delta=delta
    )


MODEL_TYPE = ModelType(
    "Qwen3_5ForCausalLM",
    ("attention_bias",),
    {"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768},
    head_norms=True,
    read=_read,
    other_classes=("Qwen3_5ForConditionalGeneration",),
    headless="Qwen3_5TextModel",
)
FAMILY = Family(
    Qwen35,
    partial(llama_tensors.matrices, of_layer=_layer_matrices),
    partial(llama_tensors.vectors, of_layer=_layer_vectors, shift=1),
    lambda config: DeltaNetSizes(config).state_floats,
)
