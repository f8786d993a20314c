"""From a request body to a job for the engine. This tokenizes and compiles grammars, so it runs off the event loop."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import fields, replace
from typing import Any, cast

from llamita.kernels.errors import LlamitaError
from llamita.model.text.format import TextFormat
from llamita.model.text.grammar.compiler import GrammarCompiler, TooComplex
from llamita.model.text.grammar.grammar import Grammar
from llamita.model.text.reply_form import ReplyForm
from llamita.server.api.caller import Caller
from llamita.server.api.chats import Chats
from llamita.server.api.constraints import Constraint
from llamita.server.api.schemas import MAX_SEQUENCES, NO_LIMIT, ChatRequest, CompletionRequest, Generation, Sampling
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


def count_sequences(request: Sampling) -> int:
    count = request.n if isinstance(request, Generation) else 1
    count *= len(prompts_of(request)) if isinstance(request, CompletionRequest) else 1
    if count > MAX_SEQUENCES:
        raise RequestError(f"n times the number of prompts is {count}, and the limit is {MAX_SEQUENCES}", "n")
    return count


class JobMaker:
    def __init__(self, engine: Engine, text: TextFormat, reasoning: str) -> None:
        self.tokenizer = tokenizer = text.tokenizer
        self.chats = Chats(text.chat_template, engine.runner.config.architecture, reasoning)
        self._engine = engine
        self._defaults = text.sampling_defaults
        self._grammars = GrammarCompiler(text, engine.runner.config.vocab)
        self._special = {tokenizer.piece(token).decode(): token for token in tokenizer.special}
        self._caller = Caller()

    def for_caller(self, caller: Caller) -> "JobMaker":
        maker = copy(self)
        maker._caller = caller
        return maker

    def make(self, request: Request) -> Job:
        if isinstance(request, CompletionRequest):
            return self._complete(request)
        try:
            return self._chat(request)
        except RequestError as error:
            error.param = "messages" if error.param == "prompt" else error.param
            raise

    def _complete(self, request: CompletionRequest) -> Job:
        constraint, prompts = _constraint(request), prompts_of(request)
        form = ReplyForm(constraint.rules if constraint else None)
        tokens = (self._encode(each, request.add_special_tokens) if isinstance(each, str) else each for each in prompts)
        choices = []
        for index, sequence in enumerate(self._sequences(request, tokens, form)):
            echo = prompts[index // request.n] if request.echo else ""
            echo = echo if isinstance(echo, str) else self.tokenizer.decode(echo)
            choices.append(Choice(index, sequence, self.tokenizer, form, echo))
        return Job(choices, request.n, self._engine, 0, request.constraint_field)

    def _chat(self, request: ChatRequest) -> Job:
        prompt, form, lead_in = self.chats.plan(request, _constraint(request))
        added = self.tokenizer.encode(lead_in, add_special_tokens=False)
        sequences = self._sequences(request, [self._encode(prompt, add_special_tokens=False) + added], form)
        choices = [Choice(index, sequence, self.tokenizer, form, None) for index, sequence in enumerate(sequences)]
        field = "tools" if form.tools else request.constraint_field
        return Job(choices, request.n, self._engine, len(added), field)

    def _sequences(self, request: Request, prompts: Iterable[list[int]], form: ReplyForm) -> Iterator[Sequence]:
        """In the order of the reply's choices: n for each prompt."""
        markers = frozenset(self._special[marker] for marker in form.markers if marker in self._special)
        params = replace(self._params(request), kept_tokens=markers)
        params = replace(params, stop=()) if form.must_call else params  # they could only cut the call
        grammar = self._grammar(form, markers, request.constraint_field) if form.constrained else None
        logprobs = 0
        for prompt in prompts:
            for index in range(request.n):
                self._caller.check()
                seeded = params if params.seed is None else replace(params, seed=(params.seed + index) % 2**64)
                sequence = self._engine.create(prompt, seeded, grammar)
                if params.logprobs is not None:
                    logprobs += (params.logprobs + 1) * (sequence.max_tokens + params.score_prompt * len(prompt))
                if logprobs > MAX_LOGPROBS:
                    advice = "lower n, max_tokens or the number of alternatives"
                    raise RequestError(f"the reply could hold over {MAX_LOGPROBS} logprobs; {advice}", "logprobs")
                yield sequence

    def _encode(self, prompt: str, add_special_tokens: bool) -> list[int]:
        context = self._engine.runner.max_context
        if len(prompt) > max(context * MAX_CHARACTERS_PER_TOKEN, ALWAYS_TOKENIZED):
            message = (
                f"This model's maximum context length is {context} tokens. The prompt has {len(prompt)} characters."
            )
            raise RequestError(message, "prompt", "context_length_exceeded")
        return self.tokenizer.encode(prompt, add_special_tokens, self._caller.check)

    def _params(self, request: Request) -> SamplingParams:
        names = {each.name for each in fields(SamplingParams)}
        given: dict[str, Any] = {name: value for name, value in request if name in names and value is not None}
        given["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
        if request.repeat_penalty is not None:
            given.setdefault("repetition_penalty", request.repeat_penalty)
        if isinstance(request, ChatRequest):
            if request.top_logprobs and not request.logprobs:
                raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
            default_limit, given["logprobs"] = NO_LIMIT, request.top_logprobs if request.logprobs else None
        else:
            default_limit = max(DEFAULT_COMPLETION_TOKENS, request.min_tokens or 0)
            given["score_prompt"] = request.echo and request.logprobs is not None
        limits = (request.max_completion_tokens, request.max_tokens, request.n_predict, default_limit)
        limit = next(each for each in limits if each is not None)
        given["max_tokens"] = None if limit == NO_LIMIT else limit
        params = SamplingParams(**self._defaults | given)
        # Special tokens are no part of the text, so a stop string that spells one has to stop on its id.
        spelled = {self._special[stop] for stop in params.stop if stop in self._special}
        return replace(params, stop_token_ids=[*spelled, *params.stop_token_ids]) if spelled else params

    def _grammar(self, form: ReplyForm, markers: frozenset[int], content_field: str) -> Grammar:
        try:
            return self._grammars.compile_rules(form.grammars(), markers, self._caller.waiting)
        except LlamitaError as error:
            if not form.tools:
                raise RequestError(f"{content_field}: {error}", content_field) from error
            if not isinstance(error, TooComplex):  # which would take as long again for each part
                self._blame_a_part(form, content_field)
            raise RequestError(f"tools: {error}", "tools") from error

    def _blame_a_part(self, form: ReplyForm, content_field: str) -> None:
        self._caller.waiting()  # however quick each part is, there may be many
        parts = [(form.content, content_field, content_field)] if form.content else []
        for rules, label, field in (
            *parts,
            *((rules, f"tools: {name}", "tools") for name, rules in form.tools.items()),
        ):
            try:
                self._grammars.compile_rules([rules], waiting=self._caller.waiting)
            except LlamitaError as error:
                raise RequestError(f"{label}: {error}", field) from error


def _constraint(request: Request) -> Constraint | None:
    try:
        return request.constraint()
    except RequestError:
        raise
    except LlamitaError as error:
        raise RequestError(f"{request.constraint_field}: {error}", request.constraint_field) from error
