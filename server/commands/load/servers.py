"""A `llamita serve` process on loopback, which does not outlive the command."""

import asyncio
import ctypes
import secrets
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

import psutil

from llamita.kernels.errors import LlamitaError
from llamita.model.convert.cache import cache_root
from llamita.model.convert.folder import MANIFEST
from llamita.server.commands.load.client import Failure, open_session, request
from llamita.server.commands.load.variants import Variant
from llamita.server.commands.terminal import printable
from llamita.server.commands.urls import parse_url

HOST = "127.0.0.1"
POLL_SECONDS = 0.05
EXIT_SECONDS = 0.5  # a process that dies loses its connections before it has a status
STOP_SECONDS = 5
ERROR_PREFIX = "llamita: "
PR_SET_PDEATHSIG = 1


class Server:
    def __init__(self, name: str, process: subprocess.Popen[bytes], log: IO[str], key: str) -> None:
        self.name, self.key = name, key
        self._process, self._log = process, log
        self.url = self._last_line = ""

    async def wait_until_ready(self) -> None:
        """Its log is shown meanwhile, since it may download, or warn of a fallback."""
        async with open_session({}) as session:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                self._show_log()
                self._check_running("did not start")
                if url := self._url():
                    with suppress(Failure):
                        async with request(session, parse_url(f"{url}/health"), None) as response:
                            if response.ok:
                                self._show_log()
                                self.url = url
                                return

    async def check_after_failure(self) -> None:
        await asyncio.sleep(EXIT_SECONDS)
        self._check_running("stopped")

    def _check_running(self, otherwise: str) -> None:
        if (status := self._process.poll()) is None:
            return
        last_line = [self._last_line, *self._new_lines()][-1]
        if status < 0:
            cause = f"it got signal {-status} ({signal.strsignal(-status)})"
        else:
            cause = last_line.removeprefix(ERROR_PREFIX) if status else "it was told to stop"
        raise LlamitaError(f"the server with {self.name} {otherwise}: {cause}")

    def _url(self) -> str | None:
        """The process itself says which port it took, so no other's server is mistaken for it."""
        with suppress(psutil.Error):
            for each in psutil.Process(self._process.pid).net_connections("tcp4"):
                if each.status == psutil.CONN_LISTEN:
                    return f"http://{HOST}:{each.laddr.port}"
        return None

    def _new_lines(self) -> list[str]:
        return [line.strip() for line in self._log.readlines() if line.strip()]

    def _show_log(self) -> None:
        for line in self._new_lines():
            self._last_line = line
            if not line.startswith(ERROR_PREFIX):
                print(printable(f"[{self.name}] {line}"), file=sys.stderr)


@asynccontextmanager
async def serving(variant: Variant) -> AsyncIterator[Server]:
    """A server that has converted its model holds more memory ever after, so another takes its place."""
    cached = _cache_entries(variant)
    with _started(variant) as server:
        await server.wait_until_ready()
        if _cache_entries(variant) <= cached:
            yield server
            return
    with _started(variant) as server:
        await server.wait_until_ready()
        yield server


def _cache_entries(variant: Variant) -> set[Path]:
    root = cache_root(variant.cache_dir)
    return set(root.glob(f"*/*/{MANIFEST}")) if root else set()


@contextmanager
def _started(variant: Variant) -> Iterator[Server]:
    key = secrets.token_hex(16)
    with NamedTemporaryFile("ab") as output, open(output.name, errors="replace") as log:
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "llamita.server.cli",
                "serve",
                f"--host={HOST}",
                "--port=0",
            ],
            env=variant.environment | {"LLAMITA_API_KEY": key},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=_end_with_parent(),
        )
        try:
            yield Server(variant.name, process, log, key)
        finally:
            try:
                process.terminate()  # first, so that a conversion can clear its files away
                with suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_SECONDS)
            finally:
                process.kill()
                process.wait()


def _end_with_parent() -> Callable[[], object] | None:
    """Linux can end a server even if this command is killed."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
