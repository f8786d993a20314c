"""One prompt and its continuation: its tokens, its blocks of the KV pool, and what it has cost."""

import random
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from llamita.kernels.batch import Segment
from llamita.kernels.layouts.paged import BLOCK
from llamita.model.sampling import Logprobs
from llamita.server.core.blocks import chain_hash, root_hash
from llamita.server.core.costs import Costs
from llamita.server.core.detokenizer import Detokenizer, Output
from llamita.server.core.params import SamplingParams

if TYPE_CHECKING:
    from llamita.model.grammar.grammar import Grammar


class Sequence:
    """Other threads may read it: its outputs only grow, and `finish_reason` is set after the last."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        max_tokens: int,
        end_tokens: Collection[int],
        detokenizer: Detokenizer,
        grammar: "Grammar | None" = None,
        adapter: int = 0,
    ) -> None:
        self.prompt = prompt
        self.params = params
        self.max_tokens = max_tokens
        self.end_tokens = end_tokens
        self.grammar = grammar  # for the next token
        self.adapter = adapter
        self.seed = random.getrandbits(64) if params.seed is None else params.seed % 2**64
        self.tokens = list(prompt)  # and then those that were generated
        self.logprobs: list[Logprobs | None] = []  # these two are of the generated ones
        self.times: list[float] = []
        self.prompt_logprobs: list[Logprobs] = []  # of prompt[1:], if it is to be scored
        self.finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
        self.error: Exception | None = None
        self.cancelled = False  # any thread may set it, and the next step acts on it
        self.watched = False  # whether a reader waits for its next token
        self.on_token: Callable[[Sequence], None] | None = None  # which may lower `max_tokens`
        self.costs = Costs()

        self.group = object()  # the same for the sequences of one request
        self.blocks: list[int] = []  # it has some exactly while it is running
        self.index = -1  # in the table, while it is running
        self.computed = 0  # how many of the first tokens have their final KV in the blocks
        self.fast_path_until = 0  # while `computed` is less, a token is only appended
        self._detokenizer = detokenizer
        self._hashes = [root_hash(params.cache_salt, adapter)]

    @property
    def generated(self) -> int:
        return len(self.times)

    @property
    def texts(self) -> list[str]:
        """What each generated token released. It is made here, by whoever asks first."""
        return self._detokenizer.catch_up(self)

    @property
    def outputs(self) -> list[Output]:
        return self._detokenizer.outputs(self)

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def output_tokens(self) -> list[int]:
        return self.tokens[len(self.prompt) :]

    @property
    def stop_string(self) -> str | None:
        return self._detokenizer.stopped

    @property
    def decoding(self) -> bool:
        """Whether only the token that was sampled last has no KV yet."""
        return bool(self.times) and self.computed == len(self.tokens) - 1

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether any of its prompt's tokens still need logprobs."""
        return self.params.score_prompt and len(self.prompt_logprobs) < len(self.prompt) - 1

    @property
    def needs_each_token(self) -> bool:
        return bool(self.grammar or self.params.stop or self.on_token)

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - self.generated

    @property
    def first_logit(self) -> int:
        """The first position whose logits are needed. The KV before it may come from the cache."""
        return len(self.prompt_logprobs) if self.needs_prompt_logprobs else len(self.tokens) - 1

    def segment(self, tokens: list[int], start: int, logits: int) -> Segment:
        return Segment(tokens, start, self.blocks, logits, self.adapter)

    def block_hash(self, index: int) -> bytes:
        while (known := len(self._hashes) - 1) <= index:
            tokens = self.tokens[known * BLOCK : (known + 1) * BLOCK]
            self._hashes.append(chain_hash(self._hashes[-1], tokens))
        return self._hashes[index + 1]

    def append(self, token: int, logprobs: Logprobs | None, now: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprobs)
        self.times.append(now)  # last, since readers count these

    def append_and_check(self, token: int, logprobs: Logprobs | None, now: float) -> str | None:
        """Appends a token and looks at it. Returns the finish reason, if it is the last."""
        self.costs.prefilled = self.costs.prefilled or now
        if not self.max_tokens:  # it only scores its prompt
            return "length"
        self.append(token, logprobs, now)
        self.grammar = self.grammar and self.grammar.after(token)
        if self.params.stop:
            self._detokenizer.catch_up(self)
        if token in self.end_tokens or self.stop_string:
            return "stop"
        if self.on_token:
            self.on_token(self)
        return None if self.tokens_left else "length"

    def finish(self, reason: str, error: Exception | None) -> None:
        self.grammar = self.on_token = None  # so that its matchers are freed
        self.error = error
        self.finish_reason = reason
