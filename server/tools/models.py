"""The model that a tool measures, and the room that it needs."""

from llamita.kernels.paged import BLOCK, padded_head_dim
from llamita.model.config import Config
from llamita.model.runner import Capacity


def kv_bytes(config: Config, tokens: int, itemsize: int) -> int:
    """Of one sequence, in whole blocks."""
    values = 2 * config.layers * config.kv_heads * padded_head_dim(config.head_dim)
    return (tokens + -tokens % BLOCK) * values * itemsize


def capacity_for(
    config: Config, context: int, rows: int, logit_rows: int, sequences: int = 1, kv_itemsize: int = 4
) -> Capacity:
    """Just enough for this many sequences of this length."""
    return Capacity(rows, logit_rows, sequences, context, sequences * kv_bytes(config, context, kv_itemsize) / 2**20)
