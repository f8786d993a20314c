"""Embedders and rerankers, against sentence-transformers."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from checkpoints import edit_json, random_llama, save_sentencepiece
from published import EMBEDDER, RERANKER
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer
from varied_texts import varied_texts

from llamita import LLM
from llamita.kernels.errors import LlamitaError
from llamita.model.sources.hub import locate
from llamita.server.cli import main

CUT = {"truncate_prompt_tokens": -1}
REFERENCE = {"weights": "bf16", "attention": "sdpa", "linear": "reference", "kv_format": "bf16"}
TEXTS = ["a", "Licensed under the Apache License.", "the terms of this work " * 9]
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 80,
}
OWN_KEYS = {
    "distilbert": {"hidden_dim": 72},
    "modernbert": {"local_attention": 12, "local_rope_theta": 30.0}
    | dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0
    ),
}


def cosines(ours, theirs):
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return (ours * theirs).sum(axis=1) / lengths


def scores(llm, query, documents, **options):
    ranked = llm.rerank(query, documents, **options)
    return np.array([each.score for each in sorted(ranked, key=lambda each: each.index)])


def load(model, **settings):
    return LLM(model, progress=False, **{"device": "cpu", "threads": 1} | settings)


def refusal(model):
    with pytest.raises(LlamitaError) as error:
        load(model)
    return str(error.value)


def save_encoder(folder, family="bert", kind=AutoModel, **config):
    """With MiniLM's tokenizer, and no tensor left at its initial one or zero."""
    torch.manual_seed(0)
    config = SHAPE | OWN_KEYS.get(family, {}) | config
    model = kind.from_config(AutoConfig.for_model(family, vocab_size=30522, **config))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if name.lower().endswith("norm.weight") else 0, 0.15)
        parameter.data.copy_(parameter.bfloat16())  # so that bf16 holds it exactly
    model.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(locate(EMBEDDER), model_max_length=64)
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(base, folder, pooling, *after, **options):
    transformer = modules.Transformer(str(base))
    pool = modules.Pooling(transformer.get_embedding_dimension(), pooling)
    model = SentenceTransformer(modules=[transformer, pool, *after], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def minilm(tmp_path):
    return shutil.copytree(locate(EMBEDDER), tmp_path / "minilm")


@pytest.mark.parametrize("name", [EMBEDDER, "intfloat/e5-small-v2"])
def test_a_published_embedder_agrees_by_default(name):
    texts = varied_texts(500)
    theirs = SentenceTransformer(str(locate(name)), device="cpu").encode(texts, batch_size=8)
    ours = LLM(name, progress=False).embed(texts, **CUT)
    assert cosines(ours, theirs).min() >= 0.999
    on_torch = LLM(name, progress=False, attention="sdpa", linear="reference")
    assert cosines(on_torch.embed(texts[:20], **CUT), theirs[:20]).min() >= 0.999
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), 1, rtol=1e-5)


def test_a_published_reranker_agrees_by_default():
    llm, model = LLM(RERANKER, progress=False), CrossEncoder(str(locate(RERANKER)), device="cpu")
    documents = varied_texts(100)
    queries = (
        "who may grant a patent license?",
        "Где живут ламы?",
        "save a tokenizer",
        documents[25],
    )
    ours = np.concatenate([scores(llm, query, documents, **CUT) for query in queries])
    theirs = model.predict([(query, each) for query in queries for each in documents], batch_size=8)
    assert np.corrcoef(ours, theirs)[0, 1] >= 0.999
    assert np.abs(ours - theirs).mean() < 0.1


def test_a_vector_is_the_same_alone_and_in_any_batch():
    texts = varied_texts(80)
    llm = load(EMBEDDER)
    alone = np.array([llm.embed(text, **CUT) for text in texts])
    assert np.array_equal(llm.embed(texts, **CUT), alone)
    other = load(EMBEDDER, threads=3, max_batch=5)
    assert np.array_equal(other.embed(texts[::-1], **CUT)[::-1], alone)


@pytest.mark.parametrize(
    "pooling",
    ["cls", "mean", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens", ("cls", "mean")],
)
def test_each_pooling(bert, tmp_path, pooling):
    theirs = save_embedder(bert, tmp_path, pooling).encode(TEXTS)
    np.testing.assert_allclose(
        load(tmp_path, **REFERENCE).embed(TEXTS), theirs, atol=0.02, rtol=0.01
    )


@pytest.mark.parametrize(
    ("family", "backends"),
    [
        *product(("bert", "roberta", "xlm-roberta", "distilbert", "modernbert"), (REFERENCE, {})),
        *product(("bert", "roberta", "modernbert"), [{"attention": "triton", "linear": "triton"}]),
    ],
    ids=str,
)
def test_dense_layers_a_prompt_and_normalization(tmp_path, family, backends):
    base = save_encoder(tmp_path / "base", family)
    after = modules.Dense(64, 48), modules.Dense(48, 20, False, torch.nn.Identity())
    prompt = {"prompts": {"find": "query: "}, "default_prompt_name": "find"}
    model = save_embedder(base, tmp_path / "model", "mean", *after, modules.Normalize(), **prompt)
    llm = load(tmp_path / "model", **backends)
    np.testing.assert_allclose(llm.embed(TEXTS), model.encode(TEXTS), atol=0.02)
    shortened = model.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(llm.embed(TEXTS, dimensions=8), shortened, atol=0.03)


def test_a_decoder_with_pooling_takes_a_text_longer_than_a_step(tmp_path):
    base = tmp_path / "base"
    random_llama("qwen3", head_dim=16, max_position_embeddings=2048).model.save_pretrained(base)
    save_sentencepiece(base)
    edit_json(base / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="</s>", add_eos_token=True)
    tokenizer.save_pretrained(base)
    model = save_embedder(base, tmp_path / "model", "lasttoken", modules.Normalize())
    texts = [*TEXTS, "the terms of this work " * 100, "b"]
    assert len(tokenizer.encode(texts[3])) > 512
    assert (
        cosines(load(tmp_path / "model", **REFERENCE).embed(texts), model.encode(texts)).min()
        > 0.9999
    )
    llm = load(tmp_path / "model")
    assert cosines(llm.embed(texts), model.encode(texts)).min() > 0.995
    assert np.array_equal(llm.embed(texts), [llm.embed(text) for text in texts])


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "distilbert", "modernbert"])
def test_a_reranker_cuts_a_pair_as_transformers_does(tmp_path, family):
    save_encoder(tmp_path, family, AutoModelForSequenceClassification, num_labels=1)
    llm, model = load(tmp_path, **REFERENCE), CrossEncoder(str(tmp_path), device="cpu")
    documents = [*TEXTS, "one two three " * 40]
    for query in documents:
        theirs = model.predict([(query, each) for each in documents])
        np.testing.assert_allclose(scores(llm, query, documents, **CUT), theirs, atol=2e-3)


@pytest.mark.parametrize("name", [EMBEDDER, RERANKER])
def test_a_packed_folder_gives_the_same(name, tmp_path):
    assert main(["pack", name, "--device=cpu", f"--out={tmp_path / 'packed'}"]) == 0
    first, second = (
        llm.embed(TEXTS) if name == EMBEDDER else scores(llm, "terms", TEXTS)
        for llm in (load(name), load(tmp_path / "packed"))
    )
    assert np.array_equal(first, second)


def test_a_vocabulary_file_alone_will_do(minilm):
    (minilm / "tokenizer.json").unlink()
    vocab = AutoTokenizer.from_pretrained(locate(EMBEDDER)).get_vocab()
    (minilm / "vocab.txt").write_text("\n".join(sorted(vocab, key=vocab.get)), encoding="utf-8")
    texts = varied_texts(30)
    assert np.array_equal(load(minilm).embed(texts, **CUT), load(EMBEDDER).embed(texts, **CUT))


def test_changed_pooling_is_not_served_from_the_cache(minilm):
    before = load(minilm).embed(TEXTS)
    flags = {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}
    edit_json(minilm / "1_Pooling/config.json", **flags)
    assert cosines(before, load(minilm).embed(TEXTS)).min() < 0.9


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": False}, "pooling is not stated"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "the pooling is median"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type is 'alibi'"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "which is never run"),
        ("config.json", {"model_type": "mpnet", "architectures": ["MPNetModel"]}, "is MPNetModel"),
        ("config_sentence_transformers.json", {"default_prompt_name": "q"}, "which prompts lacks"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(minilm, file, changes, words):
    edit_json(minilm / file, **changes)
    assert words in refusal(minilm)


def test_pooling_is_never_guessed(bert, minilm):
    assert "the pooling is unknown" in refusal(bert)
    listed = json.loads((minilm / "modules.json").read_text())
    unknown = {"type": "sentence_transformers.models.LSTM", "path": "3_LSTM"}
    (minilm / "modules.json").write_text(json.dumps([*listed, unknown]))
    assert "lists Transformer Pooling Normalize LSTM" in refusal(minilm)
