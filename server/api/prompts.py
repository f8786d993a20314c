"""From a request body to a job for the engine. This tokenizes and compiles schemas, so it runs off the event loop."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, cast

from llamita.kernels.errors import LlamitaError
from llamita.model.text.format import TextFormat
from llamita.model.text.grammar import Grammar
from llamita.model.text.grammar_compiler import GrammarCompiler
from llamita.server.api.schemas import MAX_SEQUENCES, ChatRequest, CompletionRequest, Message
from llamita.server.engine import Engine, RequestError, SamplingParams, Sequence
from llamita.server.engine.job import Choice, Job

Request = ChatRequest | CompletionRequest

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's; a chat has no default limit
MAX_LOGPROBS = 1 << 22  # in one reply, the listed alternatives included
# Real text has about 4 characters a token. A prompt far beyond that is refused without the cost of tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 32
ALWAYS_TOKENIZED = 1 << 18  # characters


def prompts_of(request: CompletionRequest) -> list[str | list[int]]:
    prompt = request.prompt
    single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return cast(list[str | list[int]], [prompt] if single else prompt)


def count_sequences(request: Request) -> int:
    count = request.n * (1 if isinstance(request, ChatRequest) else len(prompts_of(request)))
    if count > MAX_SEQUENCES:
        raise RequestError(f"n times the number of prompts is {count}, and the limit is {MAX_SEQUENCES}", "n")
    return count


class JobMaker:
    def __init__(self, engine: Engine, text: TextFormat) -> None:
        self._engine = engine
        self._text = text
        self._grammars = GrammarCompiler(text, engine.runner.config.vocab)
        self._special = {text.tokenizer.piece(token).decode(): token for token in text.tokenizer.special}

    def make(self, request: Request) -> Job:
        tokenizer, sequences = self._text.tokenizer, self._sequences(request)
        echoes = [""] * len(sequences)
        if isinstance(request, CompletionRequest) and request.echo:
            echoes = [each if isinstance(each, str) else tokenizer.decode(each) for each in prompts_of(request)]
        choices = [Choice(index, each, tokenizer, echoes[index // request.n]) for index, each in enumerate(sequences)]
        return Job(choices, request.n, self._engine.runner)

    def _sequences(self, request: Request) -> list[Sequence]:
        """In the order of the reply's choices: n for each prompt."""
        params, grammar = self._params(request), self._grammar(request)
        seed = params.seed
        choices = [params if seed is None else replace(params, seed=(seed + i) % 2**64) for i in range(request.n)]
        sequences: list[Sequence] = []
        logprobs = 0
        try:
            for prompt in self._prompts(request):
                first = self._engine.create(prompt, choices[0], grammar)
                if params.logprobs is not None:
                    logprobs += (
                        request.n * (params.logprobs + 1) * (first.max_tokens + params.score_prompt * len(prompt))
                    )
                if logprobs > MAX_LOGPROBS:
                    advice = "lower n, max_tokens or the number of alternatives"
                    raise RequestError(f"the reply could hold over {MAX_LOGPROBS} logprobs; {advice}", "logprobs")
                sequences += [first, *(self._engine.create(prompt, choice, grammar) for choice in choices[1:])]
        except RequestError as error:
            if error.param == "prompt" and isinstance(request, ChatRequest):
                error.param = "messages"
            raise
        return sequences

    def encode_chat(self, messages: list[Message]) -> list[int]:
        try:
            return self._text.encode_chat([message.for_template() for message in messages])
        except LlamitaError as error:
            raise RequestError(str(error), "messages") from error

    def _prompts(self, request: Request) -> Iterator[list[int]]:
        if isinstance(request, ChatRequest):
            self._check_length(sum(len(text) for each in request.messages for text in each.for_template().values()))
            yield self.encode_chat(request.messages)
            return
        for prompt in prompts_of(request):
            if isinstance(prompt, str):
                self._check_length(len(prompt))
                prompt = self._text.tokenizer.encode(prompt, request.add_special_tokens)
            yield prompt

    def _check_length(self, characters: int) -> None:
        context = self._engine.runner.max_context
        if characters > max(context * MAX_CHARACTERS_PER_TOKEN, ALWAYS_TOKENIZED):
            message = (
                f"This model's maximum context length is {context} tokens. The prompt has {characters} characters."
            )
            raise RequestError(message, "prompt", "context_length_exceeded")

    def _params(self, request: Request) -> SamplingParams:
        names = {each.name for each in fields(SamplingParams)}
        given: dict[str, Any] = {name: value for name, value in request if name in names and value is not None}
        if request.max_completion_tokens is not None:
            given["max_tokens"] = request.max_completion_tokens
        given["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
        if isinstance(request, ChatRequest):
            if request.top_logprobs and not request.logprobs:
                raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
            given = {"max_tokens": None} | given | {"logprobs": request.top_logprobs if request.logprobs else None}
        else:
            given.setdefault("max_tokens", max(DEFAULT_COMPLETION_TOKENS, request.min_tokens or 0))
            given["score_prompt"] = request.echo and request.logprobs is not None
        params = SamplingParams(**self._text.sampling_defaults | given)
        # Special tokens are no part of the text, so a stop string that spells one has to stop on its id.
        spelled = {self._special[stop] for stop in params.stop if stop in self._special}
        return replace(params, stop_token_ids=[*spelled, *params.stop_token_ids]) if spelled else params

    def _grammar(self, request: Request) -> Grammar | None:
        schema = request.response_format.schema_to_enforce()
        try:
            return None if schema is None else self._grammars.compile(schema)
        except LlamitaError as error:
            raise RequestError(str(error), "response_format") from error
