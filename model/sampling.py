"""What happens to one row of logits: scoring, edits, and the settings that the Sample op draws by."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Edits:
    """Changes to the logits before a draw, in this order."""

    repeated: Collection[int]  # tokens whose logit shrinks by `repetition_penalty`
    repetition_penalty: float
    added: Mapping[int, float]
    allowed: bytes | None  # a byte for each token; zero forbids it

    def within(self, vocab: int) -> "Edits":
        """For a model whose vocabulary is padded to another size."""
        repeated = [token for token in self.repeated if token < vocab]
        added = {token: amount for token, amount in self.added.items() if token < vocab}
        allowed = self.allowed and self.allowed[:vocab].ljust(vocab, b"\0")
        return Edits(repeated, self.repetition_penalty, added, allowed)

    def spell_out(self, penalties: NDArray[np.float32], added: NDArray[np.float32]) -> None:
        """With a value for every token, for a kernel to apply."""
        penalties.fill(1)
        penalties[list(self.repeated)] = self.repetition_penalty
        added.fill(0)
        added[list(self.added)] = list(self.added.values())
        if self.allowed is not None:
            np.copyto(added, -np.inf, where=np.frombuffer(self.allowed, np.uint8) == 0)

    def apply(self, logits: Tensor) -> None:
        def upload(values: Tensor) -> Tensor:
            return values.to(logits.device, non_blocking=True)

        if self.repeated:
            tokens = upload(torch.tensor(list(self.repeated)))
            old = logits[tokens]
            logits[tokens] = torch.where(
                old > 0, old / self.repetition_penalty, old * self.repetition_penalty
            )
        if self.added:
            amounts = torch.tensor(list(self.added.values()), dtype=torch.float32)
            logits[upload(torch.tensor(list(self.added)))] += upload(amounts)
        if self.allowed is not None:
            forbidden = np.frombuffer(self.allowed, np.uint8) == 0
            # torch is slower, and wakes its own threads, which then spin on the kernels' cores.
            if logits.is_cpu:
                np.copyto(logits.numpy(), -np.inf, where=forbidden)
            else:
                logits.masked_fill_(upload(torch.from_numpy(forbidden)), -torch.inf)


class Draw(NamedTuple):
    settings: tuple[float, float, float, float, float] = (
        0,
        0,
        1,
        0,
        0,
    )  # a row of Batch.sampling; this is greedy
    edits: Edits | None = None
    top_logprobs: int | None = None  # None asks for no logprobs at all
    known: int | None = None  # a prompt token to score in place of the drawn one


class Logprobs(NamedTuple):
    """From the model's own distribution, before edits, temperature and filters."""

    chosen: float
    top: list[tuple[int, float]]


class Scores:
    """One row's logprobs. Each row is scored alone, so that its bits do not depend on the batch."""

    def __init__(self, logits: Tensor, draw: Draw) -> None:
        self._all = logits.log_softmax(dim=0)
        self._known = draw.known
        self._top = self._all.topk(min(draw.top_logprobs or 0, len(logits)))

    def download(self, sampled: Tensor) -> None:
        """Queues the copies that `read` needs, so that one synchronization serves a whole step."""
        chosen = self._all.take(sampled.long()) if self._known is None else self._all[self._known]
        self._host = [
            part.to("cpu", non_blocking=True)
            for part in (chosen, self._top.indices, self._top.values)
        ]

    def read(self) -> Logprobs:
        chosen, tokens, values = self._host
        return Logprobs(chosen.item(), list(zip(tokens.tolist(), values.tolist(), strict=True)))


def uniform(seed: Any, position: Any) -> Any:
    """A draw from [0, 1) that depends on nothing else: not on the batch, a preemption or a draft. SplitMix64's mix.

    It takes integers, or arrays of uint64.
    """
    mask = 2**64 - 1
    bits = seed
    for offset in (1, position):
        bits = (bits + offset * 0x9E3779B97F4A7C15) & mask
        bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & mask
        bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & mask
        bits ^= bits >> 31
    return (bits >> 40) / 2**24
