"""What threads have freed goes back to the system."""

import platform
import subprocess
import sys

import pytest

WORK = """
from concurrent.futures import ThreadPoolExecutor
import psutil
from llamita.server.http.heap import return_memory, share_one_heap

share_one_heap()
before = psutil.Process().memory_info().rss
threads = [ThreadPoolExecutor(1) for _ in range(4)]
for thread in 2 * threads:
    thread.submit(lambda: len(b"x" * 20_000_000)).result()
return_memory()
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is tuned")
def test_no_thread_keeps_its_peak_unless_the_user_asks_for_more_heaps(monkeypatch):
    def kept():
        return int(subprocess.check_output([sys.executable, "-P", "-c", WORK]))

    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    assert kept() < 10e6
    monkeypatch.setenv("MALLOC_ARENA_MAX", "8")
    assert kept() > 60e6
