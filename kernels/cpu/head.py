"""The head in two stages. A token's logit is the lesser of its exact logit and its rough one, an upper bound.

That is all but always the exact one. A step may begin with either, and sampling rescores with the other only where
that could matter. The token is the same.
"""

from llamita.kernels.ops import Linear

# With more rows, reading the head once for all of them is quicker than rescoring each one's tiles.
MAX_ROUGH_ROWS = 2


def runs_rough(op: Linear) -> bool:
    return op.rough is not None and op.only_sampled and len(op.out) <= MAX_ROUGH_ROWS
