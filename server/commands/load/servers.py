"""The servers of `--vary`: their settings, checked before any starts, and their processes on loopback."""

import argparse
import asyncio
import ctypes
import difflib
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import product
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, NamedTuple

import psutil

from llamita.kernels.dispatch.rules import Rule
from llamita.kernels.errors import LlamitaError
from llamita.model.convert.cache import cache_root
from llamita.model.convert.folder import MANIFEST
from llamita.server.commands.client import Failure, HttpClient
from llamita.server.commands.load.options import SERVER_FLAGS
from llamita.server.commands.options import split_list
from llamita.server.commands.output import KINDS
from llamita.server.commands.terminal import printable
from llamita.server.settings import FIELDS, Settings, flag, variable
from llamita.server.settings.model_list import list_models

RESERVED = ("host", "port", "api_key")
SERVE = (sys.executable, "-P", "-m", "llamita.server.cli", "serve")
HOST = "127.0.0.1"
POLL_SECONDS = 0.05
EXIT_SECONDS = 0.5  # a process that dies loses its connections before it has a status
STOP_SECONDS = 5
ERROR_PREFIX = "llamita: "
PR_SET_PDEATHSIG = 1


class Variant(NamedTuple):
    settings: dict[str, str]  # those that vary; an empty value is unset
    environment: dict[str, str]
    cache_dir: str | None

    @property
    def name(self) -> str:
        return " ".join(f"{name}={value or 'unset'}" for name, value in self.settings.items())


def variants_of(args: argparse.Namespace) -> list[Variant]:
    """One for each combination of values."""
    values: dict[str, list[str]] = {}
    for text in args.vary:
        name, more = _parse(text)
        values[name] = list(dict.fromkeys(values.get(name, []) + more))
    fixed = {name: value for name in ("model", *SERVER_FLAGS) if (value := getattr(args, name))}
    if both := sorted(fixed.keys() & values.keys()):
        raise LlamitaError(f"{flag(both[0])} and --vary both set {both[0]}: give one of them")

    inherited = {
        key: text for key, text in os.environ.items() if key not in map(variable, RESERVED)
    }
    variants = []
    for combination in product(*values.values()):
        varied = dict(zip(values, combination, strict=True))
        own = {variable(name): value for name, value in (fixed | varied).items()}
        settings = Settings.read(inherited | own)
        _check(settings, varied)
        variants.append(Variant(varied, inherited | own, settings.cache_dir))
    return variants


def _parse(text: str) -> tuple[str, list[str]]:
    given, _, values = text.partition("=")
    name = given.strip().lower().replace("-", "_").removeprefix("llamita_")
    if not name or not values.strip():
        raise LlamitaError(
            f"--vary is {text!r}: write a setting and its values, such as attention=naive,sdpa,native"
        )
    if name not in FIELDS:
        close = difflib.get_close_matches(name, FIELDS, n=1)
        hint = f"is it {close[0]}?" if close else "`llamita serve --help` lists them"
        raise LlamitaError(f"--vary: {given!r} is not a setting; {hint}")
    if name in RESERVED:
        raise LlamitaError(f"--vary cannot set {name}: it chooses its servers' address and key")
    if ";" in values:
        parts = values.removesuffix(";").split(";")
    else:
        parts = split_list(values) if name in KINDS else values.split(",")
    return name, [part.strip() for part in parts]


def _check(settings: Settings, varied: dict[str, str]) -> None:
    for listing in list_models(settings):
        for kind in KINDS:
            if (rule := getattr(listing.settings, kind)).lower() != "auto":
                Rule.parse(kind, rule)
        # The table would win, and every server would be the same.
        if overridden := sorted(listing.own & varied.keys() - {"model"}):
            table = f"{settings.config} [models.{listing.name}]"
            raise LlamitaError(f"--vary cannot change {overridden[0]}, since {table} sets it")


class ServerProcess:
    def __init__(self, name: str, process: subprocess.Popen[bytes], log: IO[str], key: str) -> None:
        self.name, self.key = name, key
        self._process, self._log = process, log
        self.url = self._last_line = ""

    async def wait_until_ready(self) -> None:
        """Its log is shown meanwhile, since it may download, or warn of a fallback."""
        while not self.url:
            await asyncio.sleep(POLL_SECONDS)
            self._show_log()
            self._check_running("did not start")
            if (url := self._url()) and await _is_healthy(HttpClient(url, None)):
                self.url = url
        self._show_log()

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
async def serving(variant: Variant) -> AsyncIterator[ServerProcess]:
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


async def _is_healthy(client: HttpClient) -> bool:
    async with client.session:
        with suppress(Failure):
            return (await client.call("../health")).status < 400
    return False


def _cache_entries(variant: Variant) -> set[Path]:
    root = cache_root(variant.cache_dir)
    return set(root.glob(f"*/*/{MANIFEST}")) if root else set()


@contextmanager
def _started(variant: Variant) -> Iterator[ServerProcess]:
    key = secrets.token_hex(16)
    with NamedTemporaryFile("ab") as output, open(output.name, errors="replace") as log:
        process = subprocess.Popen(
            [*SERVE, f"--host={HOST}", "--port=0"],
            env=variant.environment | {"LLAMITA_API_KEY": key},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=_end_with_parent(),
        )
        try:
            yield ServerProcess(variant.name, process, log, key)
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
