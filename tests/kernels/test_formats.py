"""What each weight format keeps, and how many bytes it takes."""

from functools import partial

import pytest
import torch

from llamita.kernels import formats
from llamita.kernels.cpu import library
from llamita.kernels.device import probe
from llamita.kernels.errors import LlamitaError
from llamita.kernels.formats.fp8 import recover
from llamita.kernels.layouts.paged import BLOCK, head_bytes, layer_caches
from llamita.kernels.layouts.rotated import decode
from llamita.kernels.layouts.rotation import rotate
from llamita.kernels.packing.rotated import encode, encode_natively, signs
from llamita.kernels.packing.weight_store import WeightStore
from llamita.kernels.registry import Registry


@pytest.fixture
def values():
    return (
        torch.randn(70, 200, generator=torch.Generator().manual_seed(0))
        * torch.logspace(-4, 2, 70)[:, None]
    )


def dense(weight):
    return torch.cat([weight.dense(rows) for rows in weight.slices()])[: weight.outputs]


@pytest.mark.parametrize(
    ("format", "error"), [("bf16", 0.002), ("int8", 0.01), ("fp8", 0.032), ("fp6", 0.036)]
)
def test_both_layouts_hold_the_same_values_near_the_originals(values, format, error):
    values[5] = 0
    rows = dense(WeightStore(probe("cpu"), {"rows"}).matrix(values, format))
    if format != "fp6":  # tiles have no group scales
        assert torch.equal(rows, dense(WeightStore(probe("cpu"), {"tiles"}).matrix(values, format)))
    assert ((rows - values).norm(dim=1) <= error * values.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("format", "bits", "layouts"),
    [
        ("bf16", 16, {"tiles"}),
        ("bf16", 16, {"rows", "tiles"}),
        ("int8", 8, {"rows", "tiles"}),
        ("fp8", 8, {"tiles"}),
        ("fp8", 8, {"rows", "tiles"}),
        ("fp6", 6.25, {"rows"}),
    ],
)
def test_every_copy_is_counted(format, bits, layouts):
    weight = WeightStore(probe("cpu"), layouts).matrix(torch.randn(64, 128), format)
    assert weight.nbytes == len(layouts) * 64 * 128 * bits / 8 + 64 * 4


def test_fp8_is_e4m3_with_a_scale_for_each_row(values):
    codes, scale, _ = formats.get("fp8").plain.quantize(values)
    assert codes.dtype == torch.float8_e4m3fn
    assert torch.equal(codes.float().abs().amax(dim=1), torch.full((70,), 448.0))
    assert torch.equal(scale, values.abs().amax(dim=1) / 448)


def test_fp8_values_survive_and_their_codes_fill_the_range(values):
    scale = torch.full((70,), 0.7)
    values = (values / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale[
        :, None
    ]
    weight = recover(values, scale)
    assert torch.equal(formats.get("fp8").plain.dequantize(weight), values)
    peaks = weight.codes.float().abs().amax(dim=1)
    assert ((peaks >= 224) | (peaks == 0)).all()


@pytest.mark.parametrize(
    ("format", "bits", "error"),
    [("int8", 8, 0.01), ("fp8", 8, 0.029), ("fp6", 6, 0.03), ("int5", 5, 0.052), ("int4", 4, 0.1)],
)
def test_a_rotated_weight_takes_its_bits_and_reads_back_untransformed(format, bits, error):
    values = torch.randn(64, 576, generator=torch.Generator().manual_seed(0)) ** 3
    values[5] = 0
    weight = WeightStore(probe("cpu"), {"rotated"}).matrix(values, format)
    assert weight.nbytes == 64 * 576 * bits / 8 + 64 * 4 + 576 * 4
    assert (dense(weight) - values).norm() < error * values.norm()
    assert not dense(weight)[5].any()


def test_rotated_fp8_and_fp6_hold_only_values_of_their_formats():
    e4m3, e2m3 = (
        torch.tensor([formats.get(name).levels.values]).float() for name in ("fp8", "fp6")
    )
    assert torch.equal(e4m3.to(torch.float8_e4m3fn).float(), e4m3)
    codec = formats.get("fp6").plain
    assert torch.equal(codec.dequantize(codec.quantize(e2m3 / 8)), e2m3 / 8)


def test_balancing_spends_precision_on_the_inputs_that_are_large():
    torch.manual_seed(0)
    values, sizes = torch.randn(64, 256), torch.ones(256).index_fill(0, torch.arange(4), 100)
    store, x = WeightStore(probe("cpu"), {"rotated"}), torch.randn(50, 256) * sizes
    plain, balanced = (
        store.matrix(values, "int4", input_squares=each) for each in (None, sizes**2)
    )
    assert (x @ (dense(balanced) - values).T).norm() < 0.3 * (x @ (dense(plain) - values).T).norm()


@pytest.mark.parametrize("width", [32, 96, 576, 1088, 2048])
def test_the_rotation_keeps_lengths_and_undoes_itself(width):
    matrix = rotate(torch.eye(width))
    torch.testing.assert_close(matrix, matrix.T)
    torch.testing.assert_close(rotate(matrix), torch.eye(width))
    assert matrix.abs().max() < 0.19


def test_a_backend_that_does_not_declare_the_rotation_gets_the_matrix_as_it_is(values):
    alone, beside = (
        WeightStore(probe("cpu"), each).matrix(values, "int8")
        for each in ({"rows"}, {"rows", "rotated"})
    )
    assert torch.equal(alone.copies["rows"].data, beside.copies["rows"].data) and torch.equal(
        alone.scale, beside.scale
    )


def test_a_backend_refuses_by_name_what_it_cannot_read():
    registry = Registry(probe("cpu"))
    assert registry.unavailable("linear", "native", "f32") == "it has no kernel for f32 weights"
    backend = registry.get("linear", "reference")  # which claims every format, as a user's own may
    backend.layout, backend.kv_formats = lambda format: "rows", ["bf16"]
    assert (
        registry.unavailable("linear", "reference", "int4") == "it has no kernel for int4 weights"
    )
    assert (
        registry.unavailable("linear", "reference", "int8", "int8")
        == "it has no kernel for int8 KV"
    )


@pytest.mark.parametrize("head_dim", [64, 80])
def test_the_int8_kv_takes_about_half_the_bytes_and_is_near_even_with_a_large_channel(head_dim):
    assert head_bytes("int8", head_dim) < 0.54 * head_bytes("bf16", head_dim)
    torch.manual_seed(0)
    memory = torch.zeros(2 * 3 * BLOCK * head_bytes("int8", head_dim), dtype=torch.int8)
    (cache,) = layer_caches(memory, 1, 3, head_dim, "cpu")
    keys, values = torch.randn(2, 50, 3, head_dim)
    keys[..., 7] = 30
    cache.write(torch.arange(50), keys, values)
    read_keys, read_values = (
        each.transpose(0, 1) for each in cache.read(torch.arange(2), 50, torch.float32)
    )
    assert (read_keys - keys).std() < 0.02 and (read_values - values).std() < 0.007


def test_a_library_that_lacks_a_field_is_refused():
    with pytest.raises(LlamitaError, match="was built from other source"):
        library.ThreadPool(library.load(), "portable", 1).bind({"a_later_field": 1}, None)


def test_the_top_bit_of_a_six_bit_code_is_its_sign():
    tables = [
        levels.values
        for name in formats.NAMES
        if (levels := formats.get(name).levels) and levels.bits == 6
    ]
    assert tables and all(
        values[32:] == tuple(-value for value in values[:32]) for values in tables
    )


@pytest.mark.parametrize("format", [name for name in formats.NAMES if formats.get(name).levels])
@pytest.mark.parametrize("width", [64, 576, 2048, 17 * 64])
def test_the_native_encoder_gives_torchs_codes(format, width):
    torch.manual_seed(0)
    levels, balance = formats.get(format).levels, signs(width) * (torch.rand(width) + 0.5)
    values = torch.randn(64, width)
    values[0], values[1] = 0, rotate(torch.randn(width) ** 3) * balance
    ours, theirs = (
        decode(*encoder(values, balance, levels), levels)
        for encoder in (partial(encode_natively, library.load()), encode)
    )
    # Only a value on the edge between two levels may differ.
    assert (~torch.isclose(ours, theirs, rtol=1e-3, atol=0)).sum() <= ours.numel() / 2000
