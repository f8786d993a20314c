"""llama.cpp in process, with no sampling. The peer's own Python runs this file.

quantize F16_FILE FORMAT OUT
score FILE THREADS OUT     the logits of the windows of tokens on stdin, as .npy
time FILE THREADS          for each line of [prompt tokens, decode steps] on stdin, prints both rates
batch FILE THREADS         for each line of [prompts, decode steps] on stdin, prints the rate of decoding them together
"""

import json
import sys
import time

import llama_cpp
import numpy as np


def load(file: str, threads: str, **options: object) -> llama_cpp.Llama:
    cores = {"n_threads": int(threads), "n_threads_batch": int(threads)}
    return llama_cpp.Llama(file, n_ctx=768, flash_attn=True, verbose=False, **cores, **options)


def quantize(file: str, format: str, out: str) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
    sys.exit(llama_cpp.llama_model_quantize(file.encode(), out.encode(), options))


def score(file: str, threads: str, out: str) -> None:
    model, logits = load(file, threads, logits_all=True), []
    for window in json.load(sys.stdin):
        model.reset()
        model.eval(window[:-1])
        logits.append(model.scores[: len(window) - 1].copy())
    np.save(out, np.concatenate(logits))


def time_requests(file: str, threads: str) -> None:
    model = load(file, threads)
    for line in sys.stdin:
        prompt, steps = json.loads(line)
        model.reset()
        start = time.perf_counter()
        model.eval(prompt)
        prefilled = time.perf_counter()
        for step in range(steps):
            model.eval([prompt[step % len(prompt)]])
        print(json.dumps([len(prompt) / (prefilled - start), steps / (time.perf_counter() - prefilled)]), flush=True)


def time_batches(file: str, threads: str) -> None:
    model = load(file, threads)
    options = model.context_params
    options.n_seq_max, options.n_ctx, options.kv_unified = 16, 16 * 256, False
    context = llama_cpp.llama_init_from_model(model.model, options)
    batch = llama_cpp.llama_batch_init(512, 0, 1)

    def decode(rows: list[tuple[int, int, int]], scored: bool) -> None:
        batch.n_tokens = len(rows)
        for row, (sequence, position, token) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, scored or row == len(rows) - 1
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        if status := llama_cpp.llama_decode(context, batch):
            sys.exit(f"llama_decode returned {status}")

    for line in sys.stdin:
        prompts, steps = json.loads(line)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        for sequence, prompt in enumerate(prompts):
            decode([(sequence, *each) for each in enumerate(prompt)], scored=False)
        start = time.perf_counter()
        for step in range(steps):
            decode([(number, len(each) + step, each[step % len(each)]) for number, each in enumerate(prompts)], True)
        print(len(prompts) * steps / (time.perf_counter() - start), flush=True)


{"quantize": quantize, "score": score, "time": time_requests, "batch": time_batches}[sys.argv[1]](*sys.argv[2:])
