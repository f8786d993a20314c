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
        try:
            if device.kind == "cuda":
                torch.cuda.reset_peak_memory_stats()
            else:
                if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                    trim(0)  # glibc keeps freed pages resident, and their reuse would not show
                Path("/proc/self/clear_refs").write_text("5")  # Linux's way to reset the peak
            self._start: int | None = self._peak()
        except OSError:
            self._start = None

    def growth(self) -> int | None:
        """None on a system that keeps no high-water mark that can be reset."""
        return None if self._start is None else max(0, self._peak() - self._start)

    def _peak(self) -> int:
        if self.device.kind == "cuda":
            return torch.cuda.max_memory_allocated()
        status = Path("/proc/self/status").read_bytes()
        return int(re.findall(rb"VmHWM:\s*(\d+) kB", status)[0]) << 10
