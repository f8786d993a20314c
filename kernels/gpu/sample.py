# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The unkeyed draw, on the device: one program a row, and no sort. Top-k and top-p find thresholds by bisection."""

import triton
import triton.language as tl

from llamita.kernels.gpu.chain import follow
from llamita.kernels.gpu.launch import Kernel
from llamita.kernels.ops import Sample

INF = tl.constexpr(float("inf"))


def sample(op: Sample) -> Kernel:
    (rows, vocab), batch = op.logits.shape, op.batch
    arguments = op.logits, vocab, batch.logit_rows.device, batch.sampling.device, batch.sampled.device
    return Kernel(sample_kernel, (rows,), *arguments, CHUNK=min(8192, triton.next_power_of_2(vocab)), num_warps=16)


@triton.jit
def sample_kernel(logits, vocab, live_rows, sampling, sampled, CHUNK: tl.constexpr):
    follow()
    row = tl.program_id(0)
    if row >= tl.load(live_rows):
        return
    logits += row.to(tl.int64) * vocab
    settings = sampling + 5 * row
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    token, peak, floor = _extremes(logits, vocab, CHUNK)
    if tl.abs(peak) == INF:
        token = -1
    elif (temperature > 0) & (top_k != 1):
        sharpness = 1 / tl.maximum(temperature, 1e-30)
        if (top_k > 0) & (top_k < vocab):  # with no sharpness every token weighs 1, so mass is a count
            floor = threshold(logits, vocab, peak, 0.0, floor, top_k, CHUNK)
        if top_p < 1:
            mass, _, _ = _mass(logits, vocab, peak, sharpness, floor, CHUNK)
            floor = threshold(logits, vocab, peak, sharpness, floor, top_p * mass, CHUNK)
        min_p = tl.load(settings + 3)
        if min_p > 0:
            floor = tl.maximum(floor, peak + tl.minimum(tl.log(min_p), 0.0) * temperature)
        mass, _, _ = _mass(logits, vocab, peak, sharpness, floor, CHUNK)
        token = _draw(logits, vocab, peak, sharpness, floor, tl.load(settings + 4) * mass, CHUNK)
    tl.store(sampled + row, token)


@triton.jit
def _extremes(logits, vocab, CHUNK: tl.constexpr):
    """The first largest logit's token and value, where NaN counts as infinity, and the least logit above -inf."""
    high, low, best = tl.full((CHUNK,), -INF, tl.float32), tl.full((CHUNK,), INF, tl.float32), tl.arange(0, CHUNK)
    for start in range(0, vocab, CHUNK):
        token = start + tl.arange(0, CHUNK)
        x = tl.load(logits + token, token < vocab, -INF)
        x = tl.where(x == x, x, INF)
        best = tl.where(x > high, token, best)
        high, low = tl.maximum(high, x), tl.minimum(low, tl.where(x > -INF, x, INF))
    peak = tl.max(high, 0)
    return tl.min(tl.where(high == peak, best, vocab), 0), peak, tl.min(low, 0)


@triton.jit
def _mass(logits, vocab, peak, sharpness, floor, CHUNK: tl.constexpr):
    """The weight of the logits from `floor` up, the least of those logits, and the largest of the others."""
    mass = tl.full((CHUNK,), 0.0, tl.float32)
    above, below = mass + INF, mass - INF
    for start in range(0, vocab, CHUNK):
        token = start + tl.arange(0, CHUNK)
        x = tl.load(logits + token, token < vocab, -INF)
        kept = x >= floor
        mass += _weight(x, peak, sharpness, floor)
        above, below = tl.minimum(above, tl.where(kept, x, INF)), tl.maximum(below, tl.where(kept, -INF, x))
    return tl.sum(mass, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def threshold(logits, vocab, peak, sharpness, low, wanted, CHUNK: tl.constexpr):
    """The largest logit, from `low` up, that keeps the wanted mass. Each pass moves one bound onto another logit."""
    high = peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        mass, above, below = _mass(logits, vocab, peak, sharpness, tl.where(middle > low, middle, high), CHUNK)
        low, high = tl.where(mass >= wanted, above, low), tl.where(mass >= wanted, high, below)
    return low


@triton.jit
def _draw(logits, vocab, peak, sharpness, floor, target, CHUNK: tl.constexpr):
    """The first kept token at which the running weight passes `target`, or the last if rounding leaves it short."""
    first, last, before = tl.full((CHUNK,), 2**30, tl.int32), tl.full((CHUNK,), 0, tl.int32), 0.0
    for start in range(0, vocab, CHUNK):
        token = start + tl.arange(0, CHUNK)
        weight = _weight(tl.load(logits + token, token < vocab, -INF), peak, sharpness, floor)
        first = tl.where((weight > 0) & (before + tl.cumsum(weight, 0) > target), tl.minimum(first, token), first)
        last = tl.where(weight > 0, token, last)
        before += tl.sum(weight, 0)
    return tl.minimum(tl.min(first, 0), tl.max(last, 0))


@triton.jit
def _weight(x, peak, sharpness, floor):
    return tl.where(x >= floor, tl.exp((tl.maximum(x, floor) - peak) * sharpness), 0.0)
