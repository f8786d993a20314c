"""One prompt and its continuation: its tokens, its blocks of the KV pool, and what it has cost."""

import time
from typing import TYPE_CHECKING, NamedTuple

from llamita.kernels.memory.batch import Chunk, StateSlots
from llamita.kernels.memory.paged import BLOCK
from llamita.model.sampling import Logprobs
from llamita.server.engine.blocks import chain_hash, root_hash
from llamita.server.engine.costs import Costs
from llamita.server.engine.detokenizer import Detokenizer
from llamita.server.engine.params import SamplingParams
from llamita.server.engine.sampler import Sampler

if TYPE_CHECKING:
    from llamita.server.engine.states import State


class Output(NamedTuple):
    token: int
    text: str  # what this token released, which may lag behind it
    offset: int  # where in the whole text the token starts
    logprobs: Logprobs | None
    time: float
    piece: bytes = b""  # what it added to the text, before a stop string cut any


class Sequence:
    """Other threads may read it: `outputs` only grows, and `finish_reason` is set after the last."""

    def __init__(
        self,
        prompt: list[int],
        max_tokens: int,
        sampler: Sampler,
        detokenizer: Detokenizer,
        adapter: int = 0,
    ) -> None:
        self.prompt = prompt
        self.params: SamplingParams = sampler.params
        self.max_tokens = max_tokens
        self.adapter = adapter
        self.sampler = sampler  # for the next token
        self.tokens = list(prompt)  # and then those that were generated
        self.outputs: list[Output] = []
        self.prompt_logprobs: list[Logprobs] = []  # of prompt[1:], if it is to be scored
        self.finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
        self.error: Exception | None = None
        self.cancelled = False  # any thread may set it, and the next step acts on it
        self.costs = Costs()

        self.request = object()  # the same for the sequences of one request
        self.blocks: list[int] = []  # it has some exactly while it is running
        self.computed = 0  # how many of the first tokens have their final KV in the blocks
        self.state: State | None = None  # while it is running, if the model has recurrent layers
        self._detokenizer = detokenizer
        self._hashes = [root_hash(self.params.cache_salt, adapter)]

    @property
    def text(self) -> str:
        return "".join(output.text for output in self.outputs)

    @property
    def output_tokens(self) -> list[int]:
        return self.tokens[len(self.prompt) :]

    @property
    def stop_string(self) -> str | None:
        return self._detokenizer.stopped

    @property
    def decoding(self) -> bool:
        """Whether only the token that was drawn last has no KV yet."""
        return bool(self.outputs) and self.computed == len(self.tokens) - 1

    @property
    def scoring(self) -> bool:
        """Whether any of its prompt's tokens still need logprobs."""
        return self.params.score_prompt and len(self.prompt_logprobs) < len(self.prompt) - 1

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - len(self.outputs)

    @property
    def first_logit(self) -> int:
        """The first position whose logits are needed. The KV before it may come from the cache."""
        return len(self.prompt_logprobs) if self.scoring else len(self.tokens) - 1

    def chunk(self, tokens: list[int], start: int, logits: int) -> Chunk:
        slots = self.state.plan(start, start + len(tokens)) if self.state else None
        return Chunk(tokens, start, self.blocks, logits, self.adapter, slots)

    def next_state(self) -> StateSlots:
        """For the token that the step in flight is about to draw."""
        assert self.state
        return self.state.plan(len(self.tokens), len(self.tokens) + 1)

    def block_hash(self, index: int) -> bytes:
        while (known := len(self._hashes) - 1) <= index:
            tokens = self.tokens[known * BLOCK : (known + 1) * BLOCK]
            self._hashes.append(chain_hash(self._hashes[-1], tokens))
        return self._hashes[index + 1]

    def append(self, token: int, logprobs: Logprobs | None) -> str | None:
        """Adds a generated token. Returns the finish reason, if it is the last."""
        now = time.perf_counter()
        self.costs.prefilled = self.costs.prefilled or now
        if not self.max_tokens:  # it only scores its prompt
            return "length"
        self.tokens.append(token)
        self.sampler = self.sampler.after(token)
        ended, full = token in self.sampler.end_tokens, len(self.outputs) + 1 == self.max_tokens
        may_stop = len(self.outputs) + 1 >= self.params.min_tokens
        offset = self._detokenizer.offset
        text, piece = self._detokenizer.add_token(token, ended, ended or full, may_stop)
        self.outputs.append(Output(token, text, offset, logprobs, now, piece))
        if ended or self._detokenizer.stopped:
            return "stop"
        return "length" if full else None

    def finish(self, reason: str, error: Exception | None) -> None:
        self.sampler = self.sampler.without_grammar()
        self.error = error
        self.finish_reason = reason
