"""From the config.json of a `...ForSequenceClassification` to its head and its labels."""

from typing import Any, Literal

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config, Dense, Pooling
from llamita.model.files import count

PROBLEMS = ("single_label_classification", "multi_label_classification", "regression")
MOST_LABELS = 1 << 20  # so that a wrong num_labels cannot use up the memory


def is_classifier(stated: dict[str, Any]) -> bool:
    return "ForSequenceClassification" in str(stated.get("architectures"))


def classifier_of(config: Config, stated: dict[str, Any]) -> Pooling:
    raw = {name: value for name, value in stated.items() if value is not None}
    labels = _labels(raw)
    dense = Dense(config.hidden, True, "Tanh"), Dense(len(labels), True, "Identity")
    link = _link(raw.get("problem_type"), len(labels))
    return Pooling("classify", ("cls",), dense, len(labels), labels=labels, link=link)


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
    return tuple(map(str, labels))


def _link(problem: object, labels: int) -> Literal["softmax", "sigmoid", "none"]:
    """As transformers' pipeline chooses it."""
    if problem not in (None, *PROBLEMS):
        raise LlamitaError(f"problem_type is {problem!r}; supported are {', '.join(PROBLEMS)}")
    if problem == "regression":
        return "none"
    return "sigmoid" if problem == "multi_label_classification" or labels == 1 else "softmax"
