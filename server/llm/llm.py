"""A model in this process. Options are read by the server's own code, so its answers and its errors are the same."""

import math
import os
import sys
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from queue import SimpleQueue
from typing import Any, TypeGuard, overload

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from llamita.model.progress import Progress
from llamita.server.engine import Engine, RequestError
from llamita.server.engine import Sequence as EngineSequence
from llamita.server.engine.worker import Worker
from llamita.server.llm.results import Chunk, Parsed, Reply, Score, chunk_of, reply_of
from llamita.server.requests.caller import Caller
from llamita.server.requests.events import Delta
from llamita.server.requests.fields import naming_fields
from llamita.server.requests.job import Job
from llamita.server.requests.job_maker import JobMaker
from llamita.server.requests.request import Chat, Completion
from llamita.server.settings import FIELDS, Settings

Json = Mapping[str, Any]
Prompt = str | list[int]
Prompts = list[str] | list[list[int]]
Messages = str | Sequence[Json]  # a string is one message from the user
Conversations = list[str] | Sequence[Sequence[Json]]
Schema = type[Parsed] | Json | None

LONG_LIST = 16  # prompts


class LLM:
    """Each method takes one prompt, or a list that it runs in batches. Threads may share an instance."""

    def __init__(
        self, model: str | os.PathLike[str] | None = None, *, progress: bool = True, **settings: Any
    ) -> None:
        """`settings` are the fields of `Settings`. Like flags, they override the environment."""
        _check_names(settings, set(FIELDS))
        self.settings = Settings.read(
            os.environ, Namespace(model=model and os.fspath(model), **settings)
        )
        self.engine = Engine.load(self.settings)
        assert self.engine.text
        self._maker = JobMaker(self.engine, self.engine.text, self.settings.reasoning)
        self._progress = progress
        # Steps run on a thread of their own, so that Ctrl-C cannot land in the middle of one.
        self._worker = Worker(self.engine, sys.maxsize, math.inf)
        weakref.finalize(self, self._worker.stop)

    @overload
    def generate(
        self, prompt: Prompt, *, schema: Schema[Parsed] = None, **options: Any
    ) -> Reply[Parsed]: ...
    @overload
    def generate(
        self, prompt: Prompts, *, schema: Schema[Parsed] = None, **options: Any
    ) -> list[Reply[Parsed]]: ...
    @overload
    def generate(
        self, prompt: Prompt | Prompts, *, n: int, schema: Schema[Parsed] = None, **options: Any
    ) -> list[Reply[Parsed]]: ...
    def generate(self, prompt: Prompt | Prompts, **options: Any) -> Reply[Any] | list[Reply[Any]]:
        """Continues a text, as /v1/completions does."""
        return self._answer(Completion, prompt, options)

    @overload
    def chat(
        self, messages: Messages, *, schema: Schema[Parsed] = None, **options: Any
    ) -> Reply[Parsed]: ...
    @overload
    def chat(
        self, messages: Conversations, *, schema: Schema[Parsed] = None, **options: Any
    ) -> list[Reply[Parsed]]: ...
    @overload
    def chat(
        self,
        messages: Messages | Conversations,
        *,
        n: int,
        schema: Schema[Parsed] = None,
        **options: Any,
    ) -> list[Reply[Parsed]]: ...
    def chat(
        self, messages: Messages | Conversations, **options: Any
    ) -> Reply[Any] | list[Reply[Any]]:
        """Replies to a conversation, as /v1/chat/completions does."""
        return self._answer(Chat, messages, options)

    def stream(
        self,
        prompt: Prompt | Prompts | Messages | Conversations,
        *,
        schema: Schema[Any] = None,
        **options: Any,
    ) -> Iterator[Chunk]:
        """Continues texts or replies to messages, a token at a time. Leaving the loop stops the work."""
        first = next(iter(_listed(prompt)), "")
        kind = Chat if first and isinstance(first[0], Mapping) else Completion
        return self._chunks(self._jobs(kind, _listed(prompt), {**options, "schema": schema}))

    @overload
    def score(
        self, text: Prompt, *, context: str = "", logprobs: int = 0, cache_salt: str = ""
    ) -> Score: ...
    @overload
    def score(
        self, text: Prompts, *, context: str = "", logprobs: int = 0, cache_salt: str = ""
    ) -> list[Score]: ...
    def score(
        self, text: Prompt | Prompts, *, context: str = "", logprobs: int = 0, cache_salt: str = ""
    ) -> Score | list[Score]:
        """How likely a text is, after `context`. A token that spans the two counts with the text."""
        encode, scores = self._maker.tokenizer.encode, []
        known = encode(context) if context else []
        prompts = [
            encode(context + each) if isinstance(each, str) else [*known, *each]
            for each in _listed(text)
        ]
        replies = self.generate(
            prompts, echo=True, max_tokens=0, logprobs=logprobs, cache_salt=cache_salt
        )
        for prompt, reply in zip(prompts, replies, strict=True):
            start = next(
                (at for at, token in enumerate(known) if prompt[at : at + 1] != [token]), len(known)
            )
            tokens = (reply.logprobs or [])[start:]
            scores.append(Score(sum(token.logprob or 0.0 for token in tokens), tokens))
        return scores[0] if _is_one(text) else scores

    def _answer(
        self, kind: type[Chat | Completion], given: Any, options: dict[str, Any]
    ) -> Reply[Any] | list[Reply[Any]]:
        jobs, tokenizer = self._jobs(kind, _listed(given), options), self._maker.tokenizer
        schema = next(
            filter(_is_class, (options.get("schema"), options.get("response_format"))), None
        )
        replies: dict[Job, list[Reply[Any]]] = {}
        quiet = not self._progress or len(jobs) < LONG_LIST
        with (
            Progress(total=len(jobs), unit="prompt", leave=True, hidden=quiet) as bar,
            closing(self._run(jobs)) as changed,
        ):
            for job in changed:
                if job.finished and job not in replies:
                    summary = job.summary()
                    replies[job] = [
                        reply_of(choice.whole(), summary, tokenizer, schema)
                        for choice in job.choices
                    ]
                    bar.update()
        ordered = [reply for job in jobs for reply in replies[job]]
        return ordered[0] if _is_one(given) and "n" not in options else ordered

    def _chunks(self, jobs: list[Job]) -> Iterator[Chunk]:
        starts = {job: index * len(job.choices) for index, job in enumerate(jobs)}
        with closing(self._run(jobs)) as changed:
            for job in changed:
                for event in job.events(sys.maxsize):
                    if isinstance(event, Delta):
                        yield chunk_of(event, starts[job] + event.choice, self._maker.tokenizer)

    def _jobs(
        self, kind: type[Chat | Completion], prompts: list[Any], options: dict[str, Any]
    ) -> list[Job]:
        """All are checked before any runs."""
        _check_names(options, {"schema", *kind.model_fields} - {kind.PROMPT_FIELD})
        body = {name: value for name, value in options.items() if name != "schema"}
        if (schema := options.get("schema")) is not None and "response_format" in options:
            raise TypeError("give schema or response_format, not both")
        if _is_class(format := schema or options.get("response_format")):
            schema = format.model_json_schema()
        elif isinstance(format, type):
            raise RequestError(
                f"schema must be a pydantic class or a JSON Schema, not {format}", "schema"
            )
        if schema is not None:
            body["response_format"] = {"type": "json_schema", "schema": schema}
        if kind is Chat:
            prompts = [
                [{"role": "user", "content": each}] if isinstance(each, str) else each
                for each in prompts
            ]
        jobs = []
        for prompt in prompts:
            with naming_fields():
                request = kind.model_validate(
                    to_jsonable_python(body | {kind.PROMPT_FIELD: prompt})
                )
            jobs.append(self._maker.make(request, Caller()))
        return jobs

    def _run(self, jobs: list[Job]) -> Generator[Job, None, None]:
        """Each job whenever it may have changed. A long list is let in bit by bit, to keep steps cheap."""
        owners = {sequence: job for job in jobs for sequence in job.sequences}
        waiting, active = deque(owners), set[EngineSequence]()
        changed: SimpleQueue[EngineSequence] = SimpleQueue()

        def on_change(sequence: EngineSequence) -> bool:
            changed.put(sequence)
            return False

        try:
            while waiting or active:
                room = min(len(waiting), 2 * self.settings.max_batch - len(active))
                if arrivals := [waiting.popleft() for _ in range(room)]:
                    active.update(arrivals)
                    self._worker.submit(arrivals, on_change)
                sequence = changed.get()
                if sequence.finish_reason:
                    active.discard(sequence)
                    if error := owners[sequence].error_of(sequence):
                        raise error
                yield owners[sequence]
        finally:
            for sequence in active:
                sequence.cancelled = True


def _is_one(given: Any) -> bool:
    """As opposed to a list of prompts."""
    return isinstance(given, str) or (len(given) > 0 and isinstance(given[0], int | Mapping))


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        raise RequestError("messages must be a list, even of one message", "messages")
    return [given] if _is_one(given) else list(given)


def _is_class(schema: object) -> TypeGuard[type[BaseModel]]:
    return isinstance(schema, type) and issubclass(schema, BaseModel)


def _check_names(given: Mapping[str, Any], known: set[str]) -> None:
    """HTTP ignores unknown keys, but here one is a slip of the pen."""
    if unknown := sorted(given.keys() - known):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
