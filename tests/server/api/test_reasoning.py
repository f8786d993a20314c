"""`<think>` blocks, and the options of a chat template."""

import re

import pytest
from transformers import AutoTokenizer

from api.calls import HELLO, chat_both_ways, error_of, function, post, say, tokenize
from api.templates import TEMPLATES, chats_for
from llamita.model.replies.reply_format import Thinking
from llamita.model.tokenizer.chat_template import ChatTemplate
from llamita.server.requests.request import Chat

OPENS = {"chat_template_kwargs": {"opening": "<think>\n"}}


@pytest.fixture
def thinking(thinker):
    """A request whose prompt opens the block, and whose model closes it within some tokens."""
    (end,) = tokenize(thinker, "</think>")
    return {
        "messages": HELLO,
        "logit_bias": {end: 15, 2: -100},
        "temperature": 5,
        "top_k": 0,
        "seed": 0,
        "n": 4,
    } | OPENS


def test_a_block_goes_to_reasoning_content(thinker, thinking):
    replies = chat_both_ways(thinker, max_tokens=80, **thinking)
    assert any(reply["reasoning"] and reply["content"] for reply in replies)
    assert not any("think>" in reply["reasoning"] for reply in replies)


def test_a_schema_and_a_forced_call_start_after_the_block(thinker, thinking):
    chosen = chat_both_ways(thinker, structured_outputs={"choice": ["yes", "no"]}, **thinking)
    assert {(each["content"], each["finish_reason"]) for each in chosen} <= {
        ("yes", "stop"),
        ("no", "stop"),
    }
    called = chat_both_ways(thinker, tools=[function("f")], tool_choice="required", **thinking)
    assert {(each["content"], each["calls"][0]) for each in called} == {("", ("f", "{}"))}
    assert any(each["reasoning"] for each in chosen) and any(each["reasoning"] for each in called)


def test_a_completion_is_never_parted(thinker):
    (end,) = tokenize(thinker, "</think>")
    options = {"prompt": "<think>", "logit_bias": {end: 100}, "max_tokens": 1}
    assert (say(thinker, **options), say(thinker, skip_special_tokens=False, **options)) == (
        "",
        "</think>",
    )


@pytest.mark.parametrize(
    ("template", "setting", "options", "expected"),
    [
        ("qwen", "auto", {}, Thinking.NEVER),
        ("qwen", "auto", OPENS, Thinking.BEGUN),
        ("qwen", "true", {}, Thinking.ALLOWED),
        ("opens a block", "false", {}, Thinking.NEVER),
        ("opens a block", "auto", {}, Thinking.BEGUN),
        ("opens a block", "auto", {"reasoning_effort": "none"}, Thinking.NEVER),
        ("opens a block", "auto", {"reasoning": {"effort": "none"}}, Thinking.NEVER),
        ("has a switch", "auto", {}, Thinking.ALLOWED),
        ("has a switch", "auto", {"reasoning_effort": "high"}, Thinking.ALLOWED),
        ("has a switch", "auto", {"reasoning_effort": "none"}, Thinking.NEVER),
        (
            "has a switch",
            "auto",
            {"chat_template_kwargs": {"enable_thinking": False}},
            Thinking.NEVER,
        ),
        (
            "has a switch",
            "auto",
            {"messages": [{"role": "user", "content": "<think>"}]},
            Thinking.ALLOWED,
        ),
        *(
            (
                "has a switch",
                "auto",
                {"messages": [message], "continue_final_message": True},
                expected,
            )
            for message, expected in (
                ({"role": "assistant", "content": "<think>So"}, Thinking.BEGUN),
                ({"role": "assistant", "content": "<think>So</think>It"}, Thinking.NEVER),
            )
        ),
    ],
)
def test_when_a_reply_may_think(tiny_model, template, setting, options, expected):
    chats, request = (
        chats_for(TEMPLATES[template], tiny_model, setting),
        Chat(**{"messages": HELLO} | options),
    )
    prompt = chats.render(request)
    assert chats.reply_format(request, prompt).thinking is expected
    assert prompt.count("</think>") <= 1


def test_stops_apply_to_the_answer_only(thinker, thinking):
    options = {"max_tokens": 80, **thinking}
    whole = chat_both_ways(thinker, **options)
    stops = ["\n", *"aeiou"]
    assert any(set(stops) & set(reply["reasoning"]) and reply["content"] for reply in whole)
    for reply, stopped in zip(whole, chat_both_ways(thinker, stop=stops, **options), strict=True):
        answer = re.split("|".join(stops), reply["content"])[0]
        assert (stopped["reasoning"], stopped["content"]) == (reply["reasoning"], answer)


@pytest.mark.parametrize(
    "options", [{"add_generation_prompt": False}, {"continue_final_message": True}], ids=str
)
def test_template_options_give_the_tokens_of_transformers(server, model_folder, options):
    messages = [*HELLO, {"role": "assistant", "content": "The capital of France is "}]
    expected = (
        AutoTokenizer.from_pretrained(model_folder)
        .apply_chat_template(messages, **options)
        .input_ids
    )
    assert (
        server.http.post("/tokenize", json={"messages": messages, **options}).json()["tokens"]
        == expected
    )


def test_a_final_message_is_continued(server):
    messages = [*HELLO, {"role": "assistant", "content": "The capital of France is"}]
    assert (
        say(server, messages=messages, continue_final_message=True, temperature=0, max_tokens=1)
        == " Paris"
    )


def test_a_template_that_trims_is_continued_without_the_space():
    template = ChatTemplate(
        "{% for message in messages %}{{ message.content | trim }};{% endfor %}", {}
    )
    assert (
        template.render([*HELLO, {"role": "assistant", "content": "It is "}], unfinished=True)
        == "Hello;It is"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"continue_final_message": True, "add_generation_prompt": True},
        {"chat_template_kwargs": {"messages": []}},
        {"chat_template_kwargs": "thinking"},
    ],
    ids=str,
)
def test_template_options_that_make_no_sense_are_refused(tiny, options):
    assert error_of(post(tiny, messages=HELLO, **options))["param"] == next(iter(options))


def test_special_tokens_are_kept_on_request(server):
    options = {"messages": HELLO, "logit_bias": {1: 100}, "max_tokens": 1}
    assert (say(server, **options), say(server, skip_special_tokens=False, **options)) == (
        "",
        "<|im_start|>",
    )
