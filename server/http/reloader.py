"""Reads the settings and the models' files again, on a thread of its own, and frees the models that this replaces."""

import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue

import torch

from llamita.kernels.device import probe
from llamita.kernels.errors import LlamitaError
from llamita.server.http.heap import return_memory
from llamita.server.http.stats import ReloadResult, Stats
from llamita.server.loading.engines import load_specs
from llamita.server.loading.loaded import ResidentModels
from llamita.server.reload.converter import Converter
from llamita.server.reload.live_models import LiveModels
from llamita.server.requests.models import Model
from llamita.server.settings import FIELDS, Settings, name_variables
from llamita.server.settings.config_file import MODEL_SETTINGS
from llamita.server.settings.model_list import ModelSpec, list_models

log = logging.getLogger(__name__)

DRAIN_POLL_SECONDS = 0.1
PROCESS_SETTINGS = [name for name in FIELDS if name not in (*MODEL_SETTINGS, "config")]


class Reloader:
    def __init__(
        self,
        models: LiveModels,
        stats: Stats,
        settings: Settings,
        read_settings: Callable[[], Settings],
        url: str,
    ) -> None:
        self._models = models
        self._stats = stats
        self._process_settings = {name: getattr(settings, name) for name in PROCESS_SETTINGS}
        self._read_settings = read_settings
        self._url = url
        self._converter = Converter(settings, self._free_bytes)
        self._unfreed: weakref.WeakSet[object] = weakref.WeakSet()  # engines that have stopped
        self._stopped = False
        self._working = threading.Lock()

    def start(self, requests: SimpleQueue[None]) -> None:
        threading.Thread(
            target=self._run, args=(requests,), name="llamita-reload", daemon=True
        ).start()

    def stop(self) -> None:
        """No other reload begins. Of one that has begun, only a conversion can be interrupted."""
        self._stopped = True
        self._converter.stop()

    def is_working(self) -> bool:
        return self._working.locked()

    def reload(self) -> ReloadResult:
        log.info("Reloading")
        self._stats.reloads = replace(self._stats.reloads, loading=True)
        began, result = time.monotonic(), ReloadResult()
        try:
            self._reload(result)
        except BaseException as error:  # which a panic in a Rust library is
            is_known = isinstance(error, LlamitaError)
            result.error = name_variables(str(error)) if is_known else repr(error)
            # A path may have bytes that JSON cannot hold.
            result.error = result.error.encode(errors="backslashreplace").decode()
            log.error(
                "The reload failed, so nothing changed: %s", result.error, exc_info=not is_known
            )
        result.seconds, result.finished = round(time.monotonic() - began, 3), time.time()
        if result.error is None:
            log.info("Reloaded in %.2f s: %s", result.seconds, _changes(result))
        self._stats.reloads = self._stats.reloads.after(result)
        return result

    def _run(self, requests: SimpleQueue[None]) -> None:
        patience = DRAIN_POLL_SECONDS
        while True:
            timeout = (
                DRAIN_POLL_SECONDS if self._models.draining else patience if self._unfreed else None
            )
            asked = _take_all(requests, timeout)
            with self._working:
                if self._stopped:
                    return
                if self._retire():
                    patience = DRAIN_POLL_SECONDS
                # Something still held one, such as a thread that tokenizes for a client that has gone.
                elif self._unfreed and not self._models.draining:
                    self._free_memory()
                    patience *= 4
                if asked and self.reload().error is not None:
                    self._free_memory(frozen_too=False)

    def _reload(self, result: ReloadResult) -> None:
        settings, models = self._read_settings(), self._models
        result.needs_restart = [
            name
            for name, value in self._process_settings.items()
            if getattr(settings, name) != value
        ]
        if result.needs_restart:
            log.warning("Only a restart changes %s", ", ".join(result.needs_restart))
        loaded = load_specs(self._specs(settings), self._resident())

        before = {model.name: model for model in models}
        models.replace(loaded)
        new = [model for model in models if model is not before.get(model.name)]
        result.added = [model.name for model in new if model.name not in before]
        result.replaced = [model.name for model in new if model.name in before]
        result.removed = [name for name in before if all(each.name != name for each in models)]
        announce(self._url, new)

    def _resident(self) -> ResidentModels:
        serving = [each.loaded for each in self._models]
        draining = [each.loaded for each in self._models.draining]
        return ResidentModels(serving, draining, self._turn, self._converter.run)

    def _specs(self, settings: Settings) -> list[ModelSpec]:
        specs = list_models(settings)
        # A file is empty for a moment while it is saved, and then stands for the default model.
        if not (settings.model or settings.adapter or specs[0].name) and (
            [each.name for each in self._models] != [Settings.model]
        ):
            raise LlamitaError(f"{settings.config} names no model")
        return [
            each._replace(settings=replace(each.settings, **self._process_settings))
            for each in specs
        ]

    def _retire(self) -> bool:
        if not (drained := self._models.drained()):
            return False
        self._unfreed.update(model.engine for model in drained)
        self._models.retire(drained)
        with self._apart_from_captures():
            del drained
        self._free_memory()
        return True

    def _free_memory(self, frozen_too: bool = True) -> None:
        with self._apart_from_captures():
            if frozen_too:
                gc.unfreeze()
            return_memory()
            if frozen_too:
                gc.freeze()
            torch.cuda.empty_cache()

    def _apart_from_captures(self) -> AbstractContextManager[None]:
        """On a GPU, freeing a graph or memory could abort the capture of another model's graph."""
        on_gpu = self._models.find(None).engine.runner.device.kind == "cuda"
        return self._turn() if on_gpu else nullcontext()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        turns = self._models.turns
        turns.begin(self)
        try:
            yield
        finally:
            turns.end(self)
            turns.leave(self)

    def _free_bytes(self) -> int:
        """Of the host's memory."""
        limit, held = probe("cpu").memory_budget()
        return limit - held - self._resident().mapped_bytes


def announce(url: str, models: Iterable[Model]) -> None:
    for model in models:
        runner = model.engine.runner
        if model.context < (whole := runner.capacity.context_for(runner.config)):
            advice = "since that is all that the KV pool holds; LLAMITA_KV_CACHE_MB sets its size"
            log.warning("The context is %d tokens and not %d, %s", model.context, whole, advice)
        selection, name = runner.selection, model.name
        if model.adapters:
            kind = "the merged adapter" if model.merged else "the adapters"
            name += f" with {kind} {', '.join(model.adapters)}"
        backends = ", ".join(
            f"{kind} {' then '.join(rule.names)}" for kind, rule in selection.rules.items()
        )
        where = f"{selection.device.kind} with {selection.device.threads} threads ({backends})"
        log.info("Serving %s in %s on %s at %s", name, selection.format, where, url)


def _take_all(requests: SimpleQueue[None], timeout: float | None) -> bool:
    """Whether there was any. All that came during one reload make one more."""
    taken = False
    with suppress(Empty):
        while True:
            requests.get(block=not taken, timeout=timeout)
            taken = True
    return taken


def _changes(result: ReloadResult) -> str:
    lists = {"added": result.added, "replaced": result.replaced, "removed": result.removed}
    parts = [f"{verb} {', '.join(names)}" for verb, names in lists.items() if names]
    return "; ".join(parts) or "no model changed"
