"""A bound op on a GPU: kernels with their arguments, and the scratch memory that they work in."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llamita.kernels.batch import Field
from llamita.kernels.device import Device


def capability(device: Device) -> int:
    """90 for sm_90, and 0 for whatever is not NVIDIA's."""
    return int(device.arch[3:]) if device.arch.startswith("sm_") else 0


class Kernel:
    """One Triton launch, with everything chosen. It takes a Field as its tensor on the device."""

    def __init__(self, function: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        self.function, self.grid = function, grid
        self.args = [each.device if isinstance(each, Field) else each for each in args]
        # Its default differs between Triton versions.
        self.constants = constants | {"enable_fp_fusion": True}

    def start_early(self) -> None:
        """Makes it a dependent launch: see chain.py."""
        self.constants["launch_pdl"] = True

    def __call__(self) -> None:
        self.function[self.grid](*self.args, **self.constants)


Calls = Sequence[Callable[[], object]]


@dataclass
class Launches:
    calls: Calls
    scratch_bytes: int

    def __call__(self) -> int:
        for call in self.calls:
            call()
        return self.scratch_bytes


class Scratch:
    """Memory that a backend's ops use in turn. It is handed out at bind time, so a launch allocates nothing, and a
    graph holds no pool of its own that the memory metrics would miss."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.taken = 0  # by the op that is being bound
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._counters = torch.empty(0, dtype=torch.int32)
        self._constants: dict[Hashable, Tensor] = {}

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        start = self.taken + -self.taken % 256
        self.taken = start + torch.Size(shape).numel() * dtype.itemsize
        # Ops already bound keep the old memory, so grow by doubling.
        if self.taken > len(self._memory):
            self._memory = self.device.reserve(max(self.taken, 2 * len(self._memory)))
        return self._memory[start : self.taken].view(dtype).view(shape)

    def counters(self, count: int) -> Tensor:
        """Zeros, which every kernel leaves as zeros."""
        if count > len(self._counters):
            self._counters = self.device.zeros(torch.int32, max(count, 2 * len(self._counters)))
        return self._counters

    def zeros(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """Memory that only those who ask for this name and shape ever write."""
        return self.constant((name, shape), lambda: torch.zeros(shape, dtype=dtype))

    def constant(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """A small table on the device, which all ops share."""
        if key not in self._constants:
            table = make()
            self._constants[key] = self.device.zeros(table.dtype, *table.shape).copy_(table)
        return self._constants[key]
