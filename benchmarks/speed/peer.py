"""llama.cpp's files, and llama_cpp_peer.py as a process."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from to_gguf import write_gguf

from llamita.model.convert.origin import Origin

PEERS = ("Q8_0", "Q4_K_M", "Q4_0")
PEER = Path(__file__).with_name("llama_cpp_peer.py")


def peer_command(options: Namespace, *arguments: object) -> list[str]:
    return [str(each) for each in (options.peer / "bin/python", PEER, *arguments)]


def peer_files(options: Namespace, origin: Origin, size: str) -> dict[str, Path]:
    """Kept beside the peer."""
    if not options.peer.is_dir():
        sys.exit(f"There is no llama.cpp in {options.peer}: `make peers` builds it")
    files = {format: options.peer / f"{size}-{format}.gguf" for format in PEERS}
    if not all(file.exists() for file in files.values()):
        write_gguf(origin.path, whole := options.peer / "f16.gguf", "F16")
        for format, file in files.items():
            subprocess.run(
                peer_command(options, "quantize", whole, format, f"{file}.part"), check=True, capture_output=True
            )
            os.rename(f"{file}.part", file)
        whole.unlink()
    return files


@contextmanager
def talking_to_peer(options: Namespace, task: str, file: Path) -> Iterator[Callable[..., Any]]:
    command, pinned = peer_command(options, task, file, options.threads), os.environ | {"OMP_PROC_BIND": "true"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=pinned) as peer:

        def ask(*request: object) -> Any:
            print(json.dumps(request), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        yield ask
