"""ONNX Runtime GenAI in process, greedy. The peer's own Python runs this file."""

import json
import subprocess
import sys
import time
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import encoders
import numpy as np
import onnxruntime
import onnxruntime_genai
from jobs import THREADS, serve

OPTIONS = ("accuracy_level=4", "block_size=32", "prune_lm_head=true")


@lru_cache(maxsize=1)
def load(folder: str) -> onnxruntime_genai.Model:
    config = onnxruntime_genai.Config(folder)
    threads = {"session_options": {"intra_op_num_threads": THREADS}}
    config.overlay(json.dumps({"model": {"decoder": threads}}))
    return onnxruntime_genai.Model(config)


def generator(folder: str, length: int) -> onnxruntime_genai.Generator:
    options = onnxruntime_genai.GeneratorParams(load(folder))
    options.set_search_options(max_length=length + 1, min_length=length + 1, do_sample=False)
    return onnxruntime_genai.Generator(load(folder), options)


def convert(checkpoint: str, format: str, out: str) -> None:
    with TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", checkpoint]
        command += ["-o", out, "-c", cache, "-p", format, "-e", "cpu", "--extra_options", *OPTIONS]
        subprocess.run(command, check=True)


def save_logits(folder: str, windows: list[list[int]], out: str) -> None:
    """A token at a time, since its head scores only the last."""
    logits = []
    for window in windows:
        running = generator(folder, len(window))
        for token in window[:-1]:
            running.append_tokens([token])
            logits.append(np.array(running.get_logits()).reshape(-1))
    np.save(out, np.stack(logits))


def rates(folder: str, prompt: list[int], steps: int) -> tuple[float, float]:
    """Tokens a second in prefill and in decode."""
    running = generator(folder, len(prompt) + steps + 1)
    start = time.perf_counter()
    running.append_tokens(prompt)
    running.generate_next_token()
    prefilled = time.perf_counter()
    for _ in range(steps):
        running.generate_next_token()
    return len(prompt) / (prefilled - start), steps / (time.perf_counter() - prefilled)


def convert_encoder(checkpoint: str, format: str, calibration: list[str], out: str) -> None:
    """Fused, and then quantized with activations scaled at run time."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    with TemporaryDirectory() as folder:
        encoders.export(checkpoint, file := f"{folder}/model.onnx")
        optimize_model(file).save_model_to_file(file)
        # Without VNNI, its sums of full bytes saturate, and its manual says to give up a bit.
        narrow = "vnni" not in Path("/proc/cpuinfo").read_text()
        options = {"DefaultTensorType": 1}
        quantize_dynamic(file, out, per_channel=True, reduce_range=narrow, extra_options=options)


@lru_cache(maxsize=1)
def load_encoder(file: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return onnxruntime.InferenceSession(file, options)


def embed(file: str, checkpoint: str, texts: list[str], size: int) -> object:
    session = load_encoder(file)
    return encoders.timed(lambda inputs: session.run(None, inputs)[0], checkpoint, texts, size)


if __name__ == "__main__":
    serve(convert, save_logits, rates, convert_encoder, embed)
