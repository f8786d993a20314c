"""The suite that all backends share: each one in the registry, on each instruction set here, against the reference."""

from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from llamita.kernels import formats
from llamita.kernels.batch import Batch, Segment
from llamita.kernels.cpu import library
from llamita.kernels.device import probe
from llamita.kernels.formats.fp8 import E4M3_MAX
from llamita.kernels.layouts.factors import Part
from llamita.kernels.layouts.paged import (
    BLOCK,
    DTYPES,
    Int8Cache,
    head_bytes,
    layer_caches,
    padded_head_dim,
)
from llamita.kernels.layouts.rotation import rotate
from llamita.kernels.layouts.weights import interleave_gate_up
from llamita.kernels.ops import (
    AddNorm,
    AddRows,
    Attention,
    Conv,
    DeltaRule,
    Embed,
    Gate,
    Gather,
    LayerNorm,
    Linear,
    LowRank,
    Norm,
    ProcessLogits,
    RopeStore,
    Sample,
    SigmoidGate,
    TopLogprobs,
)
from llamita.kernels.packing.factors import pack_factors
from llamita.kernels.packing.rotated import signs
from llamita.kernels.packing.weight_store import WeightStore
from llamita.kernels.recurrent import NO_SLOT, StateSlots
from llamita.kernels.reference import Reference, rotated_heads
from llamita.kernels.registry import BACKENDS, Registry
from llamita.kernels.sampling import RowParams
from llamita.kernels.token_tables import DISCOURAGED, TokenTables
from llamita.kernels.torch_attention import GatheredAttention, Sdpa

ANYWHERE = ("cublaslt",)  # it refuses to serve on a CPU, but its tensor logic runs there
# With a CPU's types and layouts they would leave everything to `triton`, so they get an absent GPU.
CHAINS = ("gluon", "cublas")


class Subject:
    """A backend on a device, with what a test needs to build its operands."""

    def __init__(self, kind, name, device):
        self.kind, self.name, self.device = kind, name, device
        self.place = device.reserve(1).device.type  # of its tensors
        self.backend = Registry(device).get(kind, name)
        self.dtype = torch.float32 if device.kind == "cpu" else torch.bfloat16
        self.rounding = 2**-18 if device.kind == "cpu" else 2**-8  # of an op that has no product
        self.store = WeightStore(device, {self.backend.layout("fp8") or "rows"})
        self.rotated_store = WeightStore(device, {"rotated"})

    def random(self, *shape, dtype=None):
        return torch.randn(shape).to(self.place, dtype or self.dtype)

    def batch(self, segments, sampling=None):
        batch = Batch(probe(self.place), 512, 64, 16, 1024, state_slots=16)
        batch.fill(segments)
        if sampling:
            batch.sampling.host[: len(sampling)] = sampling
        batch.upload()
        return batch

    def rows(self, count, sampling=None):
        return self.batch([Segment([0] * count, 0, range(16), min(count, 64))], sampling)

    def caches(self, kv_heads, head_dim, blocks, format, copies=1):
        """Layer 1 of 2, so that strides matter. What no step wrote is NaN, as a failed request may leave it."""
        if format != "bf16":
            self.need("bf16", format)
        size = blocks * 2 * kv_heads * BLOCK * head_bytes(format, head_dim)
        width = padded_head_dim(head_dim)
        transform = torch.randn(2, 2, kv_heads, width) / 2
        transform[:, 0, :, head_dim:] = 0
        transform[:, 1] = (transform[:, 1] / 2).exp() * signs(width)
        transform = transform.to(self.place)
        for _ in range(copies):
            memory = torch.zeros(size, dtype=torch.uint8, device=self.place).view(DTYPES[format])
            cache = layer_caches(memory, 2, kv_heads, head_dim, self.device.kind, transform)[1]
            junk = torch.full((blocks * BLOCK, kv_heads, head_dim), torch.nan, device=self.place)
            cache.write(torch.arange(blocks * BLOCK, device=self.place), junk, junk)
            yield cache

    def run(self, op, config=None):
        self.backend.bind(op, config)()

    def configs(self, op):
        """Those of an op that it leaves to `triton` are tried under that name."""
        return (None,) if self.backend.declines(op) else (None, *self.backend.configs(op))

    def run_reference(self, op):
        Reference(self.device).bind(op)()

    def rounded_inputs(self, op):
        """What the integer kernels make of an op's normed inputs, so that their sums can be held as tightly as floats.

        It is solved for from a product with a simple weight, and must be within the error of 8 bits.
        """
        balance, rows = op.weight.rotated.balance, int(op.live.host[0])
        width = len(balance)
        simple = self.store.matrix(
            rotate(1 - 4 * torch.eye(width)) * signs(width), op.weight.format
        )
        simple = replace(simple, rotated=simple.rotated._replace(balance=balance))
        out = torch.empty(len(op.x), width)
        self.run(Linear("test", op.x, simple, out, op.live, op.norm))
        rounded = torch.linalg.solve(
            simple.dense_rotated(slice(0, width)).double(), out[:rows].double().T
        ).T.float()
        x = F.rms_norm(op.x, op.x.shape[1:], *op.norm) if op.norm else op.x
        exact = rotate(F.pad(x[:rows], (0, width - x.shape[1])) * balance)
        assert ((rounded - exact).abs() <= exact.abs().amax(dim=1, keepdim=True) / 59 + 1e-12).all()
        return rotate(rounded) / balance

    def rounded_queries(self, query, cache):
        """The native kernels round them to 8 bits for the int8 KV, within the limits of their sums."""
        if self.name != "native" or not isinstance(cache, Int8Cache):
            return query
        balance = cache.balance.repeat_interleave(query.shape[1] // cache.kv_heads, dim=0)
        exact = rotate(F.pad(query, (0, -query.shape[2] % 32)) * balance)
        unit, steps = exact.abs().amax(dim=2) / 127, exact.unflatten(2, (-1, 4, 2, 2))
        if self.device.isa in ("avx2", "portable"):
            unit = unit.maximum(steps.sum(dim=5).abs().amax(dim=(2, 3, 4)) / 135)
            unit = unit.maximum(steps.norm(dim=(3, 5)).amax(dim=(2, 3)) / 169)
        rounded = (exact / unit[..., None]).round() * unit[..., None]
        return (rotate(rounded) / balance)[..., : query.shape[2]]

    def need(self, format, kv_format="bf16"):
        reason = Registry(self.device).unavailable(self.kind, self.name, format, kv_format)
        if reason and self.name not in ANYWHERE:
            pytest.skip(reason)

    def matrix(self, values, format, bias=None):
        """The format "exact fp8" stands for a checkpoint that is already in FP8."""
        self.need(format.removeprefix("exact "))
        fp8_scale = values.abs().amax(dim=1) / E4M3_MAX if format == "exact fp8" else None
        input_squares = torch.rand(values.shape[1]) + 0.1
        format = format.removeprefix("exact ")
        return (self.store if formats.get(format).plain else self.rotated_store).matrix(
            values, format, bias, fp8_scale, input_squares
        )


@cache
def subjects(kind):
    found = {}
    for name in BACKENDS[kind]:
        isas = (
            library.supported_isas(library.load())
            if name == "native" and library.load()
            else ["auto"]
        )
        for isa in isas:
            device = probe("cpu" if name == "native" else "auto", threads=3, isa=isa)
            if name in CHAINS and device.kind == "cpu" and find_spec("triton"):
                from gpu.absent_gpu import AbsentGpu

                found[name] = (kind, name, AbsentGpu("sm_90"))
            elif name in ANYWHERE or (
                name != "reference" and not Registry(device).unavailable(kind, name, "fp8")
            ):
                found[name if isa == "auto" else f"{name}-{isa}"] = (kind, name, device)
    return found


def make_subject(monkeypatch, kind, name, device):
    if device.kind == "cuda" and not torch.cuda.is_available():
        from gpu.absent_gpu import stand_in

        stand_in(monkeypatch)
    torch.manual_seed(0)
    return Subject(kind, name, device)


@pytest.fixture(params=subjects("linear"))
def linear(request, monkeypatch):
    return make_subject(monkeypatch, *subjects("linear")[request.param])


@pytest.fixture(params=subjects("attention"))
def attention(request, monkeypatch):
    return make_subject(monkeypatch, *subjects("attention")[request.param])


def assert_close(actual, expected, rounding=2**-8):
    """Within what rounding the operands allows: a few times `rounding` of the values' typical size."""
    actual, expected = actual.float(), expected.float()
    torch.testing.assert_close(
        actual, expected, rtol=4 * rounding, atol=4 * rounding * expected.square().mean() ** 0.5
    )


def bucket(rows):
    return 1 << (rows - 1).bit_length()


def test_the_native_kernels_were_built():
    assert "native-portable" in subjects("linear") or torch.cuda.is_available()


@pytest.mark.parametrize("format", [*formats.NAMES, "exact fp8"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "norm", "bias", "epilogue"),
    [
        (1, 576, 96, True, False, "store"),
        (3, 70, 33, False, True, "add"),
        (7, 130, 50, True, True, "swiglu"),
        (16, 64, 7, False, False, "add"),
        (29, 200, 48, True, False, "swiglu"),
        (141, 8, 65, True, True, "store"),
        (5, 1088, 33, False, False, "store"),
        (53, 832, 33, False, True, "add"),
        (13, 1024, 32, True, False, "add"),
        (9, 72, 70, False, True, "gelu"),
        (21, 320, 32, False, True, "add"),
        (6, 64, 32, True, True, "swiglu"),
    ],
)
def test_linear(linear, format, rows, inputs, outputs, norm, bias, epilogue):
    join = interleave_gate_up if epilogue == "swiglu" else lambda halves: halves[0]
    values = join([torch.randn(outputs, inputs) / inputs**0.5 for _ in range(2)])
    weight = linear.matrix(
        values, format, join([torch.randn(outputs) for _ in range(2)]) if bias else None
    )
    x = linear.random(bucket(rows), inputs, dtype=torch.float32 if norm else None)
    x[rows:] = torch.nan
    norm = Norm(linear.store.vector(torch.rand(inputs) + 0.5), 1e-5) if norm else None
    before = linear.random(
        bucket(rows), outputs, dtype=torch.float32 if epilogue == "add" else None
    )
    live = linear.rows(rows).rows

    expected = Linear("test", x, weight, before.clone(), live, norm, epilogue)
    in_integers = weight.rotated and linear.backend.layout("fp8") == "rotated"
    linear.run_reference(
        replace(expected, x=linear.rounded_inputs(expected), norm=None) if in_integers else expected
    )
    for config in linear.configs(expected):
        op = Linear("test", x, weight, before.clone(), live, norm, epilogue)
        linear.run(op, config)
        # scaled_mm rounds the activations to FP8.
        assert_close(
            op.out[:rows], expected.out[:rows], 2**-4 if linear.name == "scaled_mm" else 2**-8
        )


@pytest.mark.parametrize(("rows", "inputs"), [(1, 70), (29, 1088)])
def test_scaled_bf16_keeps_its_values_and_no_sum_overflows(linear, rows, inputs):
    if linear.name != "native":
        pytest.skip("only the native kernels are given it")
    values = torch.randn(50, inputs) * torch.logspace(-6, 6, 50)[:, None]
    values[0], values[1] = 0, 0.9999  # which rounds up to the largest
    weight = linear.store.matrix(values, "scaled_bf16")
    assert torch.equal(weight.dense(slice(0, 64))[:50], values.bfloat16().float())
    x, out = linear.random(bucket(rows), inputs), torch.empty(bucket(rows), 50)
    x[0] = 0.998
    linear.run(Linear("test", x, weight, out, linear.rows(rows).rows))
    lengths = values.norm(dim=1).clamp(min=1e-30)
    assert_close(out[:rows] / lengths, x[:rows] @ values.bfloat16().float().T / lengths)


@pytest.mark.parametrize("format", ["fp8", "int8", "fp6"])
@pytest.mark.parametrize("rows", [1, 64])
def test_every_code_is_read_exactly(linear, format, rows):
    linear.need(format)
    if linear.backend.layout("fp8") == "rotated" and format != "fp8":
        pytest.skip("it reads them rotated, as the next test checks")
    codes = torch.arange(256, dtype=torch.uint8)
    e2m3 = torch.tensor(
        [
            step / 8 if step < 16 else step / 4 - 2 if step < 24 else step / 2 - 8
            for step in range(32)
        ]
    )
    numbers, largest = {
        "fp8": (codes.view(torch.float8_e4m3fn).float().nan_to_num(0), E4M3_MAX),
        "int8": (codes.view(torch.int8).float().clamp(min=-127), 127),
        "fp6": (torch.cat([e2m3, -e2m3]).repeat(4), 7.5),
    }[format]
    values = torch.stack([numbers.roll(shift) for shift in range(64)], dim=1)
    values[:, -1] = largest  # which makes every scale 1
    x = torch.eye(64, dtype=linear.dtype, device=linear.place)[:rows]
    out = linear.random(rows, 256, dtype=torch.float32)
    linear.run(
        Linear(
            "test",
            x,
            linear.store.matrix(values, format, None, torch.ones(256)),
            out,
            linear.rows(rows).rows,
        )
    )
    if linear.device.isa in (
        "avx2",
        "avx-vnni",
        "avx512-vnni",
    ):  # their int16 weights count in steps of 1/32
        values = (values * 32 + 0.5).floor() / 32
    # scaled_mm's scale for the activations is 1/448, which float32 rounds.
    torch.testing.assert_close(
        out.cpu(), values.T[:rows], rtol=1e-6 if linear.name == "scaled_mm" else 0, atol=0
    )


def hard_rows(width):
    """Rows that press on every limit of sums in 16 bits: few or clustered large values, of one sign or of both."""
    spikes = torch.arange(width) % 64
    patterns = [
        torch.ones(width),
        (spikes < 8) | (spikes // 8 == 2),
        spikes % 16 == 0,
        spikes == 5,
        spikes < 0,
    ]
    patterns += [
        (spikes < 8).float() - (spikes // 8 == 2).float(),
        torch.randn(width) ** 3,
        torch.randn(width),
    ]
    rows = torch.stack([each.float() for each in patterns])
    return torch.cat([rows, -rows])


@pytest.mark.parametrize("format", [name for name in formats.NAMES if formats.get(name).levels])
@pytest.mark.parametrize("rows", [1, 4, 16])
def test_integer_sums_are_exact_for_every_level_and_at_every_limit(linear, format, rows):
    if linear.backend.layout("fp8") != "rotated":
        pytest.skip("it has no integer sums")
    hard, flips = hard_rows(320), signs(320)
    weight = linear.store.matrix(rotate(torch.cat([hard, torch.randn(240, 320)])) * flips, format)
    dense = weight.dense_rotated(slice(0, 256))
    assert {*(dense / weight.scale[:, None]).nan_to_num(0).round().unique().tolist()} == {
        *weight.levels.values,
        0,
    }
    for x in (rotate(hard) * flips).split(rows):
        op = Linear("test", x, weight, torch.empty(rows, 256), linear.rows(rows).rows)
        linear.run(op)
        rounded = rotate(linear.rounded_inputs(op) * flips)
        # A sum that saturated or wrapped would be off by thousands of steps, and a wrong level by tens.
        steps = rounded.abs().amax(dim=1, keepdim=True) / 127 * weight.scale
        # This test's own, which on the largest sums is ten steps.
        float_error = 2e-6 * rounded.abs() @ dense.abs().T
        assert ((op.out - rounded.double() @ dense.double().T).abs() <= steps + float_error).all()


@pytest.mark.parametrize("format", formats.NAMES)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_only(linear, format, bad):
    x, out = linear.random(4, 1088), linear.random(4, 32)
    x[2, 700] = bad
    linear.run(
        Linear("test", x, linear.matrix(torch.randn(32, 1088), format), out, linear.rows(4).rows)
    )
    assert out.isfinite().sum(dim=1).tolist() == [32, 32, 0, 32]


@pytest.mark.parametrize(
    "format", sorted({formats.get(name).of("embedding") for name in formats.NAMES})
)
def test_embed_and_gather(linear, format):
    table = linear.matrix(torch.randn(75, 170), format)
    batch = linear.batch(
        [Segment([74, 0, 31, 32, 5], 0, [0], 2), Segment(list(range(40, 54)), 3, [1], 1)]
    )
    out, expected, last = (linear.random(rows, 170, dtype=torch.float32) for rows in (32, 32, 4))
    linear.run(Embed(table, out, batch))
    linear.run_reference(Embed(table, expected, batch))
    torch.testing.assert_close(out[:19], expected[:19], rtol=0, atol=1e-5 if table.rotated else 0)
    linear.run(Gather(out, last, batch))
    assert torch.equal(last[:3], out[[3, 4, 18]])


def test_gelu_is_the_exact_form(linear):
    values = torch.linspace(-12, 12, 256)
    weight = linear.matrix(torch.zeros(256, 64), "int8", values)
    out = linear.random(1, 256, dtype=torch.float32)
    linear.run(Linear("test", linear.random(1, 64), weight, out, linear.rows(1).rows, None, "gelu"))
    torch.testing.assert_close(out[0].cpu(), F.gelu(values), rtol=0, atol=3e-5)


@pytest.mark.parametrize("width", [70, 384])
def test_add_rows_and_layer_norm(linear, width):
    batch = linear.batch([Segment([0] * 5, 7, [0], 0), Segment([0] * 14, 0, [1], 0)])
    x, table = (linear.random(32, width, dtype=torch.float32) + 3 for _ in range(2))
    gain, bias = (linear.store.vector(torch.randn(width)) for _ in range(2))
    summed = x[:19] + table[[*range(7, 12), *range(14)]]
    linear.run(AddRows(table, batch.positions, x, batch.rows))
    assert torch.equal(x[:19], summed)
    linear.run(LayerNorm(x, Norm(gain, 0.1), bias, batch.rows, out := torch.zeros_like(x)))
    assert torch.equal(x[:19], summed)
    linear.run(LayerNorm(x, Norm(gain, 0.1), bias, batch.rows))
    assert torch.equal(x[:19], out[:19])
    torch.testing.assert_close(x[:19], F.layer_norm(summed, (width,), gain, bias, 0.1))


@pytest.mark.parametrize("epilogue", ["swiglu", "geglu"])
def test_a_gate_is_the_gated_epilogue(linear, epilogue):
    weight = linear.matrix(interleave_gate_up([torch.randn(50, 64) / 4 for _ in range(2)]), "int8")
    x, live = linear.random(8, 64), linear.rows(7).rows
    whole, gated, fused = (linear.random(8, width) for width in (weight.outputs, 50, 50))
    linear.run(Linear("test", x, weight, fused, live, None, epilogue))
    linear.run(Linear("test", x, weight, whole, live))
    linear.run(Gate(whole, gated, live, epilogue))
    assert_close(gated[:7], fused[:7], 0 if linear.name == "native" else 2**-8)
    linear.run_reference(Gate(whole, fused, live, epilogue))
    assert_close(gated[:7], fused[:7], linear.rounding)


def test_add_norm_and_sigmoid_gate(linear):
    x, out = (linear.random(8, 70, dtype=torch.float32) for _ in range(2))
    norm, live = Norm(linear.store.vector(torch.randn(70)), 0.1), linear.rows(7).rows
    summed = out + F.rms_norm(x, (70,), *norm)
    linear.run(AddNorm(x, norm, out, live))
    torch.testing.assert_close(out[:7], summed[:7])
    gates, out = linear.random(8, 70) * 50, linear.random(8, 70)
    gated = out * gates.float().sigmoid()
    linear.run(SigmoidGate(gates, out, live))
    assert_close(out[:7], gated[:7], linear.rounding)


def assert_same_with_state(linear, state_shape, width, make):
    """One sequence starts, one goes on in place and saves around drafts, one leaves a snapshot, and one saves late."""
    segments = [
        Segment([0] * 35, 0, [0, 1], 0, 0, StateSlots(NO_SLOT, {32: 0, 35: 1})),
        Segment([0] * 4, 7, [2], 0, 0, StateSlots(2, {8: 2, 10: 3})),
        Segment([0], 32, [3, 4], 0, 0, StateSlots(4, {33: 5})),
        Segment([0] * 20, 3, [5], 0, 0, StateSlots(7, {4: 8, 23: 7})),
    ]
    before = linear.random(9, 2, *state_shape, dtype=torch.float32)
    ours, expected = (
        make(before.clone()[:, 1], linear.random(64, width), linear.batch(segments))
        for _ in range(2)
    )
    linear.run(ours)
    linear.run_reference(expected)
    assert_close(ours.out[:60], expected.out[:60], linear.rounding)
    assert torch.equal(ours.state[[4, 6]], before[[4, 6], 1])
    return ours.state, expected.state


@pytest.mark.parametrize(
    ("channels", "taps", "gated"), [(70, 3, True), (530, 4, False), (8, 2, True)]
)
def test_conv(linear, channels, taps, gated):
    x = linear.random(64, 3 * channels + 5)[:, : 3 * channels if gated else channels]
    filter, bias = (linear.store.vector(torch.randn(*shape, channels)) for shape in ([taps], []))

    def make(state, out, batch):
        return Conv(x, filter, bias if gated else None, state, out, batch, gated)

    torch.testing.assert_close(
        *assert_same_with_state(linear, (taps - 1, channels), channels, make)
    )


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "value_dim"), [(2, 4, 10, 40), (1, 1, 128, 128)]
)
def test_delta_rule(linear, key_heads, heads, key_dim, value_dim):
    qkv = linear.random(64, 2 * key_heads * key_dim + heads * value_dim)
    gates = linear.random(64, 3 + heads * (value_dim + 2))[:, 3:]
    gates[5, -1], gates[9, -1], qkv[12, :key_dim] = 300, -300, 0
    rates = linear.store.vector(torch.randn(2 * heads) - 1)
    norm = Norm(linear.store.vector(torch.randn(value_dim)), 1e-3)

    def make(state, out, batch):
        return DeltaRule(qkv, gates, rates, norm, state, out, batch)

    shape = heads, -(-value_dim // DeltaRule.STRIP), key_dim, DeltaRule.STRIP
    states = assert_same_with_state(linear, shape, heads * value_dim, make)
    torch.testing.assert_close(
        *(each.transpose(2, 3).flatten(3)[..., :value_dim] for each in states)
    )


@pytest.mark.parametrize(("inputs", "normed"), [(71, True), (576, False)])
def test_low_rank(linear, inputs, normed):
    def part(rank, outputs, *place):
        return Part(
            torch.randn(rank, inputs).bfloat16(), torch.randn(outputs, rank).bfloat16(), *place
        )

    adapters = [
        [],
        [part(16, 40, 0), part(3, 10, 40), part(20, 37, 59)],
        [],
        [part(8, 35, 0, 32), part(1, 35, 16, 32)],
    ]
    choices = [3, 0, 1, 1, 2, 3, *[1] * 13]
    batch = linear.batch(
        [Segment([0], 0, [0], 0, each) for each in choices[:6]] + [Segment([0] * 13, 0, [0], 0, 1)]
    )
    x, before = linear.random(32, inputs), linear.random(32, 96, dtype=torch.float32)
    norm = Norm(linear.store.vector(torch.rand(inputs) + 0.5), 1e-5) if normed else None
    seen = (F.rms_norm(x.float(), (inputs,), *norm) if norm else x.float()).cpu()
    expected = before.to("cpu", copy=True)
    for row, choice in enumerate(choices):
        for down, up, first, pitch in adapters[choice]:
            for index, strip in enumerate((up.float() @ (down.float() @ seen[row])).split(16)):
                expected[row, first + index * pitch :][: len(strip)] += strip
    factors = pack_factors(adapters, torch.bfloat16, linear.store)
    for run in (linear.run, linear.run_reference):
        run(op := LowRank(x, factors, batch.adapters, before.clone(), batch.rows, norm))
        assert_close(op.out[:19].cpu(), expected[:19], 2**-18)
        assert torch.equal(op.out[[1, 4]], before[[1, 4]])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "turned"),
    [(9, 3, 64, 64), (2, 2, 10, 10), (5, 1, 80, 80), (2, 1, 48, 12)],
)
@pytest.mark.parametrize("kv_format", ["bf16", "int8"])
@pytest.mark.parametrize("normed", [False, True])
def test_rope_store(linear, kv_format, normed, heads, kv_heads, head_dim, turned):
    segments = [
        Segment([0] * 37, 30, [5, 1, 3], 0),
        Segment([0], 6, [0], 0),
        Segment([0] * 2, 0, [4], 0),
    ]
    batch = linear.batch(segments)
    angles = linear.random(80, turned // 2, dtype=torch.float32)
    rotation = torch.stack([angles.cos(), angles.sin()], dim=1)
    qkv = linear.random(64, heads + 2 * kv_heads, head_dim)
    caches = list(linear.caches(kv_heads, head_dim, 6, kv_format, 2))
    op, expected = (RopeStore(qkv.clone(), rotation, cache, batch) for cache in caches)
    norm = Norm(linear.store.vector(torch.rand(2 * head_dim) + 0.5), 0.1)
    op.norm = expected.norm = norm if normed else None
    linear.run(op)
    if kv_format == "int8" and linear.dtype == torch.bfloat16:
        # A GPU's kernels leave the rotated keys in `qkv`, and make their codes from there.
        rotated = rotated_heads(expected, batch.positions.device[:40])
        assert_close(op.qkv[:40, :-kv_heads], rotated)
        expected.qkv[:40, :heads] = rotated[:, :heads]
        keys, values = op.qkv[:40, heads:].float().chunk(2, dim=1)
        slots = batch.kv_indices.device[:40]
        # A bf16 value can lie just halfway between two codes, so it is nudged toward the one taken.
        taken = op.cache.read(torch.arange(6, device=linear.place), 6 * BLOCK, torch.float32)[1]
        expected.cache.write(slots, keys, values.lerp(taken.transpose(0, 1)[slots], 1e-3))
    else:
        linear.run_reference(expected)
    assert_close(op.qkv[:40, :heads], expected.qkv[:40, :heads])
    for segment, (_, context, blocks) in zip(segments, batch.per_sequence(), strict=True):
        for pair in zip(
            *(each.cache.read(blocks, context, torch.float32) for each in (op, expected)),
            strict=True,
        ):
            assert_close(*(stored[:, segment.start :] for stored in pair))
            assert pair[0][:, : segment.start].isnan().all()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "sequences", "causal", "window"),
    [
        (9, 3, 64, [(1, 1)], True, 0),
        (6, 2, 64, [(1, 600), (5, 258), (1, 32)], True, 0),
        (2, 2, 10, [(45, 45), (1, 77), (20, 300)], True, 0),
        (7, 1, 80, [(16, 264)], True, 0),
        (4, 1, 128, [(70, 290)], True, 0),
        (8, 1, 64, [(1, 290), (8, 40), (33, 33), (2, 70), (30, 130)], True, 0),
        (2, 2, 32, [(2, 2), (270, 270), (33, 33)], False, 0),
        (4, 2, 64, [(7, 7), (3, 300)], False, 0),
        (4, 1, 32, [(1, 700)], True, 300),
        (4, 1, 32, [(12, 530), (1, 9)], True, 10),
        (2, 1, 10, [(70, 330), (40, 40)], True, 33),
        (3, 1, 32, [(290, 290), (5, 5)], False, 21),
    ],
)
@pytest.mark.parametrize("kv_format", ["bf16", "int8"])
def test_attention(attention, kv_format, heads, kv_heads, head_dim, sequences, causal, window):
    free = torch.randperm(40).tolist()
    tables = [[free.pop() for _ in range(-(-context // BLOCK))] for _, context in sequences]
    segments = [
        Segment([0] * new, total - new, table, 0)
        for (new, total), table in zip(sequences, tables, strict=True)
    ]
    batch, rows = attention.batch(segments), sum(new for new, _ in sequences)
    (cache,) = attention.caches(kv_heads, head_dim, 40, kv_format)
    query = (
        (attention.random(bucket(rows), heads + 2, head_dim) * 2)
        .bfloat16()
        .to(attention.dtype)[:, :heads]
    )

    expected = []
    for span, context, blocks in batch.per_sequence():
        keys, values = (
            attention.random(context, kv_heads, head_dim, dtype=torch.bfloat16) for _ in range(2)
        )
        positions = torch.arange(context, device=keys.device)
        cache.write(blocks[positions // BLOCK] * BLOCK + positions % BLOCK, keys, values)
        if kv_format == "int8":  # how near that is to what was written is in test_formats.py
            keys, values = (
                each.transpose(0, 1) for each in cache.read(blocks, context, torch.float32)
            )
        keys, values = (
            each.double().repeat_interleave(heads // kv_heads, dim=1) for each in (keys, values)
        )
        seen = attention.rounded_queries(query[span], cache).double()
        scores = torch.einsum("qhd,khd->hqk", seen, keys) / head_dim**0.5
        if causal:
            scores.masked_fill_(
                positions > positions[context - len(query[span]) :, None], -torch.inf
            )
        if window:
            distances = positions - positions[context - len(query[span]) :, None]
            scores.masked_fill_(distances.abs() >= window, -torch.inf)
        expected.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1))

    out = attention.random(bucket(rows), heads * head_dim)
    longest = bucket(max(256, *(context for _, context in sequences)))
    op = Attention(query, cache, out, batch, longest, causal, window)
    for config in attention.configs(op):
        out.fill_(torch.nan)
        attention.run(op, config)
        assert_close(out[:rows], torch.cat(expected), 2**-7)


@pytest.mark.parametrize("isa", library.supported_isas(library.load()) if library.load() else [])
@pytest.mark.parametrize("kv_format", ["bf16", "int8"])
@pytest.mark.parametrize(("prompt", "window"), [(1, 0), (40, 0), (1, 300)])
def test_native_attends_to_a_shared_prefix_as_each_sequence_alone(isa, kv_format, prompt, window):
    """They part at a span's end, within a span, and within the first. With the prompt, a task takes all its spans."""
    subject = Subject("attention", "native", probe("cpu", 1, isa))
    (cache,) = subject.caches(2, 64, 96, kv_format)
    cache.write(torch.arange(96 * BLOCK), *torch.randn(2, 96 * BLOCK, 2, 64))
    own, segments = iter(range(24, 96)), []
    # Shared blocks, tokens before the step, and tokens in it.
    others = [(16, 520, 1), (0, 300, 1), (24, 800, 3), (24, 768, 1), (12, 600, 1), (8, 256, 2)]
    for shared, start, new in [*others, (7, 400, 1), (16, 512, prompt), (16, 767, 1)]:
        table = [i if i < shared else next(own) for i in range(-(-(start + new) // BLOCK))]
        segments.append(Segment([0] * new, start, table, 0))

    def attend(segments, query):
        padded = F.pad(query, (0, 0, 0, 0, 0, bucket(len(query)) - len(query)))
        out = torch.empty_like(padded).flatten(1)
        subject.run(Attention(padded, cache, out, subject.batch(segments), 1024, window=window))
        return out[: len(query)]

    queries = [torch.randn(len(segment.tokens), 6, 64) * 2 for segment in segments]
    alone = [attend([segment], query) for segment, query in zip(segments, queries, strict=True)]
    assert torch.equal(attend(segments, torch.cat(queries)), torch.cat(alone))


@pytest.mark.parametrize("isa", library.supported_isas(library.load()) if library.load() else [])
@pytest.mark.parametrize(
    ("heads", "head_dim", "window"), [(3, 64, 0), (7, 80, 0), (1, 128, 0), (1, 32, 150)]
)
def test_native_attends_to_a_prompt_as_to_each_of_its_tokens(isa, heads, head_dim, window):
    """With AVX-512, a prompt's rows lie across the lanes, and a lone token's context does."""
    subject = Subject("attention", "native", probe("cpu", 1, isa))
    (cache,) = subject.caches(1, head_dim, 10, "int8")
    keys, values = torch.randn(2, 297, 1, head_dim) * torch.randn(2, 297, 1, 1).exp()
    cache.write(torch.arange(297), keys, values)
    query = torch.randn(64, heads, head_dim)

    def attend(first, count):
        out = torch.empty(count, heads * head_dim)
        batch = subject.batch([Segment([0] * count, 233 + first, range(10), 0)])
        subject.run(Attention(query[first:][:count], cache, out, batch, 512, window=window))
        return out

    assert torch.equal(attend(0, 64), torch.cat([attend(row, 1) for row in range(64)]))


def test_a_backend_that_has_only_attend_honours_a_window():
    class Own(GatheredAttention):
        def attend(self, query, keys, values):
            return Sdpa(self.device).attend(query, keys, values)

    subject = Subject("attention", "sdpa", probe("cpu"))
    (cache,) = subject.caches(1, 32, 3, "bf16")
    cache.write(torch.arange(90), *torch.randn(2, 90, 1, 32))
    batch = subject.batch([Segment([0] * 8, 82, range(3), 0)])
    op = Attention(torch.randn(8, 2, 32), cache, torch.empty(8, 64), batch, 256, window=11)
    subject.run(expected := replace(op, out=torch.empty(8, 64)))
    Own(subject.device).bind(op)()
    torch.testing.assert_close(op.out, expected.out)


def test_attention_on_the_int8_kv_cannot_overflow(attention):
    """Queries and keys at every limit of their sums, and all the weight of a span on the largest values."""
    (cache,) = attention.caches(1, 64, 8, "int8")
    spikes = torch.arange(64)
    patterns = [spikes >= 0, spikes < 16, spikes % 4 < 2, spikes < 2, spikes == 5, spikes % 16 < 2]
    hard = torch.stack([sign * each.float() for each in patterns for sign in (1, -1)])
    hard, kind = rotate(hard)[:, None].to(attention.place), attention.place
    keys = hard.repeat(22, 1, 1)[:256] * cache.balance + cache.centre
    values = torch.tensor([1.0, -1.0], device=kind).repeat(256, 1, 32)
    values[..., :32] *= torch.arange(256, device=kind)[:, None, None] % 3 - 1
    cache.write(torch.arange(256, device=kind), keys, values)
    query = F.pad(torch.cat([hard / cache.balance, hard * 0]), (0, 0, 0, 0, 0, 8)).to(
        attention.dtype
    )
    batch = attention.batch([Segment([0] * 24, 232, range(8), 0)])
    out = attention.random(32, 64)
    attention.run(Attention(query, cache, out, batch, 256))
    stored = cache.read(torch.arange(8, device=kind), 256, torch.float32)
    visible = torch.ones(24, 256, dtype=torch.bool, device=kind).tril(232)
    exact = F.scaled_dot_product_attention(query[:24].transpose(0, 1).float(), *stored, visible)
    assert_close(out[:24], exact[0], 2**-7)


@pytest.mark.parametrize("size", [1e-20, 1e-3, 1e3, 1e10, 1e20, torch.nan])
def test_attention_on_the_int8_kv_is_right_or_nan_beside_a_value_of_any_size(attention, size):
    """A weight's code takes in its value's scale. Only a value that no model has may give NaN."""
    (cache,) = attention.caches(1, 64, 2, "int8")
    keys, values = attention.random(2, 64, 1, 64, dtype=torch.float32)
    values[37] *= size
    cache.write(torch.arange(64, device=keys.device), keys, values)
    query, out = attention.random(32, 1, 64), attention.random(32, 64)
    batch = attention.batch([Segment([0] * 32, 32, [0, 1], 0)])
    attention.run(Attention(query, cache, out, batch, 256))
    stored = cache.read(torch.arange(2, device=keys.device), 64, torch.float32)
    seen = attention.rounded_queries(query, cache).transpose(0, 1).float()
    visible = torch.ones(32, 64, dtype=torch.bool, device=keys.device).tril(32)
    exact = F.scaled_dot_product_attention(seen, *stored, visible)[0]
    if np.isnan(size):
        assert out[5:].isnan().all()
    elif not (size > 1e10 and out[5:].isnan().all()):
        assert_close(out[:5], exact[:5], 2**-7)
        assert_close(out[5:], exact[5:], 2**-7)


@pytest.mark.parametrize("name", ["naive", "sdpa", "cublaslt"])
def test_scores_keep_their_precision_beside_large_biases(name):
    """With a GPU's bf16 activations. Qwen2's biases put a constant of thousands in every score."""
    subject = Subject("attention", name, probe("auto"))
    (cache,) = subject.caches(1, 64, 2, "bf16")
    query, keys, values = (subject.random(40, 1, 64, dtype=torch.bfloat16) for _ in range(3))
    query[..., 0], keys[..., 0] = 100, 150
    cache.write(torch.arange(40, device=keys.device), keys, values)
    out = torch.empty_like(query).flatten(1)
    subject.run(Attention(query, cache, out, subject.batch([Segment([0] * 40, 0, [0, 1], 0)]), 256))
    exact = F.scaled_dot_product_attention(
        *(each.double().transpose(0, 1) for each in (query, keys, values)), is_causal=True
    )
    assert_close(out, exact[0], 2**-7)


def batch_with_params(subject, all_params, drafts=()):
    batch = subject.rows(len(all_params))
    batch.set_params(np.array(all_params, np.float32), drafts)
    batch.upload()
    return batch


@pytest.mark.parametrize("vocab", [45, 4160])
def test_process_logits(linear, vocab):
    prompt, output, drafts, ends = [0, 7, 7, 9], [9, 3, 3, vocab - 1], [1, 3, 30, 30], {7, 40}
    bias, allowed = {3: 1.5, 8: -100, 40: 5}, torch.rand(vocab) < 0.5
    tables = TokenTables(probe(linear.place), vocab, 3, 8)
    tables.start(2, prompt + output[:2], len(prompt), ends, bias | {vocab + 50: 1})
    tables.count([2, 2, 2], [*output[2:], vocab + 50])
    tables.set_masks(
        dict.fromkeys((1, 4), np.packbits(allowed.numpy(), bitorder="little").tobytes())
    )
    penalized = RowParams(penalized=True, sequence=2, repetition_penalty=1.3)
    penalized = penalized._replace(presence_penalty=0.5, frequency_penalty=-0.2, first_draft=1)
    all_params = [RowParams(), RowParams(masked=True), penalized, penalized._replace(drafts=3)]
    all_params.append(penalized._replace(drafts=1, below_min_tokens=True, masked=True))
    logits = linear.random(8, vocab, dtype=torch.float32)
    out, expected = torch.empty_like(logits), logits.to("cpu", copy=True)
    linear.run(ProcessLogits(logits, out, tables, batch_with_params(linear, all_params, drafts)))

    for row, params in zip(expected, all_params, strict=False):
        generated = output + drafts[1 : 1 + params.drafts]
        for token in {*prompt, *generated, *bias, *ends} if params.penalized else ():
            if token in prompt + generated:
                row[token] *= 1 / 1.3 if row[token] > 0 else 1.3
            added = bias.get(token, 0) - 0.5 * (token in generated) + 0.2 * generated.count(token)
            row[token] += DISCOURAGED if params.below_min_tokens and token in ends else added
        if params.masked:
            row[~allowed] = -torch.inf
    torch.testing.assert_close(out[: len(all_params)].cpu(), expected[: len(all_params)])


@pytest.mark.parametrize("vocab", [20, 8195])
def test_top_logprobs(linear, vocab):
    all_params = [
        RowParams(),
        *(RowParams(scored=True, top_logprobs=top) for top in (0, 1, 20, 20)),
    ]
    all_params.append(RowParams(scored=True, top_logprobs=2, target=vocab - 1))
    batch, logits = batch_with_params(linear, all_params), torch.randn(len(all_params), vocab) * 3
    logits[4] = (logits[4] / 4).round()  # many ties
    batch.sampled.device[: len(all_params)] = 11
    linear.run(TopLogprobs(logits.to(linear.place), batch))
    scored = zip(all_params, logits.log_softmax(dim=1), batch.logprobs.device.cpu(), strict=False)
    for params, logprobs, out in list(scored)[1:]:
        tokens, values = out[1 : 1 + 2 * params.top_logprobs].view(-1, 2).T
        chosen = logprobs[11 if params.target < 0 else params.target]
        assert len(set(tokens.tolist())) == params.top_logprobs
        torch.testing.assert_close(out[0], chosen)
        torch.testing.assert_close(values, logprobs.topk(params.top_logprobs).values)
        torch.testing.assert_close(values, logprobs[tokens.long()])


def sampled(subject, run, logits, settings):
    batch = subject.rows(len(settings), settings)
    run(Sample(logits.to(subject.place), batch))
    return batch.sampled.device[: len(settings)].tolist()


@pytest.mark.parametrize("vocab", [5, 1000, 8195])
def test_sample(linear, vocab):
    filters = [
        (0, 0, 1, 0),
        (1, 0, 1, 0),
        (0.7, 3, 1, 0),
        (1, 0, 0.9, 0),
        (2, 0, 1, 0.2),
        (1.3, 40, 0.6, 0.01),
    ]
    filters += [(1, 1, 1, 0), (1e-6, 0, 1, 0)]
    settings = [(*each, uniform) for each in filters for uniform in torch.rand(2).tolist()]
    logits = torch.randn(len(settings), vocab) * 3
    logits[:, 1] = -torch.inf
    kept = logits.clone()
    ours, expected = (
        sampled(linear, run, logits, settings) for run in (linear.run, linear.run_reference)
    )
    assert ours == expected
    assert torch.equal(logits, kept)


def test_sample_at_the_edges(linear):
    logits = torch.full((8, 300), -torch.inf)
    logits[:3, [7, 20, 290]] = 1.0
    logits[3:, 5] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 0])
    logits[3, 9] = 1.0
    logits[7, 6] = -1.0
    top = 1 - 2**-24
    settings = [
        (0, 0, 1, 0, 0.5),
        (1, 0, 1, 0, 0),
        (1, 0, 1, 0, top),
        (0, 0, 1, 0, 0),
        (1, 0, 1, 0, 0.5),
    ]
    settings += [(1, 0, 1, 0, 0.5), (1, 50, 0.5, 1, top), (1, 0, 0, 0, top)]
    for run in (linear.run, linear.run_reference):
        first, second, third, *rest = sampled(linear, run, logits, settings)
        assert first == 7 and {second, third} <= {7, 20, 290} and rest == [-1, -1, -1, 5, 5]
