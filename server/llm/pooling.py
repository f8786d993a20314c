"""Embedding, reranking and classifying a list of any length."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from llamita.model.utils.progress import Progress
from llamita.server.core.encoder_engine import PoolingJob
from llamita.server.core.params import RequestError
from llamita.server.requests.caller import Caller
from llamita.server.requests.models import PoolingModel
from llamita.server.requests.pooling_maker import Request

PROGRESS_SECONDS = 0.1


def run_pooling(
    model: PoolingModel, request: Request, inputs: Sequence[Any], bar: Progress
) -> PoolingJob:
    """The tokenizer runs far ahead of the model, so a bad text is found early."""
    field, takes_pairs = request.FIELD, request.TASK == "classify"
    for index, each in enumerate(inputs):
        is_pair = takes_pairs and isinstance(each, list | tuple | np.ndarray)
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
