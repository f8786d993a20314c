"""From the hidden states of texts' tokens to their vectors. No sum spans texts, so a batch changes no bit."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from llamita.model.config import Pooling
from llamita.model.packed import PackedModel

Floats = NDArray[np.float32]

MODES: dict[str, Callable[[Floats], Floats]] = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: np.add.reduce(states) / len(states),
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
    "GELU": lambda x: x * np.vectorize(lambda each: math.erfc(-each / 2**0.5) / 2, "f")(x),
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
        self, texts: Sequence[Floats], dimensions: int, normalized: bool, logits: bool = False
    ) -> Floats:
        """A row for each. With `logits`, a reranker leaves out its last activation, as a classifier always does."""
        if (gain := self._vectors.get("final_norm")) is not None:
            texts = [self._rms_norm(states) * gain for states in texts]
        pooled = [np.array(list(map(MODES[mode], texts))) for mode in self._pooling.modes]
        vectors: Floats = np.concatenate(pooled, axis=1, dtype=np.float32)
        for index, dense in enumerate(self._pooling.dense):
            # Not by BLAS, whose sums depend on its threads and on the number of rows.
            weight = self._vectors[f"dense{index}"]
            vectors = np.array([np.einsum("oi,i->o", weight, each) for each in vectors])
            vectors += self._vectors[f"dense{index}_bias"] if dense.bias else 0
            if not (logits and index == len(self._pooling.dense) - 1):
                vectors = ACTIVATIONS[dense.activation](vectors)
            if dense.normed:
                vectors = self._rms_norm(vectors - vectors.mean(axis=1, keepdims=True))
                vectors *= self._vectors[f"dense{index}_norm"]
                vectors += self._vectors[f"dense{index}_norm_bias"]
        vectors = vectors[:, :dimensions]
        if normalized:
            lengths = np.sqrt(np.square(vectors).sum(axis=1, keepdims=True))
            vectors = vectors / np.maximum(lengths, 1e-12)
        return vectors

    def _rms_norm(self, rows: Floats) -> Floats:
        squares = np.square(rows).mean(axis=1, keepdims=True)
        normed: Floats = rows / np.sqrt(squares + self._epsilon)
        return normed
