"""`llamita serve`: takes the port, loads the model, and runs the app on uvicorn."""

import argparse
import asyncio
import gc
import logging
import math
import os
import signal
import socket
from typing import TYPE_CHECKING

import uvicorn

from llamita.kernels.errors import LlamitaError
from llamita.server.settings import Settings, add_flags

if TYPE_CHECKING:
    from llamita.server.engine import Engine

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    settings = Settings.read(os.environ, args)
    listener = bind(settings)  # before the slow part, so that a busy port is reported at once
    if "OMP_WAIT_POLICY" not in os.environ:
        # Read when torch loads. With its usual long spin, the torch backends run 20 times slower on shared cores.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    from llamita.server.engine import Engine

    serve(Engine.load(settings), settings, listener)
    return 0


def bind(settings: Settings) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a reader that stalls, with its unsent reply
            milliseconds = min(int(settings.stall_seconds * 1000), 2**31 - 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        listener.bind(address)
        listener.listen(2048)  # clients that come early wait here for the model
    except (OSError, UnicodeError) as error:
        where = f"{settings.host} port {settings.port} (LLAMITA_HOST, LLAMITA_PORT)"
        raise LlamitaError(f"cannot listen on {where}: {error}") from error
    return listener


def serve(engine: "Engine", settings: Settings, listener: socket.socket) -> None:
    from llamita.server.api.app import create_app

    app = create_app(engine, settings)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # Requests that outlast the grace period get an error, a moment before uvicorn would cut them off.
            loop = asyncio.get_running_loop()
            loop.call_later(settings.shutdown_seconds, loop.run_in_executor, None, app.state.worker.stop)
            await super().shutdown(sockets)

    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        http="h11",  # httptools has no bound on headers, and drops the body of a request that offers HTTP/2
        ws="none",
        timeout_keep_alive=75,  # longer than clients keep idle connections, so that they never reuse a closing one
        timeout_graceful_shutdown=math.ceil(settings.shutdown_seconds) + 2,
    )
    gc.freeze()  # a full collection over torch's modules would stall every stream
    server = Server(config)
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again after a clean stop, which should exit 0
    host, port = listener.getsockname()[:2]
    selection = engine.runner.selection
    backends = ", ".join(f"{kind} {' then '.join(rule.names)}" for kind, rule in selection.rules.items())
    where = f"{selection.device.kind} with {selection.device.threads} threads ({backends})"
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    log.info("Serving %s in %s on %s at %s", settings.model, settings.weights, where, url)
    server.run([listener])
