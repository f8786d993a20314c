"""What the drivers of ONNX Runtime and OpenVINO share, for a classifier, or an embedder with mean or cls pooling."""

import json
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

Inputs = dict[str, np.ndarray]
Text = str | list[str]  # or a pair


@cache
def stated(checkpoint: str, file: str = "config.json") -> dict[str, Any]:
    return json.loads(Path(checkpoint, file).read_text())


def classifies(checkpoint: str) -> bool:
    return "ForSequenceClassification" in stated(checkpoint)["architectures"][0]


def input_names(checkpoint: str) -> list[str]:
    has_types = stated(checkpoint).get("type_vocab_size", 0) > 1
    return ["input_ids", "attention_mask", *["token_type_ids"] * has_types]


def export(checkpoint: str, out: str) -> None:
    """Its output is a classifier's logits, or else the states."""
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification

    class Plain(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            kind = AutoModelForSequenceClassification if classifies(checkpoint) else AutoModel
            self.model = kind.from_pretrained(checkpoint, attn_implementation="eager").float()

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            named = dict(zip(names, inputs, strict=True))
            mask = (1.0 - named["attention_mask"].unsqueeze(1).unsqueeze(2).float()) * -10000.0
            if self.model.config.model_type == "modernbert":
                positions = torch.arange(mask.shape[-1])
                is_far = (positions[:, None] - positions).abs() > self.model.config.sliding_window
                mask = {"full_attention": mask, "sliding_attention": mask - 10000.0 * is_far}
            return self.model(**named | {"attention_mask": mask})[0]

    names = input_names(checkpoint)
    sample = tuple(torch.ones(2, 8, dtype=torch.int64) for _ in names)
    axes = {name: {0: "texts", 1: "tokens"} for name in names}
    torch.onnx.export(
        Plain().eval(), sample, out, input_names=names, dynamic_axes=axes, dynamo=False
    )


@cache
def tokenizer_of(checkpoint: str) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def batches(checkpoint: str, texts: list[Text], size: int) -> Iterator[tuple[list[int], Inputs]]:
    """Sorted by length, so that there is little padding."""
    encoded = tokenizer_of(checkpoint).encode_batch_fast(texts)
    order = sorted(range(len(texts)), key=lambda index: len(encoded[index]))
    for first in range(0, len(order), size):
        indices = order[first : first + size]
        ids, mask, types = np.zeros((3, len(indices), len(encoded[indices[-1]])), np.int64)
        for row, text in enumerate(encoded[index] for index in indices):
            real = row, slice(len(text))
            ids[real], mask[real], types[real] = text.ids, 1, text.type_ids
        yield indices, dict(zip(input_names(checkpoint), (ids, mask, types), strict=False))


def pooled(checkpoint: str, output: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Probabilities, or vectors of any length."""
    if classifies(checkpoint):
        return np.exp(output) / np.exp(output).sum(axis=1, keepdims=True)
    if stated(checkpoint, "1_Pooling/config.json").get("pooling_mode_cls_token"):
        return output[:, 0]
    return np.einsum("btd,bt->bd", output, mask.astype(np.float32))


def timed(
    run: Callable[[Inputs], np.ndarray], checkpoint: str, texts: list[Text], size: int
) -> tuple[float, list[list[float]]]:
    """Texts a second, and their vectors."""
    tokenizer_of(checkpoint)
    start, vectors = time.perf_counter(), {}
    for indices, inputs in batches(checkpoint, texts, size):
        results = pooled(checkpoint, run(inputs), inputs["attention_mask"])
        vectors.update(zip(indices, results, strict=True))
    rate = len(texts) / (time.perf_counter() - start)
    return rate, [vectors[index].tolist() for index in range(len(texts))]
