"""Runs any number of requests from one thread of this process, a bounded number at a time."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from llamita.server.requests.models import Model

T = TypeVar("T")


@dataclass(eq=False)
class Submission(Generic[T]):
    """With no tasks, it is done at once, which gives a refusal its place among the results."""

    subject: T
    model: Model | None = None
    tasks: list[Any] = field(default_factory=list)  # sequences, or an encoding
    done: bool = False

    def cancel(self) -> None:
        for task in self.tasks:
            task.cancelled = True


def feed(
    works: Iterable[Submission[T]], every_token: bool = False
) -> Generator[Submission[T], None, None]:
    """Yields each once when it is done or has failed, and with `every_token`, also whenever it may have changed."""
    changed: SimpleQueue[Submission[T]] = SimpleQueue()
    active: set[Submission[T]] = set()

    def on_change(work: Submission[T], task: Any) -> bool:
        changed.put(work)
        return False

    def take() -> Generator[Submission[T], None, None]:
        if (work := changed.get()) in active:
            reasons = {task.finish_reason for task in work.tasks}
            if "error" in reasons or None not in reasons:
                work.cancel()
                work.done = True
                active.remove(work)
            if work.done or every_token:
                yield work

    try:
        for work in works:
            active.add(work)
            if not (work.model and work.tasks):
                changed.put(work)
            else:
                for task in work.tasks:
                    task.watched = every_token
                work.model.worker.submit(work.tasks, partial(on_change, work))
            # Two batches keep the engine busy, and more would only make its steps dearer.
            most = 2 * work.model.engine.runner.capacity.sequences if work.model else None
            while not changed.empty() or (most and sum(len(each.tasks) for each in active) >= most):
                yield from take()
        while active:
            yield from take()
    finally:
        for work in active:
            work.cancel()
