# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The ops around sampling: penalties, bias and masks before it, and logprobs after it."""

import triton
import triton.language as tl

from llamita.kernels import sampling, token_tables
from llamita.kernels.gpu.chain import follow
from llamita.kernels.gpu.launch import Kernel
from llamita.kernels.gpu.sample import INF, PART, first_largest
from llamita.kernels.ops import ProcessLogits, TopLogprobs

IS_END, ONCE = tl.constexpr(token_tables.IS_END), tl.constexpr(token_tables.ONCE)
DISCOURAGED = tl.constexpr(token_tables.DISCOURAGED)
# The columns of Batch.processing.
(
    PENALIZED,
    MASKED,
    SCORED,
    SEQUENCE,
    REPETITION,
    PRESENCE,
    FREQUENCY,
    BELOW_MIN_TOKENS,
    FIRST_DRAFT,
    DRAFTS,
    TOP_LOGPROBS,
    TARGET,
    COLUMNS,
) = map(tl.constexpr, range(len(sampling.COLUMN) - sampling.SAMPLING_COLUMNS + 1))


def process_logits(op: ProcessLogits) -> Kernel:
    (rows, vocab), batch, tables = op.logits.shape, op.batch, op.tables
    return Kernel(
        process_kernel,
        (rows, triton.cdiv(vocab, PART.value)),
        *(op.logits, op.out, vocab, batch.logit_rows),
        *(batch.processing, batch.drafts),
        *(tables.counts, tables.bias, tables.masks, tables.width),
        num_warps=8,
    )


def top_logprobs(op: TopLogprobs) -> Kernel:
    (rows, vocab), batch = op.logits.shape, op.batch
    return Kernel(
        logprobs_kernel,
        (rows,),
        *(op.logits, vocab, batch.logit_rows, batch.processing),
        *(batch.sampled, batch.logprobs, batch.logprobs.device.stride(0)),
        PARTS=triton.next_power_of_2(triton.cdiv(vocab, PART.value)),
        num_warps=8,
    )


@triton.jit
def process_kernel(logits, out, vocab, live_rows, processing, drafts, counts, bias, masks, width):
    follow()
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(live_rows):
        return
    settings = processing + row * COLUMNS
    token = tl.program_id(1) * PART + tl.arange(0, PART)
    inside = token < vocab
    x = tl.load(logits + row * vocab + token, inside, 0.0)
    if tl.load(settings + PENALIZED) != 0:
        at = tl.load(settings + SEQUENCE).to(tl.int64) * width + token
        entry = tl.load(counts + at, inside, 0)
        drafts += tl.load(settings + FIRST_DRAFT).to(tl.int32)
        for index in range(tl.load(settings + DRAFTS).to(tl.int32)):
            entry += tl.where(token == tl.load(drafts + index), ONCE, 0)
        count, is_end = (entry // ONCE).to(tl.float32), entry & IS_END
        penalty = tl.where(entry != is_end, tl.load(settings + REPETITION), 1.0)
        added = tl.load(bias + at, inside, 0.0)
        lowered = added - tl.load(settings + PRESENCE) - tl.load(settings + FREQUENCY) * count
        added = tl.where(count > 0, lowered, added)
        if tl.load(settings + BELOW_MIN_TOKENS) != 0:
            added = tl.where(is_end != 0, DISCOURAGED, added)
        x = tl.where(x > 0, x / penalty, x * penalty) + added
    if tl.load(settings + MASKED) != 0:
        word = tl.load(masks + row * (width // 32) + token // 32, inside, 0)
        x = tl.where((word >> token % 32 & 1) != 0, x, x - INF)  # NaN stays NaN
    tl.store(out + row * vocab + token, x, inside)


@triton.jit
def logprobs_kernel(
    logits, vocab, live_rows, processing, sampled, out, out_stride, PARTS: tl.constexpr
):
    """One pass finds the total and each part's peak. Each of the likeliest tokens then takes reading one part."""
    follow()
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(live_rows):
        return
    settings, chosen = processing + row * COLUMNS, tl.load(sampled + row)
    if (tl.load(settings + SCORED) == 0) | (chosen < 0):
        return
    logits, out, parts = logits + row * vocab, out + row * out_stride, tl.arange(0, PARTS)
    peaks, totals = tl.full((PARTS,), -INF, tl.float32), tl.full((PARTS,), 0.0, tl.float32)
    for part in range(tl.cdiv(vocab, PART)):
        token = part * PART + tl.arange(0, PART)
        x = tl.load(logits + token, token < vocab, -INF)
        part_peak = tl.maximum(tl.max(x, 0), -3.4e38)
        peaks = tl.where(parts == part, part_peak, peaks)
        totals = tl.where(parts == part, tl.sum(tl.exp(x - part_peak), 0), totals)
    peak = tl.max(peaks, 0)
    log_total = tl.log(tl.sum(totals * tl.exp(peaks - peak), 0))

    target = tl.load(settings + TARGET).to(tl.int32)
    tl.store(out, tl.load(logits + tl.where(target < 0, chosen, target)) - peak - log_total)
    last, winner = peak, tl.full((), -1, tl.int32)
    for place in range(tl.load(settings + TOP_LOGPROBS).to(tl.int32)):
        best, best_part = first_largest(peaks, parts)
        token = best_part * PART + tl.arange(0, PART)
        x = tl.load(logits + token, token < vocab, -INF)
        unlisted = (x == best) & (token > tl.where(best < last, -1, winner))
        last, winner = best, tl.min(tl.where(unlisted, token, vocab - 1), 0)
        tl.store(out + 1 + 2 * place, winner.to(tl.float32))
        tl.store(out + 2 + 2 * place, best - peak - log_total)
        rest = tl.where((x < best) | ((x == best) & (token > winner)), x, -INF)
        peaks = tl.where(parts == best_part, tl.max(rest, 0), peaks)
