"""How large a step may be, and the check of one against it."""

from collections.abc import Sequence
from dataclasses import dataclass

from llamita.kernels.dispatch.buckets import StepShape
from llamita.kernels.errors import LlamitaError
from llamita.kernels.memory.batch import NO_SLOT, Chunk, Decodes, leading_streams
from llamita.kernels.memory.paged import BLOCK
from llamita.kernels.ops import Mix
from llamita.model.config import Config


@dataclass(frozen=True)
class Capacity:
    rows: int = 512  # tokens in a step
    logit_rows: int = 64
    sequences: int = 64
    context: int | None = None  # the model's own, if None
    kv_megabytes: float = 1024
    slots: int | None = None  # for states, if they are not to come out of those megabytes
    # Prompt or draft rows beside one stream, so that it keeps its pace. Each other stream adds one.
    rows_beside_streams: int = 64

    def context_for(self, config: Config) -> int:
        if self.context and self.context > config.max_context:
            raise LlamitaError(
                f"`max_context` is {self.context}: this model allows 1 to {config.max_context}"
            )
        return self.context or config.max_context

    def measure(
        self,
        chunks: Sequence[Chunk],
        config: Config,
        pool_blocks: int,
        pool_slots: int = 0,
        decodes: Decodes | None = None,
    ) -> StepShape:
        """Kernels trust the batch, so every index of a chunk is checked here."""
        rows = logit_rows = count = len(decodes.positions) if decodes else 0
        context = decodes.context if decodes else 0
        max_context = self.context_for(config)
        for tokens, start, blocks, logits, _, _ in chunks:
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
            not 0 < count + len(chunks) <= self.sequences
            or context > max_context
            or rows > self.rows
            or logit_rows > self.logit_rows
        ):
            raise ValueError(
                f"{count + len(chunks)} sequences, {rows} rows and {logit_rows} logit rows do not fit {self}"
            )
        if pool_slots:
            _check_slots(chunks, pool_slots)
        streams = leading_streams(chunks)
        stream_rows = rows - sum(len(chunk.tokens) for chunk in chunks[streams:])
        mix = Mix(stream_rows, len(chunks) - streams)
        return StepShape(rows, logit_rows, context, logit_rows < rows, mix)


def _check_slots(chunks: Sequence[Chunk], pool_slots: int) -> None:
    for place, chunk in enumerate(chunks):
        source, saves = chunk.state_slots(place)
        if not NO_SLOT <= source < pool_slots or not all(
            0 < tokens - chunk.start <= len(chunk.tokens) and 0 <= slot < pool_slots
            for tokens, slot in saves.items()
        ):
            raise ValueError("a state is outside the pool, or is saved outside its chunk")
