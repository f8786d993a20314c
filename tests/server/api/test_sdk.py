"""The official OpenAI client against the real model."""

from enum import Enum
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from api.calls import CAT, HELLO


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def model(client):
    (card,) = client.models.list()
    assert client.models.retrieve(card.id) == card
    assert card.root == card.id
    return card.id


def test_a_chat_is_answered_sensibly(client, model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.create(
        model=model, messages=messages, temperature=0, max_completion_tokens=12
    )
    assert "Paris" in reply.choices[0].message.content
    assert reply._request_id == reply.id


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions
def test_replies_and_chunks_are_valid_by_the_sdks_own_types(server, model):
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="unused", _strict_response_validation=True
    ) as strict:
        options = {
            "model": model,
            "messages": HELLO,
            "max_tokens": 2,
            "logprobs": True,
            "top_logprobs": 2,
            **CAT,
        }
        assert strict.chat.completions.create(**options).choices[0].logprobs.content[
            1
        ].bytes == list(b" cat")
        chunks = strict.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        )
        assert [chunk.object for chunk in chunks] == ["chat.completion.chunk"] * 4
        assert (
            strict.completions.create(model=model, prompt="A", max_tokens=2, **CAT).choices[0].text
            == " cat cat"
        )


def test_the_stream_helper_builds_the_whole_reply(client, model):
    options = {"model": model, "messages": HELLO, "n": 2, "max_tokens": 8, "stop": "t c", **CAT}
    with client.chat.completions.stream(**options) as events:
        choices = events.get_final_completion().choices
    assert [(each.message.role, each.message.content, each.finish_reason) for each in choices] == [
        ("assistant", " ca", "stop")
    ] * 2


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("stop", ["dog", "t dog"], ids=["sent at once", "held back"])
def test_the_stream_helper_counts_each_logprob_once(client, model, n, stop):
    options = {"model": model, "messages": HELLO, "n": n, "stop": stop, "logprobs": True}
    # " cat cat" and the end.
    options |= {
        "logit_bias": {"2644": 60, "2": 100},
        "extra_body": {"min_tokens": 2},
    }
    with client.chat.completions.stream(**options) as events:
        assert [len(each.logprobs.content) for each in events.get_final_completion().choices] == [
            3
        ] * n


class Mood(Enum):
    glad = "glad"
    sad = "sad"


class Person(BaseModel):
    name: str = Field(max_length=12)
    age: int = Field(ge=0, le=120)


class Note(BaseModel):
    people: list[Person] = Field(min_length=1, max_length=1)
    mood: Mood
    language: Literal["en", "fr"] | None


def test_parse_fills_a_pydantic_model(client, model):
    messages = [{"role": "user", "content": "As JSON: Alice is 31 and glad."}]
    reply = client.chat.completions.parse(
        model=model, messages=messages, response_format=Note, temperature=0
    )
    assert reply.choices[0].message.parsed == Note.model_validate_json(
        reply.choices[0].message.content
    )


def test_refusals_become_the_right_exceptions(client, model):
    with pytest.raises(openai.NotFoundError) as unknown:
        client.chat.completions.create(model="gpt-4o", messages=HELLO)
    assert unknown.value.code == "model_not_found"
    assert model in unknown.value.message
    with pytest.raises(openai.BadRequestError) as audio:
        client.chat.completions.create(model=model, messages=HELLO, modalities=["audio"])
    assert (audio.value.param, audio.value.code) == ("modalities", "unsupported_parameter")
    assert audio.value.request_id
