"""llama.cpp's side, run by the Python that has llama-cpp-python. It answers each line of JSON with one."""

import ctypes
import json
import sys
import time
from functools import lru_cache

import llama_cpp
import numpy as np

THREADS = int(sys.argv[1])


@lru_cache(maxsize=1)
def load(file: str, all_logits: bool) -> llama_cpp.Llama:
    options = {"n_ctx": 1024, "n_threads": THREADS, "n_threads_batch": THREADS, "flash_attn": True}
    return llama_cpp.Llama(file, logits_all=all_logits, verbose=False, **options)


def quantize(source: str, quant: str, out: str) -> int:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    return int(llama_cpp.llama_model_quantize(source.encode(), out.encode(), ctypes.byref(options)))


def save_logits(file: str, tokens: list[int], out: str) -> None:
    model = load(file, True)
    model.reset()
    model.eval(tokens)
    np.save(out, model.scores[: len(tokens)])


def decode_rate(file: str, prompt: list[int], following: list[int]) -> float:
    model = load(file, False)
    model.reset()
    model.eval(prompt)
    start = time.perf_counter()
    for token in following:
        model.eval([token])
    return len(following) / (time.perf_counter() - start)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (quantize, save_logits, decode_rate)}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(jobs[name](*arguments)), flush=True)
