"""Reads a request's body, within bounds, and keeps the work on it off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request
from starlette.exceptions import HTTPException

from llamita.server.api.schemas import Generation, ModelRequest
from llamita.server.engine import RequestError

MAX_BODY_BYTES = 4 << 20
LARGE_BODY_BYTES = 64 << 10

Parsed = TypeVar("Parsed", bound=ModelRequest)
T = TypeVar("T")


class Intake:
    """Large bodies and schemas have threads of their own, so that a plain request never waits behind them."""

    def __init__(self, model: str, stall_seconds: float) -> None:
        self._model = model
        self._stall_seconds = stall_seconds
        self._large = ThreadPoolExecutor(1, "llamita-large")  # one, since tokenizing takes 100 times the text's memory
        self._schemas = ThreadPoolExecutor(4, "llamita-schema")

    async def handle(self, http: Request, kind: type[Parsed], work: Callable[[Parsed], T]) -> T:
        """pydantic's JSON parser refuses bad UTF-8, lone surrogates and nesting past 200 levels."""

        def parse() -> Parsed:
            request = kind.model_validate_json(body)
            self.check_model(request.model)
            return request

        body, loop = await self._read(http), asyncio.get_running_loop()
        if len(body) > LARGE_BODY_BYTES:
            return await loop.run_in_executor(self._large, lambda: work(parse()))
        request = parse()
        constrained = isinstance(request, Generation) and request.response_format.type != "text"
        return await loop.run_in_executor(self._schemas if constrained else None, work, request)

    def check_model(self, name: str | None) -> None:
        if name and name != self._model:
            raise RequestError(f"this server has {self._model!r}, not {name!r}", "model", "model_not_found")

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
