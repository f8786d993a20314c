"""Runs tasks through the server's own protocols, with no HTTP."""

import json
import uuid
from collections.abc import Callable, Generator, Iterable
from contextlib import closing

from pydantic_core import from_json, to_json

from llamita.kernels.errors import LlamitaError
from llamita.server.engine import RequestError
from llamita.server.engine.worker import EngineDown
from llamita.server.http.body import EmbeddingsBody, GenerationBody
from llamita.server.http.errors import describe
from llamita.server.http.protocols.chat import ChatRequest
from llamita.server.http.protocols.completions import CompletionRequest
from llamita.server.http.protocols.encodings import ID_PREFIXES, spell
from llamita.server.http.protocols.responses_request import ResponsesRequest
from llamita.server.http.protocols.responses_store import Store
from llamita.server.http.protocols.start import start
from llamita.server.requests.caller import Caller
from llamita.server.requests.feed import Work, feed
from llamita.server.requests.figures import figures_of
from llamita.server.requests.models import Models
from llamita.server.tools.batch.layouts import Result
from llamita.server.tools.batch.tasks import CHAT, EMBEDDINGS, Task

BODIES: dict[str, type[GenerationBody]] = {
    CHAT: ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
}

Finish = Callable[[], Result]


def answer(models: Models, tasks: Iterable[Task]) -> Generator[Result, None, None]:
    """In the order in which they end."""
    store = Store(0, 0)

    def work_for(task: Task) -> Work[Finish]:
        try:
            return prepare(task, models, store)
        except LlamitaError as error:
            failure = Result(task, *describe(error))
            return Work(lambda: failure)

    with closing(feed(map(work_for, tasks))) as works:
        for work in works:
            if down := [each.error for each in work.tasks if isinstance(each.error, EngineDown)]:
                raise LlamitaError(f"{down[0]}; run the command again to go on")
            yield work.subject()


def prepare(task: Task, models: Models, store: Store) -> Work[Finish]:
    if task.fault:
        raise RequestError(task.fault)
    if task.url == EMBEDDINGS:
        return _embedding(task, models)
    if task.url not in BODIES:
        raise RequestError(
            f"url is {task.url!r:.64}: use {', '.join([*BODIES, EMBEDDINGS])}", "url"
        )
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
