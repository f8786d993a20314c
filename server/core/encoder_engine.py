"""The engine of an encoder. A step packs texts from several requests, and the last step's are pooled while it runs."""

import logging
import time
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from llamita.kernels.batch import Segment
from llamita.kernels.layouts.paged import blocks_for
from llamita.model.config import Pooling
from llamita.model.encoder_runner import Encoded, EncoderRunner
from llamita.model.pooling import Floats, Pooler
from llamita.model.tokenizer.special_tokens import EncoderInput
from llamita.model.tokenizer.text_format import TextFormat
from llamita.server.core.blocks import BlockPool
from llamita.server.core.costs import Costs, StepCounter

log = logging.getLogger(__name__)

STARVED_SECONDS = 0.001  # that a step waits, if all requests' next texts are still being tokenized


class PoolingOutput(NamedTuple):
    """What a request wants of the `Pooler`."""

    dimensions: int
    normalized: bool = False
    logits: bool = False


class PoolingJob:
    """One request's texts, which may still be coming as the first ones run.

    Other threads may read it: `vectors` only grows, and `finish_reason` is set last.
    """

    def __init__(self, count: int, pooling: Pooling, output: PoolingOutput) -> None:
        self.count = count
        self.pooling = pooling
        self.output = output
        self.unread: deque[EncoderInput] = deque()
        self.truncated: list[bool] = []  # for each text that has come
        self.length = 0  # their tokens
        self.computed = 0  # tokens
        self.ended = 0  # texts that have been run to their end
        self.vectors: list[Floats] = []
        self.finish_reason: str | None = None  # "stop", "cancelled" or "error"
        self.error: Exception | None = None
        self.cancelled = False  # any thread may set it, and the next step acts on it
        self.watched = True
        self.costs = Costs()

    def extend(self, texts: list[EncoderInput]) -> None:
        """From one thread, which may be any."""
        self.truncated += [text.truncated for text in texts]
        self.length += sum([len(text.tokens) for text in texts])
        self.unread += texts

    def tokens_left(self) -> float:
        """Texts to come count as long as those so far."""
        return self.length * self.count / len(self.truncated) - self.computed


class PackedText:
    """One that has begun."""

    def __init__(self, request: PoolingJob, encoded: EncoderInput, blocks: list[int]) -> None:
        self.request = request
        self.tokens, self.types = encoded.tokens, encoded.types
        self.blocks = blocks
        self.computed = 0
        self.states: list[Floats] = []


class TextSegment(NamedTuple):
    text: PackedText
    rows: slice


class Packer:
    """Every other step serves the request with the least work left, and the rest serve all in turn.

    So a short request waits for no long ones, and no run of short ones stops a long one.
    """

    def __init__(self, runner: EncoderRunner) -> None:
        self.pool = BlockPool(runner.kv.blocks)
        self.waiting: deque[PoolingJob] = deque()  # only until the next step
        self.running: deque[PoolingJob] = deque()  # the first has the next turn
        self.unfinished: PackedText | None = None  # only a decoder's
        self._most = runner.capacity.sequences
        self._step_rows = runner.step_rows
        self._cuts_texts = runner.config.causal
        self._shortest_first = False

    def pack(self) -> list[TextSegment]:
        self.running += self.waiting
        self.waiting.clear()
        self._shortest_first = not self._shortest_first
        ready = [request for request in self.running if request.unread]
        line = deque(sorted(ready, key=PoolingJob.tokens_left) if self._shortest_first else ready)
        packed: list[TextSegment] = []
        rows = self._step_rows
        while rows > 0 and len(packed) < self._most:
            text = self._next(line, rows)
            if not text:
                break
            end = len(text.tokens)
            end = min(end, text.computed + rows) if self._cuts_texts else end
            if end < len(text.tokens):
                self.unfinished = text
            elif text is self.unfinished:
                self.unfinished = None
            packed.append(TextSegment(text, slice(text.computed, end)))
            rows -= end - text.computed
        return packed

    def remove(self, request: PoolingJob) -> None:
        (self.running if request in self.running else self.waiting).remove(request)
        if self.unfinished and self.unfinished.request is request:
            self.pool.free(self.unfinished.blocks)
            self.unfinished = None

    def _next(self, line: deque[PoolingJob], rows: int) -> PackedText | None:
        """None if the next text must wait. In an empty step, any fits."""
        if not line:
            return self.unfinished
        fits = len(line[0].unread[0].tokens) <= rows
        if self.unfinished:
            # A request's texts must end in order, and only one text may be unfinished.
            may_pass = self._shortest_first and fits and line[0] is not self.unfinished.request
            return (self._begin(line) if may_pass else None) or self.unfinished
        return self._begin(line) if fits or self._cuts_texts or rows == self._step_rows else None

    def _begin(self, line: deque[PoolingJob]) -> PackedText | None:
        request = line[0]
        if not (blocks := self.pool.allocate((), blocks_for(len(request.unread[0].tokens)))):
            return None
        text = PackedText(request, request.unread.popleft(), blocks)
        if not request.unread:
            line.popleft()
        elif not self._shortest_first:
            line.rotate(-1)
        self.running.remove(request)
        self.running.append(request)
        request.costs.start(cached_tokens=0)
        return text


class EncoderEngine(StepCounter):
    in_flight = None  # nothing runs between steps

    def __init__(self, runner: EncoderRunner, text: TextFormat, name: str) -> None:
        super().__init__()
        self.name = name
        self.runner = runner
        self.text = text
        self.scheduler = Packer(runner)
        self._pooler = Pooler(runner.model)
        self._unpooled: list[PackedText] = []

    def add(self, request: PoolingJob) -> None:
        self.scheduler.waiting.append(request)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def step(self) -> list[PoolingJob]:
        """Returns the requests that may have new vectors, or have finished."""
        packer = self.scheduler
        cancelled = [each for each in (*packer.running, *packer.waiting) if each.cancelled]
        for request in cancelled:
            self._finish(request, "cancelled")
        packed = packer.pack()
        texts = [*self._unpooled, *(text for text, _ in packed)]
        requests = list(dict.fromkeys([text.request for text in texts]))
        if not requests and not cancelled and self.busy:
            time.sleep(STARVED_SECONDS)
        try:
            if packed:
                self._commit(packed, self._run(packed))
            # A request's last texts do not wait for another step.
            if not packed or any(each.ended == each.count for each in requests):
                self._pool()
        except Exception as error:
            if self.runner.device.fault():
                raise
            log.exception("A step failed, and with it %d requests", len(requests))
            for request in requests:
                request.error = error
        ended = (text for text, rows in packed if rows.stop == len(text.tokens))
        packer.pool.free([block for text in ended for block in text.blocks])
        for request in requests:
            if request.error or len(request.vectors) == request.count:
                self._finish(request, "error" if request.error else "stop")
        return cancelled + requests

    def _run(self, packed: list[TextSegment]) -> Encoded:
        segments = [Segment(text.tokens[rows], rows.start, text.blocks, 0) for text, rows in packed]
        types = bytearray().join([text.types[rows] for text, rows in packed])
        return self.runner.run(segments, types, meanwhile=self._pool)

    def _commit(self, packed: list[TextSegment], encoded: Encoded) -> None:
        self.count_step(encoded)
        first, blocks = 0, defaultdict[PoolingJob, int](int)
        for text, rows in packed:
            request, count = text.request, rows.stop - rows.start
            text.states.append(encoded.states[first : first + count])
            first += count
            text.computed = rows.stop
            request.computed += count
            blocks[request] += len(text.blocks)
            if text.computed == len(text.tokens):
                request.ended += 1
                self._unpooled.append(text)
            else:
                text.states[-1] = text.states[-1].copy()  # or it would keep the whole step's
        for request, held in blocks.items():
            request.costs.add_step("prefill", held, encoded)

    def _pool(self) -> None:
        alike = defaultdict[PoolingOutput, list[PackedText]](list)
        for text in self._unpooled:
            alike[text.request.output].append(text)
        self._unpooled = []
        for output, texts in alike.items():
            parts = (text.states for text in texts)
            states = [each[0] if len(each) == 1 else np.concatenate(each) for each in parts]
            vectors = self._pooler(states, *output)
            finite = np.all(np.isfinite(vectors), axis=1)
            for text, vector, is_finite in zip(texts, vectors, finite, strict=True):
                if not is_finite:
                    text.request.error = FloatingPointError("the model's output is NaN or infinite")
                # A view would keep other requests' vectors for as long as this one lasts.
                text.request.vectors.append(vector.copy())

    def _finish(self, request: PoolingJob, reason: str) -> None:
        self.scheduler.remove(request)
        if reason == "stop":
            request.costs.prefilled = time.perf_counter()
        else:
            self._unpooled = [text for text in self._unpooled if text.request is not request]
        request.finish_reason = reason
