"""The server under test: where it is, what it serves, and what the command asks of it."""

import argparse
import asyncio
import json
import logging
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.client import Failure, HttpClient, JsonResponse
from llamita.server.commands.load.prompt_file import Prompt
from llamita.server.commands.output import Json

log = logging.getLogger(__name__)

OTHER_TASKS = {"generate": "leave out --embeddings", "embed": "pass --embeddings"}


class Target(HttpClient):
    def __init__(
        self, url: str, api_key: str, args: argparse.Namespace, prompts: list[Prompt]
    ) -> None:
        super().__init__(url, api_key)
        self.args, self.prompts, self.timeout = args, prompts, args.timeout
        self.model = None if args.vary else args.model  # which is then what the server loaded
        path = self.address.path.rstrip("/")
        self.embeddings = args.embeddings or path.endswith("/embeddings")
        self.chat = args.chat or path.endswith("/chat/completions")
        self.setup: Json | None = None  # llamita's device, formats and backend rules

    @property
    def is_llamita(self) -> bool:
        return self.setup is not None

    async def identify(self) -> None:
        """Learns the model's name and whether this is llamita. Not every server lists its models."""
        answer = await self._send("models")
        self.check_key(answer)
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
        answer = await self._send("../stats", model=self.model or "")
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
        status, document, message, _ = await self._send(f"../{name}", body | {"model": self.model})
        if status >= 300 or not isinstance(document, dict):
            raise LlamitaError(f"llamita's /{name} answered {status}: {message}")
        return document

    async def _send(self, name: str, body: Json | None = None, **query: str) -> JsonResponse:
        try:
            async with asyncio.timeout(self.timeout):
                return await self.call(name, json.dumps(body) if body else None, **query)
        except TimeoutError:
            raise LlamitaError(f"no answer from {self.url} in {self.timeout:g} s") from None
        except Failure as failure:
            raise LlamitaError(f"no answer from {self.url}: {failure}") from failure
