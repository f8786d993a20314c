"""The low-rank factors that all adapters add to one matrix, laid out as the kernels read them.

A matrix is cut into strips of 16 outputs, and a strip into lines: [16, 2], for a pair of inputs. A part's first factor
lies before its second.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels.weight_store import WeightStore

STRIP = 16
MOST_PARTS = 4  # the modules in one matrix, which DeltaNet's has most of


class Part(NamedTuple):
    """Adds x @ down.T @ up.T to some of the matrix's outputs."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    first_output: int
    pitch: int = STRIP  # from one strip of its outputs to the next


class Factors(NamedTuple):
    lines: Tensor
    # int32 [adapters, MOST_PARTS, 5]: the first line, rank, first output, outputs and pitch. Rank 0 ends a list.
    table: Tensor
    rank: int  # the largest

    def parts(self, adapter: int, inputs: int) -> list[Part]:
        """In float32."""
        parts = []
        for line, rank, first_output, outputs, pitch in self.table[adapter].tolist():
            if rank:
                down, taken = _read(self.lines[line:], rank, inputs)
                up, _ = _read(self.lines[line + taken :], outputs, rank)
                parts.append(Part(down, up, first_output, pitch))
        return parts


def lay_out(adapters: Sequence[Sequence[Part]], dtype: torch.dtype, store: WeightStore) -> Factors:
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


def _read(lines: Tensor, outputs: int, inputs: int) -> tuple[Tensor, int]:
    """A matrix, and how many lines it took."""
    strips, pairs = -(-outputs // STRIP), -(-inputs // 2)
    padded = lines[: strips * pairs].view(strips, pairs, STRIP, 2).transpose(1, 2)
    return padded.reshape(strips * STRIP, -1)[:outputs, :inputs].float(), strips * pairs
