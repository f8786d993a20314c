"""Sizes rounded up to buckets."""

MIN_CONTEXT_BUCKET = 256
# Up to so many share a plan, since each plan takes 0.2 MB.
FEW_LOGIT_ROWS = 16
MANY_ROWS = 128  # more fill a GPU, whose kernels then have no use for the length of the context


def doubling(first: int, last: int) -> list[int]:
    """A size for each power of two, from `first` to `last`."""
    return [size for power in range(32) if (size := first << power) < last] + [last]


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def quarter_octave(size: int) -> int:
    """As `power_of_two`, but with four buckets in each doubling of a large size."""
    step = power_of_two(size) // (8 if size > MANY_ROWS else 1)
    return -(-size // step) * step


def power_of_four(size: int) -> int:
    return 1 << ((size - 1).bit_length() + 1) // 2 * 2
