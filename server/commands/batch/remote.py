"""A running server. This imports no torch."""

import asyncio
import logging
import random
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from pydantic_core import to_json
from xxhash import xxh3_64_hexdigest

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.batch.layouts import Result
from llamita.server.commands.batch.rows import Json
from llamita.server.commands.batch.tasks import CHAT, CLASSIFY, CLASSIFYING, Batch, Task
from llamita.server.commands.load.client import Failure, one_line, request
from llamita.server.commands.load.target import Answer, Target, read_answer
from llamita.server.commands.urls import KEY_ADVICE, parse_url, route_url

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


class Rows(NamedTuple):
    """What the command asks of the model that answers them."""

    model: str | None
    pairs: bool
    truncation: Json  # as fields of a request


class Remote:
    def __init__(self, url: str, key: str | None, concurrency: int, rows: Rows | None) -> None:
        self._url, self._key, self._concurrency = url, key, concurrency
        self._labels: Sequence[str] = ()
        self._more: Json = {}  # fields of each row's request
        with _connected(url, key) as (runner, client):
            cards = runner.run(client.cards())
            if rows:
                cards = [card := _card_for_rows(cards, rows)]
                self._more = {"model": card["id"]} | rows.truncation
                if card.get("task") in CLASSIFYING:
                    self._labels = runner.run(client.labels(self._more))
                elif rows.truncation:
                    raise LlamitaError(f"truncation is for a classifier, and not for {card['id']}")
            self._cards, firsts = cards, _firsts(cards)
            self._marks = _fingerprints(cards) or [
                runner.run(client.format_of(each)) for each in firsts
            ]
        self.setup: object = [*map(_name_of, firsts), self._more.get("truncation_side")]

    def labels(self, pairs: bool) -> Sequence[str]:
        return self._labels

    def check(self, batch: Batch) -> None:
        """The server's models are its operator's business."""

    def checksum(self) -> str:
        """Of the models' fingerprints, or else of their weights' formats."""
        return xxh3_64_hexdigest(to_json(self._marks))

    def answer(self, batch: Batch, tasks: Iterable[Task]) -> Generator[Result, None, None]:
        with _connected(self._url, self._key, self._cards) as (runner, client):
            if batch.template and not batch.labels:
                trial = client.answer(batch.trial(), self._more | {"max_tokens": 1})
                if error := runner.run(trial).error:
                    raise LlamitaError(error["message"])
            loop, running = runner.get_loop(), set[asyncio.Task[Result]]()
            ended = asyncio.Queue[asyncio.Task[Result]]()

            def take() -> Result:
                task = runner.run(ended.get()) if ended.empty() else ended.get_nowait()
                running.remove(task)
                return task.result()

            try:
                for task in tasks:
                    running.add(started := loop.create_task(client.answer(task, self._more)))
                    started.add_done_callback(ended.put_nowait)
                    if len(running) == self._concurrency:
                        yield take()
                while running:
                    yield take()
            finally:
                runner.run(_cancel(running))


class Client:
    def __init__(self, url: str, key: str | None, cards: Sequence[Json]) -> None:
        """Only the models that `cards` describe may answer."""
        self._cards = cards
        self._answered_by: dict[tuple[str, str], str] = {}  # fingerprints, by route and name
        self._address = parse_url(url)
        self._target = Target(url, key, model=None, chat=True, timeout=PATIENCE)
        self._shown = self._target.url
        self._served_at = time.monotonic()
        self._has_warned = False

    async def cards(self) -> list[Json]:
        (status, document, message), _ = await self._send("models")
        match document:
            case {"data": [*cards]} if cards and all(map(_is_card, cards)):
                return cards
        raise LlamitaError(f"{self._shown} lists no models: it answered {status}: {message}")

    async def format_of(self, card: Json) -> object:
        if card.get("owned_by") != "llamita":
            return None
        (_, stats, _), _ = await self._send("../stats", model=card["id"])
        return stats.get("weights") if isinstance(stats, dict) else None  # a proxy may hide it

    async def labels(self, more: Json) -> list[str]:
        answer, _ = await self._send("classify", to_json({"input": "a"} | more).decode())
        match answer.document:
            case {"labels": [str(), *_] as labels}:
                return list(labels)
        raise LlamitaError(f"{self._shown} names no labels: {answer.message}")

    async def answer(self, task: Task, more: Json) -> Result:
        if refusal := Result.refusal(task):
            return refusal
        body = task.body | more
        answer, fingerprint = await self._send(
            task.url.removeprefix("/v1/"), to_json(body).decode()
        )
        name = str(body.get("model") or "")
        if fingerprint:
            self._check_is_same(task.url, name, fingerprint)
        if _lacks_model(answer) and (more or await self._has_lost(name)):
            raise LlamitaError(f"{self._shown} no longer has the model: {answer.message}. {KEPT}")
        status, document, message = answer
        match document:
            case {"error": {"message": str()}} if status >= 400:
                return Result(task, status, document)
            case _ if status >= 400:
                return Result.failure(task, message or f"status {status}", status)
            case {"choices": [{"message": {"content": _}, "finish_reason": _}, *_]} if (
                task.url == CHAT
            ):
                return Result(task, status, document)
            case {"data": [{"label": _, "probs": _}, *_], "labels": _} if task.url == CLASSIFY:
                return Result(task, status, document)
            case dict() if status == 200 and not more:  # which OpenAI's form stores as it is
                return Result(task, status, document)
        raise LlamitaError(f"{self._shown} did not answer as OpenAI's API does: {message}")

    async def close(self) -> None:
        await self._target.session.close()

    def _check_is_same(self, route: str, name: str, fingerprint: str) -> None:
        listed = {each.get(FINGERPRINT) for each in self._meant_by(name) or self._cards} - {None}
        first = self._answered_by.setdefault((route, name), fingerprint)
        if fingerprint != first or (listed and fingerprint not in listed):
            model = f"the model {name!r:.200}" if name else "a model"
            raise LlamitaError(f"{model} at {self._shown} changed while the batch ran. {KEPT}")

    async def _has_lost(self, name: str) -> bool:
        """Or else the request asks for what the server never had, which is the row's error."""
        if not (meant := self._meant_by(name)):
            return any(name == each for _, each in self._answered_by)
        now = {(each["id"], str(each.get("task"))) for each in await self.cards()}
        return any((each["id"], str(each.get("task"))) not in now for each in meant)

    def _meant_by(self, name: str) -> list[Json]:
        if not name:
            return _firsts(self._cards)
        return [each for each in self._cards if each["id"] == name]

    async def _send(
        self, route: str, body: str | None = None, **query: str
    ) -> tuple[Answer, str | None]:
        """Also gives the fingerprint of the model that answered."""
        url = route_url(self._address, route).update_query(query)
        for tries in count():
            try:
                async with request(self._target.session, url, body) as response:
                    answer = await read_answer(response)
            except Failure as failure:
                raise LlamitaError(f"no answer from {self._shown}: {failure}; {AGAIN}") from failure
            if answer.status not in BUSY:
                break
            await self._wait(answer, response.headers.get("retry-after", ""), tries)
        if answer.status == 401:
            raise LlamitaError(f"{self._shown} wants a valid API key: {KEY_ADVICE}")
        self._served_at = time.monotonic()
        return answer, response.headers.get(FINGERPRINT_HEADER)

    async def _wait(self, answer: Answer, asked: str, tries: int) -> None:
        said = f"{self._shown} answered {answer.status}: {answer.message}"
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


@contextmanager
def _connected(
    url: str, key: str | None, cards: Sequence[Json] = ()
) -> Iterator[tuple[asyncio.Runner, Client]]:
    client = Client(url, key, cards)
    with asyncio.Runner() as runner:
        try:
            yield runner, client
        finally:
            runner.run(client.close())


async def _cancel(tasks: set[asyncio.Task[Result]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _card_for_rows(cards: list[Json], rows: Rows) -> Json:
    tasks = CLASSIFYING if rows.pairs else ("generate", None, *CLASSIFYING)
    able = [each for task in tasks for each in cards if each.get("task") == task]
    if not able:
        what = "classifies pairs" if rows.pairs else "generates text or classifies"
        raise LlamitaError(f"the server has no model that {what}")
    if named := [each for each in able if rows.model in (None, each["id"])]:
        return named[0]
    names = one_line(", ".join(each["id"] for each in able))
    raise LlamitaError(f"--model is {rows.model}, and the server can answer rows with {names}")


def _firsts(cards: Sequence[Json]) -> list[Json]:
    """The first for each task answers a request that names none."""
    firsts = {str(each.get("task")): each for each in reversed(cards)}
    return [firsts[task] for task in sorted(firsts)]


def _fingerprints(cards: Sequence[Json]) -> list[object]:
    """In the order of their names."""
    ordered = sorted(cards, key=lambda each: each["id"])
    return [each[FINGERPRINT] for each in ordered if each.get(FINGERPRINT)]


def _lacks_model(answer: Answer) -> bool:
    match answer.document:
        case {"error": {"code": code}} if code in NO_MODEL:
            return True
    return answer.status == 404


def _name_of(card: Json) -> object:
    """The same under each of a model's names, and another for each of its adapters."""
    return card.get("root") or card["id"], card.get("parent") and card["id"]


def _is_card(card: object) -> bool:
    return isinstance(card, dict) and isinstance(card.get("id"), str)
