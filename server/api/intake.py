"""Reads a request's body, within bounds, and keeps the work on it off the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request
from starlette.exceptions import HTTPException

from llamita.server.api.body import ModelRequest
from llamita.server.engine import RequestError

MAX_BODY_BYTES = 4 << 20
LARGE_BODY_BYTES = 64 << 10
ANY_NAME = "*"

Parsed = TypeVar("Parsed", bound=ModelRequest)
T = TypeVar("T")


class Intake:
    """Large bodies and schemas have threads of their own, so that a plain request never waits behind them."""

    def __init__(self, names: Sequence[str], stall_seconds: float) -> None:
        self._names = names
        self._stall_seconds = stall_seconds
        self._large = ThreadPoolExecutor(1, "llamita-large")  # one, since tokenizing takes 100 times the text's memory
        self._schemas = ThreadPoolExecutor(4, "llamita-schema")

    async def handle(self, http: Request, kind: type[Parsed], work: Callable[[Parsed], T]) -> T:
        def parse() -> Parsed:
            request = kind.parse(body)
            self.check_model(request.model)
            return request

        body, loop = await self._read(http), asyncio.get_running_loop()
        if len(body) > LARGE_BODY_BYTES:
            return await loop.run_in_executor(self._large, lambda: work(parse()))
        request = parse()
        return await loop.run_in_executor(self._schemas if request.constrained else None, work, request)

    def check_model(self, name: str | None) -> None:
        if name and name not in self._names and ANY_NAME not in self._names:
            message = f"this server has {', '.join(map(repr, self._names))}, not {name!r:.200}"
            raise RequestError(f"{message}; LLAMITA_MODEL_NAMES adds names", "model", "model_not_found")

    async def _read(self, http: Request) -> bytearray:
        too_large = HTTPException(413, f"the request body is over the limit of {MAX_BODY_BYTES} bytes")
        if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(self._stall_seconds):
                async for part in http.stream():
                    body += part
                    if len(body) > MAX_BODY_BYTES:
                        raise too_large
        except TimeoutError:
            raise HTTPException(408, f"the request body did not arrive within {self._stall_seconds:g} s") from None
        return body
