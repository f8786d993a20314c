# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Gumbel-max sampling, with each row spread over many programs. The last to finish a pass decides for all.

The first pass finds the peak and the top-k threshold. Each later one is a round of rejection sampling: it finds the
best score among the tokens likelier than the last round's winner, and their mass. If that mass is short of top-p's,
the last winner was a kept token, and is accepted. So top-p needs no threshold, and rejects at most 1 - p of the time.
"""

import torch
import triton
import triton.language as tl

from llamita.kernels.gpu.chain import follow
from llamita.kernels.gpu.launch import Kernel, Scratch
from llamita.kernels.gpu.split import arrives_last, load_part
from llamita.kernels.ops import Sample

INF = tl.constexpr(float("inf"))
PART = tl.constexpr(2048)  # logits for one program
# Top-k looks only at the runs of logits with the largest peaks.
RUN = tl.constexpr(32)
SHORTLIST = tl.constexpr(128)
ROUNDS = 3  # launches. The last program of the last runs any more by itself

# A row's state. The bar is the logit of the winner so far, and infinite once it is accepted.
# Tokens are exact as floats.
PEAK, GREEDY, FLOOR, BAR, WANTED, STATE = map(tl.constexpr, range(6))


def sample(op: Sample, scratch: Scratch) -> list[Kernel]:
    (rows, vocab), batch = op.logits.shape, op.batch
    grid = rows, triton.cdiv(vocab, PART.value)
    parts = triton.next_power_of_2(grid[1])
    state = scratch.take(torch.float32, rows, STATE.value)
    results = scratch.take(torch.float32, rows, 3, parts)
    run_peaks = scratch.take(torch.float32, rows, parts * PART.value // RUN.value)
    shortlists = scratch.take(torch.int32, rows, SHORTLIST.value)
    arguments = op.logits, vocab, batch.logit_rows, batch.sampling, batch.sampled
    shared = *arguments, state, results, scratch.counters(rows)
    return [
        Kernel(peak_kernel, grid, *shared, run_peaks, shortlists, PARTS=parts, num_warps=8),
        *(
            Kernel(round_kernel, grid, *shared, PARTS=parts, LAST=index == ROUNDS - 1, num_warps=8)
            for index in range(ROUNDS)
        ),
    ]


@triton.jit
def peak_kernel(
    logits,
    vocab,
    live_rows,
    sampling,
    sampled,
    state,
    results,
    counters,
    run_peaks,
    shortlists,
    PARTS: tl.constexpr,
):
    follow()
    row, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if row >= tl.load(live_rows):
        return
    RUNS: tl.constexpr = PART // RUN
    logits += row.to(tl.int64) * vocab
    state += row * STATE
    results += row * 3 * PARTS
    run_peaks += row * PARTS * RUNS
    temperature, top_k = tl.load(sampling + 5 * row), tl.load(sampling + 5 * row + 1)

    token = part * PART + tl.arange(0, PART)
    x = tl.load(logits + token, token < vocab, -INF)
    x = tl.where(x == x, x, INF)
    peak, first = first_largest(x, token)
    tl.store(results + part, peak)
    tl.store(results + PARTS + part, first)
    tl.store(run_peaks + part * RUNS + tl.arange(0, RUNS), tl.max(tl.reshape(x, (RUNS, RUN)), 1))
    if not arrives_last(counters + row, parts):
        return

    each = tl.arange(0, PARTS)
    peaks = tl.where(each < parts, load_part(results + each, each < parts), -INF)
    peak, first = first_largest(peaks, load_part(results + PARTS + each, each < parts).to(tl.int32))
    is_random, floor = (tl.abs(peak) < INF) & (temperature > 0) & (top_k != 1), -INF
    if is_random & (top_k > 0) & (top_k < vocab):
        run = tl.arange(0, PARTS * RUNS)
        highest = tl.where(run < parts * RUNS, load_part(run_peaks + run, run < parts * RUNS), -INF)
        floor = _top_k_floor(logits, vocab, peak, top_k, highest, shortlists + row * SHORTLIST)
    tl.store(sampled + row, tl.where(tl.abs(peak) < INF, first, -1))
    tl.store(state + PEAK, peak)
    tl.store(state + GREEDY, first)
    tl.store(state + FLOOR, floor)
    tl.store(state + BAR, tl.where(is_random, -INF, INF))


@triton.jit
def _top_k_floor(logits, vocab, peak, top_k, run_peaks, shortlist):
    """The k-th largest logit. It is no less than the k-th largest peak, so only runs that reach that can hold it."""
    floor = tl.maximum(_kth_largest(run_peaks, top_k), -3.4e38)
    listed = run_peaks >= floor
    count = tl.sum(listed.to(tl.int32), 0)
    if count <= SHORTLIST:
        places = shortlist + tl.cumsum(listed.to(tl.int32), 0) - 1
        tl.store(places, tl.arange(0, run_peaks.shape[0]), listed)
        tl.debug_barrier()
        place = tl.arange(0, SHORTLIST * RUN)
        token = tl.load(shortlist + place // RUN, place // RUN < count, vocab) * RUN + place % RUN
        floor = _kth_largest(tl.load(logits + token, token < vocab, -INF), top_k)
    else:
        floor = _bisect(logits, vocab, peak, floor, top_k)
    return floor


@triton.jit
def _count(logits, vocab, floor):
    """The number of logits from `floor` up, the least of those logits, and the largest of the others."""
    count = tl.full((PART,), 0.0, tl.float32)
    above, below = count + INF, count - INF
    for start in range(0, vocab, PART):
        token = start + tl.arange(0, PART)
        x = tl.load(logits + token, token < vocab, -INF)
        kept = x >= floor
        count += tl.where(kept, 1.0, 0.0)
        above = tl.minimum(above, tl.where(kept, x, INF))
        below = tl.maximum(below, tl.where(kept, -INF, x))
    return tl.sum(count, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _bisect(logits, vocab, peak, low, wanted):
    """The `wanted`-th largest logit, from `low` up. Each pass moves one bound onto another logit."""
    high = peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        count, above, below = _count(logits, vocab, tl.where(middle > low, middle, high))
        low, high = tl.where(count >= wanted, above, low), tl.where(count >= wanted, high, below)
    return low


@triton.jit
def _kth_largest(values, k):
    """Bit by bit, on integers in the order of the floats. With too few values it is -inf."""
    keys = _same_order(values.to(tl.int32, bitcast=True))
    key = tl.where(tl.sum((keys >= 0).to(tl.int32), 0) >= k, 0, -(2**31))
    for bit in range(31):
        higher = key + (2**30 >> bit)
        key = tl.where(tl.sum((keys >= higher).to(tl.int32), 0) >= k, higher, key)
    return tl.where(key == -(2**31), -INF, _same_order(key).to(tl.float32, bitcast=True))


@triton.jit
def _same_order(bits):
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def round_kernel(
    logits,
    vocab,
    live_rows,
    sampling,
    sampled,
    state,
    results,
    counters,
    PARTS: tl.constexpr,
    LAST: tl.constexpr,
):
    follow()
    row, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if row >= tl.load(live_rows):
        return
    logits += row.to(tl.int64) * vocab
    state += row * STATE
    results += row * 3 * PARTS
    settings, bar, wanted = sampling + 5 * row, tl.load(state + BAR), tl.load(state + WANTED)
    if bar == INF:
        return
    mass, score, winner = _round(logits, vocab, part, part + 1, settings, state, bar)
    tl.store(results + part, mass)
    tl.store(results + PARTS + part, score)
    tl.store(results + 2 * PARTS + part, winner)
    if not arrives_last(counters + row, parts):
        return

    each = tl.arange(0, PARTS)
    mass = tl.sum(load_part(results + each, each < parts), 0)
    scores = load_part(results + PARTS + each, each < parts)
    winners = load_part(results + 2 * PARTS + each, each < parts)
    score, winner = first_largest(scores, winners.to(tl.int32))
    wanted = tl.where(bar == -INF, tl.load(settings + 2) * mass, wanted)
    bar = _judge(logits, settings, state, sampled + row, bar, wanted, mass, score, winner)
    if LAST:
        while bar < INF:
            mass, score, winner = _round(logits, vocab, 0, parts, settings, state, bar)
            bar = _judge(logits, settings, state, sampled + row, bar, wanted, mass, score, winner)
    else:
        tl.store(state + BAR, bar)
        tl.store(state + WANTED, wanted)


@triton.jit
def _judge(logits, settings, state, sampled, bar, wanted, mass, score, winner):
    """Gives the row to the round's winner, unless the last one is accepted. Returns the next bar."""
    replaced = (bar == -INF) | (mass >= wanted)
    winner = tl.where(score > 0, winner, tl.load(state + GREEDY).to(tl.int32))
    tl.store(sampled, winner, replaced)
    logit = tl.load(logits + winner)
    return tl.where(
        replaced & (tl.load(settings + 2) < 1) & (logit < tl.load(state + PEAK)), logit, INF
    )


@triton.jit
def _round(logits, vocab, first_part, end_part, settings, state, bar):
    """Of the top-k tokens above `bar`: their mass, and the best score of those that min-p keeps, with its token."""
    peak = tl.load(state + PEAK)
    floor = tl.load(state + FLOOR)
    sharpness = 1 / tl.maximum(tl.load(settings), 1e-30)
    min_p, key = tl.load(settings + 3), _mix((tl.load(settings + 4) * 2.0**24).to(tl.uint32))
    mass = tl.full((PART,), 0.0, tl.float32)
    best = tl.full((PART,), 0.0, tl.float32)
    winner = tl.arange(0, PART)
    for part in range(first_part, end_part):
        token = part * PART + tl.arange(0, PART)
        x = tl.load(logits + token, token < vocab, -INF)
        weight = tl.where((x >= floor) & (x > bar), tl.exp((x - peak) * sharpness), 0.0)
        score = tl.where(weight >= min_p, weight / _noise(key, token), 0.0)
        mass += weight
        best, winner = tl.maximum(best, score), tl.where(score > best, token, winner)
    top_score, top_token = first_largest(best, winner)
    return tl.sum(mass, 0), top_score, top_token


@triton.jit
def _noise(key, token):
    """As `reference.noise`. The small values win, and 1 - chance would round them away, so those take a series."""
    chance = (_mix(key + token.to(tl.uint32) * 0x9E3779B1) >> 1 | 1).to(tl.float32) * 2.0**-31
    tail = 1 / 3 + chance * (1 / 4 + chance * (1 / 5 + chance * (1 / 6)))
    series = chance * (1 + chance * (1 / 2 + chance * tail))
    return tl.where(chance < 1 / 16, series, -tl.log(1 - chance))


@triton.jit
def _mix(bits):
    bits = (bits ^ bits >> 16) * 0x7FEB352D
    bits = (bits ^ bits >> 15) * 0x846CA68B
    return bits ^ bits >> 16


@triton.jit
def first_largest(values, tokens):
    largest = tl.max(values, 0)
    return largest, tl.min(tl.where(values == largest, tokens, 2**30), 0)
