"""From a layer's queries and keys on the calibration text: how the int8 KV stores its keys, and whether it should."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels.layouts.paged import padded_head_dim
from llamita.kernels.ops import RopeStore
from llamita.kernels.packing.rotated import balance_for, signs
from llamita.kernels.reference import rotated_heads

POSITIONS = 4096  # that the centre is fitted to, since RoPE slowly turns it
SINK_SHARE = 0.5  # of all attention, that goes to a text's first token
# The error of a score, relative to the sizes of query and key, from rounding to int8 and to bf16.
INT8_ERROR, BF16_ERROR = 0.01, 0.0017
HARMLESS_NOISE = 0.05  # nats in a score, as the root mean square over a layer's heads


class KeyStatistics(NamedTuple):
    transform: Tensor  # [2, kv_heads, padded head_dim]: the centre, then the balance
    suits_int8: bool


def key_statistics(op: RopeStore) -> KeyStatistics:
    """Before the op has run. Its rows stand in for every position of its rotation table."""
    kv_heads, head_dim = op.cache.kv_heads, op.cache.head_dim
    is_sink = op.batch.positions.device[: len(op.qkv)] == 0
    order = torch.randperm(len(op.qkv), generator=torch.Generator().manual_seed(0))
    positions = torch.where(is_sink, 0, order * len(op.rotation) // len(order))
    heads = rotated_heads(op, positions).nan_to_num(0, 0, 0)
    queries, keys = heads.tensor_split([-kv_heads], dim=1)

    def mean_by_attention(values: Tensor) -> Tensor:
        return torch.lerp(values.mean(dim=0), values[is_sink].mean(dim=0), SINK_SHARE)

    centre = mean_by_attention(keys)
    key_squares = mean_by_attention((keys - centre).square())
    query_squares = queries.square().mean(dim=0).unflatten(0, (kv_heads, -1)).mean(dim=1)
    balance = torch.stack([*map(balance_for, query_squares, key_squares)])

    lengths = (query_squares * balance**2).sum(dim=1) * (key_squares / balance**2).sum(dim=1)
    int8_noise = INT8_ERROR * lengths.mean().sqrt() / head_dim
    bf16_noise = BF16_ERROR * (query_squares * (key_squares + centre**2)).mean().sqrt()

    padding = 0, padded_head_dim(head_dim) - head_dim
    balance = F.pad(balance, padding, value=1) * signs(padded_head_dim(head_dim))
    transform = torch.stack([F.pad(centre, padding), balance])
    return KeyStatistics(transform, float(int8_noise) <= max(HARMLESS_NOISE, float(bf16_noise)))
