"""The server under test: where it is, what it serves, and connections to it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from llamita.kernels.errors import LlamitaError

Json = dict[str, Any]


class Target:
    def __init__(self, url: str, api_key: str | None, model: str | None, chat: bool, timeout: float) -> None:
        try:
            address = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
        except (httpx.InvalidURL, ValueError) as error:
            raise LlamitaError(f"--url is not a URL: {error}") from None
        if address.scheme not in ("http", "https") or not address.host or not 0 <= (address.port or 0) < 65536:
            raise LlamitaError("--url must look like http://HOST:PORT or https://HOST/v1")
        if api_key and not api_key.isprintable():
            raise LlamitaError("the API key holds a control character")
        path = address.path.rstrip("/")
        base = re.sub("(/chat)?/completions$", "", path)
        self._base = address.copy_with(path=base if base != path or re.search(r"/v\d", base) else f"{base}/v1")
        self.url = str(self._base.copy_with(userinfo=b"", query=None, fragment=None))  # fit to publish
        self.completions_url, self.chat_url = self._route("completions"), self._route("chat/completions")
        self.model = model
        self.chat = chat or path.endswith("/chat/completions")
        self.timeout = timeout
        self.is_llamita = False
        self.setup: Json | None = None  # llamita's device, weight format and backend rules

        # A compressor would hold tokens back.
        self._headers = {b"content-type": b"application/json", b"accept-encoding": b"identity"}
        if api_key:
            self._headers[b"authorization"] = f"Bearer {api_key}".encode()
        self._tls = httpx.create_ssl_context()
        self._clients: list[httpx.AsyncClient] = []
        self._idle: list[httpx.AsyncClient] = []

    @contextmanager
    def client(self) -> Iterator[httpx.AsyncClient]:
        """A client for each stream, because one shared pool does work quadratic in its connections on every request."""
        if not self._idle:
            # No proxy, whose delay would count as the server's. No timeout on each read, which costs CPU per token.
            new = httpx.AsyncClient(headers=self._headers, verify=self._tls, trust_env=False, timeout=None)
            self._clients.append(new)
            self._idle.append(new)
        client = self._idle.pop()
        try:
            yield client
        finally:
            self._idle.append(client)

    async def close(self) -> None:
        for client in self._clients:
            await client.aclose()

    async def identify(self) -> None:
        """Learns the model's name and whether this is llamita. Not every server lists its models."""
        response = await self._send("models")
        if response.status_code == 401:
            raise LlamitaError(f"{self.url} wants a valid API key: pass --api-key, or set LLAMITA_API_KEY")
        match _document(response):
            case {"data": [{"id": str(name)} as card, *_]}:
                self.model = self.model or name
                self.is_llamita = card.get("owned_by") == "llamita"
        if self.is_llamita:
            stats = await self.ask("stats")
            self.setup = {name: stats[name] for name in ("weights", "device", "selection")}

    async def ask(self, name: str, body: Json | None = None) -> Json:
        """Calls one of llamita's own routes, which lie beside /v1."""
        response = await self._send(f"../{name}", body)
        if not response.is_success or not isinstance(document := _document(response), dict):
            raise LlamitaError(f"llamita's /{name} answered {response.status_code}: {error_message(response)}")
        return document

    def _route(self, name: str) -> httpx.URL:
        """`name` is relative to /v1."""
        return self._base.join(f"{self._base.path.rstrip('/')}/{name}").copy_with(query=self._base.query or None)

    async def _send(self, name: str, body: Json | None = None) -> httpx.Response:
        try:
            with self.client() as client:
                return await client.request(
                    "POST" if body else "GET", self._route(name), json=body, timeout=self.timeout
                )
        except httpx.HTTPError as error:
            raise LlamitaError(f"no answer from {self.url}: {explain(error)}") from error


def explain(error: BaseException) -> str:
    """The operating system's reason where there is one, since httpx's own message is often vague or empty."""
    message = str(error) or type(error).__name__
    cause: BaseException | None = error
    while cause := cause and (cause.__cause__ or cause.__context__):
        if isinstance(cause, OSError) and cause.strerror:
            message = cause.strerror
    return one_line(message)


def error_message(response: httpx.Response) -> str:
    match _document(response):
        case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
            return one_line(message)
    return one_line(response.text or response.reason_phrase)


def one_line(text: str) -> str:
    """What a server wrote, made safe for a terminal."""
    return " ".join("".join(char if char.isprintable() else " " for char in text[:300]).split())


def _document(response: httpx.Response) -> Any:
    try:
        return response.json()
    except ValueError:
        return None
