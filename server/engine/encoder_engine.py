"""The engine of an embedder or a reranker. A step packs texts from several requests."""

import logging
import time
from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from llamita.kernels.memory.batch import Chunk
from llamita.kernels.memory.paged import blocks_for
from llamita.model.encoder import Encoded, EncoderRunner
from llamita.model.pooling import Floats, Pooler
from llamita.model.text.format import TextFormat
from llamita.model.text.frame import Framed
from llamita.server.engine.blocks import BlockPool
from llamita.server.engine.costs import Costs

log = logging.getLogger(__name__)


class Encoding:
    """One request's texts. Other threads may read it: `vectors` only grows, and `finish_reason` is set last."""

    def __init__(self, texts: list[Framed], dimensions: int, normalized: bool) -> None:
        self.unread = deque(texts)
        self.count = len(texts)
        self.truncated = [text.truncated for text in texts]
        self.length = sum(len(text.tokens) for text in texts)
        self.dimensions = dimensions
        self.normalized = normalized
        self.vectors: list[Floats] = []
        self.computed = 0  # tokens
        self.finish_reason: str | None = None  # "stop", "cancelled" or "error"
        self.error: Exception | None = None
        self.cancelled = False  # any thread may set it, and the next step acts on it
        self.costs = Costs()


class Text:
    """One that has begun."""

    def __init__(self, request: Encoding, framed: Framed, blocks: list[int]) -> None:
        self.request = request
        self.tokens, self.types = framed.tokens, framed.types
        self.blocks = blocks
        self.computed = 0
        self.states: list[Floats] = []


class Piece(NamedTuple):
    text: Text
    rows: slice


class Packer:
    """Every other step serves the request with the least work left, and the rest serve all in turn.

    So a short request waits for no long ones, and no stream of short ones stops a long one.
    """

    def __init__(self, runner: EncoderRunner) -> None:
        self.pool = BlockPool(runner.kv.blocks)
        self.waiting: deque[Encoding] = deque()  # only until the next step
        self.running: deque[Encoding] = deque()  # the first has the next turn
        self.unfinished: Text | None = None  # only a decoder's
        self._most = runner.capacity.sequences
        self._step_rows = runner.step_rows
        self._cuts_texts = runner.config.causal
        self._shortest_first = False

    def pack(self) -> list[Piece]:
        self.running += self.waiting
        self.waiting.clear()
        self._shortest_first = not self._shortest_first
        pieces: list[Piece] = []
        rows = self._step_rows
        while rows > 0 and len(pieces) < self._most:
            text = self._next(rows)
            if not text:
                break
            end = len(text.tokens)
            end = min(end, text.computed + rows) if self._cuts_texts else end
            if end < len(text.tokens):
                self.unfinished = text
            elif text is self.unfinished:
                self.unfinished = None
            pieces.append(Piece(text, slice(text.computed, end)))
            rows -= end - text.computed
        return pieces

    def remove(self, request: Encoding) -> None:
        (self.running if request in self.running else self.waiting).remove(request)
        if self.unfinished and self.unfinished.request is request:
            self.pool.release(self.unfinished.blocks)
            self.unfinished = None

    def _next(self, rows: int) -> Text | None:
        """None if the next text must wait. In an empty step, any fits."""
        ready = [request for request in self.running if request.unread]
        if not ready:
            return self.unfinished
        shortest = min(ready, key=lambda each: each.length - each.computed)
        request = shortest if self._shortest_first else ready[0]
        fits = len(request.unread[0].tokens) <= rows
        if self.unfinished:
            # A request's texts must end in order, and only one text may be unfinished.
            may_pass = self._shortest_first and fits and request is not self.unfinished.request
            return (self._begin(request) if may_pass else None) or self.unfinished
        return self._begin(request) if fits or self._cuts_texts or rows == self._step_rows else None

    def _begin(self, request: Encoding) -> Text | None:
        if not (blocks := self.pool.claim((), blocks_for(len(request.unread[0].tokens)))):
            return None
        self.running.remove(request)
        self.running.append(request)
        request.costs.start(cached_tokens=0)
        return Text(request, request.unread.popleft(), blocks)


class EncoderEngine:
    in_flight = None  # no step is launched early

    def __init__(self, runner: EncoderRunner, text: TextFormat, name: str) -> None:
        self.name = name
        self.runner = runner
        self.text = text
        self.scheduler = Packer(runner)
        self.steps: Counter[tuple[str, str]] = Counter()  # by op and backend
        self.activation_peak_bytes = 0
        self._pooler = Pooler(runner.parameters)

    def add(self, request: Encoding) -> None:
        self.scheduler.waiting.append(request)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def step(self) -> list[Encoding]:
        """Returns the requests that have finished."""
        packer = self.scheduler
        ended = [each for each in (*packer.running, *packer.waiting) if each.cancelled]
        for request in ended:
            self._finish(request, "cancelled")
        if not (pieces := packer.pack()):
            return ended
        requests = list(dict.fromkeys(text.request for text, _ in pieces))
        try:
            self._commit(pieces, self._run(pieces))
        except Exception as error:
            if self.runner.device.fault():
                raise
            log.exception("A step failed, and with it %d requests", len(requests))
            for request in requests:
                request.error = error
        for text, rows in pieces:
            if rows.stop == len(text.tokens):
                packer.pool.release(text.blocks)
        for request in requests:
            if request.error or len(request.vectors) == request.count:
                self._finish(request, "error" if request.error else "stop")
                ended.append(request)
        return ended

    def _run(self, pieces: list[Piece]) -> Encoded:
        chunks = [Chunk(text.tokens[rows], rows.start, text.blocks, 0) for text, rows in pieces]
        encoded = self.runner.run(
            chunks, [each for text, rows in pieces for each in text.types[rows]]
        )
        self.steps.update((op, name) for op, names in encoded.backends.items() for name in names)
        self.activation_peak_bytes = max(self.activation_peak_bytes, encoded.activation_bytes)
        return encoded

    def _commit(self, pieces: list[Piece], encoded: Encoded) -> None:
        first, blocks = 0, Counter[Encoding]()
        for text, rows in pieces:
            request, count = text.request, rows.stop - rows.start
            text.states.append(encoded.states[first : first + count].copy())
            first, text.computed = first + count, rows.stop
            request.computed += count
            blocks[request] += len(text.blocks)
            request.costs.add_step("prefill", blocks[request], encoded)
            if text.computed == len(text.tokens):
                vector = self._pooler(
                    np.concatenate(text.states), request.dimensions, request.normalized
                )
                if not np.isfinite(vector).all():
                    request.error = FloatingPointError("the model's output is NaN or infinite")
                request.vectors.append(vector)

    def _finish(self, request: Encoding, reason: str) -> None:
        self.scheduler.remove(request)
        request.costs.prefilled = time.perf_counter() if reason == "stop" else None
        request.finish_reason = reason
