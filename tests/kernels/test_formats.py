"""What each weight format keeps, and how many bytes it takes."""

import pytest
import torch

from llamita.kernels.device import probe
from llamita.kernels.formats import dequantize, quantize
from llamita.kernels.memory.weights import WeightStore


@pytest.fixture
def values():
    return torch.randn(70, 200, generator=torch.Generator().manual_seed(0)) * torch.logspace(-4, 2, 70)[:, None]


def dense(weight):
    return torch.cat([weight.dense(rows) for rows in weight.slices()])[: weight.outputs]


@pytest.mark.parametrize(("format", "error"), [("bf16", 0.002), ("int8", 0.01), ("fp8", 0.032), ("fp6", 0.036)])
def test_both_layouts_hold_the_same_values_near_the_originals(values, format, error):
    values[5] = 0
    rows, tiles = (dense(WeightStore(probe("cpu"), {layout}).matrix(values, format)) for layout in ("rows", "tiles"))
    assert torch.equal(rows, tiles)
    assert ((rows - values).norm(dim=1) <= error * values.norm(dim=1)).all()


@pytest.mark.parametrize(("format", "bits"), [("bf16", 16), ("int8", 8), ("fp8", 8), ("fp6", 6.25)])
@pytest.mark.parametrize("layouts", [{"tiles"}, {"rows", "tiles"}])
def test_every_copy_is_counted(format, bits, layouts):
    store = WeightStore(probe("cpu"), layouts)
    weight = store.matrix(torch.randn(64, 128), format)
    assert weight.nbytes == store.nbytes == len(layouts) * 64 * 128 * bits / 8 + 64 * 4


def test_fp8_is_e4m3_with_a_scale_for_each_row(values):
    codes, scale, _ = quantize(values, "fp8")
    assert codes.dtype == torch.float8_e4m3fn
    assert torch.equal(codes.float().abs().amax(dim=1), torch.full((70,), 448.0))
    assert torch.equal(scale, values.abs().amax(dim=1) / 448)


def test_fp8_values_survive_and_their_codes_fill_the_range(values):
    scale = torch.full((70,), 0.7)
    values = (values / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale[:, None]
    weight = quantize(values, "fp8", scale)
    assert torch.equal(dequantize(weight), values)
    peaks = weight.codes.float().abs().amax(dim=1)
    assert ((peaks >= 224) | (peaks == 0)).all()
