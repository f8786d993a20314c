"""What a sequence, and an engine, has cost so far."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field

from llamita.model.encoder_runner import Encoded
from llamita.model.runner import StepResult


@dataclass
class Costs:
    """Times are from time.perf_counter."""

    arrived: float = field(default_factory=time.perf_counter)
    started: float | None = None
    prefilled: float | None = None
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    model_drafted: int = 0  # of those drafted, and of those accepted, the draft model's
    model_accepted: int = 0
    preemptions: int = 0
    peak_blocks: int = 0
    peak_slots: int = 0
    activation_bytes: int = 0
    # A phase and what ran in it.
    backends: list[tuple[str, dict[str, list[str]]]] = field(default_factory=list)

    def start(self, cached_tokens: int) -> None:
        """Only the first start counts, not one after a preemption."""
        if self.started is None:
            self.started, self.cached_tokens = time.perf_counter(), cached_tokens

    def add_step(self, phase: str, blocks: int, result: StepResult | Encoded) -> None:
        if blocks > self.peak_blocks:
            self.peak_blocks = blocks
        if result.activation_bytes > self.activation_bytes:
            self.activation_bytes = result.activation_bytes
        if (phase, result.backends) not in self.backends:
            self.backends.append((phase, result.backends))


class StepCounter:
    def __init__(self) -> None:
        self.steps: Counter[tuple[str, str]] = Counter()  # by op and backend
        self.activation_peak_bytes = 0

    def count_step(self, result: StepResult | Encoded) -> None:
        for kind, names in result.backends.items():
            for name in names:
                self.steps[kind, name] += 1
        self.activation_peak_bytes = max(self.activation_peak_bytes, result.activation_bytes)


class RecentPeak:
    """The most in the last second, so that polling misses no short request."""

    def __init__(self) -> None:
        self._noted: deque[tuple[float, int]] = deque()

    def note(self, value: int) -> None:
        self._noted.append((now := time.monotonic(), value))
        while self._noted[0][0] < now - 1:
            self._noted.popleft()

    def read(self, current: int) -> int:
        """Safe on any thread."""
        since = time.monotonic() - 1
        return max([current, *(value for moment, value in self._noted.copy() if moment > since)])
