"""The peers' files, and their drivers as processes."""

import json
import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

CONVERTER = Path("build/converter/convert_hf_to_gguf.py")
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

Driver = Callable[..., Any]  # takes the name of one of a driver's jobs, and then its arguments


class Peer(NamedTuple):
    runtime: str
    format: str

    def __str__(self) -> str:
        return f"{self.runtime} {self.format}"


def add_peer_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--peer", type=Path, default="build/peer", help="llama.cpp's venv")
    parser.add_argument("--runtimes", type=Path, default="build/runtimes", help="the others' venv")


def venv_of(options: Namespace, runtime: str) -> Path:
    venv = options.peer if runtime == "llama.cpp" else options.runtimes
    if not venv.is_dir():
        sys.exit(f"There is no {runtime} in {venv}: `make peers` builds it")
    return venv


@contextmanager
def running(options: Namespace, runtime: str, context: int = 512) -> Iterator[Driver]:
    command = [
        venv_of(options, runtime) / "bin/python",
        Path(__file__).with_name(DRIVERS[runtime]),
        str(options.threads),
        str(context),
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    bound = {"OMP_PROC_BIND": "true"} if runtime == "llama.cpp" else {}
    with subprocess.Popen(command, env=os.environ | NO_TELEMETRY | bound, **pipes) as process:

        def ask(*request: object) -> Any:
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit(f"{runtime} stopped"))

        yield ask


def converted(
    options: Namespace, name: str, checkpoint: Path, peer: Peer, calibration: list | None = None
) -> Path:
    """The model in the peer's format, kept in the peer's venv. Only an encoder has `calibration`."""
    file = venv_of(options, peer.runtime) / f"{name}-{peer}".replace(" ", "-")
    if file.exists():
        return file
    part = Path(f"{file}.part")
    if peer.runtime != "llama.cpp":
        with running(options, peer.runtime) as ask:
            if calibration:
                ask("convert_encoder", checkpoint, peer.format, calibration, part)
            else:
                ask("convert", checkpoint, peer.format, part)
    elif peer.format in ("F16", "Q8_0"):
        _write_gguf(checkpoint, peer.format, part)
    else:
        f16 = converted(options, name, checkpoint, Peer(peer.runtime, "F16"))
        with running(options, peer.runtime) as ask:
            ask("quantize", f16, peer.format, part)
    return part.rename(file)


def _write_gguf(checkpoint: Path, format: str, out: Path) -> None:
    if not CONVERTER.exists():
        sys.exit(f"There is no {CONVERTER}: `make peers` fetches it")
    config = (checkpoint / "config.json").read_text()
    with TemporaryDirectory() as folder:
        for file in checkpoint.iterdir():
            if file.name != "config.json":
                Path(folder, file.name).symlink_to(file.resolve())
        # Or transformers would pick Qwen's tokenizer. The converter goes by the class.
        Path(folder, "config.json").write_text(config.replace("qwen3_5_text", "llama"))
        command = [sys.executable, CONVERTER, folder, "--outtype", format.lower(), "--outfile", out]
        command += ["--no-mtp"] if "qwen3_5_text" in config else []
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
