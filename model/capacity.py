"""How large a step may be, and the check of one against it."""

from collections.abc import Sequence
from dataclasses import dataclass

from llamita.kernels.batch import Decodes, Segment, leading_short
from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.paged import BLOCK
from llamita.kernels.ops import Mix, StepShape
from llamita.model.config import Config


@dataclass(frozen=True)
class Capacity:
    rows: int = 512  # tokens in a step
    logit_rows: int = 64
    sequences: int = 64
    context: int | None = None  # the model's own, if None
    kv_megabytes: float = 1024
    slots: int | None = None  # for states, if they are not to come out of those megabytes
    # Prompt or draft rows beside one decode, so that it keeps its pace. Each other decode adds one.
    rows_beside_decodes: int = 64

    def context_for(self, config: Config) -> int:
        if self.context and self.context > config.max_context:
            raise LlamitaError(
                f"`max_context` is {self.context}: this model allows 1 to {config.max_context}"
            )
        return self.context or config.max_context

    def measure(
        self,
        segments: Sequence[Segment],
        config: Config,
        pool_blocks: int,
        decodes: Decodes | None = None,
    ) -> StepShape:
        """Kernels trust the batch, so every index of a segment is checked here."""
        rows = logit_rows = count = len(decodes.positions) if decodes else 0
        context = decodes.context if decodes else 0
        max_context = self.context_for(config)
        for tokens, start, blocks, logits, _, _ in segments:
            end = start + len(tokens)
            if not (
                0 <= start < end <= min(max_context, len(blocks) * BLOCK)
                and 0 <= logits <= len(tokens)
            ):
                raise ValueError(
                    f"positions {start} to {end} do not fit the context, the blocks or the logit count"
                )
            if (
                min(tokens) < 0
                or max(tokens) >= config.vocab
                or min(blocks) < 0
                or max(blocks) >= pool_blocks
            ):
                raise ValueError("a token is outside the vocabulary, or a block outside the pool")
            rows, logit_rows, context = rows + len(tokens), logit_rows + logits, max(context, end)
        if (
            not 0 < count + len(segments) <= self.sequences
            or context > max_context
            or rows > self.rows
            or logit_rows > self.logit_rows
        ):
            raise ValueError(
                f"{count + len(segments)} sequences, {rows} rows and {logit_rows} logit rows do not fit {self}"
            )
        short = leading_short(segments)
        short_rows = rows - sum(len(segment.tokens) for segment in segments[short:])
        mix = Mix(short_rows, len(segments) - short)
        return StepShape(rows, logit_rows, context, logit_rows < rows, mix)
