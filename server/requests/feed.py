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
    tasks: list[Any] = field(default_factory=list)  # sequences, or a PoolingJob
    done: bool = False

    def cancel(self) -> None:
        for task in self.tasks:
            task.cancelled = True


def feed(
    submissions: Iterable[Submission[T]], every_token: bool = False
) -> Generator[Submission[T], None, None]:
    """Yields each once when it is done or has failed, and with `every_token`, also whenever it may have changed."""
    changed: SimpleQueue[Submission[T]] = SimpleQueue()
    active: set[Submission[T]] = set()

    def on_change(submission: Submission[T], task: Any) -> bool:
        changed.put(submission)
        return False

    def take() -> Generator[Submission[T], None, None]:
        if (submission := changed.get()) in active:
            reasons = {task.finish_reason for task in submission.tasks}
            if "error" in reasons or None not in reasons:
                submission.cancel()
                submission.done = True
                active.remove(submission)
            if submission.done or every_token:
                yield submission

    try:
        for submission in submissions:
            active.add(submission)
            if not (submission.model and submission.tasks):
                changed.put(submission)
            else:
                for task in submission.tasks:
                    task.watched = every_token
                submission.model.worker.submit(submission.tasks, partial(on_change, submission))
            # Two batches keep the engine busy, and more would only make its steps dearer.
            most = (
                2 * submission.model.engine.runner.capacity.sequences if submission.model else None
            )
            while not changed.empty() or (most and sum(len(each.tasks) for each in active) >= most):
                yield from take()
        while active:
            yield from take()
    finally:
        for submission in active:
            submission.cancel()
