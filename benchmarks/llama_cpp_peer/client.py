"""llama.cpp's files, and driver.py as a process."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.llama_cpp_peer.to_gguf import write_gguf
from llamita.model.convert.origin import Origin

QUANTS = ("Q8_0", "Q4_K_M", "Q4_0")
DRIVER = Path(__file__).with_name("driver.py")

Peer = Callable[..., Any]  # takes the name of one of driver.py's jobs, and then its arguments


@contextmanager
def llama_cpp(options: Namespace) -> Iterator[Peer]:
    if not options.peer.is_dir():
        sys.exit(f"There is no llama.cpp in {options.peer}: `make peers` builds it")
    command = [options.peer / "bin/python", DRIVER, str(options.threads)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"OMP_PROC_BIND": "true"}, **pipes) as process:

        def ask(*request: object) -> Any:
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit("llama.cpp stopped"))

        yield ask


def quantize(options: Namespace, f16: Path, files: dict[str, Path]) -> None:
    with llama_cpp(options) as peer:
        for quant, file in files.items():
            if not file.exists():
                peer("quantize", f16, quant, f"{file}.part")
                os.rename(f"{file}.part", file)


def peer_files(options: Namespace, origin: Origin, size: str) -> dict[str, Path]:
    """Kept beside the peer."""
    files = {quant: options.peer / f"{size}-{quant}.gguf" for quant in QUANTS}
    if options.peer.is_dir() and not all(file.exists() for file in files.values()):
        write_gguf(origin.path, f16 := options.peer / "f16.gguf", "F16")
        quantize(options, f16, files)
        f16.unlink()
    return files
