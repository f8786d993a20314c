"""The running sequences, as arrays that a step reads and advances together."""

import numpy as np
from numpy.typing import NDArray

from llamita.kernels.batch import Decodes
from llamita.kernels.layouts.paged import BLOCK, blocks_for
from llamita.kernels.sampling import COLUMN, RowParams
from llamita.model.rng import random_key, uniform
from llamita.server.core.sequence import Sequence

Indices = NDArray[np.intp]  # of sequences in the table

FEW_ROWS = 4  # for which Python's integers are quicker than numpy's


class SequenceTable:
    def __init__(self, size: int, context: int) -> None:
        self.sequences = np.full(size, None)
        # The next to be launched. While a step is in flight, it is ahead of `Sequence.computed`.
        self.positions = np.zeros(size, np.int32)
        self.last_logit_row = np.zeros(size, np.int32)  # in the step in flight
        # It is decoding at positions from the first to before the second.
        self.decode_from, self.decode_to = np.zeros((2, size), np.int32)
        self.penalized: dict[Sequence, int] = {}  # and how many of its tokens are counted
        self.constrained: dict[Sequence, None] = {}  # by a grammar
        self._allocated = np.zeros(size, np.int32)  # tokens that its blocks hold
        self._blocks = np.zeros((size, blocks_for(context)), np.int32)
        self._adapters = np.zeros(size, np.int32)
        self._params = np.zeros((size, len(COLUMN)), np.float32)
        self._random_keys = np.zeros(size, np.uint64)
        self._may_end_from = np.zeros(size, np.int32)
        self._free = list(reversed(range(size)))

    def add(self, sequence: Sequence) -> None:
        index = sequence.index = self._free.pop()
        first = len(sequence.prompt) - 1  # the position that samples its first token
        self.sequences[index], self._adapters[index] = sequence, sequence.adapter
        self._params[index] = params = _params_of(sequence)
        self._random_keys[index] = random_key(sequence.seed, first)
        self._may_end_from[index] = first + sequence.params.min_tokens
        self.decode_to[index] = first + sequence.max_tokens
        self.set_blocks(sequence)
        self.rewind(sequence)
        if params.penalized:
            self.penalized[sequence] = 0
        if params.masked:
            self.constrained[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        index = sequence.index
        self.sequences[index], self.decode_to[index], self._adapters[index] = None, 0, 0
        self.penalized.pop(sequence, None)
        self.constrained.pop(sequence, None)
        self._free.append(index)

    def set_blocks(self, sequence: Sequence) -> None:
        self._blocks[sequence.index, : len(sequence.blocks)] = sequence.blocks
        self._allocated[sequence.index] = len(sequence.blocks) * BLOCK

    def rewind(self, sequence: Sequence) -> None:
        """To what has been committed. None of its rows may be in flight."""
        self.positions[sequence.index], sequence.fast_path_until = sequence.computed, 0
        self.decode_from[sequence.index] = len(sequence.tokens) - sequence.decoding

    def decoding(self) -> Indices:
        positions = self.positions
        return ((self.decode_from <= positions) & (positions < self.decode_to)).nonzero()[0]

    def needing_a_block(self, indices: Indices) -> list[Sequence]:
        full = (self.positions >= self._allocated)[indices]
        return self.at(indices[full])

    def steady_steps(self, indices: Indices) -> int:
        """How many steps can follow their next before any needs a block or ends."""
        ends = np.minimum(self.decode_to, (self.positions | BLOCK - 1) + 1)
        return int((ends - self.positions)[indices].min()) - 1

    def at(self, indices: Indices) -> list[Sequence]:
        sequences: list[Sequence] = self.sequences[indices].tolist()
        return sequences

    def decodes(self, indices: Indices, sequences: list[Sequence], ahead: bool) -> Decodes:
        """`ahead` of the step in flight, which is to sample their tokens."""
        positions = self.positions[indices]
        tokens = self.last_logit_row[indices] if ahead else [each.tokens[-1] for each in sequences]
        context, adapters = max(positions.tolist()) + 1, self._adapters[indices]
        blocks = self._blocks[indices, : blocks_for(context)]
        adapted = adapters if np.count_nonzero(adapters) else None
        return Decodes(tokens, positions, context, blocks, adapted)

    def params(self, indices: Indices, positions: NDArray[np.int32]) -> NDArray[np.float32]:
        """A RowParams for the logits at each of these positions. An index may come several times."""
        params, keys = self._params.take(indices, axis=0), self._random_keys[indices]
        if len(indices) > FEW_ROWS:
            params[:, COLUMN.uniform] = uniform(keys, positions.astype(np.uint64))
        else:
            params[:, COLUMN.uniform] = list(map(uniform, keys.tolist(), positions.tolist()))
        if self.penalized:
            params[:, COLUMN.below_min_tokens] = positions < self._may_end_from[indices]
        return params


def _params_of(sequence: Sequence) -> RowParams:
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
        sequence=sequence.index,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        top_logprobs=params.logprobs or 0,
    )
