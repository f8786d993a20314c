"""Classifiers' heads and labels, against transformers' pipeline."""

import numpy as np
import pytest
from checkpoints import edit_json
from test_encoders import REFERENCE, TEXTS, load, refusal, save_encoder
from transformers import AutoModelForSequenceClassification, pipeline

from llamita.kernels.memory.batch import Chunk
from llamita.model.pooling import Pooler, probabilities
from llamita.model.sources.config_json import read_config

BIASES = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)


def save_classifier(folder, family="bert", **config):
    return save_encoder(folder, family, AutoModelForSequenceClassification, **config)


def classified(llm, text):
    (model,) = llm._models
    runner, tokens = model.engine.runner, model.engine.text.tokenizer.encode(text)
    pooling = runner.config.pooling
    states = runner.run([Chunk(tokens, 0, range(2), 0)], [0] * len(tokens)).states
    (logits,) = Pooler(runner.parameters)([states], pooling.dimensions, False, logits=True)
    return dict(zip(pooling.labels, probabilities(pooling, logits), strict=True))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", {}),
        ("roberta", {"id2label": {2: "maybe", 0: "no", 1: "sí"}}),
        ("bert", {"num_labels": 12, "problem_type": "multi_label_classification"}),
        ("bert", {"num_labels": 2, "problem_type": "regression"}),
        ("bert", {"num_labels": 1}),
        ("distilbert", {"num_labels": 3}),
        ("modernbert", {"num_labels": 3}),
        ("modernbert", {"classifier_pooling": "mean", "classifier_activation": "silu"} | BIASES),
    ],
    ids=str,
)
def test_labels_and_probabilities_are_the_pipelines(tmp_path, family, config):
    save_classifier(tmp_path, family, **config)
    llm, theirs = load(tmp_path, **REFERENCE), pipeline("text-classification", str(tmp_path))
    for text, found in zip(TEXTS, theirs(TEXTS, top_k=None), strict=True):
        expected = {each["label"]: each["score"] for each in found}
        assert classified(llm, text) == pytest.approx(expected, abs=5e-3)
    assert read_config(tmp_path).task == ("rerank" if len(expected) == 1 else "classify")


def test_large_logits_do_not_overflow(tmp_path):
    pooling = read_config(save_classifier(tmp_path)).pooling
    assert probabilities(pooling, np.float32([1000, -1000])).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"id2label": {"1": "a", "2": "b"}}, "id2label has 2 labels, and no name for label 0"),
        ({"id2label": ["a", "b"]}, "id2label must be an object"),
        ({"id2label": None, "num_labels": 10**12}, "num_labels is 1000000000000"),
        ({"problem_type": "ranking"}, "problem_type is 'ranking'"),
        (
            {"id2label": dict(enumerate("abc"))},
            "has shape [2, 64], but config.json implies [3, 64]",
        ),
    ],
)
def test_labels_that_cannot_be_used_are_refused_by_name(tmp_path, changes, words):
    edit_json(save_classifier(tmp_path) / "config.json", **changes)
    assert words in refusal(tmp_path)
