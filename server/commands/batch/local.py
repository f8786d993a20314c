"""Models in this process. Tasks run through the server's own code, with no HTTP."""

import uuid
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json
from xxhash import xxh3_64_hexdigest

from llamita.kernels.errors import LlamitaError
from llamita.model.convert.cache import cache_root
from llamita.model.convert.loader import ModelLoader, checksum
from llamita.server.commands.batch.layouts import Result
from llamita.server.commands.batch.tasks import CHAT, CLASSIFYING, EMBEDDINGS, Batch, Task
from llamita.server.core.encoder_engine import PoolingJob
from llamita.server.core.worker import EngineDown
from llamita.server.http.body import ClassifyBody, EmbeddingsBody, GenerationBody
from llamita.server.http.errors import describe
from llamita.server.http.protocols.chat import ChatRequest
from llamita.server.http.protocols.completions import CompletionRequest
from llamita.server.http.protocols.pooling import ID_PREFIXES, serialize
from llamita.server.http.protocols.responses_request import ResponsesRequest
from llamita.server.http.protocols.responses_store import ResponseStore
from llamita.server.http.protocols.start import start
from llamita.server.loading.engines import load_models
from llamita.server.requests.caller import Caller
from llamita.server.requests.feed import Submission, feed
from llamita.server.requests.fields import Json, naming_fields
from llamita.server.requests.figures import figures_of
from llamita.server.requests.job import Job
from llamita.server.requests.models import GenerativeModel as Model
from llamita.server.requests.models import Models, PoolingModel
from llamita.server.requests.pooling import ClassifyRequest
from llamita.server.requests.request import Chat
from llamita.server.settings import Settings
from llamita.server.settings.config_file import ENCODER_SETTINGS
from llamita.server.settings.model_list import list_models

BODIES: dict[str, type[GenerationBody]] = {
    CHAT: ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
}

Finish = Callable[[], Result]
Prepare = Callable[[Task], Submission[Finish]]


class Local:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._listings = settings, list_models(settings)
        self.setup: object = [
            (each.settings.model, each.settings.weights, each.adapters, *_reading(each.settings))
            for each in self._listings
        ]

    def labels(self, pairs: bool) -> Sequence[str]:
        poolings = []
        for listing in self._listings:
            adapter = None if listing.settings.model else next(iter(listing.adapters.values()))
            cache = cache_root(listing.settings.cache_dir)
            pooling = ModelLoader(
                listing.settings.model, cache, adapter, listing.merged
            ).config.pooling
            if not (pooling or pairs):
                return ()
            poolings.append(pooling)
        able = (each for task in CLASSIFYING for each in poolings if each and each.task == task)
        return next((each.labels for each in able), ())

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
            prepare: Prepare = partial(_request, models, ResponseStore(0, 0))
            if batch.labels:
                prepare = partial(_classified_row, models.encoder(None, "classify"))
            elif batch.template:
                model = models.generator(None)
                prepare = partial(_answered_row, model, _adapter_for_rows(model, batch))
            if batch.template:
                prepare(batch.trial())
            yield from _answer(prepare, tasks)
        finally:
            models.stop()


def _reading(settings: Settings) -> list[object]:
    """How an encoder reads a text, unless that is the default. `truncate` only turns errors into answers."""
    names = (name for name in ENCODER_SETTINGS if name != "truncate")
    given = ((name, getattr(settings, name)) for name in names)
    return [(name, value) for name, value in given if value != getattr(Settings, name)]


def _adapter_for_rows(model: Model, batch: Batch) -> str | None:
    """A row cannot choose one by its name, as a request does."""
    names = [] if model.merged else model.adapters
    if len(names) > 1:
        raise LlamitaError(f"--prompt takes one adapter, and there are {', '.join(names)}")
    if names and batch.version == 1:
        problem = f"--out was begun by a release that ran the base model, and not {names[0]}"
        raise LlamitaError(f"{problem}: name another file, or remove it")
    return names[0] if names else None


def _answer(prepare: Prepare, tasks: Iterable[Task]) -> Generator[Result, None, None]:
    def work_for(task: Task) -> Submission[Finish]:
        try:
            failure = Result.refusal(task)
            return Submission(lambda: failure) if failure else prepare(task)
        except LlamitaError as error:
            return Submission(partial(Result, task, *describe(error)))

    with closing(feed(map(work_for, tasks))) as works:
        for work in works:
            if down := [each.error for each in work.tasks if isinstance(each.error, EngineDown)]:
                raise LlamitaError(f"{down[0]}; run the command again to go on")
            yield work.subject()


def _answered_row(model: Model, adapter: str | None, task: Task) -> Submission[Finish]:
    """A row's record has no figures, so it goes past the protocol, which would work them out."""
    with naming_fields():
        job = model.maker.make(Chat.model_validate(task.body), Caller(), adapter)

    def body() -> Json:
        whole = job.choices[0].whole()
        choice = {"message": {"content": whole.text}, "finish_reason": whole.finish_reason}
        return {"choices": [choice]}

    return Submission(partial(_result, task, job, body), model, job.sequences)


def _classified_row(model: PoolingModel, task: Task) -> Submission[Finish]:
    request = ClassifyRequest.model_validate(task.body)
    encoding = model.maker.make(request, Caller())

    def body() -> Json:
        found = request.result(encoding.pooling, encoding.vectors[0], encoding.truncated[0])
        return {"data": [vars(found)], "labels": found.labels}

    return Submission(partial(_result, task, encoding, body), model, [encoding])


def _request(models: Models, store: ResponseStore, task: Task) -> Submission[Finish]:
    if task.url not in BODIES:
        return _encoding(models, task)
    formatter, model, _ = start(BODIES[task.url].parse(to_json(task.body)), models, store, Caller())
    job = formatter.job
    finish = partial(_result, task, job, lambda: from_json(formatter.whole(job.summary())))
    return Submission(finish, model, job.sequences)


def _encoding(models: Models, task: Task) -> Submission[Finish]:
    embeds = task.url == EMBEDDINGS
    request = (EmbeddingsBody if embeds else ClassifyBody).parse(to_json(task.body))
    model = models.encoder(request.model, "embed" if embeds else "classify")
    encoding = model.maker.make(request, Caller())

    def body() -> Any:
        head = {"id": ID_PREFIXES[type(request)] + uuid.uuid4().hex, "model": model.name}
        figures = figures_of([encoding.costs], model.engine.runner, encoding.computed)
        return from_json(serialize(request, encoding, head | figures))

    return Submission(partial(_result, task, encoding, body), model, [encoding])


def _result(task: Task, ended: Job | PoolingJob, body: Callable[[], Json]) -> Result:
    error = ended.error
    return Result(task, *describe(error)) if error else Result(task, 200, body())
