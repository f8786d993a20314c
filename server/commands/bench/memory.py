"""Peak memory as the system saw it: resident pages on a CPU, and the allocator's bytes on a GPU."""

import ctypes
import gc
import re
from pathlib import Path

import torch

from llamita.kernels.device import Device


class PeakMemory:
    """Counts from the moment that it is made."""

    def __init__(self, device: Device) -> None:
        self.device = device
        gc.collect()
        if device.kind == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self._start: int | None = torch.cuda.memory_allocated()
            return
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # glibc keeps freed pages resident, and their reuse would not show
        try:
            # Linux's way to reset the high-water mark.
            Path("/proc/self/clear_refs").write_text("5")
            self._start = _high_water_mark()
        except OSError:
            self._start = None

    def growth(self) -> int | None:
        """None on a system that keeps no high-water mark that can be reset."""
        if self._start is None:
            return None
        peak = (
            torch.cuda.max_memory_allocated() if self.device.kind == "cuda" else _high_water_mark()
        )
        return max(0, peak - self._start)


def _high_water_mark() -> int:
    return int(re.findall(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())[0]) << 10
