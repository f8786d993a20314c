"""HTTP for the load test, with its faults sorted into the kinds that the report counts."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from socket import gaierror
from ssl import SSLError
from types import SimpleNamespace

import aiohttp  # httpx takes over twice the CPU for each token, and far more with many streams
from yarl import URL


class Failure(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message


def open_session(headers: dict[str, str]) -> aiohttp.ClientSession:
    """There is no limit on connections, so a request never waits in the client."""

    async def mark_kept(session: object, trace: SimpleNamespace, event: object) -> None:
        trace.trace_request_ctx["kept"] = True

    tracing = aiohttp.TraceConfig()
    tracing.on_connection_reuseconn.append(mark_kept)
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.CookieJar(
            unsafe=True
        ),  # a balancer's cookies count for a bare address too
        headers={"content-type": "application/json", "accept-encoding": "identity"}
        | headers,  # gzip delays tokens
        timeout=aiohttp.ClientTimeout(),
        trace_configs=[tracing],
    )


@asynccontextmanager
async def request(
    session: aiohttp.ClientSession,
    url: URL,
    body: str | None,
    on_resend: Callable[[], None] = lambda: None,
) -> AsyncIterator[aiohttp.ClientResponse]:
    """A POST, or without a body a GET. Raises Failure, also for what goes wrong while the reply is read."""
    try:
        async with await _send(session, url, body, on_resend) as response:
            yield response
    except aiohttp.ClientConnectorError as error:
        raise Failure("connect", _reason(error.os_error)) from error
    except (aiohttp.InvalidURL, UnicodeError) as error:
        raise Failure("connect", f"not a valid host: {url.host}") from error
    except aiohttp.ServerDisconnectedError as error:
        raise Failure("disconnect", "the server hung up without a reply") from error
    except aiohttp.ClientPayloadError as error:
        raise Failure("disconnect", "the server hung up in the middle of its reply") from error
    except aiohttp.ClientResponseError as error:
        raise Failure(
            "bad_response", f"the reply is not HTTP/1.1: {one_line(error.message)}"
        ) from error
    except aiohttp.ClientError as error:
        raise Failure("disconnect", _reason(error)) from error


async def _send(
    session: aiohttp.ClientSession, url: URL, body: str | None, on_resend: Callable[[], None]
) -> aiohttp.ClientResponse:
    method = "POST" if body else "GET"
    while True:
        connection = {"kept": False}
        try:
            return await session.request(
                method, url, data=body, allow_redirects=False, trace_request_ctx=connection
            )
        except aiohttp.ClientConnectionError:
            # llama-server closes a connection that it offered to keep, often just as the next request goes out.
            if not connection["kept"]:
                raise
            on_resend()


def _reason(error: Exception) -> str:
    # Their own codes.
    if isinstance(error, OSError) and error.errno and not isinstance(error, SSLError | gaierror):
        # Asyncio's words for every cause are "Connect call failed".
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def one_line(text: str) -> str:
    """What a server wrote, made safe for a terminal."""
    return " ".join("".join(char if char.isprintable() else " " for char in text[:300]).split())
