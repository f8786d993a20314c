"""OpenVINO GenAI in process, greedy. The peer's own Python runs this file."""

import subprocess
import sys
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import encoders
import numpy as np
import openvino
import openvino_genai
from jobs import THREADS, serve

WEIGHTS = {"int8": ["int8"], "int4": ["int4", "--group-size", "64", "--ratio", "1"]}


@lru_cache(maxsize=1)
def load(folder: str) -> openvino_genai.LLMPipeline:
    return openvino_genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=THREADS)


def convert(checkpoint: str, format: str, out: str) -> None:
    command = [
        Path(sys.executable).with_name("optimum-cli"),
        "export",
        "openvino",
        "-m",
        checkpoint,
    ]
    command += ["--task", "text-generation-with-past", "--weight-format", *WEIGHTS[format], out]
    subprocess.run(command, check=True)


def save_logits(folder: str, windows: list[list[int]], out: str) -> None:
    """GenAI gives no logits, so these come from the runtime under it."""
    model = openvino.Core().compile_model(f"{folder}/openvino_model.xml", "CPU")
    logits = []
    for window in windows:
        ids = np.array([window[:-1]])
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size)[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        logits.append(model.create_infer_request().infer(inputs)["logits"][0].copy())
    np.save(out, np.concatenate(logits))


def rates(folder: str, prompt: list[int], steps: int) -> tuple[float, float]:
    """Tokens a second in prefill and in decode, by its own clock."""
    ids = openvino.Tensor(np.array([prompt]))
    figures = (
        load(folder)
        .generate(ids, max_new_tokens=steps, ignore_eos=True, do_sample=False)
        .perf_metrics
    )
    return 1e3 * len(prompt) / figures.get_ttft().mean, 1e3 / figures.get_tpot().mean


def convert_encoder(checkpoint: str, format: str, calibration: list[str], out: str) -> None:
    """In int8, activations are quantized too, by NNCF."""
    import nncf

    with TemporaryDirectory() as folder:
        encoders.export(checkpoint, file := f"{folder}/model.onnx")
        model = openvino.convert_model(file)
        if format == "int8":
            sample = nncf.Dataset(
                [each for _, each in encoders.batches(checkpoint, calibration, 1)]
            )
            model = nncf.quantize(model, sample, model_type=nncf.ModelType.TRANSFORMER)
        openvino.save_model(model, f"{out}/model.xml")


@lru_cache(maxsize=1)
def load_encoder(folder: str) -> openvino.CompiledModel:
    options = {"INFERENCE_NUM_THREADS": THREADS}
    return openvino.Core().compile_model(f"{folder}/model.xml", "CPU", options)


def embed(folder: str, checkpoint: str, texts: list[str], size: int) -> object:
    model = load_encoder(folder)
    return encoders.timed(lambda inputs: model(inputs)[0], checkpoint, texts, size)


if __name__ == "__main__":
    serve(convert, save_logits, rates, convert_encoder, embed)
