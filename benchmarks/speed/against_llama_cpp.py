"""llama.cpp in Q8_0, from llama-cpp-python's server, with flash attention and as many threads."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.peers.to_gguf import write_gguf
from benchmarks.rounds import Row, alternate, row
from benchmarks.servers import Server, Timed, llamita, serving, stream
from llamita.model.sources.hub import locate
from llamita.server.settings import Settings


class PeerRun(NamedTuple):
    over_http: Timed
    prefill: float  # by llama.cpp's own clock, which leaves out sampling, Python and HTTP
    decode: float


def short_prompt(options: Namespace) -> Iterator[Row]:
    return _compare(options, options.peer, 512)


def long_prompt(options: Namespace) -> Iterator[Row]:
    return _compare(options, options.peer, 4096)


def held_to_avx2(options: Namespace) -> Iterator[Row]:
    return _compare(options, options.peer_avx2, 512, "avx2")


def _compare(options: Namespace, venv: Path, tokens: int, isa: str = "auto") -> Iterator[Row]:
    if not venv.is_dir():
        sys.exit(f"There is no llama.cpp in {venv}: `make peers` builds it")
    with TemporaryDirectory() as folder:
        gguf = Path(folder, "model.gguf")
        write_gguf(locate(Settings.model), gguf)
        command = [
            venv / "bin/python",
            "-m",
            "llama_cpp.server",
            "--model",
            gguf,
            "--n_ctx",
            tokens + 256,
        ]
        command += ["--n_threads", options.threads, "--n_threads_batch", options.threads]
        command += ["--flash_attn", True, "--logits_all", False]
        with (
            serving(command, {"OMP_PROC_BIND": "true"}) as peer,
            llamita(options.threads, isa=isa) as server,
        ):
            ours, theirs = alternate(
                options.rounds,
                lambda number: stream(server, tokens, number, ignore_eos=True),
                lambda number: _run_peer(peer, tokens, number),
            )
    held = "" if isa == "auto" else f", {isa.upper()}"
    for phase, work in (
        ("prefill", f"Prefill of {tokens:,}{held}"),
        ("decode", f"Decode after {tokens:,}{held}"),
    ):
        rates = [getattr(run, phase) for run in ours]
        yield row(
            work, "llama.cpp over HTTP", rates, (getattr(run.over_http, phase) for run in theirs)
        )
        yield row(work, "llama.cpp's forward pass", rates, (getattr(run, phase) for run in theirs))


def _run_peer(peer: Server, tokens: int, number: int) -> PeerRun:
    timed = stream(peer, tokens, number)
    log = os.pread(peer.log.fileno(), 1 << 30, 0).decode()
    prefill, decode = re.findall(r"eval time =.* ([\d.]+) tokens per second", log)[-2:]
    return PeerRun(timed, float(prefill), float(decode))
