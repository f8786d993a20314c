"""Servers on loopback, each in a process of its own."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import httpx

SAMPLING = {"temperature": 0.8, "top_p": 0.95, "max_tokens": 128}


class Server(NamedTuple):
    http: httpx.Client
    log: IO[bytes]
    pid: int


@contextmanager
def serving(command: Sequence[object], environment: Mapping[str, str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("LLAMITA_")
    }
    with (
        TemporaryFile("a+b") as log,
        subprocess.Popen(
            arguments, env={**inherited, **environment}, stdout=log, stderr=log
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as http,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get("/v1/models").is_success:
                        break
                time.sleep(0.05)
            else:
                log.seek(0)
                sys.exit(f"{' '.join(arguments)} stopped:\n{log.read().decode()}")
            yield Server(http, log, process.pid)
        finally:
            process.kill()


def llamita(
    threads: int | None, source: Path | None = None, **settings: object
) -> AbstractContextManager[Server]:
    """`source` holds another build's package."""
    settings = {
        "device": "cpu",
        "threads": threads,
        "speculate": "off",
        "prefix_cache": False,
        "share_weights": False,
    } | settings
    environment = {
        f"LLAMITA_{name.upper()}": str(value)
        for name, value in settings.items()
        if value is not None
    }
    environment |= {"PYTHONPATH": str(source)} if source else {}
    return serving([sys.executable, "-m", "llamita.server.cli", "serve"], environment)
