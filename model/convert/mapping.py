"""Maps a file, so that processes share its pages, and keeps the bytes as they were whatever happens to it.

A plain mapping shows garbage once the file is overwritten, and raises SIGBUS once it is cut short.
So this holds a lease, which makes a writer wait until the mapping has been replaced by a copy.
"""

import ctypes
import fcntl
import logging
import mmap
import os
import signal
import sys
import threading
import time
import weakref
from pathlib import Path

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2  # the kernel holds a writer back for 45
MREMAP_MAYMOVE, MREMAP_FIXED = 1, 2


def map_leased(file: Path) -> mmap.mmap | None:
    """None if the system grants no lease: on another user's file, on some network file systems, or off Linux."""
    if sys.platform != "linux":
        return None
    descriptor = os.open(file, os.O_RDONLY)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the usual SIGIO would kill
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        pages = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    except OSError as error:
        os.close(descriptor)
        log.info("Copying %s into memory, since it cannot be leased: %s", file, error.strerror)
        return None
    arguments = file, descriptor, weakref.ref(pages)
    threading.Thread(target=_watch, args=arguments, name="llamita-lease", daemon=True).start()
    return pages


def _watch(file: Path, descriptor: int, mapped: "weakref.ref[mmap.mmap]") -> None:
    assert sys.platform == "linux"
    while mapped() is not None and fcntl.fcntl(descriptor, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
        time.sleep(POLL_SECONDS)
    if (pages := mapped()) is not None:
        log.warning(
            "%s is being changed, so the weights that were loaded are copied into memory", file
        )
        try:
            _replace_with_copy(pages)
        except OSError as error:  # no step may run on what the writer leaves
            log.critical("Stopping, since the weights could not be copied: %s", error)
            os._exit(1)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    os.close(descriptor)


def _replace_with_copy(pages: mmap.mmap) -> None:
    """At the same address and in one system call, so that a step which is running sees no change."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = libc.mremap.restype = ctypes.c_ssize_t
    size, protection = ctypes.c_size_t(len(pages)), mmap.PROT_READ | mmap.PROT_WRITE
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    copy = libc.mmap(None, size, protection, flags, -1, ctypes.c_long(0))
    if copy != -1:
        ctypes.memmove(copy, address, len(pages))
        copy = libc.mremap(
            ctypes.c_void_p(copy), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, address
        )
    if copy == -1:
        raise OSError(os.strerror(ctypes.get_errno()))
