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
from llamita.server.tools.batch.layouts import Result
from llamita.server.tools.batch.rows import Json
from llamita.server.tools.batch.tasks import CHAT, CLASSIFY, CLASSIFYING, Batch, Task
from llamita.server.tools.load.client import Failure, one_line, request
from llamita.server.tools.load.target import Answer, Target, read_answer
from llamita.server.tools.urls import KEY_ADVICE, parse_url, route_url

log = logging.getLogger(__name__)

CONCURRENCY = 64
BUSY = (429, 503)
FIRST_WAIT, LONGEST_WAIT = 0.25, 8.0  # seconds between tries, unless the server asks for more
PATIENCE = 300.0  # seconds for which the server may turn every request away
AGAIN = "run the command again to go on"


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
            # The first for each task answers a request that names none.
            firsts = {str(each.get("task")): each for each in reversed(cards)}
            cards = [firsts[task] for task in sorted(firsts)]
            self._formats = [runner.run(client.format_of(each)) for each in cards]
        self.setup: object = [*map(_name_of, cards), self._more.get("truncation_side")]

    def labels(self, pairs: bool) -> Sequence[str]:
        return self._labels

    def check(self, batch: Batch) -> None:
        """The server's models are its operator's business."""

    def checksum(self) -> str:
        """A server tells its weights' format, and not what its files hold."""
        return xxh3_64_hexdigest(to_json(self._formats))

    def answer(self, batch: Batch, tasks: Iterable[Task]) -> Generator[Result, None, None]:
        with _connected(self._url, self._key) as (runner, client):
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
    def __init__(self, url: str, key: str | None) -> None:
        self._address = parse_url(url)
        self._target = Target(url, key, model=None, chat=True, timeout=PATIENCE)
        self._shown = self._target.url
        self._served_at = time.monotonic()
        self._has_warned = False

    async def cards(self) -> list[Json]:
        status, document, message = await self._send("models")
        match document:
            case {"data": [*cards]} if cards and all(map(_is_card, cards)):
                return cards
        raise LlamitaError(f"{self._shown} lists no models: it answered {status}: {message}")

    async def format_of(self, card: Json) -> object:
        if card.get("owned_by") != "llamita":
            return None
        stats = (await self._send("../stats", model=card["id"])).document
        return stats.get("weights") if isinstance(stats, dict) else None  # a proxy may hide it

    async def labels(self, more: Json) -> list[str]:
        answer = await self._send("classify", to_json({"input": "a"} | more).decode())
        match answer.document:
            case {"labels": [str(), *_] as labels}:
                return list(labels)
        raise LlamitaError(f"{self._shown} names no labels: {answer.message}")

    async def answer(self, task: Task, more: Json) -> Result:
        if refusal := Result.refusal(task):
            return refusal
        body = to_json(task.body | more).decode()
        status, document, message = await self._send(task.url.removeprefix("/v1/"), body)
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

    async def _send(self, route: str, body: str | None = None, **query: str) -> Answer:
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
        return answer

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
def _connected(url: str, key: str | None) -> Iterator[tuple[asyncio.Runner, Client]]:
    client = Client(url, key)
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


def _name_of(card: Json) -> object:
    """The same under each of a model's names, and another for each of its adapters."""
    return card.get("root") or card["id"], card.get("parent") and card["id"]


def _is_card(card: object) -> bool:
    return isinstance(card, dict) and isinstance(card.get("id"), str)
