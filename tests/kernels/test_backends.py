"""The suite that all backends share: each one in the registry, on each instruction set here, against the reference."""

from functools import cache

import pytest
import torch

from llamita.kernels.cpu import library
from llamita.kernels.device import probe
from llamita.kernels.dispatch.plan import Bound, Plan
from llamita.kernels.formats import E4M3_MAX
from llamita.kernels.memory.batch import Batch, Chunk
from llamita.kernels.memory.paged import BLOCK, layer_caches, padded_head_dim
from llamita.kernels.memory.weights import WeightStore, interleave_gate_up
from llamita.kernels.ops import Attention, Embed, Gather, Linear, Norm, RopeStore, Sample
from llamita.kernels.reference import Reference
from llamita.kernels.registry import BACKENDS, Registry

FORMATS = ("fp8", "int8", "fp6", "bf16")


class Subject:
    """A backend on a device, with what a test needs to build its operands."""

    def __init__(self, kind, name, device):
        self.name, self.device = name, device
        self.backend = Registry(device).get(kind, name)
        self.dtype = torch.float32 if device.kind == "cpu" else torch.bfloat16
        self.store = WeightStore(device, {self.backend.layout or "rows"})

    def random(self, *shape, dtype=None):
        return torch.randn(shape).to(self.device.kind, dtype or self.dtype)

    def batch(self, chunks, sampling=None):
        batch = Batch(self.device, 512, 64, 16, 1024)
        batch.fill(chunks)
        if sampling:
            batch.sampling.host[: len(sampling)] = sampling
        batch.upload()
        return batch

    def rows(self, count, sampling=None):
        return self.batch([Chunk([0] * count, 0, range(16), min(count, 64))], sampling)

    def caches(self, kv_heads, head_dim, blocks, copies=1):
        """Layer 1 of 2, so that strides matter. What no step wrote is NaN, as a failed request may leave it."""
        size = blocks * 2 * kv_heads * 2 * BLOCK * padded_head_dim(head_dim)
        for _ in range(copies):
            memory = torch.zeros(size, dtype=torch.bfloat16, device=self.device.kind)
            cache = layer_caches(memory, 2, kv_heads, head_dim, 2 if self.device.kind == "cpu" else 1)[1]
            junk = torch.full((blocks * BLOCK, kv_heads, head_dim), torch.nan, device=self.device.kind)
            cache.write(torch.arange(blocks * BLOCK, device=self.device.kind), junk, junk)
            yield cache

    def run(self, op, config=None):
        Plan([Bound(op, self.name, self.backend.bind(op, config), False)], self.device).run()

    def run_reference(self, op):
        Reference(self.device).bind(op)()

    def need(self, format):
        if reason := self.backend.unavailable(format):
            pytest.skip(reason)


@cache
def subjects(kind):
    found = {}
    for name in BACKENDS[kind]:
        isas = library.supported_isas(library.load()) if name == "native" and library.load() else ["auto"]
        for isa in isas:
            device = probe("cpu" if name == "native" else "auto", threads=3, isa=isa)
            # cublaslt refuses to serve on a CPU, but its tensor logic runs there.
            if name == "cublaslt" or (name != "reference" and not Registry(device).unavailable(kind, name, "fp8")):
                found[name if isa == "auto" else f"{name}-{isa}"] = (kind, name, device)
    return found


@pytest.fixture(params=subjects("linear"))
def linear(request):
    torch.manual_seed(0)
    return Subject(*subjects("linear")[request.param])


@pytest.fixture(params=subjects("attention"))
def attention(request):
    torch.manual_seed(0)
    return Subject(*subjects("attention")[request.param])


def assert_close(actual, expected, rounding=2**-8):
    """Within what rounding the operands allows: a few times `rounding` of the values' typical size."""
    actual, expected = actual.float(), expected.float()
    torch.testing.assert_close(actual, expected, rtol=4 * rounding, atol=4 * rounding * expected.square().mean() ** 0.5)


def bucket(rows):
    return 1 << (rows - 1).bit_length()


def test_the_native_kernels_were_built():
    assert "native-portable" in subjects("linear") or torch.cuda.is_available()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "norm", "bias", "epilogue"),
    [
        (1, 576, 96, True, False, "store"),
        (3, 70, 33, False, True, "add"),
        (7, 130, 50, True, True, "swiglu"),
        (16, 64, 7, False, False, "add"),
        (29, 200, 48, True, False, "swiglu"),
        (141, 8, 65, True, True, "store"),
    ],
)
def test_linear(linear, format, rows, inputs, outputs, norm, bias, epilogue):
    linear.need(format)
    join = interleave_gate_up if epilogue == "swiglu" else lambda halves: halves[0]
    values = join([torch.randn(outputs, inputs) / inputs**0.5 for _ in range(2)])
    weight = linear.store.matrix(values, format, join([torch.randn(outputs) for _ in range(2)]) if bias else None)
    x = linear.random(bucket(rows), inputs, dtype=torch.float32 if norm else None)
    x[rows:] = torch.nan
    norm = Norm(linear.store.vector(torch.rand(inputs) + 0.5), 1e-5) if norm else None
    before = linear.random(bucket(rows), outputs, dtype=torch.float32 if epilogue == "add" else None)
    live = linear.rows(rows).rows

    expected = Linear("test", x, weight, before.clone(), live, norm, epilogue)
    linear.run_reference(expected)
    for config in (None, *linear.backend.configs(expected)):
        op = Linear("test", x, weight, before.clone(), live, norm, epilogue)
        linear.run(op, config)
        # scaled_mm rounds the activations to FP8.
        assert_close(op.out[:rows], expected.out[:rows], 2**-4 if linear.name == "scaled_mm" else 2**-8)


@pytest.mark.parametrize("format", FORMATS[:3])
@pytest.mark.parametrize("rows", [1, 64])
def test_every_code_is_read_exactly(linear, format, rows):
    linear.need(format)
    codes = torch.arange(256, dtype=torch.uint8)
    e2m3 = torch.tensor([step / 8 if step < 16 else step / 4 - 2 if step < 24 else step / 2 - 8 for step in range(32)])
    numbers, largest = {
        "fp8": (codes.view(torch.float8_e4m3fn).float().nan_to_num(0), E4M3_MAX),
        "int8": (codes.view(torch.int8).float().clamp(min=-127), 127),
        "fp6": (torch.cat([e2m3, -e2m3]).repeat(4), 7.5),
    }[format]
    values = torch.stack([numbers.roll(shift) for shift in range(64)], dim=1)
    values[:, -1] = largest  # which makes every scale 1
    x = torch.eye(64, dtype=linear.dtype, device=linear.device.kind)[:rows]
    out = linear.random(rows, 256, dtype=torch.float32)
    linear.run(Linear("test", x, linear.store.matrix(values, format), out, linear.rows(rows).rows))
    if (linear.device.isa, format) == ("avx2", "fp8"):  # its int16 weights count in steps of 1/32
        values = (values * 32 + 0.5).floor() / 32
    # scaled_mm's scale for the activations is 1/448, which float32 rounds.
    torch.testing.assert_close(out.cpu(), values.T[:rows], rtol=1e-6 if linear.name == "scaled_mm" else 0, atol=0)


@pytest.mark.parametrize("format", ["int8", "bf16"])
def test_embed_and_gather(linear, format):
    table = linear.store.matrix(torch.randn(75, 70), format)
    batch = linear.batch([Chunk([74, 0, 31, 32, 5], 0, [0], 2), Chunk(list(range(40, 54)), 3, [1], 1)])
    out, expected, last = (linear.random(rows, 70, dtype=torch.float32) for rows in (32, 32, 4))
    linear.run(Embed(table, out, batch))
    linear.run_reference(Embed(table, expected, batch))
    assert torch.equal(out[:19], expected[:19])
    linear.run(Gather(out, last, batch))
    assert torch.equal(last[:3], out[[3, 4, 18]])


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 64), (2, 2, 10), (5, 1, 80)])
def test_rope_store(linear, heads, kv_heads, head_dim):
    chunks = [Chunk([0] * 37, 30, [5, 1, 3], 0), Chunk([0], 6, [0], 0), Chunk([0] * 2, 0, [4], 0)]
    batch = linear.batch(chunks)
    angles = linear.random(80, head_dim // 2, dtype=torch.float32)
    rotation = torch.stack([angles.cos(), angles.sin()], dim=1)
    qkv = linear.random(64, heads + 2 * kv_heads, head_dim)
    op, expected = (RopeStore(qkv.clone(), rotation, cache, batch) for cache in linear.caches(kv_heads, head_dim, 6, 2))
    linear.run(op)
    linear.run_reference(expected)
    assert_close(op.qkv[:40, :heads], expected.qkv[:40, :heads])
    for chunk, (_, context, blocks) in zip(chunks, batch.spans(), strict=True):
        for pair in zip(*(each.cache.read(blocks, context, torch.float32) for each in (op, expected)), strict=True):
            assert_close(*(stored[:, chunk.start :] for stored in pair))
            assert pair[0][:, : chunk.start].isnan().all()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "sequences"),
    [
        (9, 3, 64, [(1, 1)]),
        (6, 2, 64, [(1, 600), (5, 258), (1, 32)]),
        (2, 2, 10, [(45, 45), (1, 77), (20, 300)]),
        (7, 1, 80, [(16, 264)]),
        (4, 1, 128, [(70, 290)]),
    ],
)
def test_attention(attention, heads, kv_heads, head_dim, sequences):
    free = torch.randperm(40).tolist()
    tables = [[free.pop() for _ in range(-(-context // BLOCK))] for _, context in sequences]
    chunks = [Chunk([0] * new, total - new, table, 0) for (new, total), table in zip(sequences, tables, strict=True)]
    batch, rows = attention.batch(chunks), sum(new for new, _ in sequences)
    (cache,) = attention.caches(kv_heads, head_dim, 40)
    query = (attention.random(bucket(rows), heads + 2, head_dim) * 2).bfloat16().to(attention.dtype)[:, :heads]

    expected = []
    for span, context, blocks in batch.spans():
        keys, values = (attention.random(context, kv_heads, head_dim, dtype=torch.bfloat16) for _ in range(2))
        positions = torch.arange(context, device=keys.device)
        cache.write(blocks[positions // BLOCK] * BLOCK + positions % BLOCK, keys, values)
        keys, values = (each.double().repeat_interleave(heads // kv_heads, dim=1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", query[span].double(), keys) / head_dim**0.5
        scores.masked_fill_(positions > positions[context - len(query[span]) :, None], -torch.inf)
        expected.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1))

    out = attention.random(bucket(rows), heads * head_dim)
    op = Attention(query, cache, out, batch, bucket(max(256, *(context for _, context in sequences))))
    # On a GPU these two store scores in bf16. The scores that carry the weight are 4 to 8 here, so they move by up to
    # 2^-6, and exp turns that into a relative error of the same size.
    rounds_scores = attention.name in ("naive", "cublaslt") and attention.dtype == torch.bfloat16
    for config in (None, *attention.backend.configs(op)):
        out.fill_(torch.nan)
        attention.run(op, config)
        assert_close(out[:rows], torch.cat(expected), 2**-6 if rounds_scores else 2**-7)


def sampled(subject, run, logits, settings):
    batch = subject.rows(len(settings), settings)
    run(Sample(logits.to(subject.device.kind), batch))
    return batch.sampled.device[: len(settings)].tolist()


@pytest.mark.parametrize("vocab", [5, 1000, 8195])
def test_sample(linear, vocab):
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 3, 1, 0), (1, 0, 0.9, 0), (2, 0, 1, 0.2), (1.3, 40, 0.6, 0.01)]
    filters += [(1, 1, 1, 0), (1e-6, 0, 1, 0)]
    settings = [(*each, uniform) for each in filters for uniform in torch.rand(2).tolist()]
    logits = torch.randn(len(settings), vocab) * 3
    logits[:, 1] = -torch.inf
    kept = logits.clone()
    assert sampled(linear, linear.run, logits, settings) == sampled(linear, linear.run_reference, logits, settings)
    assert torch.equal(logits, kept)


def test_sample_at_the_edges(linear):
    logits = torch.full((8, 300), -torch.inf)
    logits[:3, [7, 20, 290]] = 1.0
    logits[3:, 5] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 0])
    logits[3, 9] = 1.0
    logits[7, 6] = -1.0
    top = 1 - 2**-24
    settings = [(0, 0, 1, 0, 0.5), (1, 0, 1, 0, 0), (1, 0, 1, 0, top), (0, 0, 1, 0, 0), (1, 0, 1, 0, 0.5)]
    settings += [(1, 0, 1, 0, 0.5), (1, 50, 0.5, 1, top), (1, 0, 0, 0, top)]
    for run in (linear.run, linear.run_reference):
        assert sampled(linear, run, logits, settings) == [7, 7, 290, -1, -1, -1, 5, 5]
