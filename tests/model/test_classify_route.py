"""/v1/classify and LLM.classify, and the defaults that a config file gives an encoder, on random weights."""

import numpy as np
import pytest
from servers import serving, wait_until
from test_encoders import TEXTS, load, save_embedder, save_encoder
from transformers import AutoModelForSequenceClassification, pipeline

from llamita.kernels.errors import LlamitaError
from llamita.server.cli import main
from llamita.server.engine import RequestError
from llamita.server.llm import Classification

CLASSIFY, EMBED = "/v1/classify", "/v1/embeddings"
UNROUNDED = {"device": "cpu", "weights": "bf16", "kv_format": "bf16"}
LABELS = ["no", "sí", 'may"be']
PAIRS = [[TEXTS[0], TEXTS[1]], [TEXTS[1], TEXTS[0]]]
LONG = "cat " * 100 + "dog " * 100
CONFIG = """
[models.single]
model = "./single"
[models.multi]
model = "./multi"
truncate = true
[models.scorer]
model = "./scorer"
truncate = false
[models.plain]
model = "./embedder"
[models.queries]
model = "./embedder"
default_prompt = "the "
truncate = true
truncation_side = "left"
[models.named]
model = "./embedder"
default_prompt_name = "query"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifiers")
    kinds = {
        "single": {"id2label": dict(enumerate(LABELS))},
        "multi": {"num_labels": 5, "problem_type": "multi_label_classification"},
        "scorer": {"num_labels": 1},
    }
    for name, config in kinds.items():
        save_encoder(folder / name, kind=AutoModelForSequenceClassification, **config)
    base = save_encoder(folder / "base")
    save_embedder(base, folder / "embedder", "mean", prompts={"query": "find "})
    (folder / "llamita.toml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with serving(config=folder / "llamita.toml", threads=1, **UNROUNDED) as server:
        yield server


def answer(server, route=CLASSIFY, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def probs(server, input, **body):
    return np.array([each["probs"] for each in answer(server, input=input, **body)["data"]])


@pytest.mark.parametrize("model", ["single", "multi", "scorer"])
def test_texts_and_pairs_get_the_pipelines_answers(served, folder, model):
    reply = answer(served, "/classify", model=model, input=TEXTS + PAIRS)
    inputs = TEXTS + [{"text": first, "text_pair": second} for first, second in PAIRS]
    theirs = pipeline("text-classification", str(folder / model))(inputs, top_k=None)
    for index, (item, expected) in enumerate(zip(reply["data"], theirs, strict=True)):
        by_label = dict(zip(reply["labels"], item["probs"], strict=True))
        assert by_label == pytest.approx({x["label"]: x["score"] for x in expected}, abs=5e-3)
        assert item["label"] == max(by_label, key=by_label.get)
        assert (item["index"], item["num_classes"]) == (index, len(expected))


def test_a_reply_has_vllms_fields_and_our_figures(served):
    reply = answer(served, input="a", user="me", priority=0, request_id="1", cache_salt="s")
    assert reply["id"].startswith("classify-") and reply["created"] > 0
    assert (reply["object"], reply["model"], reply["labels"]) == ("list", "single", LABELS)
    assert reply["usage"] == {"prompt_tokens": 3, "total_tokens": 3, "completion_tokens": 0}
    assert reply["timings"]["prompt_n"] == 3 and reply["memory"]["weights_bytes"] > 0
    card = served.http.get("/v1/models/single").json()
    assert (card["task"], card["labels"]) == ("classify", LABELS)


@pytest.mark.parametrize(
    "field", [{"use_activation": False}, {"softmax": False}, {"raw_scores": True}], ids=str
)
def test_logits(served, field):
    weights = np.exp(probs(served, TEXTS, **field))
    np.testing.assert_allclose(weights / weights.sum(1)[:, None], probs(served, TEXTS), atol=1e-6)


def test_a_cut_is_marked_and_a_separator_in_a_pair_is_text(served):
    reply = answer(served, input=["a", LONG, ["a", LONG]], truncate_prompt_tokens=10)
    assert [each.get("truncated") for each in reply["data"]] == [None, True, True]
    expected = probs(served, ["a", "cat " * 8, ["a", "cat " * 6]])
    assert [each["probs"] for each in reply["data"]] == expected.tolist()
    assert np.array_equal(
        probs(served, [["a [SEP] b", "c"]]), probs(served, [["a [ sep ] b", "c"]])
    )


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (CLASSIFY, {"input": [1, 2]}, "input has token ids"),
        (CLASSIFY, {"input": []}, "input"),
        (CLASSIFY, {"input": ["a", ["a", "b", "c"]]}, "input[1] has 3 texts, and a pair has two"),
        (CLASSIFY, {"input": ["a", ["a", None]]}, "input.1.1"),
        (CLASSIFY, {"input": ["a", LONG]}, "64 tokens, and input[1] has 202"),
        (CLASSIFY, {"input": [["a", LONG]]}, "input[0] has 204"),
        (CLASSIFY, {"messages": [{"role": "user", "content": "a"}]}, "use input"),
        (CLASSIFY, {"input": "a", "add_special_tokens": False}, "add_special_tokens is not"),
        (CLASSIFY, {"input": "a", "padding": "max_length"}, "padding is not supported"),
        (CLASSIFY, {"input": "a", "normalize": True}, "use use_activation"),
        (CLASSIFY, {"input": "a", "labels": ["x", "y"]}, "labels is not supported"),
        (CLASSIFY, {"input": "a", "softmax": True, "raw_scores": True}, "disagree"),
        (CLASSIFY, {"input": "a", "model": "plain"}, "For 'plain', use POST /v1/embeddings"),
        (EMBED, {"input": "a", "model": "single"}, "For 'single', use POST /v1/classify"),
        ("/rerank", {"query": "a", "documents": [], "model": "single"}, "/v1/classify"),
        ("/v1/completions", {"prompt": "a"}, "/v1/classify"),
        ("/rerank", {"query": "a", "documents": [LONG]}, "documents[0] with the query has 204"),
        (EMBED, {"input": LONG, "model": "queries", "truncate": False}, "input[0] has 203"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals(served, route, body, words):
    response = served.http.post(route, json=body)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


@pytest.mark.parametrize(("route", "model"), [(CLASSIFY, "single"), (EMBED, "plain")])
def test_a_long_list_is_answered_as_its_texts_alone(served, route, model):
    alone = [answer(served, route, model=model, input=text)["data"][0] for text in TEXTS]
    found = answer(served, route, model=model, input=TEXTS * 333)["data"]
    assert found == [each | {"index": index} for index, each in enumerate(alone * 333)]


def test_a_late_bad_text_ends_the_whole_request(served):
    response = served.http.post(CLASSIFY, json={"input": TEXTS * 600 + [LONG]})
    assert response.status_code == 400 and "input[1800] has 202" in response.text
    wait_until(lambda: not served.http.get("/stats?model=single").json()["requests"]["running"])
    assert len(probs(served, TEXTS)) == 3


def test_python_gives_the_same(served, folder):
    llm = load(folder / "single", **UNROUNDED)
    found = llm.classify(iter([*TEXTS, tuple(PAIRS[0]), np.array(PAIRS[1])]))
    assert [each.probs for each in found] == probs(served, TEXTS + PAIRS).tolist()
    label = LABELS[np.argmax(found[0].probs)]
    assert llm.classify([TEXTS[0]]) == [llm.classify(TEXTS[0])]
    assert found[0] == Classification(label, found[0].probs, LABELS)
    assert llm.classify([]) == [] and llm.classify(LONG, truncate=True).truncated
    with pytest.raises(RequestError, match="one pair or two texts"):
        llm.classify(("a", "b"))
    with pytest.raises(RequestError, match=r"input\[1\] must be text, not NoneType"):
        llm.classify(["a", ("b", None)])
    with pytest.raises(RequestError, match=r"LLM\.classify"):
        llm.embed("a")


@pytest.mark.parametrize(
    ("model", "input", "fields", "same_as"),
    [
        ("queries", "cat", {}, "the cat"),
        ("queries", "cat", {"prompt": ""}, "cat"),
        ("queries", "cat", {"input_type": "query"}, "find cat"),
        ("queries", LONG, {}, "the " + "dog " * 61),
        ("queries", LONG, {"truncate": "END"}, "the " + "cat " * 61),
        ("named", "cat", {}, "find cat"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_table_sets_defaults_and_a_request_wins(served, model, input, fields, same_as):
    found = answer(served, EMBED, model=model, input=input, **fields)
    assert found["data"] == answer(served, EMBED, model="plain", input=same_as)["data"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"default_prompt_name": "passage"}, "no prompt 'passage'. Its files state .*query"),
        ({"default_prompt": LONG}, "LLAMITA_DEFAULT_PROMPT: the prompt takes 200 tokens"),
        ({"default_prompt": "a", "default_prompt_name": "query"}, "is set too"),
        ({"default_prompt": 5}, "use up to 4096 characters"),
        ({"truncate": "END"}, "use one of auto, true, false"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_default_stops_start_up(folder, settings, words):
    with pytest.raises(LlamitaError, match=words):
        load(folder / "embedder", **UNROUNDED, **settings)


def test_a_model_that_generates_refuses_them(pristine):
    with pytest.raises(LlamitaError, match="LLAMITA_DEFAULT_PROMPT is for encoders"):
        load(pristine, default_prompt="Be brief. ")


def test_a_prompt_that_leaves_no_room_is_named_if_it_is_the_default(served):
    for fields in ({}, {"prompt": "the "}):
        body = {"model": "queries", "input": "cat", "truncate_prompt_tokens": 3} | fields
        message = served.http.post(EMBED, json=body).json()["error"]["message"]
        assert "leaves none for the text" in message
        assert ("default prompt" in message) == (not fields)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "single is to classify: load tests only"),
        (["--embeddings", "--model=scorer"], "scorer is to rerank: load tests only"),
        (["--model=plain"], "pass --embeddings"),
    ],
)
def test_load_refuses_a_model_that_would_fail_every_request(served, capsys, flags, words):
    assert main(["load", f"--url={served.url}", "--requests=1", *flags]) == 2
    assert words in capsys.readouterr().err
