"""A 2-bit copy of a rotated head, which gives each logit an upper bound for a quarter of the bytes.

The copy is of the rows less their mean, and the logits of the usual input are exact. So its error is that of the
rounded rows against the input's distance from the usual one. After the rotation that is normally distributed,
with a known deviation for each token.
"""

from typing import NamedTuple

from torch import Tensor


class RoughHead(NamedTuple):
    # [N / 32, K / 16, 128]: each line is four steps of formats/levels.h, from the low bits up
    data: Tensor
    # [N / 32, 3, 32]: each token's scale, its offset, and its margin for a distance of 1
    terms: Tensor
    centre: Tensor  # the usual input, after the norm
    mean_row: Tensor

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self)
