"""Models in this process. Tasks run through the server's own protocols, with no HTTP."""

import json
import uuid
from collections.abc import Callable, Generator, Iterable
from contextlib import closing

from pydantic_core import from_json, to_json
from xxhash import xxh3_64_hexdigest

from llamita.kernels.errors import LlamitaError
from llamita.model.convert.origin import checksum
from llamita.server.engine.worker import EngineDown
from llamita.server.http.body import EmbeddingsBody, GenerationBody
from llamita.server.http.errors import describe
from llamita.server.http.protocols.chat import ChatRequest
from llamita.server.http.protocols.completions import CompletionRequest
from llamita.server.http.protocols.encodings import ID_PREFIXES, spell
from llamita.server.http.protocols.responses_request import ResponsesRequest
from llamita.server.http.protocols.responses_store import Store
from llamita.server.http.protocols.start import start
from llamita.server.loading import load_models
from llamita.server.model_list import list_models
from llamita.server.requests.caller import Caller
from llamita.server.requests.feed import Work, feed
from llamita.server.requests.figures import figures_of
from llamita.server.requests.models import Models
from llamita.server.settings import Settings
from llamita.server.tools.batch.layouts import Result
from llamita.server.tools.batch.tasks import CHAT, EMBEDDINGS, Batch, Task

BODIES: dict[str, type[GenerationBody]] = {
    CHAT: ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
}

Finish = Callable[[], Result]


class Local:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._listings = settings, list_models(settings)
        self.setup: object = [
            (each.settings.model, each.settings.weights, each.adapters) for each in self._listings
        ]

    def check(self, batch: Batch) -> None:
        listing = self._listings[0]
        names = list(listing.adapters)
        if (
            self._settings.adapter
            and names
            and not (batch.template or listing.merged)
            and not any(task.body.get("model") in names for task in batch.tasks())
        ):
            advice = "name it as a body's model, or give --adapter no name, which applies it to all"
            raise LlamitaError(f"no request would use the adapter {names[0]}: {advice}")

    def checksum(self) -> str:
        sums = (checksum(each.settings.model, each.adapters.values()) for each in self._listings)
        return xxh3_64_hexdigest(" ".join(sums).encode())

    def answer(self, batch: Batch, tasks: Iterable[Task]) -> Generator[Result, None, None]:
        models = Models(load_models(self._settings), bounded=False)
        try:
            if batch.template:
                which = {"model": _adapter_for_rows(models, batch)}
                tasks = (task._replace(body=task.body | which) for task in tasks)
                _prepare(batch.trial(), models, Store(0, 0))
            yield from _answer(models, tasks)
        finally:
            models.stop()


def _adapter_for_rows(models: Models, batch: Batch) -> str | None:
    """A row cannot choose one by its name, as a request does."""
    model = models.generator(None)
    names = [] if model.merged else model.adapters
    if len(names) > 1:
        raise LlamitaError(f"--prompt takes one adapter, and there are {', '.join(names)}")
    if names and batch.version == 1:
        problem = f"--out was begun by a release that ran the base model, and not {names[0]}"
        raise LlamitaError(f"{problem}: name another file, or remove it")
    return names[0] if names else None


def _answer(models: Models, tasks: Iterable[Task]) -> Generator[Result, None, None]:
    store = Store(0, 0)

    def work_for(task: Task) -> Work[Finish]:
        try:
            return _prepare(task, models, store)
        except LlamitaError as error:
            failure = Result(task, *describe(error))
            return Work(lambda: failure)

    with closing(feed(map(work_for, tasks))) as works:
        for work in works:
            if down := [each.error for each in work.tasks if isinstance(each.error, EngineDown)]:
                raise LlamitaError(f"{down[0]}; run the command again to go on")
            yield work.subject()


def _prepare(task: Task, models: Models, store: Store) -> Work[Finish]:
    if refusal := Result.refusal(task):
        return Work(lambda: refusal)
    if task.url == EMBEDDINGS:
        return _embedding(task, models)
    formatter, model, _ = start(BODIES[task.url].parse(to_json(task.body)), models, store, Caller())
    job = formatter.job

    def finish() -> Result:
        if error := job.error:
            return Result(task, *describe(error))
        return Result(task, 200, from_json(formatter.whole(job.summary())))

    return Work(finish, model, job.sequences)


def _embedding(task: Task, models: Models) -> Work[Finish]:
    body = EmbeddingsBody.parse(to_json(task.body))
    model = models.encoder(body.model, "embed")
    encoding = model.maker.make(body, Caller())

    def finish() -> Result:
        if encoding.error:
            return Result(task, *describe(encoding.error))
        head = {"id": ID_PREFIXES[EmbeddingsBody] + uuid.uuid4().hex, "model": model.name}
        figures = figures_of([encoding.costs], model.engine.runner, encoding.computed)
        return Result(task, 200, json.loads(spell(body, encoding, head | figures)))

    return Work(finish, model, [encoding])
