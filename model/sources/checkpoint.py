"""A checkpoint in safetensors, as transformers saves it."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config
from llamita.model.files import read_json
from llamita.model.sources.hub import weight_files
from llamita.model.sources.source import Matrix

TABLES = ("model.embed_tokens.weight", "lm_head.weight")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.config = Config.from_json(read_json(folder / "config.json"))
        self._files: dict[str, Path] = {}
        for file in weight_files(folder):
            if not file.exists():
                raise LlamitaError(f"{file} is missing. Only safetensors weights are read, never pickled ones")
            try:
                with safe_open(file, "pt") as tensors:
                    self._files |= dict.fromkeys(tensors.keys(), file)
            except (OSError, SafetensorError) as error:
                raise LlamitaError(f"cannot read {file}, which may be corrupt or cut short: {error}") from error
        self._check_nothing_is_left_out()
        tables = [name for name in TABLES if name in self._files]
        if self.config.tied and len(tables) == 2 and not torch.equal(*(self._read(name).float() for name in tables)):
            self.config = replace(self.config, tied=False)  # as in transformers: a head of its own beats the config

    def vector(self, name: str, length: int) -> Tensor:
        return _finite(name, self._read(name, (length,)).float())

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        name = f"{module}.weight"
        if name == TABLES[0] and self.config.tied and name not in self._files:
            name = TABLES[1]  # safetensors keeps one name of a tied pair, and it may be either
        values = self._read(name, (outputs, inputs))
        if values.dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
            return Matrix(_finite(name, values))
        if values.dtype != torch.float8_e4m3fn:
            raise LlamitaError(f"{name} is {values.dtype}; supported are 16-bit and 32-bit floats and FP8 E4M3")
        # `weight_scale_inv` is a multiplier too, despite its name.
        scale_name = f"{name}_scale_inv" if f"{name}_scale_inv" in self._files else f"{name}_scale"
        scale = self._read(scale_name)
        if not scale.is_floating_point():
            raise LlamitaError(f"{scale_name} is {scale.dtype}, and only scales that are floats are supported")
        scale = scale.float()
        if scale.numel() == 1 or scale.shape in ((outputs,), (outputs, 1)):
            row_scale = scale.flatten().expand(outputs)
            return Matrix(_finite(name, values.float() * row_scale[:, None]), row_scale)
        height, width = self.config.fp8_block
        if scale.shape != (-(-outputs // height), -(-inputs // width)):
            raise LlamitaError(f"{scale_name} has shape {list(scale.shape)}: not one for a tensor, row or block")
        scale = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)
        return Matrix(_finite(name, values.float() * scale[:outputs, :inputs]))

    def _check_nothing_is_left_out(self) -> None:
        """A model that lost a layer or its biases to a wrong config.json would still run, and talk nonsense."""
        config = self.config
        for name, field, expected in (
            (f"model.layers.{config.layers}.input_layernorm.weight", "num_hidden_layers", False),
            ("model.layers.0.self_attn.q_proj.bias", "attention_bias", config.attention_bias),
            ("model.layers.0.mlp.up_proj.bias", "mlp_bias", config.mlp_bias),
        ):
            if name in self._files and not expected:
                raise LlamitaError(f"the checkpoint has {name}, which {field} in config.json leaves out")

    def _read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self._files:
            raise LlamitaError(f"the checkpoint has no tensor {name}")
        with safe_open(self._files[name], "pt") as tensors:  # mapped anew, so that read pages do not stay resident
            tensor: Tensor = tensors.get_tensor(name)
        if shape and tensor.shape != shape:
            raise LlamitaError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor


def _finite(name: str, values: Tensor) -> Tensor:
    if not (values.amax().isfinite() and values.amin().isfinite()):
        raise LlamitaError(f"the checkpoint is corrupt: {name} holds NaN or infinity")
    return values
