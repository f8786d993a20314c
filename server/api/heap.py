"""Keeps glibc from holding on to what a large request once took. With another C library, these do nothing."""

import ctypes
import os

M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Before threads start. Each would get its own heap, and `return_memory` cannot reach the last 64 MiB of those."""
    if "MALLOC_ARENA_MAX" not in os.environ and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_ARENA_MAX, 1)


def return_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
