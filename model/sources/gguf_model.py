"""A model in GGUF: its tensors as they were before llama.cpp's converter renamed and reordered them."""

import math
import re
from pathlib import Path

import gguf
import torch
from torch import Tensor

from llamita.kernels.errors import LlamitaError
from llamita.model.config import DeltaNetConfig
from llamita.model.families import family_of
from llamita.model.families.base import EMBEDDING, HEAD, VectorSpec
from llamita.model.sources.gguf_config import ARCHITECTURES, DENSE_LAYERS, DIVISORS, read_config
from llamita.model.sources.gguf_file import read_gguf
from llamita.model.sources.source import Matrix, Quantization, finite, tensor_shapes
from llamita.model.tokenizer.from_gguf import text_from_gguf
from llamita.model.tokenizer.resolve import ResolvedText
from llamita.model.utils.json_files import naming

# What the converter calls these before it maps their names. It stores Granite 4's MLP as Llama's.
RENAMED = {
    "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
    "shared_mlp.output_linear": ("mlp.down_proj",),
    "dt_bias": ("dt_proj.bias",),
}
# Later converters store two of DeltaNet's matrices as one.
MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


class GgufModel:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._metadata, self._tensors = read_gguf(file)
        self._architecture = str(
            self._metadata.get("general.architecture", "of no stated architecture")
        )
        with naming(file):
            self.config = read_config(self._architecture, self._metadata, self._tensors)
            if self.config.delta:
                self._part_delta_net(self.config.delta)
            self._names = self._match_tensors()
        # The file has each gain whole.
        self._shifts = {
            name: spec.shift
            for spec in family_of(self.config).vectors(self.config).values()
            if isinstance(spec, VectorSpec)
            for name in spec.tensors
        }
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

    def vector(self, name: str, *shape: int) -> Tensor:
        values = self._read(name).float().view(shape) - self._shifts.get(name, 0)
        if name.endswith(".A_log"):
            return values.neg().clamp(min=torch.finfo().tiny).log()
        return values

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        return Matrix(self._read(f"{module}.weight"))

    def _read(self, name: str) -> Tensor:
        parts = [finite(stored, self._tensors[stored].values()) for stored in self._names[name]]
        values = torch.cat(parts) if len(parts) > 1 else parts[0]
        is_turned = name.split(".")[-2] in ("q_proj", "k_proj")
        if is_turned and ARCHITECTURES[self._architecture].rotates_neighbours:
            pairs = values.view(-1, self.config.head_dim // 2, 2, *values.shape[1:])
            return pairs.transpose(1, 2).flatten(0, 2)
        if self.config.delta and ".linear_attn." in name and not name.endswith(".norm.weight"):
            return _by_key_head(name, values, self.config.delta)
        return values

    def _part_delta_net(self, delta: DeltaNetConfig) -> None:
        """Also leaves out the layers for drafting."""
        tensors = self._tensors
        drafts = bool(self._metadata.get(f"{self._architecture}.nextn_predict_layers"))
        last_rows = {
            "attn_gate": delta.value_heads * delta.value_dim,
            "ssm_alpha": delta.value_heads,
        }
        for name in list(tensors):
            if not (found := re.fullmatch(r"blk\.(\d+)\.(.+)\.weight", name)):
                continue
            if drafts and int(found[1]) >= self.config.layers:
                del tensors[name]
            elif parts := MERGED.get(found[2]):
                halves = tensors.pop(name).split_off(last_rows[parts[1]])
                for part, half in zip(parts, halves, strict=True):
                    tensors[f"blk.{found[1]}.{part}.weight"] = half

    def _match_tensors(self) -> dict[str, list[str]]:
        """The file's tensors for each of transformers'. None may be missing, misshapen or left over."""
        config = self.config
        architecture = gguf.MODEL_ARCH[self._architecture.upper().replace("-", "_")]
        known = gguf.get_tensor_name_map(architecture, config.layers)
        dense = (f"{each}.weight" for each in DENSE_LAYERS if f"{each}.weight" in self._tensors)
        names = {}
        for name, shape in tensor_shapes(config).items():
            parts = _renamed(
                name.replace(HEAD, EMBEDDING) if config.tied or config.pooling else name
            )
            names[name] = [str(known.get_name(part, (".weight", ".bias"))) for part in parts]
            if name.startswith("dense."):
                names[name] = [next(dense)]
            wanted = [shape[0] // len(parts), *shape[1:][-1:]]  # a filter has no middle dimension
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


def _renamed(name: str) -> list[str]:
    for module, parts in RENAMED.items():
        if module in name:
            return [name.replace(module, part) for part in parts]
    return [name]


def _by_key_head(name: str, values: Tensor, delta: DeltaNetConfig) -> Tensor:
    """In the file, the value heads of one key head lie `key_heads` apart."""
    dim = int(".out_proj." in name)
    has_keys = ".in_proj_qkv." in name or ".conv1d." in name
    keys, heads = values.tensor_split([2 * delta.key_heads * delta.key_dim * has_keys], dim)
    heads = torch.unflatten(heads, dim, (delta.value_heads // delta.key_heads, delta.key_heads, -1))
    return torch.cat([keys, heads.transpose(dim, dim + 1).flatten(dim, dim + 2)], dim)
