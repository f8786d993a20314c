"""Makes the 2-bit copy of a head. layouts/rough_head.py has the reasoning."""

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels.formats.base import GROUP
from llamita.kernels.layouts.rotated import TILE, by_step
from llamita.kernels.layouts.rotation import rotate
from llamita.kernels.layouts.rough_head import RoughHead
from llamita.kernels.layouts.weights import Weight
from llamita.kernels.packing.weight_store import WeightStore

MARGIN = 5  # deviations. One bound in 3.5 million is too low, by a fifth of a deviation on average
STEP = 0.9957  # between the four even levels that fit a normal distribution best, in its deviations


def make_rough_head(head: Weight, mean_input: Tensor, store: WeightStore) -> RoughHead:
    assert head.rotated
    balance = head.rotated.balance
    centre = F.pad(mean_input, (0, -len(mean_input) % GROUP))
    rotated_centre = rotate(centre * balance)
    sums = store.map(lambda rows: head.dense_rotated(rows).sum(dim=0), head.slices())
    mean_row = torch.stack(list(sums)).sum(dim=0) / head.outputs

    def encode(tokens: slice) -> tuple[Tensor, Tensor]:
        rows = head.dense_rotated(tokens).sub_(mean_row)
        squares = rows.square().sum(dim=1)
        step = (squares / len(balance)).sqrt().clamp_(min=1e-30) * STEP
        levels = (rows / step[:, None]).floor_().clamp_(-2, 1).add_(0.5)
        # With this scale, the error is at right angles to the row, so a likely token is not marked down.
        scale = squares / (rows * levels).sum(dim=1).clamp_(min=1e-30)
        error = rows.addcmul_(levels, scale[:, None], value=-1)
        margin = error.norm(dim=1) * (MARGIN / len(balance) ** 0.5)
        terms = torch.stack([scale, error @ rotated_centre, margin])
        return _pack(levels.add_(1.5)), terms.unflatten(1, (-1, TILE)).transpose(0, 1)

    data, terms = zip(*store.map(encode, head.slices()), strict=True)
    vectors = centre, rotate(mean_row) * balance
    return RoughHead(store.keep(*data), store.keep(*terms), *map(store.vector, vectors))


def _pack(codes: Tensor) -> Tensor:
    # A step's four bytes move, and are shifted, as one int32.
    steps = by_step(codes.to(torch.uint8)).view(torch.int32).view(len(codes) // TILE, TILE, -1, 4)
    lines = (steps << torch.arange(0, 8, 2, dtype=torch.int32)).sum(dim=3, dtype=torch.int32)
    return lines.transpose(1, 2).contiguous().view(torch.uint8)
