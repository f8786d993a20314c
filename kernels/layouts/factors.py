"""The low-rank factors that all adapters add to one matrix, laid out as the kernels read them.

A matrix is cut into strips of 16 outputs, and a strip into lines: [16, 2], for a pair of inputs. A part's first factor
lies before its second.
"""

from typing import NamedTuple

from torch import Tensor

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


def _read(lines: Tensor, outputs: int, inputs: int) -> tuple[Tensor, int]:
    """A matrix, and how many lines it took."""
    strips, pairs = -(-outputs // STRIP), -(-inputs // 2)
    padded = lines[: strips * pairs].view(strips, pairs, STRIP, 2).transpose(1, 2)
    return padded.reshape(strips * STRIP, -1)[:outputs, :inputs].float(), strips * pairs
