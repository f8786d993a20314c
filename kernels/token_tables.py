"""What ProcessLogits reads: each sequence's token counts and bias, and the grammars' masks."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from llamita.kernels.device import Device, upload

# An entry of the counts has two flags, and above them how often the token was generated.
IN_PROMPT, IS_END, ONCE = 1, 2, 4
DISCOURAGED = -1e9  # not infinite, so that a finished schema can still end before min_tokens


class TokenTables:
    """A value for every token. Those past the vocabulary, as a draft model may be given, share a spare column."""

    def __init__(self, device: Device, vocab: int, sequences: int, logit_rows: int) -> None:
        self.vocab, self.width = vocab, (vocab // 32 + 1) * 32
        self.counts = device.zeros(torch.int32, sequences, self.width)
        self.bias = device.zeros(torch.float32, sequences, self.width)
        # A set bit allows its token.
        self.masks = device.zeros(torch.int32, logit_rows, self.width // 32)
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
