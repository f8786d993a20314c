"""Serving without the calls that only Linux has. `make mac-check` compiles for macOS, where nothing has run."""

import subprocess
import sys

from servers import environment

WITHOUT_LINUX = """
import fcntl, mmap, os, sys, time
from llamita import LLM

del os.memfd_create, os.sched_getaffinity, time.pthread_getcpuclockid, fcntl.F_SETLEASE, mmap.MADV_HUGEPAGE
sys.platform = "darwin"
print(LLM(threads=2).chat("Is water wet?", schema=bool).text)
"""


def test_a_schema_is_served(server):
    command = [sys.executable, "-c", WITHOUT_LINUX]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert result.stdout in ("true\n", "false\n"), result.stderr
