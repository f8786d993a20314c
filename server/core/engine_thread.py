"""Runs an engine on a thread of its own, for callers that must not wait on a step."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sized
from typing import Generic, Protocol, TypeVar

import torch

from llamita.model.encoder_runner import EncoderRunner
from llamita.model.runner import Runner
from llamita.server.core.params import RequestError
from llamita.server.core.turns import Turns

log = logging.getLogger(__name__)

# The engine sleeps this long after it wakes a reader, while the kernels' other threads go on. A reader that found no
# core free would take one in the middle of a task, and hold them all up.
READER_SECONDS = 0.0003


class QueueFull(Exception):
    pass


class EngineDown(RuntimeError):
    pass


class Runnable(Protocol):
    """A sequence, or an encoder's request."""

    finish_reason: str | None
    error: Exception | None
    watched: bool


T = TypeVar("T", bound=Runnable)


class Queues(Protocol):
    @property
    def running(self) -> Sized: ...
    @property
    def waiting(self) -> Sized: ...


class Stepper(Protocol[T]):
    """What the two kinds of engine share."""

    @property
    def runner(self) -> Runner | EncoderRunner: ...
    @property
    def scheduler(self) -> Queues: ...
    @property
    def busy(self) -> bool: ...
    @property
    def in_flight(self) -> object: ...
    def add(self, task: T, /) -> None: ...
    def step(self) -> list[T]: ...


class EngineThread(Generic[T]):
    def __init__(
        self, engine: Stepper[T], max_queue: int, stall_seconds: float, turns: Turns
    ) -> None:
        self.engine = engine
        self._turns = turns
        self._max_queue = max_queue
        self._stall_seconds = stall_seconds
        self._makes_way = engine.runner.device.kind == "cpu" and engine.runner.device.threads > 1
        self._changed = threading.Condition()
        # Every unfinished sequence is in one of these, with its listener.
        self._inbox: dict[T, Callable[[T], bool]] = {}
        self._listeners: dict[T, Callable[[T], bool]] = {}
        self._down: str | None = None
        self.death: str | None = None  # its cause. Only a new process can serve after that
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="llamita-engine", daemon=True)
        self._thread.start()

    @property
    def running(self) -> int:
        return len(self.engine.scheduler.running)

    @property
    def waiting(self) -> int:
        return len(self._inbox) + len(self.engine.scheduler.waiting)

    def problem(self) -> str | None:
        """Why it cannot serve, if it cannot. A hung step counts only until it ends."""
        if os.getpid() != self._process:
            return "the model was loaded before this process forked, and its threads stayed behind: load it again"
        started = self._turns.started
        if started and time.monotonic() - started > self._stall_seconds:
            return f"the engine has been in one step for over {self._stall_seconds:g} s"
        return self._down

    def check_room(self, count: int) -> None:
        """Raises unless this many more sequences can run or wait."""
        batch = self.engine.runner.capacity.sequences
        if count > batch + self._max_queue:
            limit = f"LLAMITA_MAX_BATCH and LLAMITA_MAX_QUEUE allow {batch + self._max_queue}"
            raise RequestError(f"the request makes {count} sequences, but {limit}", "n")
        if problem := self.problem():
            raise EngineDown(problem)
        # Sequences wait for a place in the batch, and also for KV blocks or their turn at prefill.
        queued = len(self.engine.scheduler.waiting)
        unfinished = len(self._inbox) + len(self._listeners)
        if unfinished + count > batch + self._max_queue or (
            queued and queued + count > self._max_queue
        ):
            raise QueueFull(f"the queue of {self._max_queue} is full; try again shortly")

    def submit(self, sequences: list[T], listener: Callable[[T], bool]) -> None:
        """The listener is called, on the engine's thread, when one of them ends, or is watched and may have changed.

        It returns whether it woke a reader.
        """
        self.check_room(0)  # first, since a forked child may have inherited the lock as held
        with self._changed:
            self.check_room(len(sequences))
            self._inbox |= dict.fromkeys(sequences, listener)  # at once, whenever Ctrl-C lands
            self._changed.notify()

    def stop(self) -> None:
        """Fails whatever is unfinished, once the current step ends."""
        if os.getpid() != self._process:
            return
        with self._changed:
            self._down = self._down or "the server is shutting down"
            self._changed.notify()
        # The collector may call this on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=min(self._stall_seconds, 5))

    def _run(self) -> None:
        torch.get_num_threads()  # a thread keeps the count that it first sees, and a reload lowers it
        try:
            # Not `engine.busy`, which would count the sequences of a caller of `Engine.run`.
            busy = False
            while self._wait_for_work(busy):
                self._turns.begin(self)
                try:
                    changed = self.engine.step()
                finally:
                    self._turns.end(self)
                woke_reader = False
                for sequence in changed:
                    if sequence.finish_reason:
                        woke_reader |= self._listeners.pop(sequence)(sequence)
                    elif sequence.watched:
                        woke_reader |= self._listeners[sequence](sequence)
                if not (busy := bool(self._listeners)):
                    self._turns.leave(self)
                if woke_reader and self._makes_way and self.engine.in_flight:
                    time.sleep(READER_SECONDS)
        except BaseException as error:
            log.exception("The engine died")
            self._down = f"the engine died: {error!r}"
            fault = self.engine.runner.device.fault()
            lost = f"the device is lost, and only a new process can use it again: {fault}"
            self.death = lost if fault else self._down
        self._turns.leave(self)
        with self._changed:
            for sequence, listener in (self._listeners | self._inbox).items():
                sequence.error, sequence.finish_reason = EngineDown(self._down), "error"
                listener(sequence)

    def _wait_for_work(self, busy: bool) -> bool:
        if busy and not self._inbox:
            return not self._down
        with self._changed:
            self._changed.wait_for(lambda: self._inbox or busy or self._down)
            arrivals, self._inbox = self._inbox, {}
            self._listeners |= arrivals
            for sequence in arrivals:
                self.engine.add(sequence)
        return not self._down
