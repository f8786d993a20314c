"""A model in this process. Options are read by the server's own code, so its answers and its errors are the same."""

import os
import sys
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from queue import SimpleQueue
from typing import Any, TypeGuard, overload

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from llamita.model.pooling import Floats
from llamita.model.progress import Progress
from llamita.server.engine import Engine, RequestError
from llamita.server.engine import Sequence as EngineSequence
from llamita.server.llm import encodings
from llamita.server.llm.encodings import Ranked
from llamita.server.llm.results import Chunk, Parsed, Reply, Score, chunk_of, reply_of
from llamita.server.loading import load_models
from llamita.server.requests.caller import Caller
from llamita.server.requests.events import Delta
from llamita.server.requests.fields import naming_fields
from llamita.server.requests.job import Job
from llamita.server.requests.models import Generator as Model
from llamita.server.requests.models import Models
from llamita.server.requests.request import Chat, Completion
from llamita.server.settings import FIELDS, Settings

Json = Mapping[str, Any]
Source = str | os.PathLike[str]
Sources = Source | Sequence[Source] | Mapping[str, Source]
Prompt = str | list[int]
Prompts = list[str] | list[list[int]]
Messages = str | Sequence[Json]  # a string is one message from the user
Conversations = list[str] | Sequence[Sequence[Json]]
Schema = type[Parsed] | Json | None

LONG_LIST = 16  # prompts
WHICH = ("model", "adapter")


class LLM:
    """Each method takes one prompt, or a list that it runs in batches. Threads may share an instance."""

    def __init__(
        self, model: Sources | None = None, *, progress: bool = True, **settings: Any
    ) -> None:
        """`settings` are the fields of `Settings`. Like flags, they override the environment."""
        _check_names(settings, set(FIELDS))
        named = os.fspath(model) if isinstance(model, os.PathLike) else model
        self.settings = Settings.read(os.environ, Namespace(model=named, **settings))
        # Steps run on threads of their own, so that Ctrl-C cannot land in the middle of one.
        self._models = Models(load_models(self.settings), bounded=False)
        self._progress = progress
        weakref.finalize(self, self._models.stop)

    @property
    def engine(self) -> Engine:
        return self._models.generator(None).engine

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
        return self._chunks(*self._jobs(kind, _listed(prompt), {**options, "schema": schema}))

    @overload
    def score(
        self,
        text: Prompt,
        *,
        context: str = "",
        logprobs: int = 0,
        cache_salt: str = "",
        **which: Any,
    ) -> Score: ...
    @overload
    def score(
        self,
        text: Prompts,
        *,
        context: str = "",
        logprobs: int = 0,
        cache_salt: str = "",
        **which: Any,
    ) -> list[Score]: ...
    def score(
        self,
        text: Prompt | Prompts,
        *,
        context: str = "",
        logprobs: int = 0,
        cache_salt: str = "",
        **which: Any,
    ) -> Score | list[Score]:
        """How likely a text is, after `context`. A token that spans the two counts with the text."""
        _check_names(which, set(WHICH))
        encode, scores = self._pick(which)[0].text.tokenizer.encode, []
        known = encode(context) if context else []
        prompts = [
            encode(context + each) if isinstance(each, str) else [*known, *each]
            for each in _listed(text)
        ]
        replies = self.generate(
            prompts, echo=True, max_tokens=0, logprobs=logprobs, cache_salt=cache_salt, **which
        )
        for prompt, reply in zip(prompts, replies, strict=True):
            start = next(
                (at for at, token in enumerate(known) if prompt[at : at + 1] != [token]), len(known)
            )
            tokens = (reply.logprobs or [])[start:]
            scores.append(Score(sum(token.logprob or 0.0 for token in tokens), tokens))
        return scores[0] if _is_one(text) else scores

    def embed(
        self,
        text: str | Iterable[str],
        *,
        model: str | None = None,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> Floats:
        """A text's vector, or a row for each text, as /v1/embeddings gives them."""
        options = {"dimensions": dimensions, "truncate_prompt_tokens": truncate_prompt_tokens}
        texts = [text] if isinstance(text, str) else list(text)
        with self._bar(len(texts), "text") as bar:
            vectors = encodings.embed(self._models.encoder(model, "embed"), texts, options, bar)
        return vectors[0] if isinstance(text, str) else vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        model: str | None = None,
        top_n: int | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[Ranked]:
        """The documents by how well they answer the query, best first, as /v1/rerank gives them."""
        if isinstance(documents, str):
            raise RequestError("documents must be a list, even of one text", "documents")
        options = {"query": query, "top_n": top_n, "truncate_prompt_tokens": truncate_prompt_tokens}
        texts = list(documents)
        with self._bar(len(texts), "text") as bar:
            return encodings.rerank(self._models.encoder(model, "rerank"), texts, options, bar)

    def _bar(self, total: int, unit: str) -> Progress:
        quiet = not self._progress or total < LONG_LIST
        return Progress(total=total, unit=unit, leave=True, hidden=quiet)

    def _pick(self, options: Mapping[str, Any]) -> tuple[Model, str | None]:
        """The model, and the adapter to apply."""
        name, adapter = options.get("model"), options.get("adapter")
        if adapter is None:
            model = self._models.generator(name)
            return model, model.adapter_for(name)
        owners = [self._models.generator(name)] if name else list(self._models)
        if adapter not in (known := [each for model in owners for each in model.adapters]):
            loaded = ", ".join(map(repr, known)) or "none"
            raise RequestError(f"there is no adapter {adapter!r}; loaded are {loaded}", "adapter")
        return self._pick({"model": adapter})

    def _answer(
        self, kind: type[Chat | Completion], given: Any, options: dict[str, Any]
    ) -> Reply[Any] | list[Reply[Any]]:
        model, jobs = self._jobs(kind, _listed(given), options)
        tokenizer = model.text.tokenizer
        schema = next(
            filter(_is_class, (options.get("schema"), options.get("response_format"))), None
        )
        replies: dict[Job, list[Reply[Any]]] = {}
        with self._bar(len(jobs), "prompt") as bar, closing(self._run(model, jobs)) as changed:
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

    def _chunks(self, model: Model, jobs: list[Job]) -> Iterator[Chunk]:
        starts = {job: index * len(job.choices) for index, job in enumerate(jobs)}
        with closing(self._run(model, jobs)) as changed:
            for job in changed:
                for event in job.events(sys.maxsize):
                    if isinstance(event, Delta):
                        yield chunk_of(event, starts[job] + event.choice, model.text.tokenizer)

    def _jobs(
        self, kind: type[Chat | Completion], prompts: list[Any], options: dict[str, Any]
    ) -> tuple[Model, list[Job]]:
        """All are checked before any runs."""
        _check_names(options, {"schema", *WHICH, *kind.model_fields} - {kind.PROMPT_FIELD})
        model, adapter = self._pick(options)
        body = {name: value for name, value in options.items() if name in kind.model_fields}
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
            jobs.append(model.maker.make(request, Caller(), adapter))
        return model, jobs

    def _run(self, model: Model, jobs: list[Job]) -> Generator[Job, None, None]:
        """Each job whenever it may have changed. A long list is let in bit by bit, to keep steps cheap."""
        owners = {sequence: job for job in jobs for sequence in job.sequences}
        waiting, active = deque(owners), set[EngineSequence]()
        changed: SimpleQueue[EngineSequence] = SimpleQueue()

        def on_change(sequence: EngineSequence) -> bool:
            changed.put(sequence)
            return False

        try:
            while waiting or active:
                room = min(len(waiting), 2 * model.settings.max_batch - len(active))
                if arrivals := [waiting.popleft() for _ in range(room)]:
                    active.update(arrivals)
                    model.worker.submit(arrivals, on_change)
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
