"""Real `llamita serve` processes on loopback, for tests."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

LLAMITA = [sys.executable, "-m", "llamita.server.cli"]


def environment(**settings):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("LLAMITA_", "TRITON_"))
    }
    return inherited | {f"LLAMITA_{name.upper()}": str(value) for name, value in settings.items()}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path
    http: httpx.Client


@contextmanager
def serving(command=(*LLAMITA, "serve"), **settings):
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        process = subprocess.Popen(
            command, env=environment(port=0, **settings), stdout=file, stderr=file
        )

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r'Serving .* at (http://[^\s"]+)["\n]', log.read_text())

        try:
            url = wait_until(address, 300)[1]
            headers = (
                {"authorization": f"Bearer {settings['api_key']}".encode()}
                if "api_key" in settings
                else {}
            )
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
                http.get("/health")
                yield Server(url, process, log, http)
        finally:
            process.kill()
            process.wait()
