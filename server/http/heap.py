"""Keeps Python and glibc from holding on to what a large request once took."""

import ctypes
import gc
import os

M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Before threads start. Each would get its own heap, and `return_memory` cannot reach the last 64 MiB of those."""
    if "MALLOC_ARENA_MAX" not in os.environ and (
        mallopt := getattr(ctypes.CDLL(None), "mallopt", None)
    ):
        mallopt(M_ARENA_MAX, 1)


def return_memory() -> None:
    gc.collect()  # which also empties the free lists, where each leftover object pins an arena of 1 MiB
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
