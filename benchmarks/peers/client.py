"""The peers' files, and their drivers as processes."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.peers.to_gguf import write_gguf
from llamita.model.convert.loader import ModelLoader

QUANTS = ("Q8_0", "Q4_K_M", "Q4_0")
DRIVERS = {
    "llama.cpp": "drive_llama_cpp.py",
    "OpenVINO": "drive_openvino.py",
    "ONNX Runtime": "drive_onnx_runtime.py",
}
NO_TELEMETRY = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "CI": "true",  # which OpenVINO's converter also takes as a no
}

Peer = Callable[..., Any]  # takes the name of one of a driver's jobs, and then its arguments


@contextmanager
def running(options: Namespace, runtime: str) -> Iterator[Peer]:
    venv = options.peer if runtime == "llama.cpp" else options.runtimes
    if not venv.is_dir():
        sys.exit(f"There is no {runtime} in {venv}: `make peers` builds it")
    command = [
        venv / "bin/python",
        Path(__file__).with_name(DRIVERS[runtime]),
        str(options.threads),
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    bound = {"OMP_PROC_BIND": "true"} if runtime == "llama.cpp" else {}
    with subprocess.Popen(command, env=os.environ | NO_TELEMETRY | bound, **pipes) as process:

        def ask(*request: object) -> Any:
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit(f"{runtime} stopped"))

        yield ask


def llama_cpp(options: Namespace) -> AbstractContextManager[Peer]:
    return running(options, "llama.cpp")


def converted(
    options: Namespace, loader: ModelLoader, size: str, runtime: str, format: str
) -> Path:
    """Kept beside the peer."""
    if runtime == "llama.cpp":
        return peer_files(options, loader, size)[format]
    folder = options.runtimes / f"{size}-{runtime.replace(' ', '-')}-{format}"
    if not folder.exists():
        with running(options, runtime) as peer:
            peer("convert", loader.path, format, f"{folder}.part")
        os.rename(f"{folder}.part", folder)
    return folder


def quantize(options: Namespace, f16: Path, files: dict[str, Path]) -> None:
    with llama_cpp(options) as peer:
        for quant, file in files.items():
            if not file.exists():
                peer("quantize", f16, quant, f"{file}.part")
                os.rename(f"{file}.part", file)


def peer_files(options: Namespace, loader: ModelLoader, size: str) -> dict[str, Path]:
    """Kept beside the peer."""
    files = {quant: options.peer / f"{size}-{quant}.gguf" for quant in QUANTS}
    if options.peer.is_dir() and not all(file.exists() for file in files.values()):
        write_gguf(loader.path, f16 := options.peer / "f16.gguf", "F16")
        quantize(options, f16, files)
        f16.unlink()
    return files
