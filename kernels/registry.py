"""Every backend, by name. A new one needs a line here."""

from pkgutil import resolve_name

from llamita.kernels import formats
from llamita.kernels.device import Device
from llamita.kernels.ops import Backend

# Modules are imported on first use: Triton takes a second to import, and may not be installed.
BACKENDS = {
    "attention": {
        "naive": "torch_attention:Naive",
        "sdpa": "torch_attention:Sdpa",
        "native": "cpu.backend:Native",
        "cublaslt": "gpu.cublaslt:CublasLt",
        "triton": "gpu.backend:Triton",
        "gluon": "gpu.gluon.backend:Gluon",
    },
    "linear": {
        "reference": "reference:Reference",
        "native": "cpu.backend:Native",
        "cublas": "gpu.cublas:cublas_for",
        "scaled_mm": "gpu.scaled_mm:ScaledMm",
        "triton": "gpu.backend:Triton",
        "gluon": "gpu.gluon.backend:Gluon",
    },
}

# What `auto` takes on each kind of device, where `gluon` cannot run: the first that can run.
PREFERRED: dict[str, dict[str, tuple[str, ...]]] = {
    "cpu": {"attention": ("native", "sdpa"), "linear": ("native", "reference")},
    "cuda": {"attention": ("triton", "sdpa"), "linear": ("triton", "cublas", "reference")},
}


class Registry:
    """The backends of one device. A class that serves both kinds is made once, and so has one thread pool."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._made: dict[str, Backend] = {}

    def get(self, kind: str, name: str) -> Backend:
        path = BACKENDS[kind][name]
        if path not in self._made:
            self._made[path] = resolve_name(f"llamita.kernels.{path}")(self.device)
        return self._made[path]

    def unavailable(self, kind: str, name: str, format: str, kv_format: str = "bf16") -> str | None:
        try:
            backend = self.get(kind, name)
            if reason := backend.unavailable(format):
                return reason
        except ModuleNotFoundError as error:
            return f"the {error.name} package is not installed"
        except ImportError as error:  # Gluon is experimental, and may move
            return f"it cannot be imported: {error}"
        if (
            kind == "linear"
            and backend.layout(format) in ("rows", "tiles")
            and not formats.get(format).plain
        ):
            return f"it has no kernel for {format} weights"
        return None if kv_format in backend.kv_formats else f"it has no kernel for {kv_format} KV"
