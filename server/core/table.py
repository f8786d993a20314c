"""The running sequences, as rows of arrays that a step reads and advances together."""

import numpy as np
from numpy.typing import NDArray

from llamita.kernels.batch import Decodes
from llamita.kernels.layouts.paged import BLOCK, blocks_for
from llamita.kernels.sampling import COLUMN, RowParams
from llamita.model.sampling import random_key, uniform
from llamita.server.core.sequence import Sequence

Rows = NDArray[np.intp]

FEW_DRAWS = 4  # for which Python's integers are quicker than numpy's


class SequenceTable:
    def __init__(self, size: int, context: int) -> None:
        self.sequences = np.full(size, None)
        # The next to be launched. While a step is in flight, it is ahead of `Sequence.computed`.
        self.positions = np.zeros(size, np.int32)
        self.logit_rows = np.zeros(size, np.int32)  # each one's last, in the step in flight
        self.due = np.zeros(size, np.int32)  # the next position after which Python must look at it
        self.penalized: dict[Sequence, int] = {}  # and how many of its tokens are counted
        self.constrained: dict[Sequence, None] = {}
        # It decodes at positions from the first to before the second.
        self.decode_from, self.decode_to = np.zeros((2, size), np.int32)
        self._room = np.zeros(size, np.int32)  # tokens that its blocks hold
        self._blocks = np.zeros((size, blocks_for(context)), np.int32)
        self._adapters = np.zeros(size, np.int32)
        self._draws = np.zeros((size, len(COLUMN)), np.float32)
        self._keys = np.zeros(size, np.uint64)
        self._may_end_from = np.zeros(size, np.int32)
        self._free = list(reversed(range(size)))

    def add(self, sequence: Sequence) -> None:
        row = sequence.row = self._free.pop()
        first = len(sequence.prompt) - 1  # the position that draws its first token
        self.sequences[row], self._adapters[row] = sequence, sequence.adapter
        self._draws[row] = draw = _draw_of(sequence)
        self._keys[row] = random_key(sequence.seed, first)
        self._may_end_from[row] = first + sequence.params.min_tokens
        self.decode_to[row] = first + sequence.max_tokens
        self.set_blocks(sequence)
        self.rewind(sequence)
        if draw.penalized:
            self.penalized[sequence] = 0
        if draw.masked:
            self.constrained[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        row = sequence.row
        self.sequences[row], self.decode_to[row], self._adapters[row] = None, 0, 0
        self.penalized.pop(sequence, None)
        self.constrained.pop(sequence, None)
        self._free.append(row)

    def set_blocks(self, sequence: Sequence) -> None:
        self._blocks[sequence.row, : len(sequence.blocks)] = sequence.blocks
        self._room[sequence.row] = len(sequence.blocks) * BLOCK

    def rewind(self, sequence: Sequence) -> None:
        """To what has been committed. None of its rows may be in flight."""
        self.positions[sequence.row], self.due[sequence.row] = sequence.computed, 0
        self.decode_from[sequence.row] = len(sequence.tokens) - sequence.decoding

    def set_due(self, sequence: Sequence) -> None:
        """When it fills a block, when it opens one, and at its end."""
        position = sequence.computed
        edge = position | BLOCK - 1 if position % BLOCK else position
        last = len(sequence.prompt) + sequence.max_tokens - 2
        self.due[sequence.row] = 0 if sequence.needs_each_token else min(edge, last)

    def decoding(self) -> Rows:
        positions = self.positions
        return ((self.decode_from <= positions) & (positions < self.decode_to)).nonzero()[0]

    def out_of_room(self, rows: Rows) -> list[Sequence]:
        full = (self.positions >= self._room)[rows]
        return self.at(rows[full])

    def steady_steps(self, rows: Rows) -> int:
        """How many steps can follow their next before any needs a block or ends."""
        ends = np.minimum(self.decode_to, (self.positions | BLOCK - 1) + 1)
        return int((ends - self.positions)[rows].min()) - 1

    def at(self, rows: Rows) -> list[Sequence]:
        sequences: list[Sequence] = self.sequences[rows].tolist()
        return sequences

    def decodes(self, rows: Rows, sequences: list[Sequence], ahead: bool) -> Decodes:
        """`ahead` of the step in flight, which is to draw their tokens."""
        positions = self.positions[rows]
        listed = positions.tolist()
        tokens = self.logit_rows[rows] if ahead else [each.tokens[-1] for each in sequences]
        context, adapters = max(listed) + 1, self._adapters[rows]
        blocks = self._blocks[rows, : blocks_for(context)]
        stateful = zip(sequences if sequences[0].state else (), listed, strict=False)
        states = [each.state.plan(at, at + 1) for each, at in stateful if each.state]
        adapted = adapters if np.count_nonzero(adapters) else None
        return Decodes(tokens, positions, context, blocks, adapted, states)

    def draws(self, rows: Rows, positions: NDArray[np.int32]) -> NDArray[np.float32]:
        """For the logits at these positions. A row may come several times."""
        draws, keys = self._draws.take(rows, axis=0), self._keys[rows]
        if len(rows) > FEW_DRAWS:
            draws[:, COLUMN.uniform] = uniform(keys, positions.astype(np.uint64))
        else:
            draws[:, COLUMN.uniform] = list(map(uniform, keys.tolist(), positions.tolist()))
        if self.penalized:
            draws[:, COLUMN.too_early] = positions < self._may_end_from[rows]
        return draws


def _draw_of(sequence: Sequence) -> RowParams:
    params = sequence.params
    penalties = params.repetition_penalty != 1, params.presence_penalty, params.frequency_penalty
    return RowParams(
        params.temperature,
        max(params.top_k, 0),
        params.top_p,
        params.min_p,
        penalized=any((*penalties, params.logit_bias, params.min_tokens)),
        masked=sequence.grammar is not None,
        scored=params.logprobs is not None,
        sequence=sequence.row,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        top_logprobs=params.logprobs or 0,
    )
