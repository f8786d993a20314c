"""Packs the adapters of one matrix, in the layout of layouts/factors.py."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels.layouts.factors import MOST_PARTS, STRIP, Factors, Part
from llamita.kernels.packing.weight_store import WeightStore


def pack_factors(
    adapters: Sequence[Sequence[Part]], dtype: torch.dtype, store: WeightStore
) -> Factors:
    table = torch.zeros(len(adapters), MOST_PARTS, 5, dtype=torch.int32)
    pieces: list[Tensor] = []
    for adapter, parts in enumerate(adapters):
        for index, (down, up, first_output, pitch) in enumerate(parts):
            entry = sum(map(len, pieces)), len(down), first_output, len(up), pitch
            table[adapter, index] = torch.tensor(entry)
            pieces += [_lines(down).to(dtype), _lines(up).to(dtype)]
    return Factors(store.keep(*pieces), store.keep(table), int(table[..., 1].max()))


def _lines(matrix: Tensor) -> Tensor:
    outputs, inputs = matrix.shape
    padded = F.pad(matrix, (0, inputs % 2, 0, -outputs % STRIP))
    return padded.reshape(len(padded) // STRIP, STRIP, -1, 2).transpose(1, 2).flatten(0, 1)
