"""What changes from step to step. Plans are bound to these buffers, and a step only rewrites their contents."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.memory.paged import BLOCK

NO_SLOT = -1
LONGEST_STREAM_CHUNK = 8  # a token and its drafts


class StateSlots(NamedTuple):
    """Where a chunk's recurrent layers find their state, and where they leave it."""

    source: int  # NO_SLOT starts from zeros
    saves: Mapping[int, int]  # a slot for the state after so many tokens. One may be the source


class Chunk(NamedTuple):
    """The tokens that one sequence adds in a step."""

    tokens: Sequence[int]
    start: int  # the position of the first; the KV of all before it is in `blocks`
    blocks: Sequence[int]
    logits: int  # how many of the last tokens need logits
    adapter: int = 0  # none
    state: StateSlots | None = None

    def state_slots(self, place: int) -> StateSlots:
        """Unless it names others, its state stays in the slot of its place in the step."""
        end = self.start + len(self.tokens)
        return self.state or StateSlots(place if self.start else NO_SLOT, {end: place})


class NextTokens(NamedTuple):
    """A step in which streams of the last one, which had a row each, go on from the tokens that they drew."""

    rows: Sequence[int]  # theirs in the last step
    blocks: Sequence[int]  # that each new token goes into
    sampling: NDArray[np.float32]
    states: Sequence[StateSlots]  # empty if the model has none


def leading_streams(chunks: Sequence[Chunk]) -> int:
    """How many of the first chunks are as short as a stream's."""
    long = (place for place, each in enumerate(chunks) if len(each.tokens) > LONGEST_STREAM_CHUNK)
    return next(long, len(chunks))


class Field(NamedTuple):
    """One array as the host writes it and as kernels read it. On a CPU they are the same memory."""

    host: NDArray[Any]
    device: Tensor


class Batch:
    def __init__(
        self,
        device: Device,
        max_rows: int,
        max_logit_rows: int,
        max_sequences: int,
        max_context: int,
        has_state: bool = False,
    ):
        self._has_state = has_state
        max_blocks = -(-max_context // BLOCK)
        words = 100 + 7 * max_rows + 8 * max_logit_rows + (5 + max_blocks) * max_sequences
        self._host = torch.zeros(words, dtype=torch.int32, pin_memory=device.kind == "cuda")
        self._device = self._host.to(device.kind)
        self._words = self._host.numpy().data
        self._taken = 0
        # Written by Sample: a token, or -1 if the logits are not finite.
        self.sampled = self._field(max_logit_rows)
        self._sampled_on_host = torch.from_numpy(self.sampled.host)
        self._first_input = self._taken
        self.rows, self.logit_rows, self.sequences = (
            self._field(1),
            self._field(1),
            self._field(1),
        )  # live counts
        self.tokens, self.positions, self.slots = (
            self._field(max_rows),
            self._field(max_rows),
            self._field(max_rows),
        )
        self.stream_rows = self._field(1)  # those of the `leading_streams`
        self.row_sequences = self._field(max_rows)
        self.token_types = self._field(max_rows)  # which only an encoder writes
        self.adapters, self.logit_adapters = self._field(max_rows), self._field(max_logit_rows)
        self.logit_index = self._field(max_logit_rows)  # the row that each logit row comes from
        # For each logit row: temperature, top-k (0 for all), top-p, min-p and a uniform draw from [0, 1).
        self.sampling = self._field(max_logit_rows, 5, dtype=torch.float32)
        self._token_sources = self._field(max_sequences)  # the rows of a NextTokens
        self.query_start = self._field(max_sequences + 1)
        self.cached = self._field(max_sequences)  # each sequence's length before this step
        self.context = self._field(max_sequences)  # each sequence's length after this step
        self.state_sources, self.state_saves = self._field(max_sequences), self._field(max_rows)
        self.block_table = self._field(max_sequences, max_blocks)
        most_streams = min(max_rows, max_logit_rows, max_sequences)
        self._drawn_and_tokens = (
            self.sampled.device[:most_streams],
            self.tokens.device[:most_streams],
        )

    def fill(self, chunks: Sequence[Chunk]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        logit_index: list[int] = []
        adapters: list[int] = []
        row_sequences: list[int] = []
        for sequence, (new_tokens, start, blocks, logits, adapter, _) in enumerate(chunks):
            span = range(start, start + len(new_tokens))
            tokens += new_tokens
            positions += span
            adapters += [adapter] * len(span)
            row_sequences += [sequence] * len(span)
            slots += [blocks[position // BLOCK] * BLOCK + position % BLOCK for position in span]
            logit_index += range(len(tokens) - logits, len(tokens))
            self.query_start.host[sequence + 1] = len(tokens)
            self.cached.host[sequence], self.context.host[sequence] = start, span.stop
            self.block_table.host[sequence, : len(blocks)] = blocks
        rows = self.rows.host[0] = len(tokens)
        self.logit_rows.host[0] = len(logit_index)
        self.sequences.host[0] = len(chunks)
        self.stream_rows.host[0] = self.query_start.host[leading_streams(chunks)]
        self.row_sequences.host[:rows] = row_sequences
        self.tokens.host[:rows] = tokens
        self.positions.host[:rows] = positions
        self.slots.host[:rows] = slots
        self.logit_index.host[: len(logit_index)] = logit_index
        self.adapters.host[:rows] = adapters
        self.logit_adapters.host[: len(logit_index)] = [adapters[row] for row in logit_index]
        if self._has_state:
            self._fill_state([chunk.state_slots(place) for place, chunk in enumerate(chunks)])

    def advance(self, last: "Batch", step: NextTokens) -> None:
        """Fills it from a batch of its shape, with no work for each row. `take_staged` puts in the tokens."""
        count = len(step.rows)
        if count != self.rows.host[0]:
            for field in (self.rows, self.logit_rows, self.sequences, self.stream_rows):
                field.host[0] = count
            self.query_start.host[: count + 1] = np.arange(count + 1)
            self.row_sequences.host[:count] = self.logit_index.host[:count] = np.arange(count)
        every = self.row_sequences.host[:count]
        rows = slice(count) if count == last.rows.host[0] else np.array(step.rows)
        positions, blocks = last.context.host[rows], np.array(step.blocks)
        columns, offsets = np.divmod(positions, BLOCK)
        width = max(columns.tolist()) + 1
        self._token_sources.host[:count] = last.row_sequences.host[rows]
        self.positions.host[:count] = self.cached.host[:count] = positions
        self.context.host[:count] = positions + 1
        self.slots.host[:count] = blocks * BLOCK + offsets
        self.adapters.host[:count] = self.logit_adapters.host[:count] = last.adapters.host[rows]
        self.sampling.host[:count] = step.sampling
        self.block_table.host[:count, :width] = last.block_table.host[rows, :width]
        self.block_table.host[every, columns] = blocks
        if self._has_state:
            self._fill_state(step.states)

    def upload(self) -> None:
        if self._device is not self._host:
            inputs = self._inputs()
            _upload(np.asarray(self._words[inputs]), self._device[inputs])

    def set_sampling(self, rows: Sequence[Sequence[float]]) -> None:
        self.sampling.host[: len(rows)] = rows
        if self._device is not self._host:
            _upload(self.sampling.host, self.sampling.device)

    def take_staged(self, staged: "Batch") -> None:
        """Takes the contents of a batch that was advanced from this one, and the tokens that this one drew.

        A GPU reads `staged` when it gets that far, so wait for the device before changing it.
        """
        inputs, count = staged._inputs(), staged.rows.host.data[0]
        self._words[inputs] = staged._words[inputs]
        sources = self._token_sources.host.data
        # The kernels are waiting, and numpy's code has left the caches.
        if self._device is self._host:
            tokens, sampled = self.tokens.host.data, self.sampled.host.data
            for row in range(count):
                tokens[row] = max(sampled[sources[row]], 0)
            return
        self._device[inputs].copy_(staged._host[inputs], non_blocking=True)
        drawn, tokens_on_device = self._drawn_and_tokens
        if sources[count - 1] >= count:  # some stream has left
            drawn = self.sampled.device[self._token_sources.device[: len(drawn)]]
        torch.clamp_min(drawn, 0, out=tokens_on_device)

    def download(self) -> None:
        """Queues the copy of the sampled tokens. They are in `sampled.host` once the device has got that far."""
        if self._device is not self._host:
            self._sampled_on_host.copy_(self.sampled.device, non_blocking=True)

    def spans(self) -> Iterator[tuple[slice, int, Tensor]]:
        """Each live sequence's rows, context length and blocks, for backends that loop on the host."""
        starts = self.query_start.host
        for sequence, context in enumerate(self.context.host[: self.sequences.host[0]].tolist()):
            blocks = self.block_table.device[sequence, : -(-context // BLOCK)]
            yield slice(int(starts[sequence]), int(starts[sequence + 1])), context, blocks

    def _inputs(self) -> slice:
        """The block table comes last, and for a long context its idle rows are most of the buffer."""
        sequences, width = self.block_table.host.shape
        idle = (sequences - self.sequences.host.data[0]) * width
        return slice(self._first_input, self._taken - idle)

    def _fill_state(self, states: Sequence[StateSlots]) -> None:
        self.state_saves.host[: self.rows.host[0]] = NO_SLOT
        for place, (source, saves) in enumerate(states):
            self.state_sources.host[place] = source
            first_row = self.query_start.host[place] - self.cached.host[place]
            for tokens, slot in saves.items():
                self.state_saves.host[first_row + tokens - 1] = slot

    def _field(self, *shape: int, dtype: torch.dtype = torch.int32) -> Field:
        span = slice(self._taken, self._taken + torch.Size(shape).numel())
        self._taken = span.stop + -span.stop % 4  # Triton specializes on 16-byte alignment
        host, device = (
            memory[span].view(dtype).view(shape) for memory in (self._host, self._device)
        )
        return Field(host.numpy(), device)


def _upload(host: NDArray[Any], device: Tensor) -> None:
    """Through a copy, since the host may write the next step's values before the GPU has come to these."""
    pinned = torch.empty(device.shape, dtype=device.dtype, pin_memory=True)
    pinned.numpy()[...] = host  # torch would wake its threads
    device.copy_(pinned, non_blocking=True)
