"""`structured_outputs`, and classifying with a tiny model."""

import json
import re

import jsonschema
import pytest

from api.calls import HELLO, both_ways, complete, error_of, function, post, record, say, tokenize
from benchmarks.classify.reviews import NEGATIVE, POSITIVE

LABELS = ["positive", "negative"]
GBNF = 'root ::= digit "+" digit\ndigit ::= [0-9]'
LARK = 'start: DIGIT "+" DIGIT\nDIGIT: /[0-9]/'


@pytest.mark.parametrize("given", [{"prompt": "A"}, {"messages": HELLO}], ids=["text", "chat"])
@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choice": ["a", "a b", 'é "🦙"\n']}, 'a|a b|é "🦙"\n'),
        ({"regex": r"\d{2}/[a-c]"}, "[0-9]{2}/[a-c]"),
        ({"grammar": GBNF}, r"[0-9]\+[0-9]"),
        ({"grammar": LARK}, r"[0-9]\+[0-9]"),
        ({"json": {"type": "boolean"}}, "true|false"),
        ({"json": '{"type": "null"}', "regex": None, "disable_fallback": False}, "null"),
    ],
    ids=["choice", "regex", "gbnf", "lark", "json", "json as text"],
)
def test_even_random_weights_follow_each_kind(tiny, given, constraint, pattern):
    options = {"n": 4, "seed": 0, "top_k": 0, "temperature": 5, "max_tokens": 30}
    choices, _ = both_ways(tiny, structured_outputs=constraint, **given, **options)
    assert all(
        re.fullmatch(pattern, each["text"]) and each["finish_reason"] == "stop" for each in choices
    )


BAD = [
    {},
    {"choice": []},
    {"choice": [1]},
    {"choice": ["a"], "regex": "a"},
    {"choice": list(map(str, range(30000)))},
    {"regex": "("},
    {"regex": "(?=a)"},
    {"grammar": "root ::= absent"},
    {"grammar": "start: absent"},
    {"grammar": "root ::= " + "(" * 5000},
    {"grammar": "start: <[300]>"},
    {"json": "{"},
    {"json": {"type": "nonsense"}},
    {"structural_tag": "{}"},
    "a+",
]


def test_a_bad_constraint_gets_a_400_that_names_the_field(tiny):
    bodies = [{"structured_outputs": value} for value in BAD]
    bodies.append(
        {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}
    )
    for body in bodies:
        error = error_of(post(tiny, messages=HELLO, max_tokens=1, **body))
        assert (
            error["param"] == "structured_outputs" and "structured_outputs" in error["message"]
        ), error


@pytest.mark.parametrize(
    ("constraint", "read"),
    [
        ({"structured_outputs": {"choice": LABELS}}, str),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"enum": LABELS}},
                }
            },
            json.loads,
        ),
    ],
    ids=["choice", "enum"],
)
def test_the_default_model_classifies_plain_reviews(server, background, constraint, read):
    def is_right(review, label):
        messages = [{"role": "user", "content": f"Is this review positive or negative? {review}"}]
        return read(say(server, messages=messages, temperature=0, **constraint)) == label

    assert is_right("I loved it.", "positive")
    cases = [
        (review, label)
        for reviews, label in zip((POSITIVE, NEGATIVE), LABELS, strict=True)
        for review in reviews
    ]
    right = sum(future.result() for future in [background(is_right, *case) for case in cases])
    assert len(cases) == 100 and right >= 90


@pytest.mark.parametrize(
    ("usual", "equal"),
    [
        (
            {"json": {"enum": LABELS}},
            {"json": {"$ref": "#/$defs/Label", "$defs": {"Label": {"enum": LABELS}}}},
        ),
        ({"json": {"enum": LABELS}}, {"json": {"anyOf": [{"const": label} for label in LABELS]}}),
        (
            {"json": {"enum": LABELS}},
            {"json": {"type": "string", "pattern": "^(positive|negative)$"}},
        ),
        ({"choice": LABELS}, {"regex": "positive|negative"}),
        ({"choice": LABELS}, {"regex": "^(?:positive|negative)$"}),
        ({"choice": LABELS}, {"grammar": 'root ::= "positive" | "negative"'}),
        ({"choice": LABELS}, {"grammar": 'start: LABEL\nLABEL: ("positive" | "negative")'}),
    ],
    ids=str,
)
def test_equal_forms_classify_equally(server, usual, equal):
    for review in (*POSITIVE[:2], *NEGATIVE[:2]):
        messages = [{"role": "user", "content": f"Is this review positive or negative? {review}"}]
        first, second = (
            say(server, messages=messages, temperature=0, structured_outputs=each)
            for each in (usual, equal)
        )
        assert first == second


def test_the_lead_in_is_computed_but_is_not_the_users_prompt(server):
    plain = complete(server, messages=HELLO, max_tokens=1)["usage"]["prompt_tokens"]
    reply = complete(server, messages=HELLO, structured_outputs={"choice": LABELS})
    assert reply["usage"]["prompt_tokens"] == plain
    assert reply["timings"]["prompt_n"] + reply["timings"]["cache_n"] == plain + len(
        tokenize(server, 'The answer is "')
    )


def test_any_end_token_ends_a_complete_value(thinker):
    options = {"structured_outputs": {"json": {"type": "integer", "minimum": 1}}, "max_tokens": 9}
    (choice,), usage = both_ways(
        thinker, prompt="A", logit_bias={1: 100, 2: -100}, seed=0, **options
    )
    assert (choice["finish_reason"], usage["completion_tokens"]) == ("stop", 2)


@pytest.mark.parametrize("field", [{"text": {"format": {"type": "json_object"}}}, {"echo": True}])
def test_a_chat_refuses_another_routes_field(tiny, field):
    error = error_of(post(tiny, messages=HELLO, **field))
    assert (error["param"], error["code"]) == (*field, "unsupported_parameter")


CITY = record(city={"enum": ["Paris", "New York"]}, big={"type": "boolean"})


def continuing(begun, **fields):
    messages = [*HELLO, {"role": "assistant", "content": begun}]
    return {
        "messages": messages,
        "continue_final_message": True,
        "max_tokens": 400,
        "seed": 0,
    } | fields


@pytest.mark.parametrize(
    "begun",
    ['{"city": "', '{"city":"New ', '\n{\n  "big": true,', '{"city": "Paris", "big": true}'],
)
def test_a_continued_message_fits_the_schema_with_its_start(tiny, begun):
    reply = complete(tiny, **continuing(begun, structured_outputs={"json": CITY}, n=2))
    for choice in reply["choices"]:
        jsonschema.validate(json.loads(begun + choice["message"]["content"]), CITY)


def test_a_message_is_continued_under_any_constraint_and_on_any_route(tiny, thinker):
    assert say(tiny, **continuing("東 b", structured_outputs={"choice": ["a", "東 bc"]})) == "c"
    assert say(tiny, **continuing("aa", structured_outputs={"regex": "a{3}"})) == "a"
    label, begun = {"type": "json_schema", "schema": {"enum": ["Paris", "Rome"]}}, '"Ro'
    after_thought = continuing(f"<think>So</think>\n\n{begun}", response_format=label)
    assert say(thinker, **after_thought, tools=[function("ping")]) == 'me"'
    messages = continuing(begun)["messages"]
    body = {"messages": messages, "output_config": {"format": label}}
    assert tiny.http.post("/v1/messages", json=body).json()["content"][0]["text"] == 'me"'
    body = {"input": messages, "continue_final_message": True, "text": {"format": label}}
    (item,) = tiny.http.post("/v1/responses", json=body).json()["output"]
    assert item["content"][0]["text"] == 'me"'


def test_a_start_that_cannot_fit_is_refused(tiny):
    error = error_of(post(tiny, **continuing('{"city": "Oslo', structured_outputs={"json": CITY})))
    assert (
        error["param"] == "structured_outputs"
        and "does not fit it, from 'Oslo'" in error["message"]
    )
