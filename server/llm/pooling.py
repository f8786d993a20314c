"""Embedding, reranking and classifying a list of any length."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from llamita.model.pooling import Floats
from llamita.model.utils.progress import Progress
from llamita.server.core.encoder_engine import PoolingJob
from llamita.server.core.params import RequestError
from llamita.server.llm.inputs import plain_fields
from llamita.server.requests.caller import Caller
from llamita.server.requests.fields import naming_fields
from llamita.server.requests.models import PoolingModel
from llamita.server.requests.pooling import (
    Classification,
    ClassifyRequest,
    EmbedRequest,
    RerankRequest,
)
from llamita.server.requests.pooling_maker import Request

PROGRESS_SECONDS = 0.1


@dataclass(frozen=True)
class Ranked:
    index: int
    score: float
    document: str
    truncated: bool = False


def embed(
    model: PoolingModel, texts: list[str], options: Mapping[str, Any], bar: Progress
) -> Floats:
    with naming_fields():
        request = EmbedRequest.model_validate(plain_fields(options) | {"input": ""})
    job = _run(model, request, "input", texts, bar)
    return np.array(job.vectors, np.float32).reshape(len(texts), job.output.dimensions)


def rerank(
    model: PoolingModel, texts: list[str], options: Mapping[str, Any], bar: Progress
) -> list[Ranked]:
    with naming_fields():
        request = RerankRequest.model_validate(plain_fields(options) | {"documents": []})
    job = _run(model, request, "documents", texts, bar)
    ranking = request.ranking(job.vectors)
    return [Ranked(at, score, texts[at], job.truncated[at]) for at, score in ranking]


def classify(
    model: PoolingModel, inputs: list[Any], options: Mapping[str, Any], bar: Progress
) -> list[Classification]:
    with naming_fields():
        request = ClassifyRequest.model_validate(plain_fields(options) | {"input": ""})
    job = _run(model, request, "input", inputs, bar)
    results = zip(job.vectors, job.truncated, strict=True)
    return [request.result(job.pooling, *each) for each in results]


def _run(
    model: PoolingModel, request: Request, field: str, inputs: Sequence[Any], bar: Progress
) -> PoolingJob:
    """The tokenizer runs far ahead of the model, so a bad text is found early."""
    for index, each in enumerate(inputs):
        is_pair = isinstance(request, ClassifyRequest) and isinstance(
            each, list | tuple | np.ndarray
        )
        for text in each if is_pair else [each]:
            _check_text(text, field, index)
    finished = threading.Event()

    def on_change(job: PoolingJob) -> bool:
        if job.finish_reason:
            finished.set()
        return False

    def submit(job: PoolingJob) -> None:
        model.worker.submit([job], on_change)

    request = request.model_copy(update={field: inputs})
    job, shown = model.maker.make(request, Caller(), submit, math.inf), 0
    try:
        while shown < job.count and not job.error:
            finished.wait(PROGRESS_SECONDS)
            done = len(job.vectors)
            bar.update(done - shown)
            shown = done
    finally:
        job.cancelled = True
    if job.error:
        raise job.error
    return job


def _check_text(text: object, field: str, index: int) -> None:
    if not isinstance(text, str):
        raise RequestError(f"{field}[{index}] must be text, not {type(text).__name__}", field)
    try:
        text.encode()
    except UnicodeError as error:
        raise RequestError(f"{field}[{index}] is not valid text: {error}", field) from None
