"""The C interface of csrc/: its structs, its thread pool, and one call that runs a list of records."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_double, c_float, c_int64, c_void_p
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from llamita.kernels.cpu.isas import ISAS
from llamita.kernels.errors import LlamitaError

EPILOGUES = ("store", "add", "swiglu")
KINDS = ("embed", "linear", "rope_store", "attention", "gather", "sample")


class Args(ctypes.Structure):
    """`Args` in csrc/runtime/args.h, which says what each field means."""

    _fields_ = (
        *((name, c_int64) for name in ("kind", "max_rows", "inputs", "outputs", "x_stride")),
        *((name, c_void_p) for name in ("live", "x", "out", "index")),
        *((name, c_int64) for name in ("format", "bits", "epilogue", "tiles", "tile_bytes", "row_block", "lookahead")),
        ("spread", c_int64),
        *((name, c_void_p) for name in ("weight", "levels", "scale", "bias", "gain", "balance", "mix")),
        *((name, c_int64) for name in ("heads", "kv_heads", "head_dim", "kv_bits", "block_stride", "head_stride")),
        *((name, c_int64) for name in ("table_stride", "max_context")),
        *((name, c_void_p) for name in ("keys", "values", "rotation", "slots", "query_start", "context")),
        *((name, c_void_p) for name in ("block_table", "sampling")),
        ("keyed", c_int64),
        ("epsilon", c_float),
    )


def load() -> ctypes.CDLL | None:
    spec = find_spec("llamita.kernels.cpu._native")
    if spec is None:
        return None
    library = ctypes.CDLL(spec.origin)
    _check_layout(library, spec.origin)
    library.llamita_supports.argtypes = library.llamita_find_format.argtypes = (c_char_p,)
    library.llamita_find_format.restype = c_int64
    library.llamita_create.argtypes = (c_char_p, c_int64)
    library.llamita_create.restype = c_void_p
    library.llamita_destroy.argtypes = (c_void_p,)
    library.llamita_scratch_bytes.argtypes = (c_void_p, c_void_p)
    library.llamita_scratch_bytes.restype = c_int64
    library.llamita_run.argtypes = library.llamita_start.argtypes = (c_void_p, c_void_p, c_int64, c_void_p, c_void_p)
    library.llamita_finish.argtypes = (c_void_p, c_bool)
    library.llamita_read_bandwidth.argtypes = (c_void_p, c_void_p, c_int64, c_bool)
    library.llamita_peak_flops.argtypes = (c_void_p,)
    library.llamita_read_bandwidth.restype = library.llamita_peak_flops.restype = c_double
    return library


def _check_layout(library: ctypes.CDLL, file: str | None) -> None:
    """A library that was built from other source would take one field for another."""
    offsets = {name: getattr(Args, name).offset for name, *_ in Args._fields_} | {"": ctypes.sizeof(Args)}
    offset_of = getattr(library, "llamita_offset_of", None)
    if not offset_of or any(offset_of(name.encode()) != offset for name, offset in offsets.items()):
        raise LlamitaError(f"{file} was built from other source than this llamita's: install llamita again")


def supported_isas(library: ctypes.CDLL) -> list[str]:
    return [isa for isa in ISAS if library.llamita_supports(isa.encode())]


class Pool:
    """The threads, and the scratch memory that all their ops share. One caller at a time."""

    def __init__(self, library: ctypes.CDLL, isa: str, threads: int) -> None:
        self.library = library
        self.handle = library.llamita_create(isa.encode(), threads)
        if not self.handle:
            raise LlamitaError(f"`threads` is {threads}, but the system refused to start that many threads")
        weakref.finalize(self, library.llamita_destroy, self.handle).atexit = False  # a step may still be running
        self.scratch = torch.empty(0, dtype=torch.uint8)
        self.scratch_address = 0
        self.programs = 0  # that have been started

    def record(self, args: Args, owner: object) -> "Record":
        scratch_bytes = self.library.llamita_scratch_bytes(self.handle, ctypes.byref(args))
        if scratch_bytes > len(self.scratch):
            self.finish()
            del self.scratch  # first, so that the two are never held together
            self.scratch = torch.empty(scratch_bytes, dtype=torch.uint8)
            self.scratch_address = self.scratch.data_ptr()
        return Record(self, args, scratch_bytes, owner)

    def finish(self, abandon: bool = False) -> None:
        """Works on the program that was started, if any, until it is done."""
        self.library.llamita_finish(self.handle, abandon)

    def read_bandwidth(self, memory: torch.Tensor) -> float:
        """Bytes a second at which the threads read `memory`, in the better of the two orders of fetching."""
        read = self.library.llamita_read_bandwidth
        return float(max(read(self.handle, memory.data_ptr(), memory.nbytes, spread) for spread in (False, True)))

    def peak_flops(self) -> float:
        """Operations a second of the integer dot product, on registers, in a burst of some milliseconds."""
        return float(self.library.llamita_peak_flops(self.handle))


@dataclass(frozen=True)
class Record:
    """An op bound to the native kernels."""

    pool: Pool
    args: Args
    scratch_bytes: int
    owner: object  # keeps alive the tensors that `args` points into

    def __call__(self) -> int:
        return Program([self])()


class Program:
    """Adjacent records as one C call, which releases the GIL."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self._pool = records[0].pool
        self._args = (Args * len(records))(*(record.args for record in records))
        self.scratch_bytes = max(record.scratch_bytes for record in records)

    def __call__(self, seconds: object = None) -> int:
        self._hand_to(self._pool.library.llamita_run, seconds)
        return 0  # it has no temporaries but its scratch, which stays allocated

    def start(self) -> "Flight":
        """Leaves the work to the pool's other threads."""
        self._hand_to(self._pool.library.llamita_start, None)
        return Flight(self, self._pool)

    def profile(self) -> list[tuple[float, int]]:
        """Runs, and returns each record's seconds and scratch bytes."""
        seconds = (c_double * len(self._records))()
        self(seconds)
        return [(spent, record.scratch_bytes) for spent, record in zip(seconds, self._records, strict=True)]

    def _hand_to(self, function: Callable[..., None], seconds: object) -> None:
        pool = self._pool
        pool.programs += 1
        function(pool.handle, self._args, len(self._records), pool.scratch_address, seconds)


class Flight:
    """A program under way. Dropping this stops it, so that no thread is left reading tensors that are gone."""

    def __init__(self, program: Program, pool: Pool) -> None:
        self._program, self._pool, self._number = program, pool, pool.programs

    def end(self, abandon: bool = False) -> None:
        if self._pool.programs == self._number:  # a later one has waited for it
            self._pool.finish(abandon)

    def __del__(self) -> None:
        self.end(abandon=True)
