"""A checkpoint in safetensors, as transformers saves it."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.weights import row_slices
from llamita.model.families import bert
from llamita.model.families.base import EMBEDDING, HEAD
from llamita.model.families.modernbert import ARCHITECTURE as MODERNBERT
from llamita.model.sources.classifier import check_labels
from llamita.model.sources.config_json import read_config
from llamita.model.sources.hub import weight_files
from llamita.model.sources.pooling_files import dense_files, usual_name
from llamita.model.sources.source import Matrix, finite, in_text_model, tensor_shapes
from llamita.model.utils.json_files import refusing

TABLES = (f"{EMBEDDING}.weight", f"{HEAD}.weight")


class TensorFiles:
    def __init__(self, files: list[Path], rename: Callable[[str], str] = str) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}  # its file, and its name there
        for file in files:
            self.add(file, rename)

    def add(self, file: Path, rename: Callable[[str], str]) -> None:
        if not file.exists():
            raise LlamitaError(
                f"{file} is missing. Only safetensors weights are read, never pickled ones"
            )
        problem = f"cannot read {file}, which may be corrupt or cut short"
        with refusing(problem, OSError, SafetensorError), safe_open(file, "pt") as tensors:
            names = tensors.keys()
            for stored in names:
                self.shapes[rename(stored)] = tuple(tensors.get_slice(stored).get_shape())
                self._places[rename(stored)] = file, stored

    def read(self, name: str) -> Tensor:
        file, stored = self._places[name]
        # Mapped anew, so that read pages do not stay resident.
        with safe_open(file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(stored)
        return tensor

    def equal(self, first: str, second: str) -> bool:
        """Of two matrices, a slice at a time: a large vocabulary's tables take gigabytes."""
        shape = self.shapes[first]
        return shape == self.shapes[second] and all(
            torch.equal(self.read(first)[rows].float(), self.read(second)[rows].float())
            for rows in row_slices(shape[0], shape[-1])
        )


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.config = read_config(folder)
        rename = partial(usual_name, self.config) if self.config.pooling else in_text_model
        self._files = TensorFiles(weight_files(folder), rename)
        if self.config.pooling:
            for index, file in enumerate(dense_files(folder, "model.safetensors")):
                self._files.add(file, partial(re.sub, "^linear", f"dense.{index}"))
            check_labels(self.config.pooling, self._files.shapes)
        self._check_nothing_is_left_out()
        has_both = all(name in self._files.shapes for name in TABLES)
        if self.config.tied and has_both and not self._files.equal(*TABLES):
            # As in transformers: a head of its own beats the config.
            self.config = replace(self.config, tied=False)

    def vector(self, name: str, *shape: int) -> Tensor:
        return finite(name, self._read(name, shape).float())

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        name = f"{module}.weight"
        if name == TABLES[0] and self.config.tied and name not in self._files.shapes:
            name = TABLES[1]  # safetensors keeps one name of a tied pair, and it may be either
        values = self._read(name, (outputs, inputs))
        if values.dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
            return Matrix(finite(name, values))
        if values.dtype != torch.float8_e4m3fn:
            raise LlamitaError(
                f"{name} is {values.dtype}; supported are 16-bit and 32-bit floats and FP8 E4M3"
            )
        # `weight_scale_inv` is a multiplier too, despite its name.
        scale_name = (
            f"{name}_scale_inv" if f"{name}_scale_inv" in self._files.shapes else f"{name}_scale"
        )
        scale = self._read(scale_name)
        if not scale.is_floating_point():
            raise LlamitaError(
                f"{scale_name} is {scale.dtype}, and only scales that are floats are supported"
            )
        scale = scale.float()
        if scale.numel() == 1 or scale.shape in ((outputs,), (outputs, 1)):
            row_scale = scale.flatten().expand(outputs)
            return Matrix(finite(name, values.float() * row_scale[:, None]), fp8_scale=row_scale)
        height, width = self.config.fp8_block
        if scale.shape != (-(-outputs // height), -(-inputs // width)):
            raise LlamitaError(
                f"{scale_name} has shape {list(scale.shape)}: not one for a tensor, row or block"
            )
        scale = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)
        return Matrix(finite(name, values.float() * scale[:outputs, :inputs]))

    def _check_nothing_is_left_out(self) -> None:
        """A model that lost a layer, biases or norms to a wrong config.json would still run, and talk nonsense."""
        layers = self.config.layers
        stacks = "model.layers", *(names.layers for names in bert.NAMES.values())
        further = tuple(f"{stack}.{layers}." for stack in stacks)
        if any(name.startswith(further) and "norm" in name.lower() for name in self._files.shapes):
            raise LlamitaError(
                f"the checkpoint has layer {layers}, which num_hidden_layers in config.json leaves out"
            )
        expected = tensor_shapes(replace(self.config, layers=1))
        for name in self._files.shapes:
            in_first_layer = name.startswith(("model.layers.0.", HEAD)) and name.endswith(
                (".weight", ".bias")
            )
            if in_first_layer and name not in expected:
                part = "mlp" if ".mlp." in name else "conv" if ".conv." in name else "attention"
                field = "layer_types" if self.config.conv_taps else "model_type"
                if name.endswith(("_proj.bias", "conv.bias", "Wqkv.bias", "Wi.bias", "Wo.bias")):
                    field = f"{part}_bias"
                elif name.endswith("norm.bias") and self.config.architecture == MODERNBERT:
                    field = "norm_bias"
                raise LlamitaError(
                    f"the checkpoint has {name}, which {field} in config.json leaves out"
                )

    def _read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self._files.shapes:
            raise LlamitaError(f"the checkpoint has no tensor {name}")
        if shape and (found := self._files.shapes[name]) != shape:
            raise LlamitaError(
                f"{name} has shape {list(found)}, but config.json implies {list(shape)}"
            )
        return self._files.read(name)
