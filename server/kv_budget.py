"""The memory for KV, which the models of a process divide."""

import logging

from llamita.kernels.device import Device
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
        self._limit = self._room = 0

    def add(self, model: PackedModel, own_megabytes: float | None) -> None:
        self.add_weights(model)
        if model.config.causal:  # the others keep no KV between steps
            self._claimed += own_megabytes or 0
            self._sharers += own_megabytes is None

    def add_weights(self, model: PackedModel) -> None:
        self.mapped += model.nbytes if self._device.kind == "cpu" else 0

    def settle(self) -> None:
        """After all the weights are loaded, and before any pool is."""
        self._limit, held = self._device.memory_budget()
        free = int((self._limit - held - self.mapped) / 2**20 - self._claimed)
        self._room = max(free - SPARE_MEGABYTES, free // 2, 0)

    def share(self, block_bytes: int, draft_block_bytes: int = 0) -> float:
        """One model's megabytes. Its draft model has as many blocks again."""
        if self._given is not None:
            return self._given / self._sharers
        fitted = self._room * block_bytes // (block_bytes + draft_block_bytes)
        if fitted < DEFAULT_KV_MEGABYTES:
            message = "The KV pool has %d MiB, to fit a memory limit of %d MiB; %s"
            advice = "LLAMITA_KV_CACHE_MB sets its size"
            log.warning(message, fitted // self._sharers, self._limit >> 20, advice)
        return min(DEFAULT_KV_MEGABYTES, fitted) / self._sharers
