"""What the ops after the head read: each row's settings, each sequence's token counts, and the grammars' masks."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llamita.kernels.device import Device

MAX_TOP_LOGPROBS = 20
# An entry of the counts has two flags, and above them how often the token was generated.
IN_PROMPT, IS_END, ONCE = 1, 2, 4
DISCOURAGED = -1e9  # not infinite, so that a finished schema can still end before min_tokens


class RowParams(NamedTuple):
    """The settings of one row of logits, all as float32. By default it is greedy."""

    # Batch.sampling, for Sample.
    temperature: float = 0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1
    min_p: float = 0
    uniform: float = 0  # from [0, 1)
    # Batch.processing, for ProcessLogits and TopLogprobs.
    penalized: bool = False
    masked: bool = False
    scored: bool = False
    sequence: int = 0  # its row of the counts and the bias
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    too_early: bool = False  # for an end token
    first_draft: int = 0  # the drafts before this row, in Batch.drafts
    drafts: int = 0
    top_logprobs: int = 0
    known: int = -1  # a prompt's token, to score in place of the drawn one


COLUMN: Any = RowParams._make(
    range(len(RowParams._fields))
)  # of each setting, in an array of draws
SAMPLING: int = COLUMN.penalized  # columns for Sample


class TokenTables:
    """A value for every token. Those past the vocabulary, as a draft model may be given, share a spare column."""

    def __init__(self, device: Device, vocab: int, sequences: int, logit_rows: int) -> None:
        def table(dtype: torch.dtype, rows: int, columns: int) -> Tensor:
            return device.reserve(4 * rows * columns).view(dtype).view(rows, columns)

        self.vocab, self.width = vocab, (vocab // 32 + 1) * 32
        self.counts = table(torch.int32, sequences, self.width)
        self.bias = table(torch.float32, sequences, self.width)
        self.masks = table(torch.int32, logit_rows, self.width // 32)  # a set bit allows its token
        self._once = torch.full((1,), ONCE, dtype=torch.int32, device=self.counts.device)

    def start(
        self,
        sequence: int,
        tokens: Sequence[int],
        prompt_length: int,
        end_tokens: Collection[int],
        bias: Mapping[int, float],
    ) -> None:
        counts, biases = np.zeros(self.width, np.int32), np.zeros(self.width, np.float32)
        counts[self._columns(tokens[:prompt_length])] = IN_PROMPT
        counts[self._columns(end_tokens)] |= IS_END
        np.add.at(counts, self._columns(tokens[prompt_length:]), ONCE)
        biases[self._columns(bias)] = list(bias.values())
        upload(counts, self.counts[sequence])
        upload(biases, self.bias[sequence])

    def count(self, sequences: Sequence[int], tokens: Sequence[int]) -> None:
        places = torch.empty(len(tokens), dtype=torch.int64, device=self.counts.device)
        upload(np.array(sequences) * self.width + self._columns(tokens), places)
        self.counts.view(-1).index_add_(0, places, self._once.expand(len(tokens)))

    def set_masks(self, masks: Mapping[int, bytes]) -> None:
        """By row of logits, as llguidance makes them."""
        size, rows = self.width // 8, max(masks) + 1
        lines = (masks.get(row, b"")[:size].ljust(size, b"\0") for row in range(rows))
        upload(np.frombuffer(b"".join(lines), np.int32).reshape(rows, -1), self.masks[:rows])

    def _columns(self, tokens: Collection[int]) -> NDArray[np.int64]:
        return np.minimum(np.fromiter(tokens, np.int64, len(tokens)), self.vocab)


def upload(host: NDArray[Any], device: Tensor) -> None:
    """To a GPU through a copy, since the host may write the next step's values before the GPU has come to these."""
    if device.is_cpu:
        device.numpy()[...] = host  # torch would wake its threads
        return
    pinned = torch.empty(device.shape, dtype=device.dtype, pin_memory=True)
    pinned.numpy()[...] = host
    device.copy_(pinned, non_blocking=True)
