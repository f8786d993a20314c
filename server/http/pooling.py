"""Carries a request to embed, rerank or classify over HTTP. Its first texts run while the rest are tokenized."""

import asyncio
import time
import uuid
from typing import Any

from fastapi import Request, Response

from llamita.server.core.encoder_engine import PoolingJob
from llamita.server.core.engine_thread import EngineDown
from llamita.server.http.body import PoolingBody, RerankBody
from llamita.server.http.errors import EXPECTED, StepFailed, error_response
from llamita.server.http.intake import Intake
from llamita.server.http.protocols.pooling import ID_PREFIXES, item, serialize
from llamita.server.http.stats import Stats
from llamita.server.requests.caller import Caller
from llamita.server.requests.metrics import metrics_of
from llamita.server.requests.models import Models, PoolingModel

TEXTS_AT_A_TIME = 32  # are written out, in about a millisecond, before the loop turns to others
TEXTS_TO_WAKE = 128  # that are worth taking the GIL from the engine for


class PoolingExchange:
    def __init__(self, http: Request, models: Models) -> None:
        self._intake: Intake = http.app.state.intake
        self._submitted: PoolingJob | None = None
        self._http, self._models = http, models
        self._arrived = time.perf_counter()
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._written: list[bytes] = []

    async def answer(self, kind: type[PoolingBody]) -> Response:
        try:
            await self._intake.handle(self._http, kind, self._prepare)
            return await self._respond()
        finally:
            if self._submitted:
                self._submitted.cancelled = True

    def _prepare(self, body: Any, caller: Caller) -> None:
        """On one of the intake's threads."""
        self._body: PoolingBody = body
        self._model: PoolingModel = self._models.encoder(body.model, body.TASK)
        self._model.worker.check_room(1)

        def submit(job: PoolingJob) -> None:
            self._submitted = job
            caller.check()  # second, so that a caller who leaves now finds it to cancel
            self._model.worker.submit([job], self._on_change)

        self._job = self._model.maker.make(body, caller, submit)
        self._job.costs.arrived = self._arrived

    async def _respond(self) -> Response:
        http, body, model, job = self._http, self._body, self._model, self._job
        stats: Stats = http.app.state.stats
        id = ID_PREFIXES[type(body)] + uuid.uuid4().hex
        failure, outcome = None, "cancelled"
        try:
            if job.count and not job.finish_reason:
                await self._intake.while_wanted(http, self._follow())
            failure = job.error
            outcome = "error" if failure else "completed"
        except EXPECTED as error:
            failure, outcome = error, "error" if isinstance(error, EngineDown) else "cancelled"
        finally:
            metrics = metrics_of([job.costs], model.engine.runner, job.computed)
            stats.record(id, model, model.name, outcome, metrics, http.scope)

        if failure:
            if not isinstance(failure, EXPECTED):
                failure = StepFailed(f"the step failed: {failure}")
            response: Response = error_response(http.scope, failure)
        else:
            parts = body, job, {"id": id, "model": model.name, **metrics}, self._written
            is_short = job.count <= TEXTS_AT_A_TIME
            content = serialize(*parts) if is_short else await asyncio.to_thread(serialize, *parts)
            response = Response(content, media_type="application/json")
        response.headers["x-request-id"] = id
        response.headers["x-system-fingerprint"] = model.fingerprints[model.name]
        return response

    async def _follow(self) -> None:
        body, job, written = self._body, self._job, self._written
        while not job.finish_reason:
            if self._may_write(job, TEXTS_AT_A_TIME):
                assert not isinstance(body, RerankBody)
                indices = range(len(written), len(written) + TEXTS_AT_A_TIME)
                written += [item(body, job, index) for index in indices]
                await asyncio.sleep(0)
            else:
                await self._changed.wait()
                self._changed.clear()

    def _may_write(self, job: PoolingJob, texts: int) -> bool:
        """Only a lone request: JSON is several times the size of its vectors, and others keep the engine busy."""
        ready = len(job.vectors) - len(self._written)
        is_alone = self._model.worker.running == 1
        return ready >= texts and is_alone and self._body.TASK != "rerank"

    def _on_change(self, job: PoolingJob) -> bool:
        """On the engine's thread."""
        has_news = job.finish_reason or self._may_write(job, TEXTS_TO_WAKE)
        if has_news and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._changed.set)
        return False
