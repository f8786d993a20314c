"""llama.cpp in process, with no sampling. The peer's own Python runs this file."""

import sys
import time
from functools import lru_cache

import llama_cpp
import numpy as np
from jobs import CONTEXT, THREADS, serve


@lru_cache(maxsize=1)
def load(file: str, all_logits: bool = False) -> llama_cpp.Llama:
    options = {
        "n_ctx": CONTEXT,
        "n_threads": THREADS,
        "n_threads_batch": THREADS,
        "flash_attn": True,
    }
    return llama_cpp.Llama(file, logits_all=all_logits, verbose=False, **options)


def quantize(file: str, format: str, out: str) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
    if llama_cpp.llama_model_quantize(file.encode(), out.encode(), options):
        sys.exit(f"llama.cpp could not make {out}")


def save_logits(file: str, windows: list[list[int]], out: str) -> None:
    """For all but the last token of each window, as .npy."""
    model, logits = load(file, all_logits=True), []
    for window in windows:
        model.reset()
        model.eval(window[:-1])
        logits.append(model.scores[: len(window) - 1].copy())
    np.save(out, np.concatenate(logits))


def rates(file: str, prompt: list[int], steps: int) -> tuple[float, float]:
    """Tokens a second in prefill and in decode."""
    model = load(file)
    model.reset()
    start = time.perf_counter()
    model.eval(prompt)
    prefilled = time.perf_counter()
    for step in range(steps):
        model.eval([prompt[step % len(prompt)]])
    return len(prompt) / (prefilled - start), steps / (time.perf_counter() - prefilled)


@lru_cache(maxsize=1)
def load_encoder(file: str) -> llama_cpp.Llama:
    options = {"n_threads": THREADS, "n_threads_batch": THREADS, "flash_attn": True}
    return llama_cpp.Llama(file, embedding=True, verbose=False, **options)


def embed(file: str, checkpoint: str, texts: list[str], size: int) -> tuple[float, list[object]]:
    """Texts a second, and their vectors."""
    model, start = load_encoder(file), time.perf_counter()
    parts = [model.embed(texts[first : first + size]) for first in range(0, len(texts), size)]
    return len(texts) / (time.perf_counter() - start), [each for part in parts for each in part]


if __name__ == "__main__":
    serve(quantize, save_logits, rates, embed)
