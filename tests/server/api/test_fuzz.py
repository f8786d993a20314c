"""Seeded random input: no 5xx, and streamed text that always joins to the whole text."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

from api.calls import both_ways
from llamita.server.core.detokenizer import Detokenizer
from llamita.server.engine import SamplingParams

SEEDED = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
LETTERS = "ab é語🦙"


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_schemathesis_finds_no_server_error(tiny, mode):
    schema = schemathesis.openapi.from_dict(tiny.http.get("/openapi.json").json())
    statuses = set()
    for result in schema.get_all_operations():
        operation = result.ok()
        if not (mode.is_positive or operation.body):
            continue  # it takes nothing that could be invalid

        @settings(SEEDED, max_examples=25)
        @given(operation.as_strategy(generation_mode=mode))
        def call(case):
            if isinstance(case.body, dict):
                case.body.pop("model", None)  # or nearly all would stop at the 404
                case.body.setdefault("max_tokens", 4)  # or a chat would fill the context
            response = case.call(
                base_url=tiny.url, headers={"authorization": tiny.http.headers["authorization"]}
            )
            case.validate_response(response, checks=[not_a_server_error])
            statuses.add(response.status_code)

        call()
    assert (200 if mode.is_positive else 400) in statuses


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank", "/v1/classify"])
def test_schemathesis_finds_no_server_error_in_the_encoders(rag, path, mode):
    schema = schemathesis.openapi.from_dict(rag.http.get("/openapi.json").json())
    statuses = set()

    @settings(SEEDED, max_examples=100)
    @given(schema[path]["POST"].as_strategy(generation_mode=mode))
    def call(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)
        response = case.call(base_url=rag.url)
        case.validate_response(response, checks=[not_a_server_error])
        statuses.add(response.status_code)

    call()
    assert (200 if mode.is_positive else 400) in statuses


@settings(SEEDED, max_examples=500)
@given(
    st.lists(st.sampled_from([*(letter.encode() for letter in LETTERS), b"\xf0\x9f", b"\x80"])).map(
        b"".join
    ),
    st.lists(st.text(LETTERS + "\ufffd", min_size=1, max_size=4), max_size=3),
    st.sets(st.integers(0, 40)),
)
def test_released_text_joins_to_the_whole_text_up_to_a_stop(data, stops, cuts):
    ends = sorted({cut for cut in cuts if cut < len(data)} | {len(data)})
    detokenizer, released = Detokenizer(SamplingParams(stop=stops)), ""
    for start, end in zip([0, *ends], ends, strict=False):
        released += detokenizer.add(data[start:end], last=end == len(data))
        if detokenizer.stopped:
            break
    whole = data.decode(errors="replace")
    assert bool(detokenizer.stopped) == any(stop in whole for stop in stops)
    assert not any(stop in released for stop in stops)
    if detokenizer.stopped:
        assert detokenizer.stopped in stops and whole.startswith(released + detokenizer.stopped)
    else:
        assert released == whole


def test_any_request_means_the_same_streamed_or_whole(tiny):
    """Most of this model's tokens are single bytes, so its text is full of split and broken characters."""
    optional = {
        "n": st.integers(1, 2),
        "echo": st.booleans(),
        "logprobs": st.integers(0, 20),
        "stop": st.lists(st.text("et \ufffd", max_size=2), max_size=4),
        "ignore_eos": st.booleans(),
        "min_tokens": st.just(0) | st.just(1),
        "temperature": st.floats(0, 100),
        "top_k": st.integers(-1, 500),
        "top_p": st.floats(0, 1),
        "min_p": st.floats(0, 1),
        "logit_bias": st.dictionaries(st.integers(0, 399), st.floats(-100, 100), max_size=3),
        "frequency_penalty": st.floats(-2, 2),
        "repetition_penalty": st.floats(0.01, 100),
        "response_format": st.just({"type": "json_object"}),
    }
    prompts = st.text(max_size=40), st.lists(st.integers(0, 399), min_size=1, max_size=70)
    prompt = st.one_of(*prompts, *(st.lists(each, min_size=1, max_size=2) for each in prompts))
    required = {
        "prompt": prompt,
        "seed": st.integers(-(2**63), 2**64 - 1),
        "max_tokens": st.integers(1, 30),
    }

    @settings(SEEDED, max_examples=100)
    @given(st.fixed_dictionaries(required, optional=optional))
    def check(body):
        choices, usage = both_ways(tiny, **body)
        assert usage["completion_tokens"] <= len(choices) * body["max_tokens"]

    check()
