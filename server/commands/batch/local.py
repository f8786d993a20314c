"""Models in this process. Requests run through the server's own code, with no HTTP."""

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
from llamita.server.commands.batch.requests import (
    CHAT,
    CLASSIFYING,
    EMBEDDINGS,
    BatchRequest,
    BatchSpec,
)
from llamita.server.commands.batch.results import BatchClient, Result
from llamita.server.core.encoder_engine import PoolingJob
from llamita.server.core.engine_thread import EngineDown
from llamita.server.http.body import ClassifyBody, EmbeddingsBody
from llamita.server.http.errors import describe
from llamita.server.http.protocols.base import Formatter
from llamita.server.http.protocols.choices import ChatFormatter, CompletionFormatter
from llamita.server.http.protocols.pooling import ID_PREFIXES, serialize
from llamita.server.http.protocols.prepare import prepare
from llamita.server.http.protocols.responses import ResponsesFormatter
from llamita.server.http.protocols.responses_store import ResponseStore
from llamita.server.loading.engines import load_models
from llamita.server.requests.caller import Caller
from llamita.server.requests.feed import Submission, feed
from llamita.server.requests.fields import Json, naming_fields
from llamita.server.requests.job import Job
from llamita.server.requests.metrics import metrics_of
from llamita.server.requests.models import GenerativeModel, Models
from llamita.server.requests.request import Chat
from llamita.server.settings import Settings
from llamita.server.settings.config_file import ENCODER_SETTINGS
from llamita.server.settings.model_list import list_models

PROTOCOLS: dict[str, type[Formatter[Any]]] = {
    CHAT: ChatFormatter,
    "/v1/completions": CompletionFormatter,
    "/v1/responses": ResponsesFormatter,
}

Finish = Callable[[], Result]
Prepare = Callable[[BatchRequest], Submission[Finish]]


class LocalBatchClient(BatchClient):
    def __init__(self, settings: Settings) -> None:
        self._settings, self._listings = settings, list_models(settings)
        self.setup = [
            (each.settings.model, each.settings.weights, each.adapters, *_reading(each.settings))
            for each in self._listings
        ]

    def labels(self, pairs: bool) -> Sequence[str]:
        poolings = []
        for listing in self._listings:
            model, cache = listing.settings.model, cache_root(listing.settings.cache_dir)
            adapter = None if model else next(iter(listing.adapters.values()))
            pooling = ModelLoader(model, cache, adapter, listing.merged).config.pooling
            if not (pooling or pairs):
                return ()
            poolings.append(pooling)
        able = (each for kind in CLASSIFYING for each in poolings if each and each.task == kind)
        return next((each.labels for each in able), ())

    def check(self, batch: BatchSpec) -> None:
        listing = self._listings[0]
        names = list(listing.adapters)
        if (
            self._settings.adapter
            and names
            and not (batch.template or listing.merged)
            and not any(request.body.get("model") in names for request in batch.requests())
        ):
            advice = "name it as a body's model, or give --adapter no name, which applies it to all"
            raise LlamitaError(f"no request would use the adapter {names[0]}: {advice}")

    def checksum(self) -> str:
        sums = (checksum(each.settings.model, each.adapters.values()) for each in self._listings)
        return xxh3_64_hexdigest(" ".join(sums).encode())

    def answer(
        self, batch: BatchSpec, requests: Iterable[BatchRequest]
    ) -> Generator[Result, None, None]:
        models = Models(load_models(self._settings), bounded=False)
        try:
            prepare: Prepare = partial(_request, models, ResponseStore(0, 0))
            if batch.template and not batch.labels:
                model = models.generator(None)
                prepare = partial(_answered_row, model, _adapter_for_rows(model, batch))
            if batch.template:
                prepare(batch.trial())
            yield from _answer(prepare, requests)
        finally:
            models.stop()


def _reading(settings: Settings) -> list[object]:
    """How an encoder reads a text, unless that is the default. `truncate` only turns errors into answers."""
    names = (name for name in ENCODER_SETTINGS if name != "truncate")
    given = ((name, getattr(settings, name)) for name in names)
    return [(name, value) for name, value in given if value != getattr(Settings, name)]


def _adapter_for_rows(model: GenerativeModel, batch: BatchSpec) -> str | None:
    """A row cannot choose one by its name, as a request does."""
    names = [] if model.merged else model.adapters
    if len(names) > 1:
        raise LlamitaError(f"--prompt takes one adapter, and there are {', '.join(names)}")
    if names and batch.version == 1:
        problem = f"--out was begun by a release that ran the base model, and not {names[0]}"
        raise LlamitaError(f"{problem}: name another file, or remove it")
    return names[0] if names else None


def _answer(prepare: Prepare, requests: Iterable[BatchRequest]) -> Generator[Result, None, None]:
    def submission_for(request: BatchRequest) -> Submission[Finish]:
        try:
            failure = Result.refusal(request)
            return Submission(lambda: failure) if failure else prepare(request)
        except LlamitaError as error:
            return Submission(partial(Result, request, *describe(error)))

    with closing(feed(map(submission_for, requests))) as ended:
        for submission in ended:
            for task in submission.tasks:
                if isinstance(task.error, EngineDown):
                    raise LlamitaError(f"{task.error}; run the command again to go on")
            yield submission.subject()


def _answered_row(
    model: GenerativeModel, adapter: str | None, request: BatchRequest
) -> Submission[Finish]:
    """A row's record has no metrics, so it goes past the protocol, which would work them out."""
    with naming_fields():
        job = model.maker.make(Chat.model_validate(request.body), Caller(), adapter)

    def body() -> Json:
        whole = job.choices[0].whole()
        choice = {"message": {"content": whole.text}, "finish_reason": whole.finish_reason}
        return {"choices": [choice]}

    return Submission(partial(_result, request, job, body), model, job.sequences)


def _request(models: Models, store: ResponseStore, request: BatchRequest) -> Submission[Finish]:
    if request.url not in PROTOCOLS:
        return _pooling(models, request)
    protocol = PROTOCOLS[request.url]
    body = protocol.BODY.parse(to_json(request.body))
    formatter, model = prepare(protocol, body, models, store, Caller())
    job = formatter.job
    finish = partial(_result, request, job, lambda: from_json(formatter.whole(job.summary())))
    return Submission(finish, model, job.sequences)


def _pooling(models: Models, request: BatchRequest) -> Submission[Finish]:
    embeds = request.url == EMBEDDINGS
    parsed = (EmbeddingsBody if embeds else ClassifyBody).parse(to_json(request.body))
    model = models.encoder(parsed.model, "embed" if embeds else "classify")
    job = model.maker.make(parsed, Caller())

    def body() -> Any:
        head = {"id": ID_PREFIXES[type(parsed)] + uuid.uuid4().hex, "model": model.name}
        metrics = metrics_of([job.costs], model.engine.runner, job.computed)
        return from_json(serialize(parsed, job, head | metrics))

    return Submission(partial(_result, request, job, body), model, [job])


def _result(request: BatchRequest, ended: Job | PoolingJob, body: Callable[[], Json]) -> Result:
    error = ended.error
    return Result(request, *describe(error)) if error else Result(request, 200, body())
