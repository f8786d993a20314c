"""The server under test: where it is and what it serves."""

import asyncio
import logging
import re
from typing import Any

import httpx

from llamita.kernels.errors import LlamitaError
from llamita.server.tools.load.transport import Transport

log = logging.getLogger(__name__)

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
        self.setup: Json | None = None  # llamita's device, weight format and backend rules

        headers = {b"content-type": b"application/json", b"accept-encoding": b"identity"}  # gzip would hold tokens back
        if api_key:
            headers[b"authorization"] = f"Bearer {api_key}".encode()
        self.client = httpx.AsyncClient(headers=headers, transport=Transport())

    @property
    def is_llamita(self) -> bool:
        return self.setup is not None

    async def identify(self) -> None:
        """Learns the model's name and whether this is llamita. Not every server lists its models."""
        response = await self._send("models")
        if response.status_code == 401:
            raise LlamitaError(f"{self.url} wants a valid API key: pass --api-key, or set LLAMITA_API_KEY")
        match _document(response):
            case {"data": [{"id": str(name)} as card, *_]}:
                self.model = self.model or name
                if card.get("owned_by") == "llamita":
                    await self._read_setup()

    async def _read_setup(self) -> None:
        match _document(await self._send("../stats")):
            case {"weights": weights, "device": device, "selection": selection}:
                self.setup = {"weights": weights, "device": device, "selection": selection}
            case _:  # a proxy that passes only /v1
                log.warning("llamita's /stats is out of reach, so it is tested like any other server")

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
            async with asyncio.timeout(self.timeout):
                return await self.client.request("POST" if body else "GET", self._route(name), json=body)
        except TimeoutError:
            raise LlamitaError(f"no answer from {self.url} in {self.timeout:g} s") from None
        except httpx.HTTPError as error:
            raise LlamitaError(f"no answer from {self.url}: {error}") from error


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
