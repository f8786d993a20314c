"""A list of models that can change under requests. One that leaves it runs on for the requests that found it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from llamita.model.config import Task
from llamita.server.loading.loaded import LoadedModel
from llamita.server.requests.models import Model, Models


class LiveModels(Models):
    """One thread may change it, while any reads it."""

    def __init__(self, loaded: list[LoadedModel]) -> None:
        super().__init__(loaded)
        self.draining: list[Model] = []
        self.lock = threading.Lock()  # so that no model stops between being found and being held
        self._leases: set[Lease] = set()

    @contextmanager
    def lease(self) -> Iterator[Models]:
        lease = Lease(self)
        with self.lock:
            self._leases.add(lease)
        try:
            yield lease
        finally:
            with self.lock:
                self._leases.remove(lease)
                lease.found.clear()  # an idle connection keeps its last request's

    def replace(self, loaded: list[LoadedModel]) -> None:
        """All at once, or if it raises, not at all."""
        models = self._start(loaded)
        leaving = [model for model in self if model not in models]
        with self.lock:
            self._models, self.draining = models, self.draining + leaving

    def drained(self) -> list[Model]:
        """Those that have left the list, and that no request can use any more."""
        with self.lock:
            held = {model for lease in self._leases for model in lease.found.values()}
        return [
            model
            for model in self.draining
            if model not in held and not (model.worker.running or model.worker.waiting)
        ]

    def retire(self, drained: list[Model]) -> None:
        for model in drained:
            model.worker.stop()
        self.draining = [each for each in self.draining if each not in drained]

    def death(self) -> str | None:
        return next(filter(None, (each.worker.death for each in (*self, *self.draining))), None)

    def stop(self) -> None:
        for each in (*self, *self.draining):
            each.worker.stop()


class Lease(Models):
    """The models as one request sees them. A name keeps the model that it first gave, and that model keeps running."""

    def __init__(self, live: LiveModels) -> None:
        self._live = live
        self.found: dict[tuple[str | None, Task], Model] = {}

    def __iter__(self) -> Iterator[Model]:
        return iter(self._live)

    def find(self, name: str | None, task: Task = "generate") -> Model:
        with self._live.lock:
            if (name, task) not in self.found:
                self.found[name, task] = self._live.find(name, task)
            return self.found[name, task]
