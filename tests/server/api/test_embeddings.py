"""/v1/embeddings and /v1/rerank, on published models."""

import numpy as np
import openai
import pytest
from published import EMBEDDER, RERANKER
from servers import wait_until

from api.calls import raw_request
from llamita import LLM
from llamita.server.engine import RequestError

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = ["Llamas live in the Andes.", "Paris is the capital of France.", "Stocks fell on Monday."]
LONG = "word " * 600
PAIR = {"query": "a", "documents": ["b", LONG]}


def answer(server, route, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def vectors(server, input, **body):
    return np.float32(
        [each["embedding"] for each in answer(server, EMBED, input=input, **body)["data"]]
    )


def test_the_sdk_floats_and_python_give_the_same_vectors(rag):
    with openai.OpenAI(base_url=f"{rag.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="embedder", input=TEXTS)
    assert [each.index for each in reply.data] == [0, 1, 2] and reply.model == "embedder"
    from_base64 = np.float32([each.embedding for each in reply.data])
    assert from_base64.shape == (3, 384)
    assert np.array_equal(from_base64, vectors(rag, TEXTS))
    assert np.array_equal(from_base64[1:2], vectors(rag, TEXTS[1]))
    assert np.array_equal(from_base64, LLM(EMBEDDER).embed(iter(TEXTS)))
    assert (from_base64 @ vectors(rag, "Where do alpacas graze?")[0]).argmax() == 0


def test_a_reply_has_usage_and_metrics(rag):
    response = rag.http.post(EMBED, json={"input": TEXTS})
    reply = response.json()
    count = sum(answer(rag, "/tokenize", model="embedder", prompt=each)["count"] for each in TEXTS)
    assert reply["usage"] == {"prompt_tokens": count, "total_tokens": count}
    timings = reply["timings"]
    assert timings["prompt_n"] == count and 0 < timings["prompt_ms"] <= timings["total_ms"]
    assert reply["backends"]["prefill"] == {"attention": ["native"], "linear": ["native"]}
    assert 30e6 < reply["memory"]["weights_bytes"] < 40e6
    record = rag.http.get(f"/stats/requests/{response.headers['x-request-id']}").json()
    assert (record["model"], record["timings"]) == ("embedder", timings)


def test_dimensions_keep_the_start_at_unit_length(rag):
    start = vectors(rag, TEXTS)[:, :32]
    expected = start / np.linalg.norm(start, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(rag, TEXTS, dimensions=32), expected, atol=1e-6)


@pytest.mark.parametrize(("limit", "words"), [(-1, 254), (10, 8)])
def test_truncation_keeps_the_start_and_the_frame(rag, limit, words):
    cut = vectors(rag, LONG, truncate_prompt_tokens=limit)
    assert np.array_equal(cut, vectors(rag, "word " * words))


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate": True}, "cat"),
        ({"truncation": True}, "cat"),
        ({"truncate": "END"}, "cat"),
        ({"truncate": "START"}, "dog"),
        ({"truncate": True, "truncation_direction": "Left"}, "dog"),
        ({"truncate_prompt_tokens": -1, "truncation_side": "left"}, "dog"),
    ],
    ids=str,
)
def test_each_spelling_of_truncation(rag, fields, kept):
    reply = answer(rag, EMBED, input=["cat " * 20000 + "dog " * 20000, "a"], **fields)
    assert reply["data"][0]["embedding"] == vectors(rag, f"{kept} " * 254)[0].tolist()
    assert reply["truncated"] == {"inputs": 1}


def test_a_prompt_outlasts_a_cut_from_the_left(rag):
    cut = vectors(rag, "cat " * 300 + "dog " * 300, prompt="query: ", truncate="START")
    assert np.array_equal(cut, vectors(rag, "query: " + "dog " * 252))


@pytest.mark.parametrize("field", ["normalize", "normalized", "use_activation"])
def test_a_vector_need_not_be_normalized(rag, field):
    raw = vectors(rag, TEXTS, **{field: False})
    lengths = np.linalg.norm(raw, axis=1, keepdims=True)
    assert lengths.min() > 2
    np.testing.assert_allclose(raw / lengths, vectors(rag, TEXTS), atol=1e-6)


def ranked(server, query, documents, **body):
    results = answer(server, RERANK, query=query, documents=documents, **body)["results"]
    return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


def test_a_long_document_is_cut_and_the_reply_says_so(rag):
    reply = answer(rag, RERANK, **PAIR)
    assert reply["truncated"] == {"documents": 1}
    assert [each["index"] for each in reply["results"] if each.get("truncated")] == [1]
    assert ranked(rag, **PAIR) == ranked(rag, "a", ["b", "word " * 508])
    assert "truncated" not in answer(rag, RERANK, query="a", documents=["word " * 508])
    results = LLM(RERANKER, progress=False).rerank(**PAIR)
    assert {each.index: each.truncated for each in results} == {0: False, 1: True}


def test_a_query_and_a_document_each_have_a_limit_and_a_side(rag):
    limits = {"max_tokens_per_query": 1, "max_tokens_per_doc": 2}
    assert ranked(rag, "a b", ["c d e"], **limits) == ranked(rag, "a", ["c d"])
    from_left = ranked(rag, "a b", ["c d e"], truncation_side="left", **limits)
    assert from_left == ranked(rag, "b", ["d e"])


def test_rank_fields(rag):
    documents = [{"title": TEXTS[0], "text": TEXTS[1], "year": 1999}, {"title": TEXTS[1]}]
    assert ranked(rag, "France", documents, rank_fields=["title"]) == ranked(
        rag, "France", TEXTS[:2]
    )
    both = ranked(rag, "France", documents, rank_fields=["year", "title"])
    assert both == ranked(rag, "France", [f"1999\n{TEXTS[0]}", TEXTS[1]])
    reply = answer(rag, RERANK, query="France", documents=documents, rank_fields=["title"], top_k=1)
    assert [each["document"] for each in reply["results"]] == documents[1:]


@pytest.mark.parametrize("route", [RERANK, "/rerank", "/v2/rerank"])
def test_rerank(rag, route):
    documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]
    results = answer(rag, route, query="capital of France", documents=documents)["results"]
    assert results[0]["index"] == 1 and results[0]["document"] == {"text": TEXTS[1]}
    scores = [each["relevance_score"] for each in results]
    assert len(scores) == 3 and scores == sorted(scores, reverse=True)
    body = {"query": "capital of France", "documents": TEXTS, "top_n": 1, "return_documents": False}
    assert answer(rag, route, **body)["results"] == [{"index": 1, "relevance_score": scores[0]}]
    assert answer(rag, route, query="nothing found", documents=[])["results"] == []


def test_a_separator_in_a_document_is_text(rag):
    def score(document):
        return answer(rag, RERANK, query="a", documents=[document])["results"][0]["relevance_score"]

    assert score("b [SEP] c") == score("b [ sep ] c")


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (EMBED, {"input": [1, 2]}, "check_embedding_ctx_length=False"),
        (EMBED, {"input": [[1, 2], [3]]}, "send text"),
        (EMBED, {"input": ["a", LONG]}, "256 tokens, and input[1] has 602"),
        (EMBED, {"input": []}, "input"),
        (EMBED, {"input": ["a", None]}, "input"),
        (EMBED, {"input": ["a"] * 2049}, "2048"),
        (EMBED, {"input": "a", "dimensions": 385}, "this model has 384"),
        (EMBED, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBED, {"input": "a", "truncate_prompt_tokens": 257}, "use 3 to 256, or -1"),
        (EMBED, {"input": "a", "model": "chat"}, "'chat' cannot embed: use 'embedder'"),
        (EMBED, {"input": LONG, "truncate": "NONE"}, "input[0] has 602"),
        (EMBED, {"input": LONG, "truncation_side": "left"}, "input[0] has 602"),
        (EMBED, {"input": "a", "truncate": "END", "truncation_side": "left"}, "disagree"),
        (EMBED, {"input": "a", "truncate": False, "truncate_prompt_tokens": 9}, "disagree"),
        (EMBED, {"input": "a", "truncate": "MIDDLE"}, "truncate"),
        (EMBED, {"input": "a", "input_type": "query"}, "input_type is 'query', and this model"),
        (EMBED, {"input": "a", "prompt_name": "query"}, "prompt_name is 'query'"),
        (EMBED, {"input": "a", "task": "retrieval.query"}, "task is 'retrieval.query'"),
        (EMBED, {"input": "a", "instruction": "Find"}, "instruction is not supported"),
        (EMBED, {"input": "a", "late_chunking": True}, "late_chunking is not supported"),
        (EMBED, {"input": "a", "output_dimension": 8}, "use dimensions"),
        (EMBED, {"input": "a", "embed_dtype": "float16"}, "embed_dtype is not supported"),
        (EMBED, {"input": "a", "prompt": LONG, "truncate": True}, "the prompt takes 600 tokens"),
        (RERANK, PAIR | {"truncate": False}, "documents[1] with the query has 604"),
        (RERANK, PAIR | {"truncation": False}, "documents[1] with the query has 604"),
        (RERANK, PAIR | {"instruction": "Find"}, "instruction is not supported"),
        (RERANK, PAIR | {"raw_scores": True}, "raw_scores is not supported"),
        (RERANK, PAIR | {"max_chunks_per_doc": 4}, "max_chunks_per_doc is not supported"),
        (RERANK, PAIR | {"rank_fields": ["title"]}, "documents[0] has none of the rank_fields"),
        (RERANK, {"query": "a", "documents": [{"title": "b"}]}, "documents[0] has no text"),
        (RERANK, {"query": "a", "documents": "b"}, "documents"),
        (RERANK, {"query": "a", "documents": ["b"], "model": "embedder"}, "use 'reranker'"),
        ("/v1/completions", {"prompt": "a", "model": "embedder"}, "use 'chat'"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals(rag, route, body, words):
    response = rag.http.post(route, json=body)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_a_server_with_no_embedder_says_so(server):
    response = server.http.post(EMBED, json={"input": "a"})
    assert response.status_code == 400 and "no model here can embed" in response.text


def test_a_large_batch_stops_no_other_request_and_ends_with_its_client(rag):
    def stats():
        return rag.http.get("/stats?model=embedder").json()

    before = stats()["requests"]["cancelled"]
    with raw_request(rag, {"input": ["word " * 250] * 2048}):
        wait_until(lambda: stats()["requests"]["running"])
        reply = answer(rag, "/v1/completions", prompt="Hi", max_tokens=20, ignore_eos=True)
        assert reply["model"] == "chat" and len(vectors(rag, TEXTS)) == 3
        assert stats()["requests"]["running"] == 1
    wait_until(lambda: not stats()["requests"]["running"])
    assert (stats()["requests"]["cancelled"], stats()["kv"]["blocks_in_use"]) == (before + 1, 0)


def test_python_names_the_bad_text_of_a_long_list():
    llm = LLM(EMBEDDER, progress=False)
    assert np.array_equal(llm.embed("alpaca", prompt="the "), llm.embed("the alpaca"))
    with pytest.raises(TypeError, match="normalise"):
        llm.embed("alpaca", normalise=False)
    with pytest.raises(RequestError, match=r"input\[300\] has 602"):
        llm.embed(["a"] * 300 + [LONG])
    with pytest.raises(RequestError, match=r"input\[1\] must be text, not float"):
        llm.embed(["a", float("nan")])
    with pytest.raises(RequestError, match="no model here can generate text"):
        llm.chat("Hello")
    with pytest.raises(RequestError, match="is a mapping"):
        llm.embed({"id": "text"})
    assert llm.embed("a", dimensions=np.int64(8)).shape == (8,)
    assert llm.embed([]).shape == (0, 384) and llm.embed("a").shape == (384,)
