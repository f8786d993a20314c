"""How large a step may be, and how large one is."""

from collections.abc import Sequence
from dataclasses import dataclass

from llamita.kernels.batch import Decodes, Segment, leading_short
from llamita.kernels.errors import LlamitaError
from llamita.kernels.ops import Mix, StepShape
from llamita.model.config import Config
from llamita.model.step_checks import check_segment, check_sizes


@dataclass(frozen=True)
class Capacity:
    rows: int = 512  # tokens in a step
    logit_rows: int = 64
    sequences: int = 64
    context: int | None = None  # the model's own, if None
    kv_megabytes: float = 1024
    slots: int | None = None  # for states, if they are not to come out of those megabytes
    # Prompt or draft rows beside one decode, so that it keeps its pace. Each other decode adds one.
    rows_beside_decodes: int = 64

    def context_for(self, config: Config) -> int:
        if self.context and self.context > config.max_context:
            raise LlamitaError(
                f"`max_context` is {self.context}: this model allows 1 to {config.max_context}"
            )
        return self.context or config.max_context

    def measure(
        self,
        segments: Sequence[Segment],
        config: Config,
        pool_blocks: int,
        decodes: Decodes | None = None,
    ) -> StepShape:
        rows = logit_rows = count = len(decodes.positions) if decodes else 0
        context = decodes.context if decodes else 0
        for segment in segments:
            check_segment(segment, config.vocab, pool_blocks)
            rows, logit_rows = rows + len(segment.tokens), logit_rows + segment.logits
            context = max(context, segment.start + len(segment.tokens))
        short = leading_short(segments)
        mix = Mix(rows - sum(len(each.tokens) for each in segments[short:]), len(segments) - short)
        shape = StepShape(rows, logit_rows, context, logit_rows < rows, mix)
        most = self.sequences, self.rows, self.logit_rows, self.context_for(config)
        check_sizes((count + len(segments), rows, logit_rows, context), most)
        return shape
