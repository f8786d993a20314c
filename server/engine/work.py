"""One sequence's share of a step: the draws that it asks for, and what it keeps of the result."""

import time
from itertools import accumulate
from typing import NamedTuple

from llamita.kernels.memory.batch import Chunk
from llamita.model.runner import StepResult
from llamita.model.sampling import Draw
from llamita.server.engine.sampler import Sampler
from llamita.server.engine.sequence import Sequence


class Work(NamedTuple):
    sequence: Sequence
    chunk: Chunk
    drafts: list[int]  # the chunk's last tokens, if they have not been drawn yet
    forced: int = 0  # how many of the first drafts the grammar forces; the rest are guesses
    modelled: bool = False  # whether the guesses are the draft model's, and not from n-grams

    @property
    def logit_positions(self) -> range:
        end = self.chunk.start + len(self.chunk.tokens)
        return range(end - self.chunk.logits, end)

    def draws(self) -> list[Draw]:
        """One for each row of logits: a prompt token to score, or the draw that the drafts before it would lead to."""
        prompt, positions = self.sequence.prompt, self.logit_positions
        top = self.sequence.params.logprobs or 0
        draws = [Draw(top_logprobs=top, known=token) for token in prompt[positions.start + 1 : positions.stop + 1]]
        if len(draws) < len(positions):
            draws += map(Sampler.draw, accumulate(self.drafts, Sampler.after, initial=self.sequence.sampler))
        return draws

    def take(self, result: StepResult, first_row: int) -> tuple[int, str | None]:
        """Gives the sequence its rows. Returns how many tokens have their final KV, and the finish reason, if any."""
        sequence, chunk, drafts = self.sequence, self.chunk, self.drafts
        sequence.costs.add_step("decode" if sequence.decoding else "prefill", len(sequence.blocks), result)
        end, now = self.logit_positions.stop, time.perf_counter()
        computed, reason = end - len(drafts), None
        for row, position in enumerate(self.logit_positions, first_row):
            token = result.tokens[row]
            if token < 0:
                raise FloatingPointError("the model's logits are NaN or infinite")
            if position + 1 < len(sequence.prompt):
                sequence.prompt_logprobs.append(result.logprobs[row])
                continue
            sequence.costs.prefilled = sequence.costs.prefilled or now
            reason = sequence.append(token, result.logprobs.get(row), now) if sequence.max_tokens else "length"
            computed = position + 1
            # A draft stands only if it is the token that was drawn before it.
            if reason or computed == end or token != chunk.tokens[computed - chunk.start]:
                break
        if drafts:
            accepted = computed - chunk.start - 1
            sequence.costs.drafted += len(drafts)
            sequence.costs.accepted += accepted
            hits, guesses = max(accepted - self.forced, 0), len(drafts) - self.forced
            if self.modelled:
                sequence.costs.modelled += guesses
                sequence.costs.modelled_accepted += hits
                sequence.acceptance.learn(hits, guesses, len(sequence.outputs))
            elif guesses:
                sequence.drafter.learn(hits)
        return computed, reason
