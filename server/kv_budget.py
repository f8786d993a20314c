"""The memory for KV, which the models of a process divide."""

import logging

from llamita.kernels.device import Device
from llamita.kernels.dispatch.selection import Selection
from llamita.model.packed import PackedModel
from llamita.server.settings import DEFAULT_KV_MEGABYTES

log = logging.getLogger(__name__)

SPARE_MEGABYTES = 512  # for steps, requests and grammars


class KvBudget:
    """A CPU's pools fill over time, so ones that are too large would get the server killed long after its start."""

    def __init__(self, megabytes: float | None, device: Device) -> None:
        self._given = megabytes
        self._device = device
        self.mapped = 0  # bytes of weights that the device does not count as held
        self._claimed = 0.0  # by the models that have a size of their own
        self._sharers = 0
        self._copies: list[tuple[Selection, float]] = []  # the megabytes that `cublas` is to take
        self._limit = self._room = self._generous = 0

    def add(self, model: PackedModel, selection: Selection, own_megabytes: float | None) -> None:
        self.add_weights(model, selection)
        if model.config.causal:  # the others keep no KV between steps
            self._claimed += own_megabytes or 0
            self._sharers += own_megabytes is None

    def add_weights(self, model: PackedModel, selection: Selection) -> None:
        self.mapped += model.nbytes if self._device.kind == "cpu" else 0
        if "cublas" in selection.rules["linear"].names:
            self._copies.append((selection, copy_bytes(model) / 2**20))

    def settle(self) -> None:
        """After all the weights are loaded, and before any pool is."""
        self._limit, held = self._device.memory_budget()
        free = int((self._limit - held - self.mapped) / 2**20 - self._claimed)
        for selection, megabytes in self._copies:
            fits = free - megabytes >= SPARE_MEGABYTES + self._least_megabytes()
            if megabytes and not fits and selection.avoid("linear", ["cublas"]):
                message = "Long steps take triton, since a copy of the weights for cublas, of %d MiB, does not fit"
                log.warning(message, megabytes)
            else:
                free -= int(megabytes)
        self._generous = free // 4 if self._device.kind == "cuda" else 0
        self._room = max(free - SPARE_MEGABYTES, free // 2, 0)

    def share(self, usable_blocks: int, block_bytes: int, draft_block_bytes: int = 0) -> float:
        """One model's megabytes. Its draft model has as many blocks again.

        On a GPU the default grows, up to what a full batch could use.
        """
        if self._given is not None:
            return self._given / self._sharers
        fitted, generous = (
            each * block_bytes // (block_bytes + draft_block_bytes)
            for each in (self._room, self._generous)
        )
        if fitted < DEFAULT_KV_MEGABYTES:
            message = "The KV pool has %d MiB, to fit a memory limit of %d MiB; %s"
            advice = "LLAMITA_KV_CACHE_MB sets its size"
            log.warning(message, fitted // self._sharers, self._limit >> 20, advice)
        least = min(DEFAULT_KV_MEGABYTES, fitted) / self._sharers
        return max(least, min(generous / self._sharers, usable_blocks * block_bytes / 2**20))

    def _least_megabytes(self) -> float:
        return (self._given or DEFAULT_KV_MEGABYTES) if self._sharers else 0


def copy_bytes(model: PackedModel) -> int:
    """The most that `cublas` takes for its 16-bit copy of the weights."""
    weights = (each for name, each in model.weights.items() if name != "embedding")
    return sum(
        2 * each.outputs * each.inputs for each in weights if each.format != "bf16" and each.copies
    )
