"""`llamita serve` with its defaults, on checkpoints with random weights. As a script, this is that server."""

import asyncio
import os
import random
import re
import subprocess
import sys
import threading
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median

import torch

from benchmarks.gpu_check.engine import TOP_P, random_model
from benchmarks.gpu_check.jobs import Cases, Entry, Job
from benchmarks.gpu_check.steps import TOY
from llamita.kernels.device import Device
from llamita.model.config import Config
from llamita.model.sources.random_weights import SHAPES

MODELS = ("smollm2-135m", "llama-3.2-1b")
# Requests at once, and whether they are streamed.
LOADS = {"1 stream": (1, True), "256 streams": (256, True), "256 whole replies": (256, False)}
PROMPT_TOKENS, OUTPUT_TOKENS = 128, 512


def missing_package() -> str | None:
    try:
        for module in (
            "llamita.server.http.serve",
            "llamita.server.http.app",
            "llamita.server.loading.engines",
            "psutil",
            "aiohttp",
        ):
            import_module(module)
    except ModuleNotFoundError as error:
        return error.name
    return None


def jobs(device: Device, rehearse: bool, folder: Path) -> list[Job]:
    # The server reports its version, and need not be installed.
    metadata = folder / "llamita-0.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text("Name: llamita\nVersion: 0\n")
    models = {"toy": TOY} if rehearse else {name: SHAPES[name] for name in MODELS}
    lengths = (4, 4) if rehearse else (PROMPT_TOKENS, OUTPUT_TOKENS)
    return [
        Job("http", name, partial(cases, device, folder / name, config, *lengths))
        for name, config in models.items()
    ]


def cases(device: Device, folder: Path, config: Config, prompt: int, output: int) -> Cases:
    _save_checkpoint(device, config, folder)
    server = _start(folder, log := folder.parent / f"{folder.name}.log")
    while not (address := re.search(r"Serving .* at (http://\S+)\n", log.read_text())):
        if server.poll() is not None:
            raise RuntimeError(log.read_text())
        time.sleep(0.1)

    def measure(server: subprocess.Popen, count: int, stream: bool) -> Entry:
        """The median round. It holds `server`, which ends once that is dropped."""
        load = partial(_seconds, address[1], config.vocab, count, prompt, output, stream)
        seconds = median(asyncio.run(load()) for _ in range(15 if count == 1 else 3))
        return {"tokens_per_second": count * output / seconds}

    for name, load in LOADS.items():
        yield name, partial(measure, server, *load)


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


def _start(model: Path, log: Path) -> subprocess.Popen:
    flags = [
        "--port=0",
        "--threads=4",
        "--cache-dir=off",
        "--kv-cache-mb=6144",
    ]  # others share the GPU
    command = [sys.executable, "-m", __name__, model.parent, "serve", model, *flags]
    usual = {name: value for name, value in os.environ.items() if not name.startswith("LLAMITA_")}
    with log.open("w") as output:
        return subprocess.Popen(
            command, env=usual, stdin=subprocess.PIPE, stdout=output, stderr=output
        )


async def _seconds(
    url: str, vocab: int, count: int, prompt: int, output: int, stream: bool
) -> float:
    """From the first request's start to the last one's end."""
    import aiohttp

    fields = {"max_tokens": output, "temperature": 1, "top_p": TOP_P, "ignore_eos": True}
    if stream:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    bodies = [fields | {"prompt": random.choices(range(vocab), k=prompt)} for _ in range(count)]
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:

        async def request(body: Entry) -> None:
            async with session.post("/v1/completions", json=body) as reply:
                if not re.search(
                    rb'"completion_tokens": ?%d\b' % output, text := await reply.read()
                ):
                    raise RuntimeError(f"a reply ended with {text[-500:]}")

        began = time.perf_counter()
        await asyncio.gather(*map(request, bodies))
        return time.perf_counter() - began


if __name__ == "__main__":
    from llamita.server.cli import main

    # The job's process is ended by a kill, which closes this pipe.
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    sys.path.append(sys.argv[1])
    sys.exit(main(sys.argv[2:]))
