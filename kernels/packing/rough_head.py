"""Makes the 2-bit copy of a head. layouts/rough_head.py has the reasoning."""

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels.formats.base import GROUP
from llamita.kernels.layouts.rotated import TILE, by_step
from llamita.kernels.layouts.rotation import rotate
from llamita.kernels.layouts.rough_head import DIRECTIONS, RoughHead
from llamita.kernels.layouts.weights import Weight
from llamita.kernels.packing.weight_store import WeightStore

MARGIN = 5  # deviations. One bound in 3.5 million is too low, by a fifth of a deviation on average
SAMPLED_ROWS = 4096
STEP = 0.9957  # between the four even levels that fit a normal distribution best, in its deviations


def make_rough_head(head: Weight, inputs: Tensor, store: WeightStore) -> RoughHead:
    """`inputs` is a sample of the head's, after the norm."""
    assert head.rotated
    balance = head.rotated.balance
    inputs = F.pad(inputs, (0, -inputs.shape[1] % GROUP))
    centre, stride = inputs.mean(dim=0), max(head.outputs // SAMPLED_ROWS, 1)
    rotated_centre = rotate(centre * balance)

    def survey(tokens: slice) -> tuple[Tensor, Tensor]:
        rows = head.dense_rotated(tokens)
        return rows.sum(dim=0), rows[::stride].clone()

    sums, some_rows = zip(*store.map(survey, head.slices()), strict=True)
    mean_row = torch.stack(sums).sum(dim=0) / head.outputs
    directions = _principal(torch.cat(some_rows) - mean_row, rotate((inputs - centre) * balance))

    def encode(tokens: slice) -> tuple[Tensor, Tensor]:
        rows = head.dense_rotated(tokens).sub_(mean_row)
        rest = rows - rows @ directions.T @ directions
        squares = rest.square().sum(dim=1)
        step = (squares / len(balance)).sqrt().clamp_(min=1e-30) * STEP
        levels = (rest / step[:, None]).floor_().clamp_(-2, 1).add_(0.5)
        # With this scale, the error is at right angles to the row, so a likely token is not marked down.
        scale = squares / (rest * levels).sum(dim=1).clamp_(min=1e-30)
        error = rows.addcmul_(levels, scale[:, None], value=-1)
        offset, slopes = error @ rotated_centre, error @ directions.T
        error.addmm_(slopes, directions, alpha=-1)
        margin = error.norm(dim=1) * (MARGIN / (len(balance) - DIRECTIONS) ** 0.5)
        terms = torch.stack([scale, offset, margin, *slopes.T])
        return _pack(levels.add_(1.5)), terms.unflatten(1, (-1, TILE)).transpose(0, 1)

    data, terms = zip(*store.map(encode, head.slices()), strict=True)
    vectors = centre, rotate(mean_row) * balance, rotate(directions)
    return RoughHead(store.keep(*data), store.keep(*terms), *map(store.vector, vectors))


def _principal(*samples: Tensor) -> Tensor:
    """The directions that hold the largest share of each sample's variance."""
    scaled = torch.cat([each / each.norm().clamp(min=1e-30) for each in samples]).nan_to_num_()
    vectors: Tensor = torch.linalg.eigh(scaled.T @ scaled).eigenvectors
    return vectors.T[-DIRECTIONS:].contiguous()


def _pack(codes: Tensor) -> Tensor:
    # A step's four bytes move, and are shifted, as one int32.
    steps = by_step(codes.to(torch.uint8)).view(torch.int32).view(len(codes) // TILE, TILE, -1, 4)
    lines = (steps << torch.arange(0, 8, 2, dtype=torch.int32)).sum(dim=3, dtype=torch.int32)
    return lines.transpose(1, 2).contiguous().view(torch.uint8)
