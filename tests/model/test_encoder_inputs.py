"""Prompts and templates of embedders, against sentence-transformers, and the order in which requests run."""

import random

import numpy as np
import pytest
from checkpoints import edit_json, random_llama, save_sentencepiece
from other_families import GEMMA
from published import EMBEDDER
from test_encoders import (
    REFERENCE,
    TEXTS,
    cosines,
    load,
    refusal,
    save_embedder,
    save_encoder,
)
from tokenizers import Tokenizer
from transformers import AutoTokenizer
from varied_texts import varied_texts

from llamita.model.config import Config
from llamita.model.sources.config_json import parse_config
from llamita.model.sources.hub import locate
from llamita.model.tokenizer.words import WordCache
from llamita.server.engine import RequestError
from llamita.server.requests.caller import Caller
from llamita.server.requests.pooling import EmbedRequest

FLAT = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}The end"
STRUCTURED = FLAT.replace("m.content", "m.content[0].text")


def embedder(folder, **settings):
    return load(folder, **REFERENCE | settings)._models.encoder(None, "embed")


def submit(model, texts, **fields):
    job = model.maker.make(EmbedRequest.model_validate({"input": texts, **fields}), Caller())
    model.engine.add(job)
    return job


def embed(model, texts, **fields):
    job = submit(model, texts, **fields)
    while model.engine.busy:
        model.engine.step()
    return np.array(job.vectors)


def save_decoder(folder, template=None, **options):
    base = folder / "base"
    random_llama("qwen3", head_dim=16, max_position_embeddings=2048).model.save_pretrained(base)
    save_sentencepiece(base)
    edit_json(base / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="</s>", add_eos_token=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(base)
    return save_embedder(base, folder / "model", "lasttoken", **options)


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompted")
    prompts = {"query": "query: ", "passage": "passage: ", "Clustering": "group these "}
    theirs = save_embedder(save_encoder(folder / "base"), folder / "model", "mean", prompts=prompts)
    return folder / "model", embedder(folder / "model"), theirs


@pytest.mark.parametrize(
    ("fields", "as_theirs"),
    [
        ({}, {}),
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
        ({"input_type": "search_query"}, {"prompt_name": "query"}),
        ({"input_type": "document"}, {"prompt_name": "passage"}),
        ({"task": "retrieval.passage"}, {"prompt_name": "passage"}),
        ({"input_type": "clustering"}, {"prompt_name": "Clustering"}),
        ({"prompt": "find "}, {"prompt": "find "}),
        ({"normalize": True}, {"normalize_embeddings": True}),
    ],
    ids=str,
)
def test_the_models_own_prompts(prompted, fields, as_theirs):
    _, ours, theirs = prompted
    expected = theirs.encode(TEXTS, **as_theirs)
    np.testing.assert_allclose(embed(ours, TEXTS, **fields), expected, atol=0.02, rtol=0.01)


def test_a_prompt_that_cannot_be_obeyed_is_refused(prompted, tmp_path):
    folder, ours, _ = prompted
    with pytest.raises(RequestError, match=r"its prompts are .*passage"):
        embed(ours, "a", task="separation")
    with pytest.raises(RequestError, match="prompt_name and input_type disagree"):
        embed(ours, "a", prompt_name="query", input_type="document")
    save_embedder(folder.with_name("base"), tmp_path, "mean", prompts={"query": "query: "})
    edit_json(tmp_path / "1_Pooling/config.json", include_prompt=False)
    with pytest.raises(RequestError, match="input_type: this model has include_prompt false"):
        embed(embedder(tmp_path), "a", input_type="query")


@pytest.mark.parametrize("template", [FLAT, STRUCTURED], ids=["flat", "structured"])
def test_the_message_modality_goes_through_the_template(tmp_path, template):
    theirs = save_decoder(tmp_path, template, prompts={"query": "Find the work"})
    ours = embedder(tmp_path / "model")
    assert cosines(embed(ours, TEXTS), theirs.encode(TEXTS)).min() > 0.9999
    assert (
        cosines(embed(ours, TEXTS, input_type="query"), theirs.encode_query(TEXTS)).min() > 0.9999
    )
    theirs.max_seq_length = 40
    cut = embed(ours, TEXTS, truncate_prompt_tokens=40)
    assert cosines(cut, theirs.encode(TEXTS)).min() > 0.9999
    (tmp_path / "model/chat_template.jinja").unlink()
    assert "the message modality, and no chat template" in refusal(tmp_path / "model")


@pytest.mark.parametrize(("stated", "window"), [(512, 257), (257, 257), (129, 129)])
def test_an_embedding_gemmas_window_is_halved_once(stated, window):
    config = GEMMA | {"use_bidirectional_attention": True, "sliding_window": stated}
    assert parse_config(config, is_pooled=True).window == window


def test_pooling_as_earlier_releases_packed_it():
    shape = "vocab", "hidden", "intermediate", "layers", "heads", "kv_heads", "head_dim"
    pooling = {"task": "embed", "modes": ["mean"], "dense": [], "dimensions": 8, "prompt": "a"}
    config = Config.from_json(dict.fromkeys((*shape, "max_context"), 8) | {"pooling": pooling})
    assert EmbedRequest(input="b").prompt_for(config.pooling) == "a"


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_neither_short_requests_nor_long_ones_starve(prompted, tmp_path, kind):
    if kind == "decoder":
        save_decoder(tmp_path)
    model = embedder(tmp_path / "model" if kind == "decoder" else prompted[0], max_batch=4)
    alone = embed(model, TEXTS)
    text = "the terms of this work " * (200 if kind == "decoder" else 12)
    long = [submit(model, [text] * 30) for _ in range(4 if kind == "decoder" else 64)]
    model.engine.step()
    short = submit(model, TEXTS)
    for _ in range(2):
        model.engine.step()
    assert short.finish_reason == "stop"
    assert cosines(np.array(short.vectors), alone).min() > 0.9999
    for _ in range(40):
        submit(model, TEXTS * 2)
        model.engine.step()
    assert all(each.computed for each in long)
    for each in model.engine.scheduler.running:
        each.cancelled = True
    model.engine.step()
    assert not model.engine.busy and not model.engine.scheduler.pool.in_use


def test_first_texts_run_while_later_ones_are_tokenized(prompted):
    model, early = embedder(prompted[0], attention="native", linear="native"), []
    alone = embed(model, TEXTS)

    def run_dry(job):
        model.engine.add(job)
        for _ in range(5):
            model.engine.step()
        early.append(len(job.vectors))
        other = submit(model, TEXTS)
        model.engine.step()
        assert np.array_equal(other.vectors, alone) and not job.finish_reason

    job = model.maker.make(EmbedRequest(input=TEXTS * 50), Caller(), run_dry)
    while model.engine.busy:
        model.engine.step()
    assert len(early) == 1 and 0 < early[0] < 150
    assert np.array_equal(job.vectors, np.tile(alone, (50, 1)))

    with pytest.raises(RequestError, match=r"input\[150\]"):
        model.maker.make(EmbedRequest(input=TEXTS * 50 + ["a " * 99]), Caller(), model.engine.add)
    assert [each.finish_reason for each in model.engine.step()] == ["cancelled"]


def test_a_step_pools_the_last_ones_texts_and_a_failure_leaves_nothing(prompted, monkeypatch):
    model = prompted[1]
    job = submit(model, TEXTS * 50)
    model.engine.step()
    first = job.ended
    assert first and not job.vectors
    model.engine.step()
    assert len(job.vectors) == first < job.ended
    with monkeypatch.context() as patch:
        patch.setattr(model.engine.runner, "run", lambda *_, **__: 1 / 0)
        assert model.engine.step() == [job] and job.finish_reason == "error"
    assert model.engine.step() == [] and not model.engine.scheduler.pool.in_use


@pytest.mark.parametrize("lowercase", [True, False])
@pytest.mark.parametrize("added", [[], ["Llamá"], ["new york"], ["\u7f8a\u9a7c"]], ids=ascii)
def test_cached_words_give_the_tokenizers_own_tokens(added, lowercase):
    tokenizer = Tokenizer.from_file(str(locate(EMBEDDER) / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.normalizer.lowercase = lowercase
    tokenizer.add_tokens(added)
    pieces = [*" " * 8, *"aE7.'#\t\n\0\u00a0\u0301\u03a3\u7f8a\u9a7c\ufffd"]
    pieces += ["[SEP]", "[sep]", "new", "York", "llama"]
    dice, words = random.Random(0), WordCache(tokenizer)
    texts = ["".join(dice.choices(pieces, k=12)) for _ in range(1000)]
    texts += [f"a{chr(code)}b" for code in range(256)]
    for text in [*texts, *varied_texts(30), "New York", "", "a" * 200]:
        assert list(words.encode(text)) == tokenizer.encode(text, add_special_tokens=False).ids
