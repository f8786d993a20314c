"""A model in this process. Options are read by the server's own code, so its answers and its errors are the same."""

import os
import sys
import weakref
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import starmap
from typing import Any, TypeVar, overload

import numpy as np

from llamita.model.pooling import Floats
from llamita.model.utils.progress import Progress
from llamita.server.core.encoder_engine import PoolingJob
from llamita.server.core.params import RequestError
from llamita.server.engine import Engine
from llamita.server.llm.inputs import (
    WHICH,
    InputList,
    SharedOptions,
    check_names,
    iterate,
    plain_fields,
    read_inputs,
)
from llamita.server.llm.pooling import run_pooling
from llamita.server.llm.results import Chunk, Parsed, Ranked, Reply, Score, chunk_of, reply_of
from llamita.server.loading.engines import load_models
from llamita.server.requests.caller import Caller
from llamita.server.requests.events import Delta
from llamita.server.requests.feed import Submission, feed
from llamita.server.requests.job import Job
from llamita.server.requests.models import GenerativeModel as Model
from llamita.server.requests.models import Models
from llamita.server.requests.pooling import (
    Classification,
    ClassifyRequest,
    EmbedRequest,
    RerankRequest,
)
from llamita.server.requests.request import Chat, Completion
from llamita.server.settings import FIELDS, Settings

Json = Mapping[str, Any]
Source = str | os.PathLike[str]
Sources = Source | Sequence[Source] | Mapping[str, Source]
Prompt = str | list[int]
Prompts = Iterable[str] | Iterable[list[int]]
Messages = str | Sequence[Json]  # a string is one message from the user
Conversations = Iterable[str] | Iterable[Sequence[Json]]
Schema = type[Parsed] | Json | None

Results = Iterator[tuple[int, Reply[Any] | Exception]]  # with each prompt's index
Row = Submission[tuple[int, Job | Exception]]  # with its index
Pooled = TypeVar("Pooled", EmbedRequest, RerankRequest, ClassifyRequest)
LONG_LIST = 16  # prompts


class LLM:
    """Each method takes one prompt, or a list that it runs in batches. Threads may share an instance."""

    def __init__(
        self, model: Sources | None = None, *, progress: bool = True, **settings: Any
    ) -> None:
        """`settings` are the fields of `Settings`. Like flags, they override the environment."""
        check_names(settings, set(FIELDS))
        named = os.fspath(model) if isinstance(model, os.PathLike) else model
        self.settings = Settings.read(os.environ, Namespace(model=named, **settings))
        # Steps run on threads of their own, so that Ctrl-C cannot land in the middle of one.
        self._models = Models(load_models(self.settings, Engine), bounded=False)
        self._progress = progress
        weakref.finalize(self, self._models.stop)

    @property
    def engine(self) -> Engine:
        engine = self._models.generator(None).engine
        assert isinstance(engine, Engine)
        return engine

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
        listed = read_inputs(prompt, "prompt")
        options |= {} if schema is None else {"schema": schema}
        kind = Chat if listed.has_messages else Completion
        return self._chunks(self._checked(SharedOptions(kind, options), listed))

    def iter_generate(self, prompts: Iterable[Prompt], **options: Any) -> Results:
        """As `generate`, but each row's index and its reply or error, as they finish. Rows are read as needed."""
        return self._each(Completion, prompts, options)

    def iter_chat(self, conversations: Iterable[Messages], **options: Any) -> Results:
        """The same for `chat`."""
        return self._each(Chat, conversations, options)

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
        check_names(which, set(WHICH))
        encode, scores = self._pick(which)[0].text.tokenizer.encode, []
        known, listed = encode(context) if context else [], read_inputs(text, "text")

        def after_context(row: Any) -> Any:
            if isinstance(row, str):
                return encode(context + row)
            return [*known, *row] if isinstance(row, Iterable) else row

        prompts = [after_context(row) for row in listed.items]
        replies = self.generate(
            prompts, echo=True, max_tokens=0, logprobs=logprobs, cache_salt=cache_salt, **which
        )
        for prompt, reply in zip(prompts, replies, strict=True):
            start = next(
                (at for at, token in enumerate(known) if prompt[at : at + 1] != [token]), len(known)
            )
            tokens = (reply.logprobs or [])[start:]
            scores.append(Score(sum(token.logprob or 0.0 for token in tokens), tokens))
        return scores[0] if listed.is_one else scores

    def embed(
        self,
        text: str | Iterable[str],
        *,
        model: str | None = None,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        **more: Any,
    ) -> Floats:
        """A text's vector, or a row for each text, as /v1/embeddings gives them."""
        check_names(more, set(EmbedRequest.model_fields) - {"input"})
        more |= {"dimensions": dimensions, "truncate_prompt_tokens": truncate_prompt_tokens}
        texts = [text] if isinstance(text, str) else list(iterate(text, "input"))
        _, job = self._pool(EmbedRequest, model, texts, more | {"input": ""})
        vectors = np.array(job.vectors, np.float32).reshape(len(texts), job.output.dimensions)
        return vectors[0] if isinstance(text, str) else vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        model: str | None = None,
        top_n: int | None = None,
        truncate_prompt_tokens: int | None = None,
        **more: Any,
    ) -> list[Ranked]:
        """The documents by how well they answer the query, best first, as /v1/rerank gives them."""
        if isinstance(documents, str):
            raise RequestError("documents must be a list, even of one text", "documents")
        check_names(more, set(RerankRequest.model_fields) - {"rank_fields"})
        options = {"query": query, "top_n": top_n, "truncate_prompt_tokens": truncate_prompt_tokens}
        texts = list(iterate(documents, "documents"))
        request, job = self._pool(RerankRequest, model, texts, options | more | {"documents": []})
        ranking = request.ranking(job.vectors)
        return [Ranked(at, score, texts[at], job.truncated[at]) for at, score in ranking]

    @overload
    def classify(
        self, text: str, *, model: str | None = None, **options: Any
    ) -> Classification: ...
    @overload
    def classify(
        self, text: Iterable[str | Sequence[str]], *, model: str | None = None, **options: Any
    ) -> list[Classification]: ...
    def classify(
        self, text: str | Iterable[str | Sequence[str]], *, model: str | None = None, **options: Any
    ) -> Classification | list[Classification]:
        """A text's label, or that of each text or pair in a list, as /v1/classify gives them."""
        check_names(options, set(ClassifyRequest.model_fields) - {"input"})
        if isinstance(text, tuple) and [type(each) for each in text] == [str, str]:
            message = (
                "input may be one pair or two texts: pass [(first, second)] or [first, second]"
            )
            raise RequestError(message, "input")
        inputs = [text] if isinstance(text, str) else list(iterate(text, "input"))
        request, job = self._pool(ClassifyRequest, model, inputs, options | {"input": ""})
        results = zip(job.vectors, job.truncated, strict=True)
        found = [request.result(job.pooling, *each) for each in results]
        return found[0] if isinstance(text, str) else found

    def _pool(
        self, kind: type[Pooled], name: str | None, inputs: list[Any], options: Json
    ) -> tuple[Pooled, PoolingJob]:
        model, request = self._models.encoder(name, kind.TASK), kind.read(plain_fields(options))
        with self._bar(len(inputs), "text") as bar:
            return request, run_pooling(model, request, inputs, bar)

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
        self, kind: type[Chat | Completion], given: Any, named: dict[str, Any]
    ) -> Reply[Any] | list[Reply[Any]]:
        options, listed = SharedOptions(kind, named), read_inputs(given, kind.PROMPT_FIELD)
        submissions = self._checked(options, listed)
        replies: dict[int, list[Reply[Any]]] = {}
        try:
            with (
                self._bar(len(submissions), "prompt") as bar,
                closing(feed(submissions)) as finished,
            ):
                for submission in finished:
                    index, job = submission.subject
                    if error := job.error:
                        raise error if listed.is_one else _in_row(index, error)
                    replies[index] = _replies(job, options)
                    bar.update()
        except BaseException as error:
            if replies:
                done = {index: each if "n" in named else each[0] for index, each in replies.items()}
                error.finished = done  # type: ignore[attr-defined]
                error.add_note(f"The {len(replies)} replies that were done are in its `finished`.")
            raise
        ordered = [reply for index in range(len(submissions)) for reply in replies[index]]
        return ordered[0] if listed.is_one and "n" not in named else ordered

    def _each(self, kind: type[Chat | Completion], given: Any, named: dict[str, Any]) -> Results:
        options, listed = SharedOptions(kind, named), read_inputs(given, kind.PROMPT_FIELD)
        return self._results(options, self._rows(options, listed))

    def _rows(self, options: SharedOptions, listed: InputList) -> Iterator[Row]:
        """Each is read when it is asked for. One whose prompt is refused has its error in place of a job."""
        model, adapter = self._pick(options.given)

        def row(index: int, prompt: Any) -> Row:
            try:
                job = model.maker.make(options.request(prompt), Caller(), adapter)
            except RequestError as error:
                if error.param != options.kind.PROMPT_FIELD:  # a bad option is no row's fault
                    raise
                return Submission((index, error))
            return Submission((index, job), model, job.sequences)

        return starmap(row, enumerate(listed.items))

    def _results(self, options: SharedOptions, submissions: Iterable[Row]) -> Results:
        """As a method, it keeps an LLM alive that its caller has not kept."""
        with closing(feed(submissions)) as finished:
            for index, job in (submission.subject for submission in finished):
                if isinstance(job, Exception):
                    yield index, _in_row(index, job)
                elif error := job.error:
                    yield index, _in_row(index, error)
                else:
                    yield from ((index, reply) for reply in _replies(job, options))

    def _chunks(self, submissions: list[Submission[tuple[int, Job]]]) -> Iterator[Chunk]:
        with closing(feed(submissions, every_token=True)) as changed:
            for index, job in (submission.subject for submission in changed):
                if error := job.error:
                    raise error
                for event in job.events(sys.maxsize):
                    if isinstance(event, Delta):
                        place = index * len(job.choices) + event.choice
                        yield chunk_of(event, place, job.tokenizer)

    def _checked(
        self, options: SharedOptions, listed: InputList
    ) -> list[Submission[tuple[int, Job]]]:
        """All are checked before any runs."""
        rows: list[Submission[Any]] = []
        for row in self._rows(options, listed):
            index, error = row.subject
            if isinstance(error, Exception):
                raise error if listed.is_one else _in_row(index, error) from error.__cause__
            rows.append(row)
        return rows


def _replies(job: Job, options: SharedOptions) -> list[Reply[Any]]:
    summary = job.summary()
    return [reply_of(each.whole(), summary, job.tokenizer, options.schema) for each in job.choices]


def _in_row(index: int, error: Exception) -> Exception:
    if isinstance(error, RequestError):
        return RequestError(f"row {index}: {error}", error.param, error.code)
    error.add_note(f"This is the error of row {index}.")
    return error
