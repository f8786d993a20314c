"""From the config.json of a `...ForSequenceClassification` to its head and its labels."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config, Dense, Pooling
from llamita.model.families import bert, modernbert
from llamita.model.utils.json_files import count, flag, without_nulls

PROBLEMS = ("single_label_classification", "multi_label_classification", "regression")
# Every head is two dense layers, under each family's own names.
HEAD_MODULES = {
    **dict.fromkeys(
        ("pooler.dense", "classifier.dense", "pre_classifier", "head.dense"), "dense.0"
    ),
    "head.norm": "dense.0.norm",
    **dict.fromkeys(("classifier", "classifier.out_proj"), "dense.1"),
}
HEAD_ACTIVATIONS = {"gelu": "GELU", "silu": "SiLU", "relu": "ReLU", "tanh": "Tanh"}
MOST_LABELS = 1 << 20  # so that a wrong num_labels cannot use up the memory


def is_classifier(stated: dict[str, Any]) -> bool:
    return "ForSequenceClassification" in str(stated.get("architectures"))


def classifier_of(config: Config, stated: dict[str, Any]) -> Pooling:
    raw = without_nulls(stated)
    labels = _labels(raw)
    mode, first = _head(config, raw)
    dense = first, Dense(len(labels), True, "Identity")
    link = _link(_one_of(raw, "problem_type", *PROBLEMS), len(labels))
    return Pooling("classify", (mode,), dense, len(labels), labels=labels, link=link)


def check_labels(pooling: Pooling, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Against the checkpoint's head."""
    shape, stated = shapes.get("dense.1.weight"), len(pooling.labels)
    if stated and shape and shape[0] != stated:
        problem = f"the checkpoint's head has {shape[0]} labels"
        raise LlamitaError(f"{problem}, but id2label or num_labels in config.json gives {stated}")


def _head(config: Config, raw: dict[str, Any]) -> tuple[str, Dense]:
    """Its pooling, and its first layer."""
    if config.architecture != modernbert.ARCHITECTURE:
        activation = "ReLU" if config.architecture == bert.DISTILBERT else "Tanh"
        return "cls", Dense(config.hidden, True, activation)
    mode = _one_of(raw, "classifier_pooling", "cls", "mean")
    activation = HEAD_ACTIVATIONS[_one_of(raw, "classifier_activation", *HEAD_ACTIVATIONS)]
    return mode, Dense(config.hidden, flag(raw, "classifier_bias"), activation, normed=True)


def _labels(raw: dict[str, Any]) -> tuple[str, ...]:
    if "id2label" not in raw:
        if (number := count(raw, "num_labels", 2)) > MOST_LABELS:
            raise LlamitaError(f"num_labels is {number}, and the most is {MOST_LABELS}")
        return tuple(f"LABEL_{index}" for index in range(number))
    names = raw["id2label"]
    if not (isinstance(names, dict) and names):
        raise LlamitaError(f"id2label must be an object that names each label, not {names!r}")
    labels = [names.get(str(index)) for index in range(len(names))]
    for index, label in enumerate(labels):
        if not isinstance(label, str | int | float):  # a dataset's labels are often numbers
            raise LlamitaError(f"id2label has {len(names)} labels, and no name for label {index}")
    label, times = Counter(map(str, labels)).most_common(1)[0]
    if times > 1:
        raise LlamitaError(f"id2label has {label!r} {times} times: give each label its own name")
    return tuple(map(str, labels))


def _link(problem: str, labels: int) -> Literal["softmax", "sigmoid", "none"]:
    """As transformers' pipeline chooses it."""
    if problem == "regression":
        return "none"
    return "sigmoid" if problem == "multi_label_classification" or labels == 1 else "softmax"


def _one_of(raw: dict[str, Any], name: str, *supported: str) -> str:
    """The first is the default."""
    if (value := raw.get(name, supported[0])) not in supported:
        raise LlamitaError(f"{name} is {value!r}; supported are {', '.join(supported)}")
    return str(value)
