"""What the hardware is, asked once at start-up, and how to get memory on it."""

import mmap
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from llamita.kernels.cuda_graph import Graph, Recorder
from llamita.kernels.errors import LlamitaError
from llamita.kernels.program import Program
from llamita.kernels.system import cpu_name, usable_cores, usable_memory

if TYPE_CHECKING:
    import psutil

HUGE_PAGE = 2 << 20
RESIDENT_SECONDS = 0.01


class Series(Program):
    """Programs, one after another."""

    def __init__(self, programs: Sequence[Program]) -> None:
        super().__init__([program.run for program in programs])
        self.programs = programs
        self.scratch_bytes = max(program.scratch_bytes for program in programs)

    def run(self) -> int:
        return self.scratch_bytes + max([each.run() - each.scratch_bytes for each in self.programs])

    def profile(self, synchronize: Callable[[], None]) -> list[tuple[float, int]]:
        return [each for program in self.programs for each in program.profile(synchronize)]


@dataclass(frozen=True)
class Device:
    kind: str  # "cpu" or "cuda"
    name: str
    threads: int
    memory_bytes: int
    isa: str = "auto"  # the instruction set that the native kernels are held to
    arch: str = ""  # of a GPU: "sm_90", "gfx942"
    processors: int = 0  # of a GPU: its streaming multiprocessors

    def reserve(self, nbytes: int) -> Tensor:
        """Zeroed bytes. On a CPU they are on huge pages, which become resident only when touched."""
        try:
            if self.kind == "cuda":
                return torch.zeros(nbytes, dtype=torch.uint8, device="cuda")
            pages = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except (torch.OutOfMemoryError, OSError) as error:
            advice = "lower `kv_cache_mb` or `max_batch`, or use a smaller model"
            raise LlamitaError(
                f"out of {self.kind} memory while reserving {nbytes >> 20} MiB: {advice}"
            ) from error
        if sys.platform == "linux":
            with suppress(OSError):  # only a hint, which some kernels lack
                pages.madvise(mmap.MADV_HUGEPAGE)
        whole = torch.frombuffer(pages, dtype=torch.uint8)
        return whole[-whole.data_ptr() % HUGE_PAGE :][:nbytes]

    def zeros(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self.reserve(torch.Size(shape).numel() * dtype.itemsize).view(dtype).view(shape)

    def join(self, programs: Sequence[Program]) -> Program:
        """On a GPU they become one CUDA graph, if all of them can be captured."""
        if self.kind == "cuda" and all(each.capturable for each in programs):
            return Graph(programs, self._recorder)
        return programs[0] if len(programs) == 1 else Series(programs)

    @cached_property
    def _recorder(self) -> Recorder:
        return Recorder()

    def synchronize(self) -> None:
        if self.kind == "cuda":
            torch.cuda.current_stream().synchronize()

    def fault(self) -> str | None:
        """Why the device is lost, if it is. After a fault in a kernel, every call fails until the process ends."""
        try:
            self.synchronize()
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        return None

    def record_event(self) -> Callable[[], None]:
        """Returns a wait for what has been queued so far, and not for anything after it."""
        if self.kind == "cpu":
            return lambda: None
        # Left to find the device itself, torch takes longer than a graph's launch.
        stream = torch.cuda.current_stream(torch.cuda.current_device())
        event: torch.cuda.Event = stream.record_event()
        return event.synchronize

    def process_bytes(self) -> int:
        if self.kind == "cuda":
            return torch.cuda.memory_allocated()
        return self._resident(int(time.monotonic() / RESIDENT_SECONDS))

    @cached_property
    def _resident(self) -> Callable[[int], int]:
        """Read once in each tick, since a reading gives up the GIL several times."""
        process = self._process
        return lru_cache(1)(lambda tick: process.memory_info().rss)

    @cached_property
    def _process(self) -> "psutil.Process":
        import psutil  # a bare GPU box does without it

        return psutil.Process()

    def memory_budget(self) -> tuple[int, int]:
        """The most bytes that this process may hold, and those that it holds and the system cannot take back."""
        if self.kind == "cuda":
            free, _ = torch.cuda.mem_get_info()  # other processes may hold some of it
            return free + torch.cuda.memory_reserved(), self.process_bytes()
        held = self._process.memory_info()
        return usable_memory(self.memory_bytes), held.rss - getattr(held, "shared", 0)


def probe(kind: str = "auto", threads: int | None = None, isa: str = "auto") -> Device:
    threads = threads or usable_cores()
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return Device("cpu", cpu_name(), threads, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, isa)
    if not torch.cuda.is_available():
        raise LlamitaError(
            f"`device` is cuda, but torch {torch.__version__} sees no GPU; use cpu or auto"
        )
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Device("cuda", gpu.name, threads, gpu.total_memory, isa, arch, gpu.multi_processor_count)


def upload(host: NDArray[Any], device: Tensor) -> None:
    """To a GPU through a copy, since the host may write the next step's values before the GPU has come to these."""
    if device.is_cpu:
        device.numpy()[...] = host  # torch would wake its threads
        return
    pinned = torch.empty(device.shape, dtype=device.dtype, pin_memory=True)
    pinned.numpy()[...] = host
    device.copy_(pinned, non_blocking=True)
