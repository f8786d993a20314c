"""/v1/embeddings and /v1/rerank, on published models."""

import numpy as np
import openai
import pytest
from published import EMBEDDER
from servers import wait_until

from api.calls import raw_request
from llamita import LLM
from llamita.server.engine import RequestError

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = ["Llamas live in the Andes.", "Paris is the capital of France.", "Stocks fell on Monday."]
LONG = "word " * 600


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


def test_a_reply_has_usage_and_figures(rag):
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
        (RERANK, {"query": "a", "documents": ["b", LONG]}, "documents[1] with the query has 604"),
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
