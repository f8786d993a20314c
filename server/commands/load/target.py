"""The server under test: where it is and what it serves."""

import asyncio
import json
import logging
from functools import cached_property
from typing import Any, NamedTuple

from aiohttp import ClientResponse, ClientSession
from yarl import URL

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.load.client import Failure, one_line, open_session, request
from llamita.server.commands.urls import KEY_ADVICE, parse_url, route_url

log = logging.getLogger(__name__)

Json = dict[str, Any]

OTHER_TASKS = {"generate": "leave out --embeddings", "embed": "pass --embeddings"}


class Answer(NamedTuple):
    status: int
    document: Any  # None if the body is not JSON
    message: str  # what to say if it is an error


class Target:
    def __init__(
        self,
        url: str,
        api_key: str | None,
        model: str | None,
        chat: bool,
        timeout: float,
        embeddings: bool = False,
    ) -> None:
        self._address = address = parse_url(url)
        if api_key and not api_key.isprintable():
            raise LlamitaError("the API key holds a control character")
        path = address.path.rstrip("/")
        self.url = str(self._route("").with_user(None).with_query(None))  # fit to publish
        self.completions_url, self.chat_url = (
            self._route("completions"),
            self._route("chat/completions"),
        )
        self.embeddings_url = self._route("embeddings")
        self.model = model
        self.embeddings = embeddings or path.endswith("/embeddings")
        self.chat = chat or path.endswith("/chat/completions")
        self.timeout = timeout
        self.setup: Json | None = None  # llamita's device, formats and backend rules
        has_login = address.user or address.password  # which takes the same header as the key
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key and not has_login else {}

    @cached_property
    def session(self) -> ClientSession:
        """Made on first use, since it needs a running loop."""
        return open_session(self._headers)

    @property
    def is_llamita(self) -> bool:
        return self.setup is not None

    async def identify(self) -> None:
        """Learns the model's name and whether this is llamita. Not every server lists its models."""
        answer = await self._send("models")
        if answer.status == 401:
            raise LlamitaError(f"{self.url} wants a valid API key: {KEY_ADVICE}")
        match answer.document:
            case {"data": [{"id": str()} as card, *_] as cards}:
                self.model = self.model or next(filter(self._suits, cards), card)["id"]
                if card.get("owned_by") == "llamita":
                    self._check_task(cards)
                    await self._read_setup()

    def _suits(self, card: Any) -> bool:
        task = "embed" if self.embeddings else "generate"
        return isinstance(card, dict) and "id" in card and card.get("task") == task

    def _check_task(self, cards: list[Any]) -> None:
        """Or every request would fail."""
        for card in cards:
            match card:
                case {"id": self.model, "task": str(task)} if not self._suits(card):
                    advice = OTHER_TASKS.get(task, "load tests only generation and embeddings")
                    raise LlamitaError(f"the task of {self.model} is to {task}: {advice}")

    async def _read_setup(self) -> None:
        answer = await self._send("../stats", query={"model": self.model or ""})
        match answer.document:
            case {"error": {"code": "model_not_found"}}:
                raise LlamitaError(answer.message)
            case {"weights": weights, "device": device, "selection": selection, **others}:
                self.setup = {"weights": weights, "device": device, "selection": selection}
                match others:
                    case {"kv": {"format": kv_format}, "memory": {"kv_pool_bytes": pool_bytes}}:
                        self.setup |= {"kv_format": kv_format, "kv_pool_bytes": pool_bytes}
            case _:  # a proxy that passes only /v1
                log.warning(
                    "llamita's /stats is out of reach, so it is tested like any other server"
                )

    async def ask(self, name: str, body: Json) -> Json:
        """Calls one of llamita's own routes, which lie beside /v1."""
        status, document, message = await self._send(f"../{name}", body | {"model": self.model})
        if status >= 300 or not isinstance(document, dict):
            raise LlamitaError(f"llamita's /{name} answered {status}: {message}")
        return document

    def _route(self, name: str) -> URL:
        return route_url(self._address, name)

    async def _send(self, name: str, body: Json | None = None, query: Json | None = None) -> Answer:
        url = self._route(name).update_query(query or {})
        try:
            async with (
                asyncio.timeout(self.timeout),
                request(self.session, url, json.dumps(body) if body else None) as response,
            ):
                return await read_answer(response)
        except TimeoutError:
            raise LlamitaError(f"no answer from {self.url} in {self.timeout:g} s") from None
        except Failure as failure:
            raise LlamitaError(f"no answer from {self.url}: {failure}") from failure


async def read_answer(response: ClientResponse) -> Answer:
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
    return Answer(response.status, document, one_line(text or response.reason or ""))
