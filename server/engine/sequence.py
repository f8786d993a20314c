"""One prompt and its continuation: what has been generated, what it holds in the KV pool, and what it cost."""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from llamita.kernels.memory.paged import BLOCK
from llamita.model.sampling import Logprobs
from llamita.model.text.tokenizer import Tokenizer
from llamita.server.engine.blocks import chain_hash, root_hash
from llamita.server.engine.costs import Costs
from llamita.server.engine.detokenizer import Detokenizer, Split
from llamita.server.engine.draft_lengths import Acceptance
from llamita.server.engine.drafts import Drafter
from llamita.server.engine.params import SamplingParams
from llamita.server.engine.sampler import Sampler

if TYPE_CHECKING:
    from llamita.model.text.grammar.grammar import Grammar


class Output(NamedTuple):
    token: int
    text: str  # what this token released, which may lag behind it
    offset: int  # where in the whole text the token starts
    logprobs: Logprobs | None
    time: float
    piece: bytes = b""  # what it added to the text, before a stop string cut any


class Sequence:
    """Other threads may read it: `outputs` only grows, and `finish_reason` is set after the last one is added."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        max_tokens: int,
        end_tokens: Collection[int] = (),
        tokenizer: Tokenizer | None = None,
        grammar: "Grammar | None" = None,
        split: Split | None = None,
    ) -> None:
        self.prompt = prompt
        self.params = params
        self.max_tokens = max_tokens
        self.tokens = list(prompt)
        self.outputs: list[Output] = []
        self.prompt_logprobs: list[Logprobs] = []  # of prompt[1:]
        self.finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
        self.error: Exception | None = None
        self.cancelled = False  # any thread may set it; the engine acts on it before its next step
        self.costs = Costs()

        self.request = object()  # the same for sequences that count as one when the batch is shared out
        self.mask_turn = 0.0  # its place in the line for a step's time for grammars
        self.blocks: list[int] = []
        self.computed = 0  # tokens whose KV is in the blocks
        self.draft_computed = 0  # the same for the draft model
        self.drafter = Drafter()
        self.acceptance = Acceptance()
        self.sampler = Sampler(params, prompt, end_tokens, grammar)
        self.end_tokens = end_tokens
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(params.stop, split)
        self._hashes = [root_hash(params.cache_salt)]

    @property
    def text(self) -> str:
        return "".join(output.text for output in self.outputs)

    @property
    def output_tokens(self) -> list[int]:
        return self.tokens[len(self.prompt) :]

    @property
    def decoding(self) -> bool:
        return bool(self.outputs) and self.computed == len(self.tokens) - 1

    @property
    def room(self) -> int:
        """How many tokens may follow the next."""
        return self.max_tokens - len(self.outputs) - 1

    @property
    def first_logit(self) -> int:
        """The first position whose logits are still needed. The KV before it may come from the cache."""
        return len(self.prompt_logprobs) if self.params.score_prompt and not self.outputs else len(self.tokens) - 1

    def block_hash(self, index: int) -> bytes:
        while (known := len(self._hashes) - 1) <= index:
            self._hashes.append(chain_hash(self._hashes[-1], self.tokens[known * BLOCK : (known + 1) * BLOCK]))
        return self._hashes[index + 1]

    def append(self, token: int, logprobs: Logprobs | None, now: float) -> str | None:
        """Adds a generated token. Returns the finish reason, if it is the last."""
        self.tokens.append(token)
        self.sampler = self.sampler.after(token)
        count = len(self.outputs) + 1
        ended, full = token in self.end_tokens, count == self.max_tokens
        tokenizer, offset = self._tokenizer, self._detokenizer.offset
        skipped = self.params.skip_special_tokens and tokenizer and token in tokenizer.special
        skipped = skipped and token not in self.params.kept_tokens
        piece, special = tokenizer.piece(token) if tokenizer else b"", ""
        if ended or skipped:
            piece, special = b"", piece.decode(errors="replace")
        text = self._detokenizer.add(piece, ended or full, count >= self.params.min_tokens, special)
        self.outputs.append(Output(token, text, offset, logprobs, now, piece))
        return "stop" if ended or self._detokenizer.stopped else "length" if full else None
