"""What changes from step to step. Plans are bound to these buffers, and a step only rewrites their contents."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llamita.kernels.device import Device, upload
from llamita.kernels.layouts.paged import BLOCK, blocks_for
from llamita.kernels.recurrent import StateSlots, StateTable
from llamita.kernels.sampling import COLUMN, MAX_TOP_LOGPROBS, SAMPLING_COLUMNS

MAX_SHORT_QUERY = 8  # tokens, such as one and its drafts, that a decode kernel takes


class Segment(NamedTuple):
    """The tokens that one sequence adds in a step: a chunk of its prompt, or a token and its drafts."""

    tokens: Sequence[int]
    start: int  # the position of the first; the KV of all before it is in `blocks`
    blocks: Sequence[int]
    logits: int  # how many of the last tokens need logits
    adapter: int = 0  # none
    state: StateSlots | None = None


class Decodes(NamedTuple):
    """Sequences that each add one token and need its logits, as arrays."""

    # In a staged step they are not sampled yet, so these are their rows of the last step's logits.
    tokens: Sequence[int] | NDArray[np.int32]
    positions: NDArray[np.int32]
    context: int  # of the longest, after the step
    blocks: NDArray[np.int32]  # a row for each
    adapters: NDArray[np.int32] | None
    states: Sequence[StateSlots] = ()


class StepInputs(NamedTuple):
    """The decodes' rows come before the segments'."""

    segments: Sequence[Segment]
    decodes: Decodes | None
    params: NDArray[np.float32]  # a RowParams for each row of logits
    drafts: Sequence[int] = ()


def leading_short(segments: Sequence[Segment]) -> int:
    """How many of the first segments are short enough for a decode kernel."""
    long = (place for place, each in enumerate(segments) if len(each.tokens) > MAX_SHORT_QUERY)
    return next(long, len(segments))


class Field(NamedTuple):
    """One array as the host writes it and as kernels read it. On a CPU they are the same memory."""

    host: NDArray[Any]
    device: Tensor


class Batch:
    """Its fields lie in one buffer, so that a step is one copy."""

    def __init__(
        self,
        device: Device,
        max_rows: int,
        max_logit_rows: int,
        max_sequences: int,
        max_context: int,
        state_slots: int = 0,
    ):
        max_blocks, logprobs = blocks_for(max_context), 1 + 2 * MAX_TOP_LOGPROBS
        words = 100 + 7 * max_rows + (4 + len(COLUMN) + logprobs) * max_logit_rows
        words += (4 + max_blocks) * max_sequences
        self._host = torch.zeros(words, dtype=torch.int32, pin_memory=device.kind == "cuda")
        self._device = self._host.to(device.kind)
        self._words = self._host.numpy().data
        self._taken, field = 0, self._field

        self.sampled = field(max_logit_rows)  # a token, or -1 if the logits are not finite
        self._sampled_on_host = torch.from_numpy(self.sampled.host)
        self.logprobs = field(max_logit_rows, logprobs, dtype=torch.float32)
        self._first_input = self._taken

        self.rows, self.logit_rows, self.sequences = field(1), field(1), field(1)  # counts
        self.tokens, self.positions = field(max_rows), field(max_rows)
        self.kv_indices = field(max_rows)  # where its KV goes: block * BLOCK + offset
        self.short_rows = field(1)  # those of the decodes, and of the `leading_short` segments
        self.row_sequences = field(max_rows)
        self.token_types = field(max_rows)  # which only an encoder writes
        self.adapters, self.logit_adapters = field(max_rows), field(max_logit_rows)
        self.logit_index = field(max_logit_rows)  # the row that each logit row comes from
        # The two parts of each logit row's RowParams.
        self.sampling = field(max_logit_rows, SAMPLING_COLUMNS, dtype=torch.float32)
        self.processing = field(max_logit_rows, len(COLUMN) - SAMPLING_COLUMNS, dtype=torch.float32)
        self.drafts = field(max_logit_rows)
        self.query_start = field(max_sequences + 1)
        self.cached = field(max_sequences)  # each sequence's length before this step
        self.context = field(max_sequences)  # and after it
        self.state_sources, self.state_saves = field(max_sequences), field(max_rows)
        self.block_table = field(max_sequences, max_blocks)

        for_states = self.state_sources, self.state_saves, self.query_start, self.cached
        self._states = StateTable(state_slots, *(each.host for each in for_states))
        self._numbers = np.arange(max(max_rows, max_sequences) + 1, dtype=np.int32)
        self._decodes = 0
        advancing = self.tokens, self.positions, self.cached, self.context, self.kv_indices
        self._advancing = [each.host.data for each in advancing]

    def fill(self, segments: Sequence[Segment], decodes: Decodes | None = None) -> None:
        first = self._decodes = len(decodes.positions) if decodes else 0
        if decodes:
            self._fill_decodes(decodes)
        rows, logit_rows = self._fill_segments(segments, first) if segments else (first, first)
        self.rows.host[0], self.logit_rows.host[0] = rows, logit_rows
        self.sequences.host[0] = first + len(segments)
        self.short_rows.host[0] = self.query_start.host[first + leading_short(segments)]
        if self._states.slots:
            self._states.fill([*(decodes.states if decodes else ()), *(s.state for s in segments)])

    def advance(self) -> None:
        """Moves a staged step of decodes on by a token, within their blocks."""
        tokens, *counters = self._advancing
        for row in range(self._decodes):  # only small batches repeat, so a loop is quickest
            tokens[row] = row  # its row of the last logits, until `take_staged`
            for counter in counters:
                counter[row] += 1

    def set_params(self, params: NDArray[np.float32], drafts: Sequence[int] = ()) -> None:
        self.sampling.host[: len(params)] = params[:, :SAMPLING_COLUMNS]
        self.processing.host[: len(params)] = params[:, SAMPLING_COLUMNS:]
        if drafts:
            self.drafts.host[: len(drafts)] = drafts

    def upload(self) -> None:
        if self._device is not self._host:
            inputs = self._inputs()
            upload(np.asarray(self._words[inputs]), self._device[inputs])

    def take_staged(self, staged: "Batch") -> None:
        """Takes the next step from a batch of its shape, and gives its decodes the tokens that this one sampled.

        A GPU reads `staged` when it gets that far, so wait for the device before changing it.
        """
        inputs, count = staged._inputs(), staged._decodes
        self._words[inputs] = staged._words[inputs]
        tokens = self._advancing[0]
        # The kernels are waiting, and numpy is slow while the CPU's caches are cold.
        if self._device is self._host:
            sampled = self.sampled.host.data
            for row in range(count):
                tokens[row] = max(sampled[tokens[row]], 0)
            return
        self._device[inputs].copy_(staged._host[inputs], non_blocking=True)
        if count:
            sources = self.tokens.device[:count]
            in_order = tokens[:count] == self._numbers.data[:count]
            new = self.sampled.device[slice(count) if in_order else sources]
            torch.clamp_min(new, 0, out=sources)

    def download(self, logprobs: bool) -> None:
        """Queues the copy of what was sampled. It is on the host once the device has got that far."""
        if self._device is not self._host:
            self._sampled_on_host.copy_(self.sampled.device, non_blocking=True)
            if logprobs:
                torch.from_numpy(self.logprobs.host).copy_(self.logprobs.device, non_blocking=True)

    def per_sequence(self) -> Iterator[tuple[slice, int, Tensor]]:
        """Each sequence's rows, context length and blocks, for backends that loop on the host."""
        starts = self.query_start.host
        for sequence, context in enumerate(self.context.host[: self.sequences.host[0]].tolist()):
            blocks = self.block_table.device[sequence, : blocks_for(context)]
            yield slice(int(starts[sequence]), int(starts[sequence + 1])), context, blocks

    def _inputs(self) -> slice:
        """The block table comes last, and for a long context its idle rows are most of the buffer."""
        sequences, width = self.block_table.host.shape
        idle = (sequences - self.sequences.host.item()) * width
        return slice(self._first_input, self._taken - idle)

    def _fill_decodes(self, decodes: Decodes) -> None:
        tokens, positions, _, blocks, adapters, _ = decodes
        count = len(positions)
        every = self._numbers[:count]
        self.row_sequences.host[:count] = self.logit_index.host[:count] = every
        self.query_start.host[: count + 1] = self._numbers[: count + 1]
        self.tokens.host[:count] = tokens
        self.positions.host[:count] = self.cached.host[:count] = positions
        self.context.host[:count] = positions + 1
        columns, offsets = np.divmod(positions, BLOCK)
        self.kv_indices.host[:count] = blocks[every, columns] * BLOCK + offsets
        self.block_table.host[:count, : blocks.shape[1]] = blocks
        self.adapters.host[:count] = self.logit_adapters.host[:count] = (
            0 if adapters is None else adapters
        )

    def _fill_segments(self, segments: Sequence[Segment], first: int) -> tuple[int, int]:
        """Returns the step's rows and logit rows."""
        row, logit_rows = first, first
        for sequence, (tokens, start, blocks, logits, adapter, _) in enumerate(segments, first):
            rows = slice(row, row := row + len(tokens))
            self.tokens.host[rows] = tokens
            self.row_sequences.host[rows], self.adapters.host[rows] = sequence, adapter
            self.query_start.host[sequence + 1] = row
            self.cached.host[sequence], self.context.host[sequence] = start, start + len(tokens)
            self.block_table.host[sequence, : len(blocks)] = blocks
            if logits:
                own = slice(logit_rows, logit_rows := logit_rows + logits)
                self.logit_index.host[own] = self._numbers[row - logits : row]
                self.logit_adapters.host[own] = adapter
        rows = slice(first, row)
        sequences = self.row_sequences.host[rows].astype(np.intp)
        shifts = self.cached.host - self.query_start.host[:-1]
        positions = self.positions.host[rows] = self._numbers[rows] + shifts[sequences]
        columns, offsets = np.divmod(positions, BLOCK)
        self.kv_indices.host[rows] = self.block_table.host[sequences, columns] * BLOCK + offsets
        return row, logit_rows

    def _field(self, *shape: int, dtype: torch.dtype = torch.int32) -> Field:
        span = slice(self._taken, self._taken + torch.Size(shape).numel())
        self._taken = span.stop + -span.stop % 4  # Triton specializes on 16-byte alignment
        host, device = (
            memory[span].view(dtype).view(shape) for memory in (self._host, self._device)
        )
        return Field(host.numpy(), device)
