"""Where requests wait while the model loads. It imports nothing slow, so that /health can answer at once."""

import asyncio
from concurrent.futures import Future
from importlib.resources import files

from starlette.responses import HTMLResponse, JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class WaitForModel:
    def __init__(self) -> None:
        self._app: Future[ASGIApp | None] = Future()
        self._app.set_running_or_notify_cancel()  # so that a request that is cancelled cannot cancel it

    def open(self, app: ASGIApp | None) -> None:
        """From any thread. None turns everyone away. Only the first call counts."""
        if not self._app.done():
            self._app.set_result(app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app.result() if self._app.done() else await self._while_loading(scope)
        app = app or _unavailable(
            "the server stopped before its model loaded", "engine_unavailable"
        )
        await app(scope, receive, send)

    async def _while_loading(self, scope: Scope) -> ASGIApp | None:
        if scope["path"] == "/health":
            return _unavailable("the model is loading", "model_loading")
        if scope["path"] == "/" and scope["method"] == "GET":
            return page_response()
        return await asyncio.wrap_future(self._app)


def page_response() -> HTMLResponse:
    return HTMLResponse(files("llamita.server.http").joinpath("page.html").read_bytes())


def _unavailable(message: str, code: str) -> JSONResponse:
    error = {"message": message, "type": "server_error", "param": None, "code": code}
    return JSONResponse({"error": error}, 503, {"retry-after": "1"})
