"""Progress of slow work, on stderr."""

import logging
import shutil
import sys
import time
from typing import Any

from tqdm.auto import tqdm

log = logging.getLogger(__name__)

LOG_SECONDS = 5


class Progress(tqdm):  # type: ignore[type-arg]
    """A step of a start is a passing bar on a terminal, and a line now and then in a log.

    With `leave`, for work that the user asked for, the bar is drawn anywhere and stays.
    It is drawn only when it advances, and so disturbs no timing.
    """

    monitor_interval = 0  # it would start a thread that never ends

    def __init__(
        self, *args: Any, leave: bool = False, hidden: bool = False, **options: Any
    ) -> None:
        self._logged = time.monotonic()
        self._drawn = leave or sys.stderr.isatty()
        options.pop("name", None)  # the hub client's own
        # tqdm would believe a terminal that says 0 by 0.
        columns, lines = shutil.get_terminal_size()
        options.update(disable=hidden, delay=0 if leave else 1, ncols=columns - 1, nrows=lines)
        options.update(leave=leave, miniters=1)
        options.update(mininterval=0.1 if sys.stderr.isatty() else LOG_SECONDS)
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if self._drawn:
            return super().display(msg, pos)
        due = time.monotonic() - self._logged >= LOG_SECONDS
        if msg is None and due and self.total and 0 < self.n < self.total:
            self._logged = time.monotonic()
            log.info("%s: %.0f%%", self.desc.removesuffix(": "), 100 * self.n / self.total)
        return False
