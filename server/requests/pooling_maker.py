"""From a request to embed, to rerank or to classify, to its texts as tokens."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Pooling
from llamita.model.tokenizer.encoder_input import InputTokenizer, TextTokens
from llamita.model.tokenizer.special_tokens import EncoderInput, SpecialTokens
from llamita.model.tokenizer.words import WordCache
from llamita.server.core.admission import check_tokens
from llamita.server.core.encoder_engine import EncoderEngine, PoolingJob, PoolingOutput
from llamita.server.core.params import RequestError
from llamita.server.requests.caller import Caller
from llamita.server.requests.fields import TOO_LONG
from llamita.server.requests.pooling import (
    TO_THE_LIMIT,
    ClassifyRequest,
    EmbedRequest,
    PoolingOptions,
    RerankRequest,
)
from llamita.server.settings import Settings, errors_naming_variables

MAX_TOKENS = 1 << 20  # of a request's texts together, as they are run
GIL_SECONDS = 0.002  # that looking up words may keep the engines waiting

Request = EmbedRequest | RerankRequest | ClassifyRequest


class PoolingMaker:
    def __init__(self, engine: EncoderEngine, settings: Settings) -> None:
        assert engine.runner.config.pooling
        self.runner = engine.runner
        self.pooling = pooling = engine.runner.config.pooling
        self.template = engine.text.chat_template if pooling.message_format else None
        if pooling.message_format and not self.template:
            raise LlamitaError("the model has the message modality, and no chat template")
        self.words = WordCache(engine.text.tokenizer.inner)
        # Which the model lacks.
        self.has_spare_tokens = (
            max(self.words.tokenizer.get_vocab().values()) >= engine.runner.config.vocab
        )
        # A template writes its own special tokens.
        self.specials = SpecialTokens(engine.text.tokenizer, special=not self.template)
        self.pair_specials = SpecialTokens(engine.text.tokenizer, pair=True)
        self.truncates = {"true": True, "false": False}.get(settings.truncate)
        self.side = settings.truncation_side
        self._set_default_prompt(engine.name, settings)

    def make(
        self,
        request: Request,
        caller: Caller,
        submit: Callable[[PoolingJob], None] = lambda _: None,
        most_tokens: float = MAX_TOKENS,
    ) -> PoolingJob:
        """`submit` is called once a step's worth of texts is ready. If a later one is refused, all are cancelled."""
        field = request.FIELD
        inputs = getattr(request, field)
        inputs = [inputs] if isinstance(inputs, str) else inputs
        job = PoolingJob(len(inputs), self.pooling, self._output(request))
        try:
            reader = _RequestTokenizer(self, request, caller)
            texts = (
                reader.documents(request)
                if isinstance(request, RerankRequest)
                else reader.all(inputs)
            )
            for number, part in enumerate(self._in_steps(texts)):
                job.extend(part)
                if job.length > most_tokens:
                    message = f"{field} has over {most_tokens} tokens: send fewer at once"
                    raise RequestError(message, field)
                if not number:
                    submit(job)
        except BaseException as error:
            job.cancelled = True
            if type(error) is LlamitaError:  # the template's
                raise RequestError(str(error), field) from error
            raise
        return job

    @cached_property
    def literal_words(self) -> WordCache:
        """For which a special token in one text of a pair is only text."""
        tokenizer = type(self.words.tokenizer).from_str(self.words.tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        return WordCache(tokenizer)

    def _output(self, request: Request) -> PoolingOutput:
        most = self.pooling.dimensions
        if not isinstance(request, EmbedRequest):
            return PoolingOutput(most, logits=isinstance(request, ClassifyRequest))
        if (dimensions := request.dimensions or most) > most:
            message = f"dimensions is {dimensions}, and this model has {most}"
            raise RequestError(message, "dimensions")
        return PoolingOutput(dimensions, request.normalizes(self.pooling.normalized))

    def _in_steps(self, texts: Iterator[EncoderInput]) -> Iterator[list[EncoderInput]]:
        part, rows, paused = [], 0, time.perf_counter()
        for text in texts:
            if time.perf_counter() - paused > GIL_SECONDS:
                time.sleep(0)
                paused = time.perf_counter()
            part.append(text)
            if (rows := rows + len(text.tokens)) >= self.runner.step_rows:
                yield part
                part, rows = [], 0
        if part:
            yield part

    @errors_naming_variables()
    def _set_default_prompt(self, name: str, settings: Settings) -> None:
        if settings.default_prompt is None and settings.default_prompt_name is None:
            return
        try:
            self.pooling = replace(self.pooling, prompt=_default_prompt(self.pooling, settings))
            options = PoolingOptions.model_construct(prompt=self.pooling.prompt)
            _RequestTokenizer(self, options, Caller()).single("", 0)
        except LlamitaError as error:
            setting = "default_prompt_name" if settings.default_prompt_name else "default_prompt"
            raise LlamitaError(f"{name} cannot take this `{setting}`: {error}") from None


class _RequestTokenizer:
    """Of one request's texts."""

    def __init__(self, maker: PoolingMaker, request: PoolingOptions, caller: Caller) -> None:
        self._maker, self._field, self._caller = maker, request.FIELD, caller
        self._context = maker.runner.max_context
        self._wanted = request.truncate_prompt_tokens
        self._truncates = request.truncates(maker.truncates)
        self._side = request.side(maker.side)
        self._prompt = request.prompt_for(maker.pooling)
        asked = request.prompt, request.prompt_name, request.input_type, request.task
        self._prompt_is_default = bool(self._prompt) and all(each is None for each in asked)

    def all(self, inputs: list[str | list[str]]) -> Iterator[EncoderInput]:
        """Texts, and pairs."""
        for index, each in enumerate(inputs):
            if isinstance(each, str):
                yield self.single(each, index)
            elif len(each) == 2:
                firsts, seconds, room = self._pairs
                first = firsts.read(each[0], room, count_all=not self._truncates)
                second = seconds.read(each[1], room, count_all=not self._truncates)
                yield self._pair(first, second, (first.length, second.length), index)
            else:
                message = f"input[{index}] has {len(each)} texts, and a pair has two"
                raise RequestError(message, "input")

    def documents(self, request: RerankRequest) -> Iterator[EncoderInput]:
        queries, documents, room = self._pairs
        query = queries.read(request.query, room, count_all=not self._truncates)
        query_length = min(query.length, request.max_tokens_per_query or query.length)
        for index in range(len(request.documents)):
            document = documents.read(request.text(index), room, count_all=not self._truncates)
            length = min(document.length, request.max_tokens_per_doc or document.length)
            yield self._pair(query, document, (query_length, length), index)

    def single(self, text: str, index: int) -> EncoderInput:
        """Special tokens in it are read as such, as they were when the model was trained."""
        (reader, room), specials = self._singles, self._maker.specials
        read = reader.read(text, room, count_all=not self._truncates)
        if read.length > room and not self._truncates:
            raise self._too_long(index, read.length + specials.size)
        encoded = specials.around(reader.cut(read, room), truncated=read.length > room)
        return self._checked(encoded, index)

    def _pair(
        self, first: TextTokens, second: TextTokens, lengths: tuple[int, int], index: int
    ) -> EncoderInput:
        (firsts, seconds, room), specials = self._pairs, self._maker.pair_specials
        if sum(lengths) > room:
            if not self._truncates:
                raise self._too_long(index, sum(lengths) + specials.size)
            lengths = _cut_longest(*lengths, room)
        if lengths[0] < first.length:
            self._check_prompt(firsts, lengths[0])
        kept = firsts.cut(first, lengths[0]), seconds.cut(second, lengths[1])
        encoded = specials.around(*kept, truncated=lengths != (first.length, second.length))
        return self._checked(encoded, index)

    @cached_property
    def _singles(self) -> tuple[InputTokenizer, int]:
        reader = self._input(self._maker.words, self._prompt)
        room = self._room(self._maker.specials)
        if self._prompt or self._maker.template:
            self._check_prompt(reader, room)
        return reader, room

    @cached_property
    def _pairs(self) -> tuple[InputTokenizer, InputTokenizer, int]:
        words, room = self._maker.literal_words, self._room(self._maker.pair_specials)
        return self._input(words, self._prompt), self._input(words, ""), room

    def _input(self, words: WordCache, prompt: str) -> InputTokenizer:
        pooling, template = self._maker.pooling, self._maker.template
        return InputTokenizer(words, pooling, template, prompt, self._side, self._caller.check)

    def _room(self, specials: SpecialTokens) -> int:
        """For the tokens inside it."""
        wanted, limit = self._wanted, self._context
        if wanted is None or wanted == TO_THE_LIMIT:
            return max(limit - specials.size, 0)
        if not specials.size < wanted <= limit:
            advice = f"use {specials.size + 1} to {limit}, or -1 for this model's limit"
            message = f"truncate_prompt_tokens is {wanted}: {advice}"
            raise RequestError(message, "truncate_prompt_tokens")
        return wanted - specials.size

    def _check_prompt(self, reader: InputTokenizer, room: int) -> None:
        """Or every text would be cut to the same tokens."""
        if (length := sum(map(len, reader.around))) and length >= room:
            limit = f"the limit for it and the text together is {room}"
            message = f"the prompt takes {length} tokens, which leaves none for the text: {limit}"
            if self._prompt_is_default:
                message += ". It is this model's default prompt: an empty `prompt` asks for none"
            raise RequestError(message, "prompt", TOO_LONG)

    def _checked(self, encoded: EncoderInput, index: int) -> EncoderInput:
        tokens = encoded.tokens
        if not tokens:
            raise RequestError(f"{self._field}[{index}] has no tokens", self._field)
        if len(tokens) > self._context:  # a context too small for the special tokens
            raise self._too_long(index, len(tokens))
        if self._maker.has_spare_tokens:
            check_tokens([max(tokens)], self._field, self._maker.runner.config.vocab)
        return encoded

    def _too_long(self, index: int, length: int) -> RequestError:
        name = f"{self._field}[{index}]" + " with the query" * (self._field == "documents")
        message = (
            f"This model's maximum context length is {self._context} tokens, and {name} has "
            f"{length}. Split it, or send truncate_prompt_tokens: -1 to keep its start"
        )
        return RequestError(message, self._field, TOO_LONG)


def _default_prompt(pooling: Pooling, settings: Settings) -> str:
    prompt, name = settings.default_prompt, settings.default_prompt_name
    if name and prompt is not None:
        raise LlamitaError("`default_prompt` is set too")
    if name and name not in pooling.prompts:
        has = ", ".join(pooling.prompts) or "none, so give the text as `default_prompt`"
        raise LlamitaError(f"it has no prompt {name!r}. Its files state {has}")
    prompt = pooling.prompts[name] if name else prompt or ""
    if prompt and not pooling.include_prompt:
        raise LlamitaError("it has include_prompt false, which is not supported with a prompt")
    return prompt


def _cut_longest(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that fit, cut as transformers does: the shorter keeps up to half, and the longer has the rest."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
