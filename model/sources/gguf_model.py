"""A model in GGUF, as llama.cpp's converter writes it."""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
from torch import Tensor

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config
from llamita.model.files import count, naming
from llamita.model.sources.config_json import TRAINED, parse_config, within_window
from llamita.model.sources.gguf_file import read_gguf
from llamita.model.sources.source import EMBEDDING, HEAD, Matrix, Quantization, finite, tensor_shapes
from llamita.model.text.from_gguf import text_from_gguf
from llamita.model.text.resolve import ResolvedText

# Each is a `model_type` too, and Mistral goes as llama. True if RoPE turns neighbouring rows together, and not halves.
ROTATES_NEIGHBOURS = {"llama": True, "qwen2": False, "qwen3": False, "smollm3": True, "granite": True}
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
OF_NO_EFFECT = ("vocab_size", "tensor_data_layout", "use_parallel_residual", "rope.scaling.finetuned")
DIVISORS = "rope_freqs.weight"


class GgufModel:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._metadata, self._tensors = read_gguf(file)
        self._architecture = str(self._metadata.get("general.architecture", "of no stated architecture"))
        with naming(file):
            self.config = self._read_config()
            self._names = self._match_tensors()
        in_layers = [each for name, each in self._tensors.items() if name.startswith("blk.") and len(each.shape) == 2]
        bits = 8 * sum(each.nbytes for each in in_layers) / sum(math.prod(each.shape) for each in in_layers)
        self.quantization = Quantization(bits, sum(each.nbytes for each in self._tensors.values()))

    def text(self) -> ResolvedText:
        with naming(self._file):
            return text_from_gguf(self._metadata)

    def vector(self, name: str, length: int) -> Tensor:
        return self._read(name).float()

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        return Matrix(self._read(f"{module}.weight"))

    def _read(self, name: str) -> Tensor:
        stored = self._names[name]
        values = finite(stored, self._tensors[stored].values())
        if ROTATES_NEIGHBOURS[self._architecture] and name.split(".")[-2] in ("q_proj", "k_proj"):
            values = values.view(-1, self.config.head_dim // 2, 2, *values.shape[1:]).transpose(1, 2).flatten(0, 2)
        return values

    def _read_config(self) -> Config:
        kind, tensors = self._metadata.get("general.type", "model"), self._tensors
        if kind != "model":
            raise LlamitaError(f"its type is {kind}, and only a model is read from GGUF. An adapter must be PEFT's")
        if self._architecture not in ROTATES_NEIGHBOURS:
            supported = f"{', '.join(ROTATES_NEIGHBOURS)}, and Mistral as llama"
            raise LlamitaError(f"the model is {self._architecture}; supported in GGUF are {supported}")
        if "token_embd.weight" not in tensors:
            raise LlamitaError("it has no tensor token_embd.weight")
        prefix = f"{self._architecture}."
        stated = {key.removeprefix(prefix): value for key, value in self._metadata.items() if key.startswith(prefix)}
        config = _parse(self._architecture, stated, tensors["token_embd.weight"].shape[0], tensors)
        if divisors := tensors.get(DIVISORS):  # Llama 3's scaling
            if divisors.shape != (config.head_dim // 2,) or not (divisors.values() > 0).all():
                raise LlamitaError(f"{DIVISORS} must hold {config.head_dim // 2} positive numbers")
            config = replace(config, rope_divisors=tuple(divisors.values().tolist()))
        return config

    def _match_tensors(self) -> dict[str, str]:
        """The file's name for each of transformers'. None may be missing, misshapen or left over."""
        if self.config.layers > len(self._tensors):
            raise LlamitaError(f"it has too few tensors for its {self.config.layers} layers")
        shapes = tensor_shapes(self.config)
        known = gguf.get_tensor_name_map(gguf.MODEL_ARCH[self._architecture.upper()], self.config.layers)
        names = {name: str(known.get_name(name, try_suffixes=(".weight", ".bias"))) for name in shapes}
        if self.config.tied:
            names[f"{HEAD}.weight"] = names[f"{EMBEDDING}.weight"]
        for name, stored in names.items():
            if stored not in self._tensors:
                raise LlamitaError(f"it has no tensor {stored}")
            if (shape := self._tensors[stored].shape) != shapes[name]:
                raise LlamitaError(f"{stored} has shape {list(shape)}, but the metadata implies {list(shapes[name])}")
        if extra := set(self._tensors) - {*names.values(), DIVISORS}:
            raise LlamitaError(f"it has the tensor {min(extra)}, which no supported model of its shape has")
        return names


def _parse(architecture: str, stated: dict[str, Any], vocab: int, tensors: Collection[str]) -> Config:
    """As the config.json that it was made from."""
    raw = {name: stated.pop(key, None) for key, name in FIELDS.items()}
    rope = {name: stated.pop(key) for key, name in ROPE_FIELDS.items() if key in stated}
    if rope.setdefault("rope_type", "linear" if rope.get("factor") else "none") == "none":
        rope["rope_type"] = "default"
    if architecture == "granite" and stated.get("rope.scaling.finetuned") is False:
        raise LlamitaError("it is a Granite without RoPE, which is not supported")
    raw |= {
        "model_type": architecture,
        "vocab_size": vocab,
        "rope_parameters": {"rope_theta": 10000.0} | rope,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }
    config = replace(parse_config(raw), qkv_bias="blk.0.attn_q.bias" in tensors)
    if stated.get("attention.sliding_window"):
        config = within_window(config, count(stated, "attention.sliding_window"))
    usual = dict.fromkeys(("attention.value_length", "rope.dimension_count"), config.head_dim)
    usual |= dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"), 1)
    for key, value in stated.items():
        if value and value != usual.get(key) and key not in (*OF_NO_EFFECT, "attention.sliding_window"):
            raise LlamitaError(f"{architecture}.{key} is {value!r}, which is not supported")
    return config
