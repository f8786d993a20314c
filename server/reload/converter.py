"""Converts in another process, at a low priority. Run as a module, this is that process.

A conversion imports transformers for good, holds the GIL, can run out of memory, and gets SIGBUS if its source is cut
short meanwhile. None of that should reach a server that has requests.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from llamita.kernels.errors import LlamitaError
from llamita.server.logs import start_logging
from llamita.server.settings import Settings

OWN_BYTES = 500 << 20  # of that process, beside the weights that it makes
NICENESS = 5


class Converter:
    def __init__(self, settings: Settings, free_bytes: Callable[[], int]) -> None:
        self._settings = settings
        self._free_bytes = free_bytes
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False

    def run(self, work: Callable[[], None], weight_bytes: int) -> None:
        if (needed := weight_bytes + OWN_BYTES) > (free := self._free_bytes()):
            problem = f"converting takes {needed / 1e6:,.0f} MB of memory, and {free / 1e6:,.0f} MB are free"
            raise LlamitaError(f"{problem}. Serve a folder from `llamita pack`, or restart")
        # In a group of its own, so that a terminal's signal leaves it to the server.
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,
        ) as self._process:
            if self._stopped:
                self._process.terminate()
            output, _ = self._process.communicate(pickle.dumps((self._settings, work)))
        if (status := self._process.returncode) < 0:
            cause = ", as when memory runs out" if status == -signal.SIGKILL else ""
            raise LlamitaError(f"the conversion ended with {signal.Signals(-status).name}{cause}")
        if status:
            raise LlamitaError(os.fsdecode(output) or "the conversion failed, and the log says how")

    def stop(self) -> None:
        self._stopped = True
        if self._process:
            self._process.terminate()


def _convert() -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a service manager may signal all its processes
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it logs to the terminal from the background
    os.nice(NICENESS)
    with suppress(OSError):  # Linux then kills this process, and not the server
        Path("/proc/self/oom_score_adj").write_text("1000")
    reply, sys.stdout = sys.stdout.buffer, sys.stderr
    settings, work = pickle.load(sys.stdin.buffer)
    start_logging(settings)
    try:
        work()
    except LlamitaError as error:
        reply.write(os.fsencode(str(error)))
        reply.flush()
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(_convert())
