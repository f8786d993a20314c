"""Runs every test group and every contender in its own process. They load and compile side by side, which is most
of the time, and then take turns to be timed on an otherwise idle GPU."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

Entry = dict[str, Any]
# A label, and a measurement that is already warmed up.
Cases = Iterable[tuple[str, Callable[[], Entry]]]
PREPARING = 0.75  # the share of the time that tests, loading and compiling may take


class Job(NamedTuple):
    section: str
    contender: str
    cases: Callable[[], Cases]


def run(
    groups: dict[str, list[str]], jobs: list[Job], seconds: float, turn_seconds: float
) -> tuple[list[Entry], list[Entry]]:
    """The outcome of each test group, and an entry for each case. Whatever failed has an `error`.

    Timing one job may take `turn_seconds`, so that one that hangs leaves time for the rest.
    """
    start = time.monotonic()
    ready_by, done_by = start + PREPARING * seconds, start + seconds
    tests = [TestGroup(name, arguments) for name, arguments in groups.items()]
    workers = [EngineThread(job) for job in jobs]
    outcomes = [group.outcome(ready_by) for group in tests]
    for worker in workers:
        worker.collect(ready_by)
    for worker in workers:
        worker.measure(min(done_by, time.monotonic() + turn_seconds))
    return outcomes, [entry for worker in workers for entry in worker.entries]


class TestGroup:
    def __init__(self, name: str, arguments: list[str]) -> None:
        self.name, self.log = name, tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            *arguments,
        ]
        self.process = subprocess.Popen(command, stdout=self.log, stderr=subprocess.STDOUT)

    def outcome(self, deadline: float) -> Entry:
        try:
            status = self.process.wait(_left(deadline))
        except subprocess.TimeoutExpired:
            self.process.kill()
            status = self.process.wait()
            self.log.write("\nout of time")
        self.log.seek(0)
        output = self.log.read().strip()
        entry = {"group": self.name, "summary": output.rpartition("\n")[2]}
        print(f"{self.name}: {entry['summary']}", file=sys.stderr)
        return entry | {"error": output} if status else entry


class EngineThread:
    def __init__(self, job: Job) -> None:
        self.name = {"section": job.section, "contender": job.contender}
        self.entries: list[Entry] = []
        self.failed = False
        # CUDA, once started, does not survive a fork.
        context = multiprocessing.get_context("forkserver")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(job, theirs))
        self.process.start()
        theirs.close()

    def collect(self, deadline: float) -> None:
        """Takes entries until the process says that its phase is over."""
        problem = "out of time"
        try:
            while self.pipe.poll(_left(deadline)):
                if (entry := self.pipe.recv()) is None:
                    return
                self.entries.append(self.name | entry)
        except (EOFError, ConnectionError):
            problem = "the process died"
        self.process.kill()
        self.failed = True
        self.entries.append(self.name | {"error": problem})

    def measure(self, deadline: float) -> None:
        if not self.failed:
            print(f"Timing {' '.join(self.name.values())}", file=sys.stderr)
            with suppress(ConnectionError):  # `collect` reports a process that has died
                self.pipe.send("go")
            self.collect(deadline)
        self.process.kill()
        self.process.join()


def _work(job: Job, pipe: Connection) -> None:
    cases = []
    try:
        for case in job.cases():  # one by one, so that those before a failure are still measured
            cases.append(case)
    except Exception:
        pipe.send({"error": traceback.format_exc()})
    pipe.send(None)
    pipe.recv()
    for label, measure in cases:
        try:
            pipe.send({"case": label} | measure())
        except Exception:
            pipe.send({"case": label, "error": traceback.format_exc()})
    pipe.send(None)


def _left(deadline: float) -> float:
    return max(0, deadline - time.monotonic())
