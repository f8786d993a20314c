"""HTTP/1.1 for httpx, on a C parser. httpx's own transport costs over twice as much CPU for each token."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import httptools
import httpx

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Transport(httpx.AsyncBaseTransport):
    """For one server. There is no limit on connections, so a request never waits in the client."""

    def __init__(self) -> None:
        self._tls = httpx.create_ssl_context()
        self._idle: list[Connection] = []

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        kept = self._take_idle()
        if kept:
            # llama-server closes a connection that it offered to keep, often just as the next request goes out.
            with suppress(httpx.ReadError):
                return await self._exchange(kept, request)
        response = await self._exchange(await self._connect(request.url), request)
        response.extensions["resent"] = bool(kept)
        return response

    async def aclose(self) -> None:
        for _, writer in self._idle:
            writer.transport.abort()

    def _take_idle(self) -> Connection | None:
        while self._idle:
            reader, writer = self._idle.pop()
            if not reader.at_eof() and not writer.is_closing():
                return reader, writer
            writer.transport.abort()
        return None

    async def _connect(self, url: httpx.URL) -> Connection:
        tls = self._tls if url.scheme == "https" else None
        try:
            return await asyncio.open_connection(url.raw_host.decode(), url.port or (443 if tls else 80), ssl=tls)
        except (OSError, UnicodeError) as error:
            raise httpx.ConnectError(_reason(error)) from error

    async def _exchange(self, connection: Connection, request: httpx.Request) -> httpx.Response:
        """Returns when the response's headers are in."""
        lines = [b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
        lines += (b"%s: %s" % header for header in request.headers.raw)
        _, writer = connection
        if not writer.is_closing():  # else the read says why
            writer.write(b"\r\n".join((*lines, b"", request.content)))
        incoming = _Incoming(connection, self._idle)
        try:
            while incoming.status < 200:
                await incoming.read()
        except BaseException:
            await incoming.aclose()
            raise
        return httpx.Response(incoming.status, headers=incoming.headers, stream=incoming)


class _Incoming(httpx.AsyncByteStream):
    """One response. The parser calls the `on_` methods."""

    def __init__(self, connection: Connection, idle: list[Connection]) -> None:
        self.status = 0
        self.headers = httpx.Headers()
        self._reader, self._writer = connection
        self._idle = idle
        self._parser = httptools.HttpResponseParser(self)
        self._fields: list[tuple[bytes, bytes]] = []
        self._body = b""
        self._complete = self._reusable = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        self.status, self.headers, self._fields = self._parser.get_status_code(), httpx.Headers(self._fields), []

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._complete = self.status >= 200  # the real response follows a 1xx
        self._reusable = self._complete and self._parser.should_keep_alive()

    async def read(self) -> None:
        try:
            if data := await self._reader.read(1 << 16):
                return self._parser.feed_data(data)
        except OSError as error:
            raise httpx.ReadError(_reason(error)) from error
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise httpx.DecodingError(f"the reply is not HTTP/1.1: {error}") from error
        if self.status < 200:
            raise httpx.ReadError("the server hung up without a reply")
        if "content-length" in self.headers or "transfer-encoding" in self.headers:
            raise httpx.ReadError("the server hung up in the middle of its reply")
        self._complete = True  # a body with no stated length ends with its connection

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._body or not self._complete:
            if self._body:
                body, self._body = self._body, b""
                yield body
            else:
                await self.read()

    async def aclose(self) -> None:
        if self._reusable:
            self._idle.append((self._reader, self._writer))
        else:
            self._writer.transport.abort()


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
