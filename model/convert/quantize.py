"""From float tensors to a packed model."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch

from llamita.kernels import formats
from llamita.kernels.device import Device
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.layouts.weights import Layout, Weight
from llamita.kernels.packing.weight_store import WeightStore
from llamita.model.convert.fuse import FloatModel, FusedSource
from llamita.model.families import family_of
from llamita.model.packed import PackedModel
from llamita.model.sources.source import Source
from llamita.model.utils.progress import Progress

# Rises with every change to the bytes that a conversion gives, so that caches convert again.
VERSION = 6


def quantize(
    model: FloatModel,
    format: str,
    layouts: Collection[Layout],
    device: Device,
) -> PackedModel:
    """With no calibration."""
    store = WeightStore(device, layouts)

    def weight(name: str) -> Weight:
        values, bias, fp8_scale = model.matrix(name)
        held = formats.get(format).of(name.split(".")[-1])
        held = "scaled_bf16" if is_scaled and name != "embedding" else held
        return store.matrix(values, held, bias, fp8_scale)

    config, family = model.config, family_of(model.config)
    # An encoder only prefills, which the CPU kernels may then do in integers.
    is_scaled = format == "bf16" and not config.causal and set(layouts) == {"rotated"}
    with one_torch_thread():
        vectors = {name: store.vector(model.vector(name)) for name in family.vectors(config)}
        weights = {
            name: weight(name)
            for name in Progress(family.matrices(config), f"Converting to {format}")
        }
    return PackedModel(config, format, frozenset(layouts), weights, vectors)


def uncalibrated(source: Source, selection: Selection) -> PackedModel:
    return quantize(FusedSource(source), selection.format, selection.layouts, selection.device)


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Its sums then have one order. And on busy cores, its threads would wait a time slice for each small op."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
