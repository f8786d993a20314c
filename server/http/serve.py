"""`llamita serve`: takes the port, starts uvicorn, loads the models meanwhile, and obeys signals."""

import argparse
import asyncio
import gc
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType

import uvicorn

from llamita.kernels.errors import LlamitaError
from llamita.server.http.connection import Connection
from llamita.server.http.hangups import Hangups
from llamita.server.http.heap import share_one_heap
from llamita.server.http.startup import WaitForModel
from llamita.server.settings import Settings, add_flags, add_model_argument

FAULT_POLL_SECONDS = 0.5
YOUNG_OBJECTS = 5000  # before a collection. At the usual 700, one step's logprobs would start one


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_flags(parser)


def bind(settings: Settings) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Linux then drops a reader that stalls, with its unsent reply.
        if sys.platform == "linux":
            milliseconds = min(int(settings.stall_seconds * 1000), 2**31 - 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        listener.bind(address)
        listener.listen(2048)
    except (OSError, UnicodeError) as error:
        where = f"{settings.host} port {settings.port} (LLAMITA_HOST, LLAMITA_PORT)"
        raise LlamitaError(f"cannot listen on {where}: {error}") from error
    return listener


def run(args: argparse.Namespace) -> int:
    """The models load on the main thread, where a signal can interrupt it, so uvicorn runs on another."""
    read_settings = partial(Settings.read, os.environ, args)
    settings = read_settings()
    listener = bind(settings)  # before the slow part, so that a busy port is reported at once
    share_one_heap()
    if "OMP_WAIT_POLICY" not in os.environ:
        # Read when torch loads. With its usual long spin, the torch backends run 20 times slower on shared cores.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")

    entrance, hangups = WaitForModel(), Hangups()
    server = _Server(entrance, settings)
    http = threading.Thread(target=server.run, args=([listener],), name="llamita-http")
    usual = {
        number: signal.getsignal(number)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
    }

    def stop_loading(number: int, frame: FrameType | None) -> None:
        """Nothing needs finishing. A reload waits for the start, which may have read its files already."""
        if number != signal.SIGHUP or hangups.receive():
            sys.exit(0)

    try:
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, stop_loading)
        http.start()
        from llamita.server.http.app import create_app
        from llamita.server.http.reloader import Reloader, announce
        from llamita.server.loading.engines import load_models
        from llamita.server.reload.live_models import LiveModels

        models = LiveModels(load_models(settings))
        app = create_app(models, settings)
        server.stop_engine = models.stop
        url = _url(listener)
        reloader = Reloader(models, app.state.stats, settings, read_settings, url)
        gc.set_threshold(YOUNG_OBJECTS)
        gc.freeze()  # a full collection over torch's modules would stall every stream
        signals = []

        def stop(number: int, frame: FrameType | None) -> None:
            if number != signal.SIGHUP or hangups.receive():
                signals.append(number)
                reloader.stop()
                server.handle_exit(number, frame)

        for number in usual:
            signal.signal(number, stop)
        entrance.open(app)
        announce(url, models)
        reloader.start(hangups.reloads)
        while http.is_alive():
            http.join(FAULT_POLL_SECONDS)
            if death := models.death():
                reloader.stop()
                sys.exit(f"llamita: {death}")
            if not signals and hangups.lost_terminal():
                stop(signal.SIGHUP, None)
        server.stop_engine()
        if not signals:
            raise RuntimeError("the HTTP server stopped by itself")
        # Python would wait for a download's threads, and abort in torch's.
        if reloader.is_working():
            os._exit(128 + signal.SIGINT if signal.SIGINT in signals else 0)
        if signal.SIGINT in signals:
            raise KeyboardInterrupt
    finally:
        entrance.open(None)
        server.should_exit = True
        if http.is_alive():
            http.join()
        for number, handler in usual.items():
            signal.signal(number, handler)
    return 0


class _Server(uvicorn.Server):
    def __init__(self, app: WaitForModel, settings: Settings) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            http=Connection,
            ws="none",
            proxy_headers=False,  # nothing reads the client's address
            timeout_keep_alive=75,  # longer than clients keep idle connections, so they never reuse a closing one
            timeout_graceful_shutdown=math.ceil(settings.shutdown_seconds) + 2,
        )
        super().__init__(config)
        self.stop_engine: Callable[[], None] = lambda: None
        self._grace_seconds = settings.shutdown_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Requests that outlast the grace period get an error, a moment before uvicorn would cut them off.
        loop = asyncio.get_running_loop()
        loop.call_later(self._grace_seconds, loop.run_in_executor, None, self.stop_engine)
        await super().shutdown(sockets)


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"
