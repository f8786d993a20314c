"""One HTTP/1.1 connection. It is uvicorn's on httptools, which takes a third of h11's time, with its gaps closed."""

from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HELD_BYTES = 64 << 10  # of headers, or of requests that wait behind another
MAX_PIPELINED = 256


class Connection(HttpToolsProtocol):
    _answering: RequestResponseCycle | None = None  # `cycle` may be a later request
    _held = 0
    _is_last = False

    def data_received(self, data: bytes) -> None:
        if not self._is_last:
            self._unset_keepalive_if_required()
            self._held += len(data)
            if not self._parse(data) or self._held > MAX_HELD_BYTES:
                self._refuse()
        if self.pipeline or self._is_last:
            self.flow.resume_reading()  # or a hang-up would be missed

    def _parse(self, data: bytes) -> bool:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            return False
        except httptools.HttpParserUpgrade as upgrade:
            # The parser takes the body for the new protocol's, so it reads the request again without the offer.
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            lines = [b"%s %s HTTP/%s" % (method, self.url, version)]
            lines += [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            request = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
            return method != b"CONNECT" and self._parse(request)
        return True

    def _refuse(self) -> None:
        self._is_last = True
        self.pipeline.clear()
        cycle = self._answering
        if cycle and not (cycle.more_body or cycle.response_complete):
            cycle.keep_alive = False  # a client must send again what it pipelined behind this
        else:
            self.send_400_response("Invalid HTTP request received.")

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED:
            raise httptools.HttpParserError
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.headers = []  # so that trailers are not taken for headers
            self._held = self._held if self.pipeline else 0

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._held = self._held if self.pipeline else 0

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self.cycle = self._answering or self.cycle
        super().connection_lost(exc)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        if cycle.scope["http_version"] == "1.0":
            _without_chunks(cycle)
        if cycle.waiting_for_100_continue:
            _closing_if_refused(cycle)
        super()._start_asgi_task(cycle, app)


def _closing_if_refused(cycle: RequestResponseCycle) -> None:
    """A client that is not told to continue may never send its body, and its next request would be taken for that."""
    send = cycle.send

    async def send_or_close(message: Any) -> None:
        if cycle.waiting_for_100_continue and cycle.more_body:
            cycle.keep_alive = False
        await send(message)

    cycle.send = send_or_close  # type: ignore[method-assign]


def _without_chunks(cycle: RequestResponseCycle) -> None:
    """HTTP/1.0 has none: its body ends with the connection."""
    send, cycle.chunked_encoding = cycle.send, False

    async def send_plainly(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.send = send_plainly  # type: ignore[method-assign]
