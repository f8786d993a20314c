"""A 2-bit copy of a rotated head, which gives each logit an upper bound for a quarter of the bytes.

The copy is of the rows less their mean. The logits of the usual input are exact, and so is their change along the few
directions in which rows and inputs vary most. So its error is that of the rounded rows against the rest of the input's
distance from the usual one. After the rotation that is normally distributed, with a known deviation for each token.
"""

from typing import NamedTuple

from torch import Tensor

DIRECTIONS = 4  # they halve the tiles to rescore, and four more would save only another fifth


class RoughHead(NamedTuple):
    # [N / 32, K / 16, 128]: each line is four steps of formats/levels.h, from the low bits up
    data: Tensor
    # [N / 32, 3 + DIRECTIONS, 32]: each token's scale, offset, margin for a distance of 1, and slopes
    terms: Tensor
    centre: Tensor  # the usual input, after the norm
    mean_row: Tensor
    directions: Tensor  # [DIRECTIONS, K], orthonormal, of balanced inputs

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self)
