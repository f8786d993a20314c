"""Embedding and reranking a list of any length, as requests of a bounded size."""

from collections.abc import Mapping
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np

from llamita.model.pooling import Floats
from llamita.model.progress import Progress
from llamita.server.engine import RequestError
from llamita.server.engine.encoder_engine import Encoding
from llamita.server.llm.inputs import plain_fields
from llamita.server.requests.caller import Caller
from llamita.server.requests.encodings import MAX_TOKENS, Embed, Rerank
from llamita.server.requests.fields import naming_fields
from llamita.server.requests.models import Encoder

TEXTS_AT_A_TIME = 256


@dataclass(frozen=True)
class Ranked:
    index: int
    score: float
    document: str
    truncated: bool = False


def embed(model: Encoder, texts: list[str], options: Mapping[str, Any], bar: Progress) -> Floats:
    with naming_fields():
        request = Embed.model_validate(plain_fields(options) | {"input": ""})
    width = model.maker.make(request.model_copy(update={"input": []}), Caller()).dimensions
    vectors = [each for part in _run(model, request, "input", texts, bar) for each in part.vectors]
    return np.array(vectors, np.float32).reshape(len(texts), width)


def rerank(
    model: Encoder, texts: list[str], options: Mapping[str, Any], bar: Progress
) -> list[Ranked]:
    with naming_fields():
        request = Rerank.model_validate(plain_fields(options) | {"documents": []})
    parts = _run(model, request, "documents", texts, bar)
    truncated = [each for part in parts for each in part.truncated]
    ranking = request.ranking([each for part in parts for each in part.vectors])
    return [Ranked(index, score, texts[index], truncated[index]) for index, score in ranking]


def _run(
    model: Encoder, request: Embed | Rerank, field: str, texts: list[str], bar: Progress
) -> list[Encoding]:
    """All are checked before any runs."""
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise RequestError(f"{field}[{index}] must be text, not {type(text).__name__}", field)
        try:
            text.encode()
        except UnicodeError as error:
            raise RequestError(f"{field}[{index}] is not valid text: {error}", field) from None
    size = max(1, min(TEXTS_AT_A_TIME, MAX_TOKENS // model.context))
    parts = [
        model.maker.make(request.model_copy(update={field: texts[at : at + size]}), Caller(), at)
        for at in range(0, len(texts), size)
    ]
    finished: SimpleQueue[Encoding] = SimpleQueue()

    def on_finish(encoding: Encoding) -> bool:
        finished.put(encoding)
        return False

    for part in parts:
        try:
            model.worker.submit([part], on_finish)
            finished.get()
        finally:
            part.cancelled = True
        if part.error:
            raise part.error
        bar.update(part.count)
    return parts
