"""What each field of a request means. Most cases are checked both streamed and whole."""

import math
import uuid

import pytest
from transformers import AutoTokenizer

from api.calls import CAT, HELLO, TEXT, both_ways, complete, say, stream, tokenize

END = 2  # SmolLM2's <|im_end|>
INPUTS = pytest.mark.parametrize(
    "given", [{"prompt": "A"}, {"messages": HELLO}], ids=["text", "chat"]
)


@INPUTS
@pytest.mark.parametrize(
    ("options", "text", "reason", "tokens"),
    [
        ({"stop": ["t c"]}, " ca", "stop", 2),
        ({"stop": "at"}, " c", "stop", 1),
        ({"stop": " cat"}, "", "stop", 1),
        ({"stop": ["cat dog"]}, " cat cat cat", "length", 3),
        ({"stop": [" cat cat cat"]}, "", "stop", 3),
        ({"stop": ["", "1", "2", "3", "4", "t", "a"]}, " c", "stop", 1),
        ({"stop": "at", "min_tokens": 3}, " cat cat c", "stop", 3),
        ({"stop_token_ids": [2644]}, "", "stop", 1),
        ({"max_completion_tokens": 2}, " cat cat", "length", 2),
        ({"max_tokens": None, "max_completion_tokens": 3}, " cat cat cat", "length", 3),
        ({"max_tokens": None, "n_predict": 2}, " cat cat", "length", 2),
        ({"n_predict": -1}, " cat cat cat", "length", 3),
        ({"max_tokens": 0}, "", "length", 0),
        ({"logit_bias": {END: 100}}, "", "stop", 1),
        ({"logit_bias": {END: 100, 2644: 60}, "min_tokens": 2}, " cat cat", "stop", 3),
        ({"logit_bias": {END: 100}, "ignore_eos": True}, "", "length", 3),
        ({"logit_bias": {1: 100}, "stop": "<|im_start|>"}, "", "stop", 1),
    ],
)
def test_where_a_reply_ends(server, given, options, text, reason, tokens):
    (choice,), usage = both_ways(server, **given | CAT | {"max_tokens": 3} | options)
    assert (choice["text"], choice["finish_reason"], usage["completion_tokens"]) == (
        text,
        reason,
        tokens,
    )


def test_ignore_eos_gives_exactly_max_tokens(server):
    reply = complete(server, messages=HELLO, ignore_eos=True, max_tokens=64)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        64,
        "length",
    )


def test_characters_that_span_tokens_arrive_whole(server):
    forced = {"regex": '"🦙\u2028語"'}
    (choice,), _ = both_ways(
        server, messages=HELLO, structured_outputs=forced, logprobs=True, seed=0
    )
    entries = choice["logprobs"]["content"][:-1]
    assert (
        choice["text"]
        == '"🦙\u2028語"'
        == bytes(byte for entry in entries for byte in entry["bytes"]).decode()
    )
    assert any(entry["token"].startswith("bytes:") for entry in entries)


def test_a_sentencepiece_continuation_keeps_its_leading_space(tiny):
    (word,) = tokenize(tiny, "the")
    (choice,), _ = both_ways(
        tiny, prompt="The capital is", max_tokens=2, logit_bias={word: 100}, echo=True, logprobs=0
    )
    assert choice["text"] == "The capital is the the"
    assert choice["logprobs"]["text_offset"][-2:] == [14, 18]


def test_prompts_are_counted_as_transformers_counts_them(server, model_folder, tiny, tiny_model):
    for running, folder in ((server, model_folder), (tiny, tiny_model)):
        theirs = AutoTokenizer.from_pretrained(folder)
        expected = theirs.apply_chat_template(HELLO, add_generation_prompt=True).input_ids
        assert running.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"] == expected
        assert complete(running, messages=HELLO, max_tokens=1)["usage"]["prompt_tokens"] == len(
            expected
        )
    assert expected.count(theirs.bos_token_id) == 1
    assert complete(tiny, prompt="", max_tokens=1)["usage"]["prompt_tokens"] == 1  # its BOS


def test_the_tokenizer_routes_round_trip(server):
    text = " naïve 🦙<|im_end|>\n"
    assert server.http.post("/detokenize", json={"tokens": tokenize(server, text)}).json() == {
        "prompt": text
    }
    assert tokenize(server, " cat") == [2644]
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"


def test_a_stream_has_the_role_with_its_first_token_and_usage_last(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = events = stream(
        server, messages=HELLO, max_tokens=2, stream_options=options, **CAT
    )
    assert [
        (each["choices"][0]["delta"], each["choices"][0]["finish_reason"]) for each in chunks
    ] == [
        ({"role": "assistant", "content": " cat"}, None),
        ({"content": " cat"}, None),
        ({}, "length"),
    ]
    assert last["choices"] == []
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 2, 2]
    assert (
        len({(event["id"], event["object"], event["created"], event["model"]) for event in events})
        == 1
    )


def test_a_stream_without_options_has_no_usage_and_no_empty_chunk(server):
    events = stream(server, prompt="A", max_tokens=2)
    assert all("usage" not in event and len(event["choices"]) == 1 for event in events)


def test_prompt_lists_and_n_give_choices_in_order(server):
    prompts = ["One, two,", "Roses are"]
    options = {"max_tokens": 4, "ignore_eos": True, "echo": True, "temperature": 2}
    alone = [
        say(server, prompt=prompt, seed=seed, **options) for prompt in prompts for seed in (7, 8)
    ]
    assert len(set(alone)) == 4
    tokens = [tokenize(server, prompt) for prompt in prompts]
    for given in (prompts, tokens):
        choices, usage = both_ways(server, prompt=given, n=2, seed=7, **options)
        assert [choice["text"] for choice in choices] == alone
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (sum(map(len, tokens)), 16)


@pytest.mark.parametrize(
    "options", [{"max_tokens": 0}, {"max_tokens": 1}, {"max_tokens": 1, "logit_bias": {END: 100}}]
)
def test_echo_scores_the_prompt_as_lm_evaluation_harness_reads_it(server, options):
    texts = ["The capital of France is Paris", "A", "one two " * 40]
    prompts = [tokenize(server, text) for text in texts]
    choices, usage = both_ways(
        server, prompt=prompts, echo=True, logprobs=1, temperature=0, **options
    )
    assert usage["completion_tokens"] == 3 * options["max_tokens"]
    for text, prompt, choice in zip(texts, prompts, choices, strict=True):
        scores = choice["logprobs"]
        assert {len(column) for column in scores.values()} == {len(prompt) + options["max_tokens"]}
        assert choice["text"].startswith(text)
        assert "".join(scores["tokens"][: len(prompt)]) == text
        (_, *first), *rest = zip(
            scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True
        )
        assert first == [None, None]
        assert all(top[token] == logprob <= 0 for token, logprob, top in rest)
        assert scores["text_offset"] == [
            len("".join(scores["tokens"][:end])) for end in range(len(rest) + 1)
        ]


def test_generated_tokens_score_the_same_when_echoed(server):
    made = complete(server, prompt="One, two,", max_tokens=4, temperature=0, logprobs=0, echo=True)[
        "choices"
    ][0]
    scored = complete(server, prompt=made["text"], max_tokens=0, logprobs=0, echo=True)["choices"][
        0
    ]
    assert scored["logprobs"] == made["logprobs"]


def test_logprobs_come_from_the_unfiltered_distribution_in_both_layouts(server):
    def alternatives(**options):
        reply = complete(
            server, messages=HELLO, max_tokens=1, logprobs=True, top_logprobs=5, **options
        )
        return {
            each["token"]: each["logprob"]
            for each in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        }

    plain = alternatives()
    assert len(plain) == 5
    assert 0 < sum(map(math.exp, plain.values())) < 1
    assert list(plain.values()) == sorted(plain.values(), reverse=True)
    assert alternatives(top_k=1) == alternatives(temperature=0.1, top_p=0.1, **CAT) == plain
    prompt = server.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"]
    as_text = complete(server, prompt=prompt, max_tokens=1, logprobs=5, top_k=1)
    assert as_text["choices"][0]["logprobs"]["top_logprobs"] == [plain]


@pytest.mark.parametrize(
    "penalty",
    [{"presence_penalty": 2}, {"frequency_penalty": 1.5}, {"repetition_penalty": 100}],
    ids=str,
)
def test_penalties_follow_their_formulas(server, penalty):
    """The logprobs are from before the penalty, so the greedy choice after it can be worked out from them."""
    prompt = "Fruits: apples, pears"
    (choice,), _ = both_ways(
        server, prompt=prompt, max_tokens=16, temperature=0, logprobs=20, echo=True, **penalty
    )
    names, tops = choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"]
    start = len(tokenize(server, prompt))
    tokens, tops = names[start:], tops[start:]
    assert tokens != [max(top, key=top.get) for top in tops]
    for index, top in enumerate(tops):
        if "repetition_penalty" in penalty:
            scores = {token: top[token] for token in top if token not in names[: start + index]}
        else:
            once, each = penalty.get("presence_penalty", 0), penalty.get("frequency_penalty", 0)
            counts = {token: tokens[:index].count(token) for token in top}
            scores = {
                token: top[token] - once * bool(count) - each * count
                for token, count in counts.items()
            }
        assert tokens[index] == max(scores, key=scores.get)


def test_llama_cpps_names_mean_the_same(tiny):
    options = {"prompt": "The", "temperature": 0, "ignore_eos": True}
    plain = say(tiny, **options)
    assert (
        say(tiny, repeat_penalty=9, **options)
        == say(tiny, repetition_penalty=9, **options)
        != plain
    )
    for name in ("max_tokens", "n_predict"):
        assert (
            complete(tiny, prompt=[5] * 4070, ignore_eos=True, **{name: -1})["usage"][
                "total_tokens"
            ]
            == 4096
        )


def test_sampling_defaults_come_from_the_checkpoint(tiny):
    options = {"prompt": "The", "max_tokens": 30, "seed": 1, "ignore_eos": True}
    assert say(tiny, **options) == say(tiny, top_k=2, **options) != say(tiny, top_k=0, **options)


def test_a_cached_prompt_gives_what_a_cold_one_does_and_salts_keep_caches_apart(server):
    def ask(prompt, salt):
        reply = complete(server, prompt=prompt, cache_salt=salt, max_tokens=4, seed=1, logprobs=2)
        assert reply["timings"]["cache_n"] + reply["timings"]["prompt_n"] == len(prompt)
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    short, long, mine, yours = (
        list(range(500, 570)),
        list(range(500, 600)),
        uuid.uuid4().hex,
        uuid.uuid4().hex,
    )
    (cold, first), (warm, again) = ask(short, mine), ask(short, mine)
    (extended, shared), (extended_cold, other) = ask(long, mine), ask(long, yours)
    assert (first, again, shared, other) == (0, 64, 64, 0)
    assert (warm, extended) == (cold, extended_cold)


def test_forms_of_a_message_that_mean_the_same(server):
    def tokens(*messages):
        return server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]

    parts = [
        {
            "role": "user",
            "content": [{"type": "text", "text": "Room 12"}, {"type": "text", "text": "30"}],
        }
    ]
    joined = [{"role": "user", "content": "Room 12\n30"}]
    assert tokens(*parts) == tokens(*joined)
    assert say(server, messages=parts, seed=1, max_tokens=4) == say(
        server, messages=joined, seed=1, max_tokens=4
    )
    for refused in (
        {"content": [{"type": "refusal", "refusal": "No"}]},
        {"content": None, "refusal": "No"},
    ):
        assert tokens({"role": "assistant"} | refused) == tokens(
            {"role": "assistant", "content": "No"}
        )
    assert tokens({"role": "developer", "content": "Hi"}) == tokens(
        {"role": "system", "content": "Hi"}
    )
    replayed = {
        "role": "assistant",
        "content": "Hi",
        "refusal": None,
        "tool_calls": [],
        "annotations": [],
    }
    assert tokens(*HELLO, replayed) == tokens(*HELLO, {"role": "assistant", "content": "Hi"})


@INPUTS
def test_nulls_unknown_keys_and_idle_features_change_nothing(server, given):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    nulls = dict.fromkeys(
        schemas["ChatRequest" if "messages" in given else "CompletionRequest"]["properties"]
    )
    extras = {
        "user": "x",
        "store": False,
        "metadata": {"a": 1},
        "new_in_2030": [1],
        "tools": [],
        "best_of": 1,
    }
    assert (
        say(server, **nulls | extras | given | CAT | {"max_tokens": 2.0, "tool_choice": None})
        == " cat cat"
    )


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-300},
        {"temperature": 1e-40},
        {"top_p": 0},
        {"top_p": 1e-45},
        {"min_p": 1},
        {"top_k": 1, "temperature": 100},
        {"top_k": 2**31, "top_p": 0, "seed": -(2**63)},
        {"top_k": -1, "min_p": 1, "seed": 2**64 - 1},
    ],
    ids=str,
)
def test_the_extremes_of_sampling_are_greedy(server, extreme):
    assert say(server, prompt="A", max_tokens=2, **extreme) == say(
        server, prompt="A", max_tokens=2, temperature=0
    )


def test_a_request_that_offers_http2_keeps_its_body(server):
    """Java's HttpClient, under LangChain4j and Spring AI, does this by default."""
    headers = {
        "connection": "Upgrade, HTTP2-Settings",
        "upgrade": "h2c",
        "http2-settings": "AAMAAABk",
    }
    response = server.http.post(TEXT, json={"prompt": "A", "max_tokens": 1, **CAT}, headers=headers)
    assert response.json()["choices"][0]["text"] == " cat"


def test_a_request_can_fill_the_kv_pool_exactly(tiny):
    reply = complete(tiny, prompt=[5] * 4090, max_tokens=6, ignore_eos=True)
    assert reply["usage"]["total_tokens"] == 4096
