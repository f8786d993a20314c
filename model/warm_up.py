"""Runs a step of each usual size, so that no request waits for a kernel to compile or a graph to be recorded."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from llamita.kernels.batch import MAX_SHORT_QUERY, Segment
from llamita.kernels.layouts.paged import BLOCK, blocks_for
from llamita.kernels.recurrent import StateSlots
from llamita.kernels.sampling import RowParams
from llamita.kernels.sizes import (
    FEW_LOGIT_ROWS,
    MANY_ROWS,
    MIN_CONTEXT_BUCKET,
    doubling,
    power_of_two,
    quarter_octave,
)
from llamita.model.encoder_runner import EncoderRunner
from llamita.model.runner import Runner
from llamita.model.utils.progress import Progress

LONGEST_CONTEXT = 4096
STEP_SECONDS = 0.004  # that a decode may wait for a prompt beside it
FEWEST_ROWS_BESIDE_DECODES = 64
SMALL_MODEL_BYTES = 128 << 20

# Held for each step, while other models are serving.
Turn = Callable[[], AbstractContextManager[None]]


def warm_up(runner: Runner, turn: Turn = nullcontext) -> None:
    """It overwrites the first block and slot of the KV pool."""
    warm, sizes = set(), set()
    for segments in Progress(list(_usual_steps(runner)), "Warming up"):
        with turn():
            plans, size = runner.plans(segments), (len(segments), len(segments[-1].tokens))
            # With no graph to record, one context is enough.
            if plans not in warm and (size not in sizes or plans.forward.program.asynchronous):
                _run(runner, segments)
        warm.add(plans)
        sizes.add(size)


def warm_up_encoder(runner: EncoderRunner, turn: Turn = nullcontext) -> None:
    """A few texts, and then many."""
    longest, most = min(runner.step_rows, runner.max_context), runner.capacity.sequences
    for rows in Progress(_row_counts(runner.step_rows), "Warming up"):
        for texts in {-(-rows // longest), min(FEW_LOGIT_ROWS + 1, rows)}:
            if texts <= most and (length := rows // texts) <= longest:
                with turn():
                    runner.run([_segment(length, length, 0)] * texts, [0] * (length * texts))


def estimate_rows_beside_decodes(runner: Runner) -> int:
    """On a CPU: a model far smaller than 135M takes as many rows of a prompt as cost the same."""
    times_smaller = SMALL_MODEL_BYTES // runner.weights_bytes
    return FEWEST_ROWS_BESIDE_DECODES * max(times_smaller, 1)


def measure_rows_beside_decodes(runner: Runner) -> int:
    """The most rows of a prompt that keep a step to a few milliseconds, or to twice the time of the fewest."""
    most = min(runner.capacity.rows, _longest(runner))
    chosen, limit = FEWEST_ROWS_BESIDE_DECODES, None
    for rows in doubling(min(chosen, most), most):
        seconds = min(_run(runner, [_segment(rows, rows, 1)]) for _ in range(3))
        limit = limit or max(STEP_SECONDS, 2 * seconds)
        if seconds > limit:
            break
        chosen = max(chosen, rows)
    return chosen


def _usual_steps(runner: Runner) -> Iterator[list[Segment]]:
    """Decodes, a prompt, and a prompt beside decodes. The largest come first, so that scratch memory never grows."""
    capacity, longest = runner.capacity, _longest(runner)
    most_decodes = min(capacity.sequences, capacity.logit_rows)
    for rows in _row_counts(capacity.rows):
        any_context = rows > MANY_ROWS and runner.device.kind == "cuda"
        for context in doubling(longest if any_context else MIN_CONTEXT_BUCKET, longest):
            decode = _segment(1, context, 1)
            if rows <= most_decodes:
                yield [decode] * rows
            yield [_segment(min(rows, context), context, 1)]
            # The finer buckets beside decodes need no other kernels, and each only a graph.
            beside = most_decodes > 1 and rows == power_of_two(rows)
            for count in doubling(1, most_decodes - 1) if beside else ():
                if MAX_SHORT_QUERY < rows - count <= min(context, capacity.rows // 2):
                    yield [*[decode] * count, _segment(rows - count, context, 1)]


def _row_counts(most: int) -> list[int]:
    return sorted({min(quarter_octave(rows), most) for rows in range(1, most + 1)}, reverse=True)


def _longest(runner: Runner) -> int:
    return min(LONGEST_CONTEXT, runner.max_context, runner.kv.blocks * BLOCK)


def _segment(rows: int, context: int, logits: int) -> Segment:
    blocks = [0] * blocks_for(context)
    return Segment([0] * rows, context - rows, blocks, logits, 0, StateSlots(0, {}))


def _run(runner: Runner, segments: list[Segment]) -> float:
    began = time.perf_counter()
    runner.run_segments(segments, [RowParams()] * sum(segment.logits for segment in segments))
    return time.perf_counter() - began
