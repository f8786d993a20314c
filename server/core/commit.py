"""Gives a step's tokens to its sequences."""

import time
from collections import abc

from llamita.kernels.layouts.paged import blocks_for
from llamita.model.runner import StepResult
from llamita.model.sampling import Logprobs
from llamita.server.core.params import RequestError
from llamita.server.core.scheduler import Scheduler
from llamita.server.core.sequence import Sequence
from llamita.server.core.speculation.speculator import Speculator
from llamita.server.core.step import Step


class Committer:
    def __init__(self, scheduler: Scheduler, speculator: Speculator | None) -> None:
        self._scheduler, self._speculator = scheduler, speculator
        self._last_costs: object = None

    def commit(self, step: Step, result: StepResult) -> None:
        """A decode only gets its token, unless that is an end token or its fast path has ended."""
        dropped, now = step.dropped, time.perf_counter()
        for sequence, error in step.failures.items():
            self.finish(sequence, "error", RequestError(str(error), "response_format"))
        # The decodes that were in the last step have had those costs.
        costs, last_costs = (result.backends, result.activation_bytes), self._last_costs
        self._last_costs, costs_changed = costs, costs != last_costs

        decodes = zip(step.decoding, result.tokens, result.logprobs, strict=False)
        for sequence, token, logprobs in decodes:
            if sequence in dropped:
                continue
            is_slow = sequence.computed >= sequence.fast_path_until
            if is_slow or token < 0 or token in sequence.end_tokens:
                self._check(sequence, sequence.computed + 1, (), [(token, logprobs)], result, now)
                continue
            sequence.append(token, logprobs, now)
            sequence.computed += 1
            if costs_changed:
                sequence.costs.add_step("decode", 0, result)

        first = len(step.decoding)
        for each in step.segments:
            rows, first = slice(first, first + each.segment.logits), first + each.segment.logits
            if each.sequence not in dropped:
                sampled = zip(result.tokens[rows], result.logprobs[rows], strict=True)
                self._check(each.sequence, each.end, each.drafts, sampled, result, now)
        if self._speculator:
            self._speculator.after_step(step.kept, step.token_count, result.seconds)

    def _check(
        self,
        sequence: Sequence,
        end: int,
        drafts: abc.Sequence[int],
        sampled: abc.Iterable[tuple[int, Logprobs | None]],
        result: StepResult,
        now: float,
    ) -> None:
        """A draft is accepted only if it is the very token that the row before it sampled.

        At the first that is not, the sampled token takes its place and the later rows are ignored.
        Their KV lies past `computed`, so nothing reads it until it is written over.
        """
        was_decoding, blocks = sequence.decoding, blocks_for(max(end, len(sequence.tokens)))
        sequence.costs.add_step("decode" if was_decoding else "prefill", blocks, result)
        accepted, reason = 0, None
        for token, logprobs in sampled:
            if token < 0:
                error = FloatingPointError("the model's logits are NaN or infinite")
                return self.finish(sequence, "error", error)
            if sequence.needs_prompt_logprobs:
                assert logprobs
                sequence.prompt_logprobs.append(logprobs)
                continue
            reason = sequence.append_and_check(token, logprobs, now)
            if reason or accepted == len(drafts) or token != drafts[accepted]:
                break
            accepted += 1
        self._scheduler.advance(sequence, end - len(drafts) + accepted)
        if self._speculator and drafts:
            self._speculator.observe(sequence, len(drafts), accepted)
            self._scheduler.table.rewind(sequence)
        elif was_decoding:
            self._scheduler.extend_fast_path(sequence)
        if reason:
            self.finish(sequence, reason)

    def finish(self, sequence: Sequence, reason: str, error: Exception | None = None) -> None:
        model_failed = error is not None and not isinstance(error, RequestError)
        self._scheduler.remove(sequence, trust_kv=not model_failed)
        sequence.finish(reason, error)
