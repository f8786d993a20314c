"""One stream over HTTP from `llamita serve`, on a checkpoint with random weights. As a script, this is that server."""

import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.gpu_check.decode import OURS, TOY, random_model, warmed
from benchmarks.gpu_check.engine import DEPENDENT, MODEL, TOP_P
from benchmarks.gpu_check.jobs import Cases, Job
from llamita.kernels.device import Device
from llamita.kernels.gpu.launch import capability
from llamita.model.config import Config
from llamita.model.sources.random_weights import SHAPES


def missing_package() -> str | None:
    try:
        for module in (
            "llamita.server.http.serve",
            "llamita.server.http.app",
            "llamita.server.loading",
            "psutil",
        ):
            import_module(module)
    except ModuleNotFoundError as error:
        return error.name
    return None


def jobs(device: Device, rehearse: bool, folder: Path) -> list[Job]:
    model = ("toy", TOY, 4) if rehearse else (MODEL, SHAPES[MODEL], 512)
    return [Job("http", OURS, partial(cases, device, folder, *model))]


def cases(device: Device, folder: Path, name: str, config: Config, tokens: int) -> Cases:
    _save_checkpoint(device, config, folder / "model")
    # The server reports its version, and need not be installed.
    metadata = folder / "llamita-0.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text("Name: llamita\nVersion: 0\n")
    variants = {OURS: "false"} | ({DEPENDENT: "true"} if capability(device) >= 90 else {})
    logs = {contender: folder / f"{dependent}.log" for contender, dependent in variants.items()}
    servers = {
        contender: _start(folder, logs[contender], dependent)
        for contender, dependent in variants.items()
    }
    for contender, server in servers.items():
        while not (
            address := re.search(r"Serving .* at http://(\S+)\n", logs[contender].read_text())
        ):
            if server.poll() is not None:
                raise RuntimeError(logs[contender].read_text())
            time.sleep(0.1)
        yield (
            f"{name} streams=1",
            warmed(partial(_stream, server, address[1], tokens), contender=contender),
        )


def _save_checkpoint(device: Device, config: Config, folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    random_model(device, config).save_pretrained(folder)
    if device.kind == "cuda":
        torch.cuda.empty_cache()
    tokenizer = Tokenizer(
        models.BPE({f"Ġ{token}": token for token in range(config.vocab)}, [], unk_token="Ġ0")
    )
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def _start(folder: Path, log: Path, dependent_launch: str) -> subprocess.Popen:
    flags = {"model": folder / "model", "cache-dir": folder, "dependent-launch": dependent_launch}
    flags |= {"port": 0, "threads": 4, "max-batch": 1, "max-context": 1024}
    command = [
        sys.executable,
        "-m",
        __name__,
        folder,
        "serve",
        *(f"--{name}={value}" for name, value in flags.items()),
    ]
    usual = {name: value for name, value in os.environ.items() if not name.startswith("LLAMITA_")}
    with log.open("w") as output:
        return subprocess.Popen(
            command, env=usual, stdin=subprocess.PIPE, stdout=output, stderr=output
        )


def _stream(server: subprocess.Popen, address: str, tokens: int) -> list[float]:
    """When each token arrived. It holds `server`, which ends once that is dropped."""
    request = {
        "prompt": [1] * min(tokens, 128),
        "max_tokens": tokens,
        "top_p": TOP_P,
        "temperature": 1,
    }
    body = json.dumps(request | {"stream": True, "ignore_eos": True})
    connection = http.client.HTTPConnection(address)
    connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
    lines = [(time.perf_counter(), line) for line in connection.getresponse()]
    connection.close()
    events = [
        (stamp, json.loads(line[6:])) for stamp, line in lines if line.startswith(b'data: {"id"')
    ]
    stamps = [
        stamp
        for stamp, event in events
        for choice in event["choices"]
        for _ in choice["text"].split()
    ]
    if len(stamps) != tokens:
        raise RuntimeError(
            f"{len(stamps)} of {tokens} tokens arrived, and the reply ended with {lines[-3:]}"
        )
    return stamps


if __name__ == "__main__":
    from llamita.server.cli import main

    # The job's process is ended by a kill, which closes this pipe.
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    sys.path.append(sys.argv[1])
    sys.exit(main(sys.argv[2:]))
