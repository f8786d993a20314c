"""Progress of the slow steps of a start: a bar on a terminal, and a line now and then in a log."""

import logging
import shutil
import sys
import time
from typing import Any

from tqdm.auto import tqdm

log = logging.getLogger(__name__)

LOG_SECONDS = 5


class Progress(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # it would start a thread that never ends

    def __init__(self, *args: Any, **options: Any) -> None:
        self._logged = time.monotonic()
        options.pop("name", None)  # the hub client's own
        columns, lines = shutil.get_terminal_size()  # tqdm itself would believe a terminal that says 0 by 0
        options.update(disable=False, leave=False, delay=1, miniters=1, ncols=columns - 1, nrows=lines)
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if sys.stderr.isatty():
            return super().display(msg, pos)
        if msg is None and self.total and 0 < self.n < self.total and time.monotonic() - self._logged >= LOG_SECONDS:
            self._logged = time.monotonic()
            log.info("%s: %.0f%%", self.desc.removesuffix(": "), 100 * self.n / self.total)
        return False
