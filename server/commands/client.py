"""An OpenAI-compatible server over HTTP. Faults are sorted into the kinds that a load test counts."""

import json
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import cache, cached_property, partial
from socket import gaierror
from ssl import SSLError
from types import SimpleNamespace
from typing import Any, NamedTuple

import aiohttp  # httpx takes over twice the CPU for each token, and far more with many streams
from yarl import URL

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.terminal import one_line
from llamita.server.commands.urls import KEY_ADVICE, parse_url, route_url


class Failure(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class JsonResponse(NamedTuple):
    status: int
    document: Any  # None if the body is not JSON
    message: str  # what to say if it is an error
    headers: Mapping[str, str]


class HttpClient:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.address = parse_url(url)
        self.route = cache(partial(route_url, self.address))
        if api_key and not api_key.isprintable():
            raise LlamitaError("the API key holds a control character")
        self.url = str(self.route("").with_user(None).with_query(None))  # fit to publish
        # gzip would delay tokens.
        self._headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if api_key and not (self.address.user or self.address.password):  # which take this header
            self._headers["authorization"] = f"Bearer {api_key}"

    @cached_property
    def session(self) -> aiohttp.ClientSession:
        """Made on first use, since it needs a running loop. With no limit on connections, no request waits here."""

        async def mark_kept(session: object, trace: SimpleNamespace, event: object) -> None:
            trace.trace_request_ctx["kept"] = True

        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(mark_kept)
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.CookieJar(unsafe=True),  # a balancer's count for a bare address too
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(),
            trace_configs=[tracing],
        )

    async def call(self, name: str, body: str | None = None, **query: str) -> JsonResponse:
        async with self.request(self.route(name).update_query(query), body) as response:
            return await read_json(response)

    def check_key(self, response: JsonResponse) -> None:
        if response.status == 401:
            raise LlamitaError(f"{self.url} wants a valid API key: {KEY_ADVICE}")

    @asynccontextmanager
    async def request(
        self, url: URL, body: str | None, on_resend: Callable[[], None] = lambda: None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A POST, or without a body a GET. Raises Failure, also for what goes wrong while the reply is read."""
        try:
            async with await self._start(url, body, on_resend) as response:
                yield response
        except (aiohttp.ClientError, UnicodeError) as error:
            raise _failure(error, url) from error

    async def _start(
        self, url: URL, body: str | None, on_resend: Callable[[], None]
    ) -> aiohttp.ClientResponse:
        method = "POST" if body else "GET"
        while True:
            connection = {"kept": False}
            try:
                return await self.session.request(
                    method, url, data=body, allow_redirects=False, trace_request_ctx=connection
                )
            except aiohttp.ClientConnectionError:
                # llama-server closes a connection that it offered to keep, often just as the next request goes out.
                if not connection["kept"]:
                    raise
                on_resend()


async def read_json(response: aiohttp.ClientResponse) -> JsonResponse:
    text = await response.text(errors="replace")
    try:
        document = json.loads(text)
    except ValueError:
        document = None
    match document:
        case (
            {"error": {"message": str(message)}}
            | {"error": str(message)}
            | {"message": str(message)}
        ):
            text = message
    message = one_line(text or response.reason or "")
    return JsonResponse(response.status, document, message, response.headers)


def _failure(error: Exception, url: URL) -> Failure:
    match error:
        case aiohttp.ClientConnectorError():
            return Failure("connect", _reason(error.os_error))
        case aiohttp.InvalidURL() | UnicodeError():
            return Failure("connect", f"not a valid host: {url.host}")
        case aiohttp.ServerDisconnectedError():
            return Failure("disconnect", "the server hung up without a reply")
        case aiohttp.ClientPayloadError():
            return Failure("disconnect", "the server hung up in the middle of its reply")
        case aiohttp.ClientResponseError():
            return Failure("bad_response", f"the reply is not HTTP/1.1: {one_line(error.message)}")
    return Failure("disconnect", _reason(error))


def _reason(error: Exception) -> str:
    # Their own codes.
    if isinstance(error, OSError) and error.errno and not isinstance(error, SSLError | gaierror):
        # Asyncio's words for every cause are "Connect call failed".
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
