"""`--vary`: the same load against a server for each value of a setting, in alternating rounds."""

import argparse
import asyncio
import ctypes
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import psutil

from llamita.kernels.errors import LlamitaError
from llamita.model.convert.cache import cache_root
from llamita.model.convert.folder import MANIFEST
from llamita.model.utils.progress import Progress
from llamita.server.commands.client import Failure, HttpClient
from llamita.server.commands.load.prompt_file import Prompt
from llamita.server.commands.load.report import Measurement, pooled, report_of, summarize
from llamita.server.commands.load.target import Target
from llamita.server.commands.load.traffic import measure, progress_of
from llamita.server.commands.load.variants import Variant, variants_of
from llamita.server.commands.load.workload import Run, runs_of
from llamita.server.commands.output import FORMAT_VERSION, Json
from llamita.server.commands.terminal import printable

SERVE = (sys.executable, "-P", "-m", "llamita.server.cli", "serve")
HOST = "127.0.0.1"
POLL_SECONDS = 0.05
EXIT_SECONDS = 0.5  # a process that dies loses its connections before it has a status
STOP_SECONDS = 5
ERROR_PREFIX = "llamita: "
PR_SET_PDEATHSIG = 1


class ServerProcess:
    """On loopback. It ends with the stack."""

    def __init__(self, variant: Variant, stack: AsyncExitStack) -> None:
        self.variant, self._key = variant, secrets.token_hex(16)
        self.rounds: dict[int, list[Measurement]] = {}  # by the run's place
        output = stack.enter_context(NamedTemporaryFile("ab"))  # noqa: SIM115
        self._log = stack.enter_context(Path(output.name).open(errors="replace"))  # noqa: SIM115
        self._process = subprocess.Popen(
            [*SERVE, f"--host={HOST}", "--port=0"],
            env=variant.environment | {"LLAMITA_API_KEY": self._key},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=_end_with_parent(),
        )
        stack.callback(self.stop)

    def stop(self) -> None:
        try:
            self._process.terminate()  # first, so that a conversion can clear its files away
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()

    async def connect(self, args: argparse.Namespace, prompts: list[Prompt]) -> None:
        """Its log is shown meanwhile, since it may download, or warn of a fallback."""
        while not ((url := self._url()) and await _is_healthy(HttpClient(url, None))):
            await asyncio.sleep(POLL_SECONDS)
            self._show_log()
            self._check_running("did not start")
        self._show_log()
        self.target = Target(url, self._key, args, prompts)

    async def measure(self, run: Run, bar: Progress) -> Measurement:
        """If the server has died, that is the error, and not the requests that failed."""
        try:
            measurement = await measure(self.target, run, bar)
        except LlamitaError:
            await self._check_after_failure()
            raise
        if any(reply.failure for reply in measurement.replies):
            await self._check_after_failure()
        return measurement

    async def _check_after_failure(self) -> None:
        await asyncio.sleep(EXIT_SECONDS)
        self._check_running("stopped")

    def _check_running(self, otherwise: str) -> None:
        if (status := self._process.poll()) is None:
            return
        self._log.seek(0)
        last_line = ["", *self._new_lines()][-1]
        if status < 0:
            cause = f"it got signal {-status} ({signal.strsignal(-status)})"
        else:
            cause = last_line.removeprefix(ERROR_PREFIX) if status else "it was told to stop"
        raise LlamitaError(f"the server with {self.variant.name} {otherwise}: {cause}")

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
            if not line.startswith(ERROR_PREFIX):
                print(printable(f"[{self.variant.name}] {line}"), file=sys.stderr)


async def alternate(args: argparse.Namespace, prompts: list[Prompt], report: Json) -> None:
    """Fills `report` with whole rounds, so that they compare even if it is cut short."""
    variants, runs = variants_of(args), runs_of(args, len(prompts), args.embeddings)
    servers: list[ServerProcess] = []
    async with AsyncExitStack() as stack:
        # SIGTERM then ends it as Ctrl-C does, even in a background job, which ignores SIGINT.
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        usual = signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(task.cancel))
        stack.callback(signal.signal, signal.SIGTERM, usual)
        # One at a time, since a server sizes its KV pool by the memory that is free.
        for variant in variants:
            cached = _cache_entries(variant)
            server = ServerProcess(variant, stack)
            await server.connect(args, prompts)
            # One that has converted its model holds more memory ever after, so another takes its place.
            if _cache_entries(variant) - cached:
                server.stop()
                server = ServerProcess(variant, stack)
                await server.connect(args, prompts)
            await stack.enter_async_context(server.target.session)
            await server.target.identify()
            servers.append(server)

        try:
            for place, run in enumerate(runs):
                with progress_of(run, args.rounds * len(servers)) as bar:
                    for number in range(args.rounds):
                        # Every other round goes backwards, so that a drift in the machine's speed favours none.
                        order = servers[:: -1 if number % 2 else 1]
                        done = [await server.measure(run, bar) for server in order]
                        for server, measurement in zip(order, done, strict=True):
                            server.rounds.setdefault(place, []).append(measurement)
        finally:
            if servers[0].rounds:
                report |= _comparison_of(servers, runs, args.rounds)


def _comparison_of(servers: list[ServerProcess], runs: list[Run], rounds_planned: int) -> Json:
    """Each variant is a report of its own, whose runs pool their rounds."""
    first, variants = servers[0], []
    for server in servers:
        report = report_of(server.target, runs, list(map(pooled, server.rounds.values())))
        for run, (place, rounds) in zip(report["runs"], server.rounds.items(), strict=True):
            run["rounds"] = list(map(summarize, rounds))
            run["replies"] = None if server is first else _agreement(rounds, first.rounds[place])
            again = _agreement(rounds[1:], rounds[:-1])
            if again["same"] < again["compared"]:
                run["notes"].append("Its own replies changed from one round to the next.")
        variants.append({"name": server.variant.name, "settings": server.variant.settings} | report)
    return {
        "format_version": FORMAT_VERSION,
        "rounds_planned": rounds_planned,
        "completed": sum(each["completed"] for each in variants),
        "failed": sum(each["failed"] for each in variants),
        "variants": variants,
    }


def _agreement(ours: list[Measurement], theirs: list[Measurement]) -> dict[str, int]:
    """Of the requests that both answered."""
    same = [
        reply.digest == other.digest
        for one, another in zip(ours, theirs, strict=True)
        for reply, other in zip(one.replies, another.replies, strict=True)
        if not (reply.failure or other.failure)
    ]
    return {"same": sum(same), "compared": len(same)}


async def _is_healthy(client: HttpClient) -> bool:
    async with client.session:
        with suppress(Failure):
            return (await client.call("../health")).status < 400
    return False


def _cache_entries(variant: Variant) -> set[Path]:
    root = cache_root(variant.cache_dir)
    return set(root.glob(f"*/*/{MANIFEST}")) if root else set()


def _end_with_parent() -> Callable[[], object] | None:
    """Linux can end a server even if this command is killed."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
