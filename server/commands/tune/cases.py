"""The steps that `tune` times: one for each bucket of rows and of context that the server can meet."""

import random
from typing import NamedTuple

import torch

from llamita.kernels.batch import Segment
from llamita.kernels.layouts.paged import BLOCK, Int8Cache, blocks_for
from llamita.kernels.sizes import MIN_CONTEXT_BUCKET, doubling
from llamita.model.runner import Runner
from llamita.server.commands.models import Step


class Case(NamedTuple):
    kind: str
    rows: int
    context: int
    steps: list[Step]  # they share their plans, so one choice must suit them all

    @property
    def length(self) -> int:
        """What a rule goes by."""
        return self.context if self.kind == "attention" else self.rows


def cases(runner: Runner) -> list[Case]:
    capacity, rng = runner.capacity, random.Random(0)
    longest = min(runner.max_context, runner.kv.blocks * BLOCK)

    def step(sequences: int, rows: int, context: int) -> Step:
        span, logits = blocks_for(context), min(rows, capacity.logit_rows)
        tables = [list(range(first * span, (first + 1) * span)) for first in range(sequences)]
        return [
            Segment(rng.choices(range(runner.config.vocab), k=rows), context - rows, each, logits)
            for each in tables
        ]

    row_counts = doubling(1, min(capacity.rows, longest))
    found = [Case("linear", rows, rows, [step(1, rows, rows)]) for rows in row_counts]
    for context in doubling(MIN_CONTEXT_BUCKET, longest):
        for rows in (rows for rows in row_counts if rows <= context):
            decodes_fit = (
                1 < rows <= min(capacity.sequences, runner.kv.blocks // blocks_for(context))
            )
            decodes = [step(rows, 1, context)] if decodes_fit else []
            found.append(Case("attention", rows, context, [step(1, rows, context), *decodes]))
    return found


def fill_kv(runner: Runner) -> None:
    """With a few blocks of noise, repeated: attention over zeros would agree with any reference."""
    kind, distinct = runner.device.kind, min(7, runner.kv.blocks)
    kv_indices = torch.arange(distinct * BLOCK, device=kind)
    source = torch.arange(runner.kv.blocks, device=kind) % distinct
    for cache in runner.kv.layers:
        cache.write(
            kv_indices,
            *torch.randn(2, len(kv_indices), cache.kv_heads, cache.head_dim, device=kind),
        )
        scales = [cache.scales] if isinstance(cache, Int8Cache) else []
        for part in (cache.keys, cache.values, *scales):
            part.copy_(part[source])
