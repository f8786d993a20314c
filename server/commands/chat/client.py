"""What answers in a chat, and how a server does. This imports no torch."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import httpx

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.output import Json
from llamita.server.commands.urls import KEY_ADVICE, parse_url, route_url

CONNECT_SECONDS = 10


class ChatDelta(NamedTuple):
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    metrics: Json | None = None  # with the last


class ChatClient(Protocol):
    name: str

    def reply(self, request: Json) -> Generator[ChatDelta, None, None]:
        """To the body of a chat completion. Closing it stops the work."""


class HttpChatClient:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._address = parse_url(url)
        self._http = httpx.Client(
            headers={b"authorization": f"Bearer {api_key}".encode()} if api_key else {},
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            trust_env=False,
        )
        with self._call("GET", "models") as response:
            cards = json.loads(response.read())["data"]
            self.names = [each["id"] for each in cards]
            able = [each["id"] for each in cards if each.get("task") in (None, "generate")]
        if not able:
            raise LlamitaError("the server has no model that generates text")
        self.name: str = able[0]

    def reply(self, request: Json) -> Generator[ChatDelta, None, None]:
        body = request | {"model": self.name, "stream": True}
        with self._call("POST", "chat/completions", body) as response:
            for line in _lines(response):
                if not line.startswith(b"data:"):
                    continue
                if (data := line[5:].strip()) == b"[DONE]":
                    return
                chunk = json.loads(data)
                if "error" in chunk:
                    raise LlamitaError(_message(chunk))
                for choice in chunk["choices"]:
                    delta = choice["delta"]
                    texts = delta.get("content") or "", delta.get("reasoning_content") or ""
                    yield ChatDelta(*texts, choice.get("finish_reason"))
                if "timings" in chunk:
                    yield ChatDelta(metrics=chunk)
        raise LlamitaError("the server's reply was cut short")

    @contextmanager
    def _call(self, method: str, route: str, body: Json | None = None) -> Iterator[httpx.Response]:
        url = route_url(self._address, route)
        shown = url.with_user(None).with_query(None)
        try:
            with self._http.stream(method, str(url), json=body) as response:
                if response.status_code == 401:
                    raise LlamitaError(f"{shown} wants a valid API key: {KEY_ADVICE}")
                if not response.is_success:
                    raise LlamitaError(_message(json.loads(response.read())))
                yield response
        except httpx.HTTPError as error:
            raise LlamitaError(f"no answer from {shown}: {error}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise LlamitaError(f"{shown} did not answer as OpenAI's API does") from error


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Of bytes, since a reader of text would also split at a U+2028 in the model's output."""
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from lines


def _message(document: Json) -> str:
    error = document["error"]
    return str(error["message"] if isinstance(error, dict) else error)
