"""From a request to a job for the engine. This tokenizes and tries grammars, so it can be slow."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from llamita.model.grammar.compiler import Compiled, GrammarCompiler, GrammarError
from llamita.model.grammar.grammar import Grammar
from llamita.model.prompts.infill import find_infill
from llamita.model.prompts.markers import Markers
from llamita.model.replies.parser import ReplyParser
from llamita.model.replies.reply_format import ReplyFormat, Thinking
from llamita.model.replies.suffix import SUFFIX_BEGINS, SuffixWatch, repeat_pattern
from llamita.model.tokenizer.text_format import TextFormat
from llamita.server.core.admission import served_context
from llamita.server.core.detokenizer import Split
from llamita.server.core.engine import EngineCore
from llamita.server.core.params import RequestError, SamplingParams
from llamita.server.core.sequence import Sequence
from llamita.server.requests.caller import Caller
from llamita.server.requests.chats import ChatRenderer
from llamita.server.requests.fields import TOO_LONG, UNSUPPORTED, PromptTooLong
from llamita.server.requests.job import Choice, Job
from llamita.server.requests.messages import Conversation, Message
from llamita.server.requests.request import Chat, Completion
from llamita.server.requests.truncation import estimate_tokens, truncate

MAX_LOGPROBS = 1 << 22  # in one reply, the listed alternatives included
# Real text has about 4 characters a token. A prompt far beyond that is refused without tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 32
ALWAYS_TOKENIZED = 1 << 18  # characters
# A tiny model opens a reply with a sentence, or after a quotation mark with a quotation, so its choice
# among labels there is noise. These words end the prompt, to make a label the natural thing to say.
LEAD_IN, LEAD_IN_TOKENS = "The answer is", 16
REPLY_SHARE = 8  # an eighth


class JobMaker:
    def __init__(self, engine: EngineCore, text: TextFormat, reasoning: str) -> None:
        self.tokenizer = tokenizer = text.tokenizer
        self._engine = engine
        self._defaults = text.sampling_defaults
        self._grammars = GrammarCompiler(text, engine.runner.config.vocab)
        self._special = {tokenizer.piece(token).decode(): token for token in tokenizer.special}
        self._context = served_context(engine.runner)
        self.infill = find_infill(tokenizer, text.end_tokens)
        self._chats = None
        if template := text.chat_template:
            self._chats = ChatRenderer(
                template, Markers(tokenizer, template.source, text.end_tokens), reasoning
            )

    def make(self, request: Chat | Completion, caller: Caller, adapter: str | None = None) -> Job:
        try:
            if isinstance(request, Completion):
                return self._complete(request, caller, adapter)
            return self._chat(request, caller, adapter)
        except RequestError as error:
            error.param = request.PROMPT_FIELD if error.param == "prompt" else error.param
            raise

    def chat_tokens(self, chat: Conversation, caller: Caller) -> list[int]:
        chats = self._chats_for(chat)
        return chats.encode(chats.render(chat), caller.check)

    def _complete(self, request: Completion, caller: Caller, adapter: str | None) -> Job:
        def encode(prompt: str | list[int]) -> list[int]:
            if isinstance(prompt, list):
                return prompt
            self._check_length(prompt)
            return self.tokenizer.encode(prompt, request.add_special_tokens, caller.check)

        encoded: Iterable[list[int]] = map(encode, request.prompts)
        dropped = 0
        if request.fills_in:
            request, encoded, dropped = self._fill_in(request, caller)
        format = ReplyFormat(request.content_spec())
        params = self._params(request, format, adapter)
        grammar, _ = self._compile(request, format, params, caller)
        choices = list(self._choices(request, encoded, params, format, grammar, caller))
        truncated = {"tokens": dropped} if dropped else None
        return Job(choices, request.n, self._engine, 0, request.constraint_field, truncated)

    def _fill_in(
        self, request: Completion, caller: Caller
    ) -> tuple[Completion, list[list[int]], int]:
        """The request with the tokens that end a middle, its prompts, and how many tokens were cut from them."""
        field = request.PROMPT_FIELD if request.CUTS_TO_FIT else "suffix"
        if not self.infill:
            message = f"{field}: this model cannot fill in the middle, since its vocabulary has no tokens for that"
            raise RequestError(f"{message}, such as <|fim_prefix|>", field, UNSUPPORTED)
        prefixes = [each for each in request.prompts if isinstance(each, str)]
        if request.echo or len(prefixes) < len(request.prompts):
            raise RequestError("suffix needs a prompt that is text, and no echo", field)
        room, prompts, dropped = self._room(request), [], 0
        for prefix in prefixes:
            if not request.CUTS_TO_FIT:
                self._check_length(prefix + request.suffix)
            whole = self.infill.prompt(prefix, request.suffix, request.other_files, caller.check)
            prompts.append((whole.cut_to(room) if request.CUTS_TO_FIT else whole).tokens)
            dropped += len(whole.tokens) - len(prompts[-1])
        ends = [*self.infill.end_tokens, *(dict(request)["stop_token_ids"] or ())]
        return request.model_copy(update={"stop_token_ids": ends}), prompts, dropped

    def _chat(self, request: Chat, caller: Caller, adapter: str | None) -> Job:
        chats = self._chats_for(request)
        request, truncated = self._truncate(request, chats, caller)
        rendered = chats.render(request)
        self._check_length(rendered)
        format = chats.reply_format(request, rendered)
        if format.content and (begun := format.content.begun):
            # A template may trim the spaces at its end, which the grammar takes to be written.
            spaces = begun[len(begun.rstrip()) :]
            rendered = rendered.removesuffix(spaces) + spaces
        params = self._params(request, format, adapter)
        grammar, labels = self._compile(request, format, params, caller)
        lead_in = []
        if labels and format.content and request.opens_turn:
            words = LEAD_IN if format.content.kind == "json" else f'{LEAD_IN} "'
            lead_in = self.tokenizer.encode(words, add_special_tokens=False)
        prompt = chats.encode(rendered, caller.check) + lead_in
        if request.CAPS_OUTPUT and params.max_tokens:
            room = max(self._context - len(prompt), params.min_tokens, 1)
            params = replace(params, max_tokens=min(params.max_tokens, room))
        choices = list(self._choices(request, [prompt], params, format, grammar, caller))
        field = "tools" if format.tools else request.constraint_field
        return Job(choices, request.n, self._engine, len(lead_in), field, truncated)

    def _truncate(
        self, chat: Chat, chats: ChatRenderer, caller: Caller
    ) -> tuple[Chat, dict[str, int] | None]:
        if chat.truncation != "auto":
            return chat, None
        room = self._room(chat) - LEAD_IN_TOKENS * chat.constrained

        def fits(messages: list[Message]) -> bool:
            caller.check()
            rendered = chats.render(chat.model_copy(update={"messages": messages}))
            is_plausible = len(rendered) <= room * MAX_CHARACTERS_PER_TOKEN
            return is_plausible and len(chats.encode(rendered, caller.check)) <= room

        def count_tokens(text: str) -> int:
            caller.check()
            return self._count_tokens(text)

        kept, dropped = truncate(chat.messages, room, count_tokens, fits)
        return chat.model_copy(update={"messages": kept}), dropped

    def _room(self, request: Chat | Completion) -> int:
        """For a prompt that may be cut. A reply with no firm limit is left a share of the context."""
        limit, share = request.sampling()["max_tokens"], self._context // REPLY_SHARE
        if limit is None or (isinstance(request, Chat) and request.CAPS_OUTPUT and limit > share):
            return self._context - share
        return self._context - int(limit)

    def _chats_for(self, chat: Conversation) -> ChatRenderer:
        if not self._chats:
            raise RequestError(
                "this model has no chat template; use /v1/completions", chat.PROMPT_FIELD
            )
        return self._chats

    def _choices(
        self,
        request: Chat | Completion,
        prompts: Iterable[list[int]],
        params: SamplingParams,
        format: ReplyFormat,
        grammar: Grammar | None,
        caller: Caller,
    ) -> Iterator[Choice]:
        """n for each prompt. A middle ends where it repeats its suffix."""
        has_parts = format.tools or format.thinking is not Thinking.NEVER
        logprobs, repeat, n = 0, None, request.n
        echo: str | list[int] | None = None
        for number, prompt in enumerate(prompts):
            if isinstance(request, Completion):
                given = request.prompts[number]
                echo = given if request.echo else ""
                if request.fills_in and not (grammar or params.ignore_eos):
                    repeat = repeat_pattern(str(given), request.suffix)
            for index in range(n):
                caller.check()
                seeded = params
                if params.seed is not None:
                    seeded = replace(params, seed=(params.seed + index) % 2**64)
                split = ReplyParser(format).split if has_parts else None
                if repeat:
                    seeded = replace(seeded, stop=[*params.stop, SUFFIX_BEGINS])
                    split = SuffixWatch(repeat, params.min_tokens).split
                sequence = self._create(prompt, seeded, grammar, split)
                if params.logprobs is not None:
                    scored = sequence.max_tokens + params.score_prompt * len(prompt)
                    logprobs += (params.logprobs + 1) * scored
                if logprobs > MAX_LOGPROBS:
                    advice = "lower n, max_tokens or the number of alternatives"
                    raise RequestError(
                        f"the reply could hold over {MAX_LOGPROBS} logprobs; {advice}", "logprobs"
                    )
                if isinstance(echo, list):  # only now that its tokens have been checked
                    echo = self.tokenizer.decode(echo)
                yield Choice(number * n + index, sequence, self.tokenizer, format, echo)

    def _create(
        self,
        prompt: list[int],
        params: SamplingParams,
        grammar: Grammar | None,
        split: Split | None,
    ) -> Sequence:
        try:
            return self._engine.create(prompt, params, grammar, split)
        except RequestError as error:
            if error.code != TOO_LONG:
                raise
            # A prompt that fits is too long only with the least of a reply.
            reply = max(params.min_tokens, 1) if len(prompt) <= self._context else 0
            raise PromptTooLong(str(error), len(prompt) + reply, self._context) from None

    def _count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    def _check_length(self, prompt: str) -> None:
        context = self._engine.runner.max_context
        if len(prompt) > max(context * MAX_CHARACTERS_PER_TOKEN, ALWAYS_TOKENIZED):
            limit = f"This model's maximum context length is {context} tokens."
            message = f"{limit} The prompt has {len(prompt)} characters."
            tokens = max(estimate_tokens([prompt], self._count_tokens), self._context + 1)
            raise PromptTooLong(message, tokens, self._context)

    def _params(
        self, request: Chat | Completion, format: ReplyFormat, adapter: str | None
    ) -> SamplingParams:
        kept = frozenset(self._special[each] for each in format.markers if each in self._special)
        params = SamplingParams(
            **self._defaults | request.sampling(), kept_tokens=kept, adapter=adapter
        )
        # Special tokens are no part of the text, so a stop string that spells one has to stop on its id.
        if spelled := {self._special[stop] for stop in params.stop if stop in self._special} - kept:
            return replace(params, stop_token_ids=[*spelled, *params.stop_token_ids])
        return params

    def _compile(
        self,
        request: Chat | Completion,
        format: ReplyFormat,
        params: SamplingParams,
        caller: Caller,
    ) -> Compiled | tuple[None, bool]:
        if not format.constrained:
            return None, False
        try:
            return self._grammars.compile(
                format.specs(), frozenset(params.kept_tokens), caller.waiting
            )
        except GrammarError as error:
            if error.part == "content" or (format.content and not format.tools):
                field = request.constraint_field
                raise RequestError(f"{field}: {error}", field) from error
            names = {f"arguments{index}": f"{name}: " for index, name in enumerate(format.tools)}
            raise RequestError(
                f"tools: {names.get(str(error.part), '')}{error}", "tools"
            ) from error
