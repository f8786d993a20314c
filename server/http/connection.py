"""One HTTP/1.1 connection, which keeps listening while it answers."""

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_EARLY_BYTES = 64 << 10


class Connection(H11Protocol):
    """uvicorn stops reading at the first byte that follows a request, and so would miss a hang-up after it.

    It is h11's, since httptools has no bound on headers, and drops the body of a request that offers HTTP/2.
    """

    def data_received(self, data: bytes) -> None:
        between = self.cycle is None or not self.cycle.more_body
        early = self.conn.trailing_data[0] if between else b""
        if between and not early:
            data = data.lstrip(b"\r\n")  # RFC 9112 lets empty lines come before a request
        if self._answering() and (not self.cycle.keep_alive or self._closing_after_reply(early)):
            # A client must send again what it pipelined on a connection that closes.
            self.cycle.keep_alive = False
        elif data:
            super().data_received(data)
        if self._answering():
            self.flow.resume_reading()

    def _answering(self) -> bool:
        return (
            self.cycle is not None and not self.cycle.more_body and not self.cycle.response_complete
        )

    def _closing_after_reply(self, early: bytes) -> bool:
        return len(early) > MAX_EARLY_BYTES or self.conn.their_state is h11.MUST_CLOSE
