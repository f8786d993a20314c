"""The ops from the last hidden state to a drawn token, and how edits reach them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.memory.batch import Batch
from llamita.kernels.memory.rough_head import RoughHead
from llamita.kernels.ops import BoundLogits, Linear, Op, Sample, SecondStage
from llamita.model.sampling import Edits

# With more rows, reading the head once for all of them is quicker than settling each one's bounds.
MOST_BOUNDED_ROWS = 2


class WholeHead:
    """Every logit, and then the draw."""

    def __init__(self, logits: Tensor, batch: Batch) -> None:
        self._logits = logits
        self._batch = batch

    def ops(self, head: Linear, whole: bool) -> list[Op]:
        """With `whole`, the first op must leave every logit exact."""
        return [head, Sample(head.out, self._batch)]

    def edit(self, edits: Mapping[int, Edits], wait_for_logits: Callable[[], None]) -> None:
        """Before each draw, with the edits of the rows that have any."""
        for row, each in edits.items():
            wait_for_logits()
            each.apply(self._logits[row])


class TwoStageHead(WholeHead):
    """A token's logit is the lesser of its exact logit and its bound, which is all but always the exact one.

    So a step may begin with either, and compute the other only where it could matter. The token is the same.
    """

    def __init__(self, logits: Tensor, batch: Batch, rough: RoughHead, device: Device) -> None:
        super().__init__(logits, batch)
        rows, vocab = logits.shape
        self._rough = rough
        self._edited = torch.zeros(rows, dtype=torch.int32)
        self._edits = device.reserve(2 * logits.nbytes).view(torch.float32).view(rows, 2, vocab)
        self._edited_array, self._edits_array = self._edited.numpy(), self._edits.numpy()

    def ops(self, head: Linear, whole: bool) -> list[Op]:
        bounds = BoundLogits(head, self._rough)
        bounded = not whole and len(head.out) <= MOST_BOUNDED_ROWS
        second = SecondStage(bounds, bounded, self._edited, self._edits)
        return [bounds if bounded else head, Sample(head.out, self._batch, second)]

    def edit(self, edits: Mapping[int, Edits], wait_for_logits: Callable[[], None]) -> None:
        self._edited_array.fill(0)
        for row, each in edits.items():
            self._edited_array[row] = 1
            each.spell_out(*self._edits_array[row])
