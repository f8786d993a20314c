"""A model in GGUF, as llama.cpp's converter writes it."""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config
from llamita.model.families.base import EMBEDDING, HEAD
from llamita.model.families.relatives import GRANITE_4
from llamita.model.files import count, naming
from llamita.model.sources.config_json import TRAINED, parse_config, within_window
from llamita.model.sources.gguf_file import read_gguf
from llamita.model.sources.source import Matrix, Quantization, finite, tensor_shapes
from llamita.model.text.from_gguf import text_from_gguf
from llamita.model.text.resolve import ResolvedText

# Each is a `model_type` too, and Mistral goes as llama. True if RoPE turns neighbouring rows together, and not halves.
ROTATES_NEIGHBOURS = {
    "llama": True,
    "qwen2": False,
    "qwen3": False,
    "smollm3": True,
    "granite": True,
}
FIELDS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
ROPE_FIELDS = {
    "rope.freq_base": "rope_theta",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.original_context_length": TRAINED,
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# Dense Granite 4 states the sizes of the Mamba layers that it does not have.
OF_NO_EFFECT = (
    "vocab_size",
    "tensor_data_layout",
    "use_parallel_residual",
    "rope.scaling.finetuned",
    "ssm.",
)
# The converter stores Granite 4's MLP as Llama's.
GRANITE_4_MODULES = {
    "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
    "shared_mlp.output_linear": ("mlp.down_proj",),
}
SHARED_WIDTH = "expert_shared_feed_forward_length"
DIVISORS = "rope_freqs.weight"


class GgufModel:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._metadata, self._tensors = read_gguf(file)
        self._architecture = str(
            self._metadata.get("general.architecture", "of no stated architecture")
        )
        with naming(file):
            self.config = self._read_config()
            self._names = self._match_tensors()
        in_layers = [
            each
            for name, each in self._tensors.items()
            if name.startswith("blk.") and len(each.shape) == 2
        ]
        bits = (
            8
            * sum(each.nbytes for each in in_layers)
            / sum(math.prod(each.shape) for each in in_layers)
        )
        self.quantization = Quantization(bits, sum(each.nbytes for each in self._tensors.values()))

    def text(self) -> ResolvedText:
        with naming(self._file):
            return text_from_gguf(self._metadata)

    def vector(self, name: str, length: int) -> Tensor:
        return self._read(name).float()

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        return Matrix(self._read(f"{module}.weight"))

    def _read(self, name: str) -> Tensor:
        parts = [finite(stored, self._tensors[stored].values()) for stored in self._names[name]]
        values = torch.cat(parts) if len(parts) > 1 else parts[0]
        if ROTATES_NEIGHBOURS[self._architecture] and name.split(".")[-2] in ("q_proj", "k_proj"):
            values = (
                values.view(-1, self.config.head_dim // 2, 2, *values.shape[1:])
                .transpose(1, 2)
                .flatten(0, 2)
            )
        return values

    def _read_config(self) -> Config:
        kind, tensors = self._metadata.get("general.type", "model"), self._tensors
        if kind != "model":
            raise LlamitaError(
                f"its type is {kind}, and only a model is read from GGUF. An adapter must be PEFT's"
            )
        if self._architecture in ("granitehybrid", "granitemoe"):
            parts = "experts" if self._architecture == "granitemoe" else "Mamba layers"
            raise LlamitaError(
                f"it is a Granite with {parts}, and only dense attention is supported"
            )
        if self._architecture not in ROTATES_NEIGHBOURS:
            supported = f"{', '.join(ROTATES_NEIGHBOURS)}, and Mistral as llama"
            raise LlamitaError(
                f"the model is {self._architecture}; supported in GGUF are {supported}"
            )
        if "token_embd.weight" not in tensors:
            raise LlamitaError("it has no tensor token_embd.weight")
        prefix = f"{self._architecture}."
        stated = {
            key.removeprefix(prefix): value
            for key, value in self._metadata.items()
            if key.startswith(prefix)
        }
        config = _parse(self._architecture, stated, tensors["token_embd.weight"].shape[0], tensors)
        if divisors := tensors.get(DIVISORS):  # Llama 3's scaling
            if divisors.shape != (config.head_dim // 2,) or not (divisors.values() > 0).all():
                raise LlamitaError(f"{DIVISORS} must hold {config.head_dim // 2} positive numbers")
            config = replace(config, rope_divisors=tuple(divisors.values().tolist()))
        return config

    def _match_tensors(self) -> dict[str, list[str]]:
        """The file's tensors for each of transformers'. None may be missing, misshapen or left over."""
        config = self.config
        known = gguf.get_tensor_name_map(gguf.MODEL_ARCH[self._architecture.upper()], config.layers)
        names = {}
        for name, shape in tensor_shapes(config).items():
            parts = _as_llama(name.replace(HEAD, EMBEDDING) if config.tied else name)
            names[name] = [str(known.get_name(part, (".weight", ".bias"))) for part in parts]
            wanted = [shape[0] // len(parts), *shape[1:]]
            for stored in names[name]:
                if stored not in self._tensors:
                    raise LlamitaError(f"it has no tensor {stored}")
                if (found := list(self._tensors[stored].shape)) != wanted:
                    raise LlamitaError(
                        f"{stored} has shape {found}, but the metadata implies {wanted}"
                    )
        if extra := set(self._tensors).difference([DIVISORS], *names.values()):
            raise LlamitaError(
                f"it has the tensor {min(extra)}, which no supported model of its shape has"
            )
        return names


def _as_llama(name: str) -> list[str]:
    for module, parts in GRANITE_4_MODULES.items():
        if module in name:
            return [name.replace(module, part) for part in parts]
    return [name]


def _uniform(value: Any) -> Any:
    """A size may be listed once for each layer."""
    return value[0] if isinstance(value, list) and len(set(map(str, value))) == 1 else value


def _parse(
    architecture: str, stated: dict[str, Any], vocab: int, tensors: Collection[str]
) -> Config:
    """As the config.json that it was made from."""
    raw = {name: _uniform(stated.pop(key, None)) for key, name in FIELDS.items()}
    rope = {name: stated.pop(key) for key, name in ROPE_FIELDS.items() if key in stated}
    if rope.setdefault("rope_type", "linear" if rope.get("factor") else "none") == "none":
        rope["rope_type"] = "default"
    if count(raw, "num_hidden_layers") > len(tensors):
        raise LlamitaError(f"it has too few tensors for its {raw['num_hidden_layers']} layers")
    if architecture == "granite" and stated.get("rope.scaling.finetuned") is False:
        raise LlamitaError("it is a Granite without RoPE, which is not supported")
    if architecture == "smollm3" and "attention.rope_pattern" in stated:
        raw["no_rope_layers"] = stated.pop("attention.rope_pattern")
    raw |= {
        "model_type": architecture,
        "vocab_size": vocab,
        "rope_parameters": {"rope_theta": 10000.0} | rope,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }
    config = replace(parse_config(raw), qkv_bias="blk.0.attn_q.bias" in tensors)
    if architecture == "granite" and stated.get(SHARED_WIDTH):
        config = replace(config, architecture=GRANITE_4, intermediate=count(stated, SHARED_WIDTH))
        del stated[SHARED_WIDTH]
    if stated.get("attention.sliding_window"):
        config = within_window(config, count(stated, "attention.sliding_window"))
    usual = dict.fromkeys(("attention.value_length", "rope.dimension_count"), config.head_dim)
    usual |= dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"), 1)
    for key, value in stated.items():
        is_idle = key.startswith(OF_NO_EFFECT) or key == "attention.sliding_window"
        if value and _uniform(value) != usual.get(key) and not is_idle:
            raise LlamitaError(f"{architecture}.{key} is {value!r}, which is not supported")
    return config
