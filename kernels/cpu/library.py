"""The C interface of csrc/: its structs, its thread pool, and one call that runs a list of launches."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_double, c_float, c_int64, c_void_p
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from llamita.kernels.cpu.isas import ISAS
from llamita.kernels.errors import LlamitaError
from llamita.kernels.program import Program

EPILOGUES = ("store", "add", "swiglu", "gelu", "geglu")
KINDS = (
    *("embed", "linear", "rope_store", "attention", "gather", "sample", "rough_head"),
    *("add_rows", "layer_norm", "low_rank", "gate"),
    *("add_norm", "sigmoid_gate", "conv", "delta_rule", "process_logits", "top_logprobs"),
)


def load() -> ctypes.CDLL | None:
    spec = find_spec("llamita.kernels.cpu._native")
    if spec is None:
        return None
    library = ctypes.CDLL(spec.origin)
    if not hasattr(library, "llamita_prefetches_in_order"):
        raise _stale(library)
    library.llamita_fields.restype = c_char_p
    library.llamita_supports.argtypes = library.llamita_find_format.argtypes = (c_char_p,)
    library.llamita_find_format.restype = c_int64
    library.llamita_create.argtypes = (c_char_p, c_int64)
    library.llamita_create.restype = c_void_p
    library.llamita_destroy.argtypes = (c_void_p,)
    library.llamita_scratch_bytes.argtypes = (c_void_p, c_void_p)
    library.llamita_scratch_bytes.restype = c_int64
    program = (c_void_p, c_void_p, c_int64, c_void_p, c_void_p)
    library.llamita_run.argtypes = library.llamita_start.argtypes = program
    shape = (c_void_p, c_int64, c_int64, c_void_p, c_int64, c_int64, c_float, c_float)
    library.llamita_encode.argtypes = (*shape, *[c_void_p] * 4)
    library.llamita_finish.argtypes = (c_void_p, c_bool)
    library.llamita_read_bandwidth.argtypes = (c_void_p, c_void_p, c_int64, c_bool)
    library.llamita_peak_flops.argtypes = (c_void_p,)
    library.llamita_read_bandwidth.restype = library.llamita_peak_flops.restype = c_double
    return library


def _args_type(library: ctypes.CDLL) -> type[ctypes.Structure]:
    """`Args` in csrc/runtime/args.h, as the library describes it."""
    types = {"int64_t": c_int64, "Kind": c_int64, "Epilogue": c_int64, "float": c_float}
    declared = (each.rpartition(" ") for each in library.llamita_fields().decode().split(";")[:-1])
    fields = [(name, c_void_p if kind.endswith("*") else types[kind]) for kind, _, name in declared]
    return type("Args", (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def _stale(library: ctypes.CDLL) -> LlamitaError:
    advice = "install llamita again"
    return LlamitaError(
        f"{library._name} was built from other source than this llamita's: {advice}"
    )


def supported_isas(library: ctypes.CDLL) -> list[str]:
    return [isa for isa in ISAS if library.llamita_supports(isa.encode())]


class ThreadPool:
    """The threads, and the scratch memory that all their ops share. One caller at a time."""

    def __init__(self, library: ctypes.CDLL, isa: str, threads: int) -> None:
        self.library = library
        self.Args = _args_type(library)
        self.handle = library.llamita_create(isa.encode(), threads)
        if not self.handle:
            raise LlamitaError(
                f"`threads` is {threads}, but the system refused to start that many threads"
            )
        # A step may still be running.
        weakref.finalize(self, library.llamita_destroy, self.handle).atexit = False
        self.scratch = torch.empty(0, dtype=torch.uint8)
        self.scratch_address = 0
        # Held, so that no thread reads tensors that are gone.
        self.running: NativeProgram | None = None

    def bind(self, fields: dict[str, object], owner: object) -> "NativeLaunch":
        try:
            args = self.Args(**fields)
        except AttributeError as error:
            raise _stale(self.library) from error
        scratch_bytes = self.library.llamita_scratch_bytes(self.handle, ctypes.byref(args))
        if scratch_bytes > len(self.scratch):
            self.finish()
            del self.scratch  # first, so that the two are never held together
            self.scratch = torch.empty(scratch_bytes, dtype=torch.uint8)
            self.scratch_address = self.scratch.data_ptr()
        return NativeLaunch(self, args, scratch_bytes, owner)

    def finish(self, abandon: bool = False) -> None:
        """Works on the program that was started, if any, until it is done."""
        self.library.llamita_finish(self.handle, abandon)
        self.running = None

    def read_bandwidth(self, memory: torch.Tensor) -> float:
        """Bytes a second at which the threads read `memory`, in the better of the two orders of fetching."""
        read = self.library.llamita_read_bandwidth
        return float(
            max(
                read(self.handle, memory.data_ptr(), memory.nbytes, spread)
                for spread in (False, True)
            )
        )

    def peak_flops(self) -> float:
        """Operations a second of the integer dot product, on registers, in a burst of some milliseconds."""
        return float(self.library.llamita_peak_flops(self.handle))


@dataclass(frozen=True)
class NativeLaunch:
    """An op bound to the native kernels."""

    pool: ThreadPool
    args: ctypes.Structure
    scratch_bytes: int
    owner: object  # keeps alive the tensors that `args` points into

    def __call__(self) -> int:
        return NativeProgram([self]).run()


class NativeProgram(Program):
    """Adjacent launches as one C call, which releases the GIL. Its only temporaries are the pool's scratch."""

    asynchronous = True

    def __init__(self, launches: Sequence[NativeLaunch]) -> None:
        super().__init__(launches)
        self._launches = launches
        self._pool = launches[0].pool
        self._args = (self._pool.Args * len(launches))(*(launch.args for launch in launches))
        self.scratch_bytes = max(launch.scratch_bytes for launch in launches)

    def run(self, seconds: object = None) -> int:
        self._hand_to(self._pool.library.llamita_run, seconds)
        self._pool.running = None
        return self.scratch_bytes

    def start(self) -> int:
        """Leaves the work to the pool's other threads. The pool first finishes any earlier program."""
        self._hand_to(self._pool.library.llamita_start, None)
        self._pool.running = self
        return self.scratch_bytes

    def wait(self, abandon: bool = False) -> None:
        if self._pool.running is self:
            self._pool.finish(abandon)

    def profile(self, synchronize: Callable[[], None]) -> list[tuple[float, int]]:
        seconds = (c_double * len(self._launches))()
        self.run(seconds)
        return [
            (spent, launch.scratch_bytes)
            for spent, launch in zip(seconds, self._launches, strict=True)
        ]

    def _hand_to(self, function: Callable[..., int], seconds: object) -> None:
        pool = self._pool
        function(pool.handle, self._args, len(self._launches), pool.scratch_address, seconds)
