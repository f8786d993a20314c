"""A source's tensors, joined as their family multiplies them and named as a packed model names them."""

import torch
from torch import Tensor

from llamita.kernels.layouts.weights import interleave_gate_up
from llamita.model.families import family_of
from llamita.model.families.base import FilterSpec, TableSpec
from llamita.model.packed import PackedModel
from llamita.model.sources.source import Matrix, Source


class FusedSource:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.config = config = source.config
        self._matrices = family_of(config).matrices(config)
        self._vectors = family_of(config).vectors(config)

    def vector(self, name: str) -> Tensor:
        if isinstance(spec := self._vectors[name], TableSpec):
            return self.source.matrix(*spec).values.float()
        if isinstance(spec, FilterSpec):
            stored = self.source.vector(f"{spec.module}.weight", spec.channels, 1, spec.taps)
            return stored[:, 0].T.contiguous()
        joined = torch.cat([self.source.vector(*each) for each in spec.tensors.items()])
        return (joined + spec.shift if spec.shift else joined) * spec.scale

    def matrix(self, name: str) -> Matrix:
        spec = self._matrices[name]

        def join(parts: list[Tensor]) -> Tensor:
            parts = list(map(spec.share_of, spec.modules, parts))
            if spec.gated:
                return interleave_gate_up(parts if len(parts) == 2 else list(parts[0].chunk(2)))
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        modules = spec.modules.items()
        parts = [self.source.matrix(module, outputs, spec.inputs) for module, outputs in modules]
        values, bias, fp8_scale = join([part.values for part in parts]), None, None
        if spec.bias:
            bias = join(
                [self.source.vector(f"{module}.bias", outputs) for module, outputs in modules]
            )
        scales = [part.fp8_scale for part in parts if part.fp8_scale is not None]
        if len(scales) == len(parts):
            fp8_scale = join(scales)
        return Matrix(values if spec.scale == 1 else values.float() * spec.scale, bias, fp8_scale)


class Unpacked:
    """A packed model's values, for a backend that needs them in another layout."""

    def __init__(self, model: PackedModel) -> None:
        self.model = model
        self.config = model.config

    def vector(self, name: str) -> Tensor:
        return self.model.vectors[name]

    def matrix(self, name: str) -> Matrix:
        weight = self.model.weights[name]
        values = torch.empty(len(weight.scale), weight.inputs)
        for rows in weight.slices():
            values[rows] = weight.dense(rows)
        real = slice(weight.outputs)
        fp8_scale = weight.scale[real] if weight.format == "fp8" and weight.copies else None
        return Matrix(values[real], None if weight.bias is None else weight.bias[real], fp8_scale)


FloatModel = FusedSource | Unpacked
