"""16 streams over 8 adapters of rank 16 on every linear layer, against 16 of the base, and the memory that they add."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.rounds import alternate, row
from benchmarks.servers import SAMPLING, Server, llamita
from benchmarks.texts import prompt
from llamita.kernels.device import probe
from llamita.model.sources.hub import locate
from llamita.server.commands.output import name_device
from llamita.server.settings import Settings

ADAPTERS, RANK, STREAMS, PROMPT = 8, 16, 16, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Settings.model)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=probe("cpu").threads)
    options = parser.parse_args()
    print(name_device(probe("cpu", options.threads)))

    with TemporaryDirectory() as root:
        folders = [Path(root, f"lora-{number}") for number in range(ADAPTERS)]
        for folder in folders:
            save_adapter(options.model, folder)
        serve = partial(llamita, options.threads, model=options.model)
        with serve():  # so that neither side's memory holds a conversion
            pass
        with serve(adapter=",".join(map(str, folders))) as adapted, serve() as base:
            sides = (adapted, [folder.name for folder in folders]), (base, [None])
            rates = alternate(options.rounds, *(partial(throughput, *side) for side in sides))
            print(*row(f"{STREAMS} streams", "the base", *rates).cells(), sep=" | ")
            ours, plain = (psutil.Process(each.pid).memory_info().rss for each in (adapted, base))
            stored = (folders[0] / "adapter_model.safetensors").stat().st_size
            counted = adapted.http.get("/stats").json()["adapters"][0]["bytes"]
    sizes = (each / 1e6 for each in (stored, counted, (ours - plain) / ADAPTERS))
    print("An adapter: {:.1f} MB in float32, {:.1f} MB as held, {:.1f} MB resident".format(*sizes))


def save_adapter(model: str, folder: Path) -> None:
    base = AutoModelForCausalLM.from_pretrained(locate(model))
    base.name_or_path = model
    lora = get_peft_model(base, LoraConfig("CAUSAL_LM", r=RANK, target_modules="all-linear"))
    for parameter in lora.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.02)
    lora.save_pretrained(folder)


def throughput(server: Server, names: list[str | None], number: int) -> float:
    """Output tokens a second, from the first request's start to the last one's end."""

    def request(index: int) -> int:
        body = {
            "model": names[index % len(names)],
            "prompt": prompts[index],
            "ignore_eos": True,
            **SAMPLING,
        }
        reply = server.http.post("/v1/completions", json=body).raise_for_status().json()
        return reply["usage"]["completion_tokens"]

    prompts = [prompt(PROMPT, STREAMS * number + index) for index in range(STREAMS)]
    start = time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as threads:
        return sum(threads.map(request, range(STREAMS))) / (time.perf_counter() - start)
