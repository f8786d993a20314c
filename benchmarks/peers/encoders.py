"""What the drivers of ONNX Runtime and OpenVINO share, for an embedder with mean pooling."""

import time
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from tokenizers import Tokenizer

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
Inputs = dict[str, np.ndarray]


def export(checkpoint: str, out: str) -> None:
    import torch
    from transformers import AutoModel

    class States(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModel.from_pretrained(checkpoint, attn_implementation="eager")

        def forward(
            self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor
        ) -> torch.Tensor:
            additive = (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
            embedded = self.model.embeddings(input_ids=ids, token_type_ids=types)
            return self.model.encoder(embedded, attention_mask=additive)[0]

    sample = tuple(torch.ones(2, 8, dtype=torch.int64) for _ in INPUTS)
    axes = {name: {0: "texts", 1: "tokens"} for name in INPUTS}
    torch.onnx.export(
        States().eval(), sample, out, input_names=INPUTS, dynamic_axes=axes, dynamo=False
    )


@cache
def tokenizer_of(checkpoint: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(f"{checkpoint}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def batches(checkpoint: str, texts: list[str], size: int) -> Iterator[tuple[list[int], Inputs]]:
    """Sorted by length, so that there is little padding."""
    tokens = [each.ids for each in tokenizer_of(checkpoint).encode_batch_fast(texts)]
    order = sorted(range(len(texts)), key=lambda index: len(tokens[index]))
    for first in range(0, len(order), size):
        indices = order[first : first + size]
        ids, mask, types = np.zeros((3, len(indices), len(tokens[indices[-1]])), np.int64)
        for row, index in enumerate(indices):
            ids[row, : len(tokens[index])] = tokens[index]
            mask[row, : len(tokens[index])] = 1
        yield indices, dict(zip(INPUTS, (ids, mask, types), strict=True))


def timed(
    run: Callable[[Inputs], np.ndarray], checkpoint: str, texts: list[str], size: int
) -> tuple[float, list[list[float]]]:
    """Texts a second, and their vectors."""
    start, vectors = time.perf_counter(), {}
    for indices, inputs in batches(checkpoint, texts, size):
        sums = np.einsum("btd,bt->bd", run(inputs), inputs["attention_mask"].astype(np.float32))
        vectors.update(zip(indices, sums, strict=True))
    rate = len(texts) / (time.perf_counter() - start)
    return rate, [vectors[index].tolist() for index in range(len(texts))]
