"""One request's sequences, read as events at the reader's own pace. Nothing is queued, so the engine never waits."""

from llamita.model.replies.parser import ReplyParser
from llamita.model.replies.reply_format import ReplyFormat
from llamita.model.tokenizer.tokenizer import Tokenizer
from llamita.server.core.detokenizer import Detokenizer
from llamita.server.core.engine import EngineCore
from llamita.server.core.params import RequestError, SamplingParams
from llamita.server.core.sequence import Sequence
from llamita.server.requests.events import Delta, Event, ScoredToken, Summary, Usage
from llamita.server.requests.metrics import report
from llamita.server.requests.scores import HeldScores

FINISHED = ("stop", "length")  # as opposed to cancelled or failed


class Choice:
    """A sequence, and how far it has been read. `echo` goes before a completion's text; a chat has none."""

    def __init__(
        self,
        index: int,
        sequence: Sequence,
        tokenizer: Tokenizer,
        format: ReplyFormat,
        echo: str | None,
    ) -> None:
        self.index = index
        self.sequence = sequence
        self.opened = False
        self.closed = False
        self.tokenizer = tokenizer
        self._parser = ReplyParser(format)
        self._echo = echo or ""
        self._scores = (
            None
            if sequence.params.logprobs is None
            else HeldScores(len(self._echo), trim=echo is None)
        )
        self._read = 0  # outputs

    def next(self, longest_run: int = 0) -> Delta | None:
        """The next token or run, then the finish, or None if neither has come."""
        reason = self.sequence.finish_reason  # read first: outputs are complete once it is set
        if self._read < self.sequence.generated:
            if not (longest_run and self.opened and self._parser.is_plain) or self._scores:
                return self._take(1, None)
            run = self.sequence.texts[self._read : self._read + longest_run]
            self._read += len(run)
            text = self._parser.add("".join(run)).text
            return Delta(self.index, False, len(run), text, "", False, [], None, None, run)
        return self._take(0, reason) if reason in FINISHED and not self.closed else None

    def whole(self) -> Delta:
        return self._take(self.sequence.generated, self.sequence.finish_reason)

    def _take(self, count: int, finish_reason: str | None) -> Delta:
        first, params = not self.opened, self.sequence.params
        taken = slice(self._read, self._read + count)
        self._read, self.opened, self.closed = taken.stop, True, finish_reason is not None
        if held := self._scores:
            for output in self.sequence.outputs[taken]:
                held.add(output, output.token in self.sequence.end_tokens)
        text = held.take_text(self.closed) if held else "".join(self.sequence.texts[taken])
        was_thinking, parts = self._parser.thinking, self._parser.add(text, last=self.closed)
        thinking = was_thinking or self._parser.thinking
        reason = self._parser.finish if finish_reason == "stop" else finish_reason
        scores = None
        if held:
            scores = self._scored_prompt() if first and params.score_prompt else []
            scores += held.take_scores(self._parser.text_start, len(parts.text), self.closed)
        text = (self._echo if first else "") + parts.text
        return Delta(
            self.index, first, count, text, parts.reasoning, thinking, parts.calls, scores, reason
        )

    def _scored_prompt(self) -> list[ScoredToken]:
        decoder, offsets, spelled = Detokenizer(SamplingParams()), [], ""
        for token in self.sequence.prompt:
            offsets.append(decoder.offset)
            spelled += decoder.add(self.tokenizer.piece(token))
        # A BOS or a leading space that is not in the echoed text.
        added = max(spelled.find(self._echo), 0)
        offsets = [min(max(offset - added, 0), len(self._echo)) for offset in offsets]
        entries = zip(
            self.sequence.prompt, offsets, (None, *self.sequence.prompt_logprobs), strict=True
        )
        return [ScoredToken(*entry) for entry in entries]


class Job:
    """The choices come `n` for each prompt. Usage leaves out the `lead_in` tokens that were added to a prompt."""

    def __init__(
        self,
        choices: list[Choice],
        n: int,
        engine: EngineCore,
        lead_in: int,
        constraint_field: str,
        truncated: dict[str, int] | None,
    ) -> None:
        self.choices = choices
        self.tokenizer = choices[0].tokenizer
        self.sequences = [choice.sequence for choice in choices]
        for sequence in self.sequences:
            sequence.group = self.sequences[0].group
        self._prompts = self.sequences[::n]  # a prompt counts once, however many choices it has
        self._engine = engine
        self._lead_in = lead_in
        self.constraint_field = constraint_field  # to blame if the grammar fails while decoding
        self.truncated = truncated  # what was dropped, if the request allows that
        self.has_more = False  # whether `events` stopped at its limit

    @property
    def finished(self) -> bool:
        return all(sequence.finish_reason in FINISHED for sequence in self.sequences)

    def error_of(self, sequence: Sequence) -> Exception | None:
        if isinstance(sequence.error, RequestError):
            return RequestError(str(sequence.error), self.constraint_field)
        return sequence.error

    @property
    def error(self) -> Exception | None:
        return next(filter(None, map(self.error_of, self.sequences)), None)

    @property
    def scored(self) -> bool:
        return self.sequences[0].params.logprobs is not None

    @property
    def owes_prompt_scores(self) -> bool:
        return self.sequences[0].params.score_prompt and not all(
            choice.opened for choice in self.choices
        )

    def events(self, limit: int, runs: bool = False) -> list[Event]:
        """The deltas of up to `limit` tokens that have not been read. The summary comes with the last."""
        events: list[Event] = []
        for choice in self.choices:
            while limit and (delta := choice.next(limit * runs)):
                events.append(delta)
                limit -= delta.tokens or 1
        self.has_more = not limit
        return (
            [*events, self.summary()] if all(choice.closed for choice in self.choices) else events
        )

    def usage(self, completion_tokens: int) -> Usage:
        prompt_tokens = sum(len(sequence.prompt) - self._lead_in for sequence in self._prompts)
        cached_tokens = sum(sequence.costs.cached_tokens for sequence in self._prompts)
        return Usage(prompt_tokens, min(cached_tokens, prompt_tokens), completion_tokens)

    def summary(self) -> Summary:
        """As of now, so a request that is cancelled has one too."""
        generated = sum(sequence.generated for sequence in self.sequences)
        metrics = report(self.sequences, self._engine.runner, self._engine.draft_runner)
        if self.truncated is not None:
            metrics["truncated"] = self.truncated
        return Summary(self.usage(generated), metrics)

    def cancel(self) -> None:
        for sequence in self.sequences:
            sequence.cancelled = True
