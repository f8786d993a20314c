"""Continuous batching: each step runs what the scheduler chose and hands the tokens back to their sequences."""

import logging
import time
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from llamita.kernels.errors import LlamitaError
from llamita.kernels.memory.paged import BLOCK
from llamita.model.runner import Runner, StepResult
from llamita.model.sampling import Draw
from llamita.model.text.format import TextFormat
from llamita.server.engine.blocks import BlockPool
from llamita.server.engine.loading import load_model
from llamita.server.engine.params import RequestError, SamplingParams
from llamita.server.engine.scheduler import Scheduler, Work
from llamita.server.engine.sequence import Sequence
from llamita.server.settings import Settings

if TYPE_CHECKING:
    from llamita.model.text.grammar import Grammar

log = logging.getLogger(__name__)


class Engine:
    """Without a TextFormat it takes and gives only token ids. `create` is safe on any thread; the rest is for one."""

    def __init__(
        self, runner: Runner, text: TextFormat | None = None, prefix_cache: bool = True, speculate: bool = True
    ) -> None:
        self.runner = runner
        self.text = text
        self.scheduler = Scheduler(BlockPool(runner.kv.blocks), runner.capacity, prefix_cache, speculate)
        self.steps: Counter[tuple[str, str]] = Counter()  # by kind and backend
        self.activation_peak_bytes = 0

    @classmethod
    def load(cls, settings: Settings | None = None) -> "Engine":
        settings = settings or Settings()
        return cls(*load_model(settings), settings.prefix_cache, settings.speculate == "auto")

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def generate(self, prompt: str | list[int], params: SamplingParams | None = None) -> Sequence:
        return self.run([self.create(prompt, params or SamplingParams())])[0]

    def run(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Runs them together to their ends. Raises the first error, if any failed."""
        sequences = list(sequences)
        self.scheduler.waiting += sequences
        while self.busy:
            self.step()
        for sequence in sequences:
            if sequence.error:
                raise sequence.error
        return sequences

    def create(self, prompt: str | list[int], params: SamplingParams, grammar: "Grammar | None" = None) -> Sequence:
        """Checks a request against the model and the pool, so that whatever is added can finish."""
        text, runner = self.text, self.runner
        if isinstance(prompt, str):
            if not text:
                raise RequestError("this engine has no tokenizer, so a prompt must be token ids", "prompt")
            prompt = text.tokenizer.encode(prompt)
        if not prompt:
            raise RequestError("the prompt has no tokens", "prompt")
        wanted = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        pool_tokens = runner.kv.blocks * BLOCK
        room = min(runner.max_context, pool_tokens)
        if len(prompt) + wanted > room:
            cause = ", which is all that the KV pool holds (LLAMITA_KV_CACHE_MB)" if room < runner.max_context else ""
            message = (
                f"This model's maximum context length is {room} tokens{cause}. The request needs "
                f"{len(prompt) + wanted}: {len(prompt)} in the prompt and {wanted} in the completion."
            )
            raise RequestError(message, "prompt", "context_length_exceeded")
        self.check_tokens(prompt, "prompt")
        self.check_tokens(params.logit_bias, "logit_bias")
        self.check_tokens(params.stop_token_ids, "stop_token_ids")
        ends = set(params.stop_token_ids)
        if text and (grammar or not params.ignore_eos):  # a finished schema allows nothing else
            ends |= {token for token in text.end_tokens if 0 <= token < runner.config.vocab}
        max_tokens = room - len(prompt) if params.max_tokens is None else params.max_tokens
        return Sequence(prompt, params, max_tokens, ends, text.tokenizer if text else None, grammar and grammar.copy())

    def check_tokens(self, tokens: Iterable[int], name: str) -> None:
        vocab = self.runner.config.vocab
        for token in tokens:
            if not (isinstance(token, int) and 0 <= token < vocab):
                raise RequestError(f"{name} has the token {token!r}; ids go from 0 to {vocab - 1}", name)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    def step(self) -> list[Sequence]:
        """Returns the sequences that may have new output or have finished."""
        changed = [each for each in (*self.scheduler.running, *self.scheduler.waiting) if each.cancelled]
        for sequence in changed:
            self._finish(sequence, "cancelled")

        batch: list[Work] = []
        draws: list[Draw] = []
        for work in self.scheduler.schedule():
            sequence, chunk, _ = work
            changed.append(sequence)
            if sequence.costs.started is None:
                sequence.costs.started, sequence.costs.cached_tokens = time.perf_counter(), chunk.start
            end = chunk.start + len(chunk.tokens)
            try:
                draws += [sequence.draw(position) for position in range(end - chunk.logits, end)]
                batch.append(work)
            except LlamitaError as error:  # its schema outgrew the matcher's limits
                self._finish(sequence, "error", RequestError(str(error), "response_format"))
        if not batch:
            return changed

        try:
            result = self.runner.step([work.chunk for work in batch], draws)
        except Exception as error:
            log.exception("A step failed, and with it %d sequences", len(batch))
            for work in batch:
                self._finish(work.sequence, "error", error)
            return changed
        self.steps.update((kind, name) for kind, names in result.backends.items() for name in names)
        self.activation_peak_bytes = max(self.activation_peak_bytes, result.activation_bytes)
        first_row = 0
        for work in batch:
            self._account(work.sequence, result)
            self._take(work, result, first_row)
            first_row += work.chunk.logits
        return changed

    def _account(self, sequence: Sequence, result: StepResult) -> None:
        costs = sequence.costs
        costs.peak_blocks = max(costs.peak_blocks, len(sequence.blocks))
        costs.activation_bytes = max(costs.activation_bytes, result.activation_bytes)
        used = ("decode" if sequence.decoding else "prefill", result.backends)
        if used not in costs.backends:
            costs.backends.append(used)

    def _take(self, work: Work, result: StepResult, first_row: int) -> None:
        """Gives a sequence its rows of the result. A draft stands only if it is the token that was drawn before it."""
        sequence, chunk, drafts = work
        end, now = chunk.start + len(chunk.tokens), time.perf_counter()
        computed, reason = end - len(drafts), None
        for row, position in enumerate(range(end - chunk.logits, end), first_row):
            token = result.tokens[row]
            if token < 0:
                return self._finish(sequence, "error", FloatingPointError("the model's logits are NaN or infinite"))
            if position + 1 < len(sequence.prompt):
                sequence.prompt_logprobs.append(result.logprobs[row])
                continue
            sequence.costs.prefilled = sequence.costs.prefilled or now
            reason = sequence.append(token, result.logprobs.get(row), now) if sequence.max_tokens else "length"
            computed = position + 1
            if reason or computed == end or token != chunk.tokens[computed - chunk.start]:
                break
        if drafts:
            accepted = computed - chunk.start - 1
            sequence.drafter.learn(accepted)
            sequence.costs.drafted += len(drafts)
            sequence.costs.accepted += accepted
        self.scheduler.advance(sequence, computed)
        if reason:
            self._finish(sequence, reason)

    def _finish(self, sequence: Sequence, reason: str, error: Exception | None = None) -> None:
        self.scheduler.remove(sequence, trust_kv=error is None)
        sequence.error = error
        sequence.finish_reason = reason
