"""The sampling parameters of each row of logits, as the kernels read them."""

from typing import Any, NamedTuple

MAX_TOP_LOGPROBS = 20


class RowParams(NamedTuple):
    """All are stored as float32. By default it is greedy."""

    # Batch.sampling, for Sample.
    temperature: float = 0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1
    min_p: float = 0
    uniform: float = 0  # from [0, 1)
    # Batch.processing, for ProcessLogits and TopLogprobs.
    penalized: bool = False
    masked: bool = False
    scored: bool = False  # whether it needs logprobs
    sequence: int = 0  # its row of the counts and the bias
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    below_min_tokens: bool = False  # for an end token, by min_tokens
    first_draft: int = 0  # the drafts before this row, in Batch.drafts
    drafts: int = 0
    top_logprobs: int = 0
    target: int = -1  # a prompt's token, to score in place of the sampled one


COLUMN: Any = RowParams._make(range(len(RowParams._fields)))  # of each, in an array of them
SAMPLING_COLUMNS: int = COLUMN.penalized  # how many columns are for Sample
