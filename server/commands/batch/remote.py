"""A running server. This imports no torch."""

import argparse
import asyncio
import logging
import random
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from pydantic_core import to_json
from xxhash import xxh3_64_hexdigest

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.batch.requests import (
    CHAT,
    CLASSIFY,
    CLASSIFYING,
    BatchRequest,
    BatchSpec,
)
from llamita.server.commands.batch.results import BatchClient, Result
from llamita.server.commands.client import Failure, HttpClient, JsonResponse
from llamita.server.commands.output import Json, value_at
from llamita.server.commands.terminal import one_line

log = logging.getLogger(__name__)

CONCURRENCY = 64
BUSY = (429, 503)
FIRST_WAIT, LONGEST_WAIT = 0.25, 8.0  # seconds between tries, unless the server asks for more
PATIENCE = 300.0  # seconds for which the server may turn every request away
AGAIN = "run the command again to go on"
FINGERPRINT, FINGERPRINT_HEADER = "system_fingerprint", "x-system-fingerprint"
NO_MODEL = ("model_not_found", "unsupported_task")  # errors' codes
KEPT = (
    f"The results so far are the earlier model's: serve it again and {AGAIN}, or name another --out"
)


class HttpBatchClient(HttpClient, BatchClient):
    """Only the models that the server had at the start may answer."""

    def __init__(self, args: argparse.Namespace, key: str | None, truncation: Json) -> None:
        super().__init__(args.url, key)
        self._concurrency = args.concurrency or CONCURRENCY
        self._labels: Sequence[str] = ()
        self._more: Json = {}  # fields of each row's request
        self._answered_by: dict[tuple[str, str], str] = {}  # fingerprints, by route and name
        with self._connected() as runner:
            cards = runner.run(self._list_models())
            if args.prompt is not None:
                name = args.model[0] if args.model else None
                cards = [card := _card_for_rows(cards, name, args.pair is not None)]
                self._more = {"model": card["id"]} | truncation
                if card.get("task") in CLASSIFYING:
                    self._labels = runner.run(self._ask_labels())
                elif truncation:
                    raise LlamitaError(f"truncation is for a classifier, and not for {card['id']}")
            self._cards, firsts = cards, _firsts(cards)
            self._marks = _fingerprints(cards) or [
                runner.run(self._format_of(each)) for each in firsts
            ]
        self.setup = [*map(_name_of, firsts), self._more.get("truncation_side")]

    def labels(self, pairs: bool) -> Sequence[str]:
        return self._labels

    def checksum(self) -> str:
        """Of the models' fingerprints, or else of their weights' formats."""
        return xxh3_64_hexdigest(to_json(self._marks))

    def answer(
        self, batch: BatchSpec, requests: Iterable[BatchRequest]
    ) -> Generator[Result, None, None]:
        with self._connected() as runner:
            if batch.template and not batch.labels:
                trial = self._answer(batch.trial(), max_tokens=1)
                if error := runner.run(trial).error:
                    raise LlamitaError(error["message"])
            loop, running = runner.get_loop(), set[asyncio.Task[Result]]()
            ended = asyncio.Queue[asyncio.Task[Result]]()

            def take() -> Result:
                first = runner.run(ended.get()) if ended.empty() else ended.get_nowait()
                running.remove(first)
                return first.result()

            try:
                for request in requests:
                    running.add(started := loop.create_task(self._answer(request)))
                    started.add_done_callback(ended.put_nowait)
                    if len(running) == self._concurrency:
                        yield take()
                while running:
                    yield take()
            finally:
                runner.run(_cancel(running))

    @contextmanager
    def _connected(self) -> Iterator[asyncio.Runner]:
        self._served_at, self._has_warned = time.monotonic(), False
        with asyncio.Runner() as runner:
            try:
                yield runner
            finally:
                runner.run(self._disconnect())

    async def _disconnect(self) -> None:
        await self.session.close()
        del self.session  # the next loop needs its own

    async def _list_models(self) -> list[Json]:
        status, document, message, _ = await self._send("models")
        match document:
            case {"data": [*cards]} if cards and all(
                isinstance(value_at(each, "id"), str) for each in cards
            ):
                return cards
        raise LlamitaError(f"{self.url} lists no models: it answered {status}: {message}")

    async def _format_of(self, card: Json) -> object:
        if card.get("owned_by") != "llamita":
            return None
        stats = (await self._send("../stats", model=card["id"])).document
        return value_at(stats, "weights")  # a proxy may hide it

    async def _ask_labels(self) -> list[str]:
        answer = await self._send("classify", {"input": "a"} | self._more)
        match answer.document:
            case {"labels": [str(), *_] as labels}:
                return list(labels)
        raise LlamitaError(f"{self.url} names no labels: {answer.message}")

    async def _answer(self, request: BatchRequest, **fields: object) -> Result:
        if refusal := Result.refusal(request):
            return refusal
        body = request.body | self._more | fields
        status, document, message, headers = await self._send(
            request.url.removeprefix("/v1/"), body
        )
        name = str(body.get("model") or "")
        if fingerprint := headers.get(FINGERPRINT_HEADER):
            self._check_is_same(request.url, name, fingerprint)
        lacks_model = status == 404 or value_at(document, "error", "code") in NO_MODEL
        if lacks_model and (self._more or await self._has_lost(name)):
            raise LlamitaError(f"{self.url} no longer has the model: {message}. {KEPT}")
        match document:
            case {"error": {"message": str()}} if status >= 400:
                return Result(request, status, document)
            case _ if status >= 400:
                return Result.failure(request, message or f"status {status}", status)
            case {"choices": [{"message": {"content": _}, "finish_reason": _}, *_]} if (
                request.url == CHAT
            ):
                return Result(request, status, document)
            case {"data": [{"label": _, "probs": _}, *_], "labels": _} if request.url == CLASSIFY:
                return Result(request, status, document)
            case dict() if status == 200 and not self._more:  # which OpenAI's form stores as it is
                return Result(request, status, document)
        raise LlamitaError(f"{self.url} did not answer as OpenAI's API does: {message}")

    def _check_is_same(self, route: str, name: str, fingerprint: str) -> None:
        listed = {each.get(FINGERPRINT) for each in self._meant_by(name) or self._cards} - {None}
        first = self._answered_by.setdefault((route, name), fingerprint)
        if fingerprint != first or (listed and fingerprint not in listed):
            model = f"the model {name!r:.200}" if name else "a model"
            raise LlamitaError(f"{model} at {self.url} changed while the batch ran. {KEPT}")

    async def _has_lost(self, name: str) -> bool:
        """Or else the request asks for what the server never had, which is the row's error."""
        if not (meant := self._meant_by(name)):
            return any(name == each for _, each in self._answered_by)
        now = {(each["id"], str(each.get("task"))) for each in await self._list_models()}
        return any((each["id"], str(each.get("task"))) not in now for each in meant)

    def _meant_by(self, name: str) -> list[Json]:
        if not name:
            return _firsts(self._cards)
        return [each for each in self._cards if each["id"] == name]

    async def _send(self, route: str, body: Json | None = None, **query: str) -> JsonResponse:
        text = None if body is None else to_json(body).decode()
        for tries in count():
            try:
                answer = await self.call(route, text, **query)
            except Failure as failure:
                raise LlamitaError(f"no answer from {self.url}: {failure}; {AGAIN}") from failure
            if answer.status not in BUSY:
                break
            await self._wait(answer, tries)
        self.check_key(answer)
        self._served_at = time.monotonic()
        return answer

    async def _wait(self, answer: JsonResponse, tries: int) -> None:
        asked = answer.headers.get("retry-after", "")
        said = f"{self.url} answered {answer.status}: {answer.message}"
        least = int(asked) if asked.isdecimal() and len(asked) < 10 else 0
        if time.monotonic() + least - self._served_at > PATIENCE:
            raise LlamitaError(f"{said}. It stays busy, so {AGAIN} later")
        if not self._has_warned:
            log.warning("%s. Such requests are sent again", said)
            self._has_warned = True
        # By lot, so that those that were turned away together do not return together.
        await asyncio.sleep(
            least + random.random() * min(FIRST_WAIT * 2 ** min(tries, 16), LONGEST_WAIT)
        )


async def _cancel(running: set[asyncio.Task[Result]]) -> None:
    for each in running:
        each.cancel()
    await asyncio.gather(*running, return_exceptions=True)


def _card_for_rows(cards: list[Json], name: str | None, pairs: bool) -> Json:
    kinds = CLASSIFYING if pairs else ("generate", None, *CLASSIFYING)
    able = [each for kind in kinds for each in cards if each.get("task") == kind]
    if not able:
        what = "classifies pairs" if pairs else "generates text or classifies"
        raise LlamitaError(f"the server has no model that {what}")
    if named := [each for each in able if name in (None, each["id"])]:
        return named[0]
    names = one_line(", ".join(each["id"] for each in able))
    raise LlamitaError(f"--model is {name}, and the server can answer rows with {names}")


def _firsts(cards: Sequence[Json]) -> list[Json]:
    """The first of each kind answers a request that names none."""
    firsts = {str(each.get("task")): each for each in reversed(cards)}
    return [firsts[kind] for kind in sorted(firsts)]


def _fingerprints(cards: Sequence[Json]) -> list[object]:
    """In the order of their names."""
    ordered = sorted(cards, key=lambda each: each["id"])
    return [each[FINGERPRINT] for each in ordered if each.get(FINGERPRINT)]


def _name_of(card: Json) -> object:
    """The same under each of a model's names, and another for each of its adapters."""
    return card.get("root") or card["id"], card.get("parent") and card["id"]
