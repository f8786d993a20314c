"""From the hidden states of a text's tokens to its vector. Each text is done alone, so its batch changes no bit."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from llamita.model.config import Pooling
from llamita.model.packed import PackedModel

Floats = NDArray[np.float32]

MODES: dict[str, Callable[[Floats], Floats]] = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1)),
}
# By their names in torch.nn.
ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "SiLU": lambda x: x * ACTIVATIONS["Sigmoid"](x),
    "GELU": lambda x: x * np.array([math.erfc(-each / 2**0.5) / 2 for each in x.tolist()], x.dtype),
}


def probabilities(pooling: Pooling, logits: Floats) -> Floats:
    """Of one text's labels. A regression's values stay as they are."""
    if pooling.link == "softmax":
        weights: Floats = np.exp(logits - logits.max())
        weights /= weights.sum()
        return weights
    return ACTIVATIONS["Sigmoid"](logits) if pooling.link == "sigmoid" else logits


class Pooler:
    def __init__(self, model: PackedModel) -> None:
        assert model.config.pooling
        self._pooling = model.config.pooling
        self._epsilon = model.config.norm_epsilon
        self._vectors = {
            name: vector.cpu().numpy()
            for name, vector in model.vectors.items()
            if name.startswith(("dense", "final_norm"))
        }

    def __call__(
        self, states: Floats, dimensions: int, normalized: bool, logits: bool = False
    ) -> Floats:
        """With `logits`, a reranker leaves out its last activation, as a classifier always does."""
        if (gain := self._vectors.get("final_norm")) is not None:
            squares = np.square(states).mean(axis=1, keepdims=True)
            states = states / np.sqrt(squares + self._epsilon) * gain
        pooled = [MODES[mode](states) for mode in self._pooling.modes]
        vector: Floats = np.concatenate(pooled, dtype=np.float32)
        for index, dense in enumerate(self._pooling.dense):
            # Not by BLAS, whose sums depend on its threads.
            vector = np.einsum("oi,i->o", self._vectors[f"dense{index}"], vector)
            vector += self._vectors[f"dense{index}_bias"] if dense.bias else 0
            if not (logits and index == len(self._pooling.dense) - 1):
                vector = ACTIVATIONS[dense.activation](vector)
            if dense.normed:
                vector = (vector - vector.mean()) / np.sqrt(vector.var() + self._epsilon)
                vector *= self._vectors[f"dense{index}_norm"]
                vector += self._vectors[f"dense{index}_norm_bias"]
        vector = vector[:dimensions]
        if normalized:
            vector = vector / max(np.sqrt(np.square(vector).sum()), 1e-12)
        return vector
