"""Classifiers' heads and labels, against transformers' pipeline."""

import json
from pathlib import Path

import numpy as np
import pytest
from checkpoints import edit_json
from test_encoders import REFERENCE, TEXTS, load, refusal, save_encoder
from transformers import AutoModelForSequenceClassification, pipeline

from llamita.model.pooling import probabilities
from llamita.model.sources.bert_config import parse_bert_config
from llamita.model.sources.classifier import classifier_of, is_classifier
from llamita.model.sources.config_json import read_config
from llamita.server.cli import main

BIASES = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)


def save_classifier(folder, family="bert", **config):
    return save_encoder(folder, family, AutoModelForSequenceClassification, **config)


def probs(llm, texts):
    return np.array([each.probs for each in llm.classify(texts)])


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
    for ours, found in zip(llm.classify(TEXTS), theirs(TEXTS, top_k=None), strict=True):
        expected = {each["label"]: each["score"] for each in found}
        assert dict(zip(ours.labels, ours.probs, strict=True)) == pytest.approx(expected, abs=5e-3)
    assert read_config(tmp_path).task == ("rerank" if len(expected) == 1 else "classify")


@pytest.mark.parametrize("family", ["distilbert", "modernbert"])
def test_by_default_a_classifier_is_exact_and_the_same_alone_and_packed(tmp_path, family):
    folder = save_classifier(tmp_path / "model", family, num_labels=3)
    llm, texts = load(folder), [*TEXTS, *"abcdefghijklmnopqrstuvwxyz"]
    together = probs(llm, texts)
    np.testing.assert_allclose(together, probs(load(folder, **REFERENCE), texts), atol=5e-3)
    assert np.array_equal(together, [llm.classify(text).probs for text in texts])
    assert main(["pack", str(folder), "--device=cpu", f"--out={tmp_path / 'packed'}"]) == 0
    assert np.array_equal(together, probs(load(tmp_path / "packed", threads=3), texts))


@pytest.mark.parametrize(
    ("name", "fields", "labels"),
    [
        (
            "distilbert-base-uncased-finetuned-sst-2-english",
            {"layers": 6, "hidden": 768, "intermediate": 3072, "norm_epsilon": 1e-12},
            ("NEGATIVE", "POSITIVE"),
        ),
        (
            "nli-MiniLM2-L6-H768",
            {"max_context": 512, "first_position": 2, "token_types": 1},
            ("contradiction", "entailment", "neutral"),
        ),
        (
            "granite-embedding-small-english-r2",
            {"sliding_layers": (1, 2, 4, 5, 7, 8, 10, 11), "window": 65, "max_context": 8192}
            | {"rope_theta": 80000, "sliding_rope_theta": 10000},
            None,
        ),
    ],
)
def test_published_configs(name, fields, labels):
    stated = json.loads((Path(__file__).with_name("configs") / f"{name}.json").read_text())
    config = parse_bert_config(stated)
    assert {field: getattr(config, field) for field in fields} == fields
    assert (classifier_of(config, stated).labels if is_classifier(stated) else None) == labels


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_activation": "silu"}, "hidden_activation is 'silu'"),
        ({"classifier_pooling": "max"}, "classifier_pooling is 'max'"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "rope_type is 'yarn'"),
        ({"norm_bias": False}, "which norm_bias in config.json leaves out"),
        ({"attention_bias": False}, "which attention_bias in config.json leaves out"),
        ({"num_hidden_layers": 1}, "has layer 1, which num_hidden_layers"),
    ],
)
def test_a_modernbert_that_is_not_covered_is_refused_by_name(tmp_path, changes, words):
    edit_json(save_classifier(tmp_path, "modernbert", **BIASES) / "config.json", **changes)
    assert words in refusal(tmp_path)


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
            "head has 2 labels, but id2label or num_labels in config.json gives 3",
        ),
        ({"id2label": {"0": 1, "1": "1"}}, "id2label has '1' 2 times"),
    ],
)
def test_labels_that_cannot_be_used_are_refused_by_name(tmp_path, changes, words):
    edit_json(save_classifier(tmp_path) / "config.json", **changes)
    assert words in refusal(tmp_path)
