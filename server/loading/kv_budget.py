"""The memory for KV, which the models of a process divide."""

import logging
from collections.abc import Collection

from llamita.kernels.device import Device
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.model.packed import PackedModel
from llamita.server.core.engine import EngineCore
from llamita.server.loading.loaded import LoadedModel, ResidentModels
from llamita.server.settings import DEFAULT_KV_MEGABYTES

log = logging.getLogger(__name__)

SPARE_MEGABYTES = 512  # for steps, requests and grammars
LEAST_SPARE_MEGABYTES = 128  # with less, a reload is refused


class KvBudget:
    """A CPU's pools fill over time, so ones that are too large would get the server killed long after its start."""

    def __init__(
        self,
        megabytes: float | None,
        device: Device,
        resident: ResidentModels,
        kept: Collection[LoadedModel],
    ) -> None:
        """The pools of `kept` stay as they are. Those of the others go, but only after the new ones have come."""
        self._given = megabytes
        self._device = device
        self.mapped = (
            resident.mapped_bytes
        )  # bytes of weights that the device does not count as held
        self._claimed = 0.0  # by the models that have a size of their own
        self._sharers = 0
        self._copies: list[tuple[Selection, float]] = []  # the megabytes that `cublas` is to take
        self._limit = self._room = self._generous = 0
        self._resident = resident
        # The megabytes of the running models' pools.
        self._kept_shares: list[float] = []
        self._kept = self._leaving = self._filled = 0.0
        for each in (*resident.models, *resident.draining):
            if not each.engine.runner.config.causal:
                continue
            megabytes, pool = _pool_megabytes(each), each.engine.scheduler.pool
            self._filled += megabytes * (pool.in_use + pool.evictable) / pool.total
            if each not in kept:
                self._leaving += megabytes
                continue
            self._kept += megabytes
            if each.key.own_megabytes is None:
                self._kept_shares.append(each.engine.runner.capacity.kv_megabytes)

    def add(self, model: PackedModel, selection: Selection, own_megabytes: float | None) -> None:
        self.add_weights(model, selection)
        if model.config.causal:  # the others keep no KV between steps
            self._claimed += own_megabytes or 0
            self._sharers += own_megabytes is None

    def add_weights(self, model: PackedModel, selection: Selection) -> None:
        if self._device.kind == "cpu" and not self._resident.holds(model):
            self.mapped += model.nbytes
        if "cublas" in selection.rules["linear"].names:
            self._copies.append((selection, copy_bytes(model) / 2**20))

    def measure_room(self) -> None:
        """After all the weights are loaded, and before any pool is."""
        self._limit, held = self._device.memory_budget()
        free = int((self._limit - held - self.mapped) / 2**20 - self._claimed)
        if self._device.kind == "cpu":  # where a pool is held only as far as it has been filled
            free += int(self._filled - self._kept)
        for selection, megabytes in self._copies:
            fits = free - megabytes >= SPARE_MEGABYTES + self._least_megabytes()
            if megabytes and not fits and selection.avoid("linear", ["cublas"]):
                message = "Long steps take triton, since a copy of the weights for cublas, of %d MiB, does not fit"
                log.warning(message, megabytes)
            else:
                free -= int(megabytes)
        if self._device.kind == "cuda":
            self._generous = int(free + self._kept + self._leaving) // 4
        self._room = max(free - SPARE_MEGABYTES, free // 2, 0)
        if self._resident.models:
            self._check_beside_resident(free)

    def share(self, usable_blocks: int, block_bytes: int, draft_block_bytes: int = 0) -> float:
        """One model's megabytes. Its draft model has as many blocks again.

        On a GPU the default grows, up to what a full batch could use.
        """
        if self._given is not None:
            return self._usual_share()
        fitted, generous = (
            each * block_bytes // (block_bytes + draft_block_bytes)
            for each in (self._room, self._generous)
        )
        most = fitted / self._sharers
        if most < self._usual_share():
            message = "The KV pool has %d MiB, to fit a memory limit of %d MiB; %s"
            advice = "LLAMITA_KV_CACHE_MB sets its size"
            log.warning(message, most, self._limit >> 20, advice)
        grown = min(generous / self._all_sharers(), usable_blocks * block_bytes / 2**20)
        return min(max(self._usual_share(), grown), most)

    def _check_beside_resident(self, free: int) -> None:
        """At start-up a size that was given is taken on trust. Now there are requests to lose."""
        shares = self._least_megabytes() if self._given is not None else 0
        stated = self._claimed + shares
        # A CPU's new pools fill as the old ones go.
        takes_no_more = self._device.kind == "cpu" and 0 < stated <= self._leaving + 1
        if free - shares < LEAST_SPARE_MEGABYTES and not takes_no_more:
            needed, left = stated + LEAST_SPARE_MEGABYTES, max(free + self._claimed, 0)
            problem = f"KV pools and steps need {needed:,.0f} MiB, and the running models leave {left:,.0f}"
            raise LlamitaError(f"{problem}: lower `kv_cache_mb`, or restart")
        total = self._least_megabytes() + sum(self._kept_shares)
        if self._given is not None and total > self._given + 0.01:
            message = "The KV pools have %g MiB together and not %g, since a model that did not change keeps its own"
            log.warning(message, round(total, 2), self._given)

    def _all_sharers(self) -> int:
        return self._sharers + len(self._kept_shares)

    def _usual_share(self) -> float:
        whole = DEFAULT_KV_MEGABYTES if self._given is None else self._given
        return whole / self._all_sharers()

    def _least_megabytes(self) -> float:
        return self._sharers * self._usual_share() if self._sharers else 0


def _pool_megabytes(loaded: LoadedModel) -> float:
    engine = loaded.engine
    draft = engine.draft_runner if isinstance(engine, EngineCore) else None
    return sum(each.capacity.kv_megabytes for each in (engine.runner, draft) if each)


def copy_bytes(model: PackedModel) -> int:
    """The most that `cublas` takes for its 16-bit copy of the weights."""
    weights = (each for name, each in model.weights.items() if name != "embedding")
    return sum(
        2 * each.outputs * each.inputs for each in weights if each.format != "bf16" and each.copies
    )
