"""The head in two stages. A token's logit is the lesser of its exact logit and its bound from the rough head.

That is all but always the exact one. A step may begin with either, and its draw computes the other only where it could
matter. The token is the same.
"""

from llamita.kernels.ops import Linear

# With more rows, reading the head once for all of them is quicker than settling each one's bounds.
MOST_BOUNDED_ROWS = 2


def leaves_bounds(op: Linear) -> bool:
    return op.rough is not None and op.only_sampled and len(op.out) <= MOST_BOUNDED_ROWS
