"""A model's ops from its config alone, with no weights, to ask the backends what they would leave to `triton`."""

from dataclasses import asdict

import torch

from llamita.kernels import formats
from llamita.kernels.batch import Batch
from llamita.kernels.device import Device, probe
from llamita.kernels.dispatch.plan import kind_of
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.layouts.weights import Layout, Packed, Weight
from llamita.kernels.ops import Op, StepShape
from llamita.model.config import Config
from llamita.model.families import family_of
from llamita.model.families.base import MatrixSpec
from llamita.model.kv import KVPool, block_bytes
from llamita.model.packed import PackedModel


class MetaDevice(Device):
    """Its tensors have shapes and no memory."""

    def reserve(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="meta")


def left_to_triton(selection: Selection, config: Config) -> dict[str, list[str]]:
    """The causes, for each chosen backend that has any."""
    causes: dict[str, dict[str, None]] = {}
    for op in _ops(selection, config) if selection.device.kind == "cuda" else ():
        for name in selection.rules[kind_of(op)].names:
            if cause := selection.registry.get(kind_of(op), name).declines(op):
                causes.setdefault(name, {})[cause] = None
    return {name: list(each) for name, each in causes.items()}


def _ops(selection: Selection, config: Config) -> list[Op]:
    device = MetaDevice(**asdict(selection.device))
    family, shape = family_of(config), StepShape(1, 1, 1, needs_gather=False)
    weights = {
        name: _weight(spec, formats.get(selection.format).of(name.rpartition(".")[2]))
        for name, spec in family.matrices(config).items()
    }
    vectors = {name: torch.empty(0) for name in family.vectors(config)}
    model = PackedModel(config, selection.format, frozenset(), weights, vectors)
    megabytes = block_bytes(config, selection.kv_format) / 2**20
    kv = KVPool(config, device, selection.kv_format, megabytes, slots=1)
    network = family.network(model, Batch(probe("cpu"), 1, 1, 1, 1), device, torch.bfloat16, shape)
    ops = network.forward(kv.caches, shape)
    return ops if config.pooling else [*ops, network.head(shape)]


def _weight(spec: MatrixSpec, format: str) -> Weight:
    dtype = torch.bfloat16 if format == "bf16" else torch.uint8
    codes = torch.empty(spec.outputs, spec.inputs, dtype=dtype, device="meta")
    copies: dict[Layout, Packed] = (
        {"rows": Packed(codes, None)} if formats.get(format).plain else {}
    )
    bias = torch.empty(0) if spec.bias else None
    return Weight(format, spec.outputs, spec.inputs, copies, torch.empty(0), bias)
