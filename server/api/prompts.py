"""From a request body to the engine's sequences. This tokenizes and compiles schemas, so it runs off the event loop."""

from dataclasses import fields, replace
from typing import Any, cast

from llamita.kernels.errors import LlamitaError
from llamita.model.grammar import Grammar, GrammarCompiler
from llamita.model.text import TextFormat
from llamita.server.api.schemas import MAX_SEQUENCES, ChatRequest, CompletionRequest, Message
from llamita.server.engine import Engine, RequestError, SamplingParams, Sequence

Request = ChatRequest | CompletionRequest

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's; a chat has no default limit


def prompts_of(request: CompletionRequest) -> list[str | list[int]]:
    prompt = request.prompt
    single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return cast(list[str | list[int]], [prompt] if single else prompt)


def count_sequences(request: Request) -> int:
    count = request.n * (1 if isinstance(request, ChatRequest) else len(prompts_of(request)))
    if count > MAX_SEQUENCES:
        raise RequestError(f"n times the number of prompts is {count}, and the limit is {MAX_SEQUENCES}", "n")
    return count


class SequenceMaker:
    def __init__(self, engine: Engine, text: TextFormat) -> None:
        self._engine = engine
        self._text = text
        self._grammars = GrammarCompiler(text, engine.runner.config.vocab)

    def make(self, request: Request) -> list[Sequence]:
        """In the order of the reply's choices: n for each prompt."""
        params, grammar = self._params(request), self._grammar(request)
        if isinstance(request, ChatRequest):
            prompts = [self.encode_chat(request.messages)]
        else:
            encode, special = self._text.tokenizer.encode, request.add_special_tokens
            prompts = [encode(each, special) if isinstance(each, str) else each for each in prompts_of(request)]
        seed = params.seed
        choices = [params if seed is None else replace(params, seed=(seed + i) % 2**64) for i in range(request.n)]
        return [self._engine.create(prompt, choice, grammar) for prompt in prompts for choice in choices]

    def encode_chat(self, messages: list[Message]) -> list[int]:
        try:
            return self._text.encode_chat([message.for_template() for message in messages])
        except LlamitaError as error:
            raise RequestError(str(error), "messages") from error

    def _params(self, request: Request) -> SamplingParams:
        names = {each.name for each in fields(SamplingParams)}
        given: dict[str, Any] = {name: value for name, value in request if name in names and value is not None}
        if request.max_completion_tokens is not None:
            given["max_tokens"] = request.max_completion_tokens
        if not all(key.isascii() and key.isdecimal() and len(key) < 12 for key in request.logit_bias):
            raise RequestError("the keys of logit_bias must be token ids", "logit_bias")
        given["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
        if isinstance(request, ChatRequest):
            if request.top_logprobs and not request.logprobs:
                raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
            given = {"max_tokens": None} | given | {"logprobs": request.top_logprobs if request.logprobs else None}
        else:
            given.setdefault("max_tokens", max(DEFAULT_COMPLETION_TOKENS, request.min_tokens or 0))
            given["score_prompt"] = request.echo and request.logprobs is not None
        return SamplingParams(**self._text.sampling_defaults | given)

    def _grammar(self, request: Request) -> Grammar | None:
        schema = request.response_format.schema_to_enforce()
        try:
            return None if schema is None else self._grammars.compile(schema)
        except LlamitaError as error:
            raise RequestError(str(error), "response_format") from error
