"""Calls that are not JSON: Qwen3.5's XML, LFM2's Python and FunctionGemma's. Clients still get JSON."""

import json
import shutil
from dataclasses import replace
from typing import Literal, NamedTuple

import jsonschema
import llguidance
import pytest
from checkpoints import edit_json, random_llama
from pydantic import BaseModel, Field
from servers import serving
from tokenizers import AddedToken, Tokenizer

from api.calls import HELLO, chat_both_ways, error_of, function, post, record
from api.templates import NOTATION_TEMPLATES, chats_for, text_of
from api.test_tool_syntax import FORM, NONE, NUMBER, SAID, SAY, parse
from llamita.model.grammar.spec import grammar_source
from llamita.model.grammar.trial import try_specs
from llamita.model.prompts.markers import unescape
from llamita.model.replies.reply_format import Thinking
from llamita.model.replies.tool_syntax import FUNCTION_GEMMA, LFM2, QWEN_XML, CallSyntax
from llamita.server.engine import RequestError
from llamita.server.requests.request import Chat


class Family(NamedTuple):
    syntax: CallSyntax
    call: str
    tokens: dict[str, bool]  # and whether each is special


FAMILIES = {
    "xml": Family(
        QWEN_XML,
        "<tool_call>\n<function=say>\n<parameter=text>\né\n</parameter>\n</function>\n</tool_call>",
        dict.fromkeys(("<tool_call>", "</tool_call>", "</think>"), False),
    ),
    "python": Family(
        LFM2,
        '<|tool_call_start|>[say(text="é")]<|tool_call_end|>',
        {"<|tool_call_start|>": True, "<|tool_call_end|>": False},
    ),
    "gemma": Family(
        FUNCTION_GEMMA,
        "<start_function_call>call:say{text:<escape>é<escape>}<end_function_call>",
        {"<start_function_call>": False, "<end_function_call>": True, "<escape>": True}
        | {"<start_function_response>": False},
    ),
}
WILD = {"messages": HELLO, "seed": 0, "top_k": 0, "temperature": 5, "reasoning_effort": "none"}
SHORT = {"type": "string", "maxLength": 6}
RICH = record(
    text=SHORT,
    unit={"enum": ['say "hi"\\', "a\nb", "<escape", "</parameter>", "Zürich", "12"]},
    code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"},
    note={"anyOf": [SHORT, {"type": "null"}]},
    **{"max-age": {"type": "integer", "minimum": 3, "maximum": 40}},
    rows={"type": "array", "maxItems": 2, "items": record(on={"type": "boolean"}, tag=SHORT)},
)


def with_call(text, result, **more):
    call = {"id": "a", "function": {"name": "say", "arguments": {"text": text}}}
    return [
        *HELLO,
        {"role": "assistant", "content": "", "tool_calls": [call], **more},
        {"role": "tool", "content": result, "tool_call_id": "a"},
    ]


def accepts(format, reply):
    source = grammar_source(try_specs(format.specs())["grammars"], False)
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), source, log_level=0)
    return matcher.consume_tokens(list(reply.encode())) and matcher.is_accepting()


def prompt_of(template, folder, messages):
    chat = Chat(messages=messages, tools=[SAY])
    return unescape(chats_for(NOTATION_TEMPLATES[template], folder).render(chat))


@pytest.fixture(scope="module", params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, tiny_model, tmp_path_factory):
    """The tiny model with a family's template and markers. It states only the usual end token."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp(name) / "model")
    random_llama(vocab_size=408, max_position_embeddings=4096).save_pretrained(folder)
    tokenizer = Tokenizer.from_str(text_of(tiny_model).tokenizer.inner.to_str())
    for text, special in FAMILIES[name].tokens.items():
        tokenizer.add_tokens([AddedToken(text, special=special, normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=NOTATION_TEMPLATES[name])
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with serving(model=folder, threads=1) as server:
        yield server


def test_lfm2_is_not_given_an_empty_block_for_a_template_that_only_strips_reasoning(tiny_model):
    source = "{% set strips = '</think>' %}" + NOTATION_TEMPLATES["writes python"]
    chats = chats_for(source, tiny_model)
    plain = chats.render(Chat(messages=HELLO))
    assert chats.render(Chat(messages=HELLO, reasoning_effort="none")) == plain


def test_a_prompt_has_the_past_call_in_the_familys_syntax(name, folder):
    family, chats = FAMILIES[name], chats_for(NOTATION_TEMPLATES[name], folder)
    chat = Chat(messages=with_call("é", "sunny"), tools=[SAY])
    prompt = unescape(chats.render(chat))
    assert chats.reply_format(chat, prompt).syntax == family.syntax
    assert [prompt.count(each) for each in (json.dumps([SAY]), family.call, "sunny")] == [1] * 3


def test_only_the_template_and_past_calls_have_marker_tokens(name, folder):
    family, chats = FAMILIES[name], chats_for(NOTATION_TEMPLATES[name], folder)
    ids = {text_of(folder).tokenizer.added[each]: each for each in family.tokens}

    def markers(text):
        messages = [*with_call(text, text), {"role": "user", "content": text}]
        chat = Chat(messages=messages, tools=[function("say", description=text)])
        tokens = chats.encode(chats.render(chat), lambda: None)
        return [ids[token] for token in tokens if token in ids]

    assert markers("".join(family.tokens)) == markers("plain")
    assert markers("plain")[0] == family.syntax.marker


def test_replies_are_allowed_and_read_the_same_however_they_are_split(name):
    syntax, call, _ = FAMILIES[name]
    twice = syntax.write([{"name": "say", "arguments": {"text": "é"}}] * 2)
    for changes, reply, parts in [
        ({}, f"Wait.\n\n{twice}", ("", "Wait.", [SAID] * 2, "tool_calls")),
        ({}, f"Wait. {call}", ("", "Wait.", [SAID], "tool_calls")),
        ({"thinking": Thinking.BEGUN}, f"a\n</think>\n\n{call}", ("a", "", [SAID], "tool_calls")),
        (NUMBER, call, ("", "", [SAID], "tool_calls")),
        (NUMBER, "3", ("", "3", [], "stop")),
    ]:
        format = replace(FORM, syntax=syntax, **changes)
        assert accepts(format, reply), reply
        assert parse(format, *reply) == parts
        assert all(parse(format, reply[:cut], reply[cut:]) == parts for cut in range(len(reply)))
    for changes, reply in [
        ({}, call.replace("say", "sat")),
        ({}, call.replace("text", "word")),
        (NONE, f"Wait. {call}"),
        ({"parallel": False}, twice),
    ]:
        assert not accepts(replace(FORM, syntax=syntax, **changes), reply), reply


def test_a_call_that_is_cut_anywhere_is_not_whole_and_can_be_sent_back(name):
    syntax = FAMILIES[name].syntax
    format, arguments = replace(FORM, syntax=syntax), {"text": 'a"\\<', "b": [-1.5, None, {"c": 1}]}
    reply = syntax.write([{"name": "say", "arguments": arguments}])
    for cut in range(len(syntax.first_call(syntax.marker)), len(reply) - len(syntax.closing)):
        _, _, calls, finish = parse(format, reply[:cut])
        assert finish == "length"
        for _, begun in calls:
            assert json.dumps(arguments).startswith(begun)
            past = {"id": "a", "function": {"name": "say", "arguments": begun}}
            Chat(messages=[{"role": "assistant", "tool_calls": [past]}])


def test_random_weights_make_valid_calls(served):
    tools = [function("rich", RICH, strict=True), function("fs/ping.v2")]
    options = {"tools": tools, "tool_choice": "required", "max_tokens": 1500, "n": 6}
    replies = chat_both_ways(served, **WILD, **options)
    assert {(reply["finish_reason"], reply["content"]) for reply in replies} == {("tool_calls", "")}
    calls = [call for reply in replies for call in reply["calls"]]
    assert len(calls) > len(replies) and ("fs/ping.v2", "{}") in calls
    rich = [json.loads(arguments) for name, arguments in calls if name == "rich"]
    assert rich and all(map(jsonschema.Draft202012Validator(RICH).is_valid, rich))
    cut = chat_both_ways(served, **WILD, **options | {"max_tokens": 12})
    assert "length" in {reply["finish_reason"] for reply in cut}


def test_the_markers_token_opens_a_call_unless_there_may_be_none(served, name, folder):
    marker = text_of(folder).tokenizer.added[FAMILIES[name].syntax.marker]
    options = WILD | {"tools": [function("ping")], "logit_bias": {marker: 100}, "max_tokens": 60}
    (auto,) = chat_both_ways(served, parallel_tool_calls=False, **options)
    assert (auto["calls"], auto["finish_reason"]) == ([("ping", "{}")], "tool_calls")
    (none,) = chat_both_ways(served, tool_choice="none", **options)
    assert not none["calls"] and not none["content"].startswith(FAMILIES[name].syntax.marker)


def test_a_strict_tool_that_cannot_be_written_gets_a_400(served):
    tool = function("odd", record(**{"a>=:b": SHORT}), strict=True)
    error = error_of(post(served, messages=HELLO, tools=[tool]))
    assert error["param"] == "tools" and "odd" in error["message"] and "a>=:b" in error["message"]


def test_the_start_of_a_result_is_an_end_token_if_there_is_one(name, folder):
    text = text_of(folder)
    ends = {text.tokenizer.name(token) for token in text.end_tokens}
    assert ends == {"</s>"} | FAMILIES[name].tokens.keys() & {"<start_function_response>"}


def test_functiongemma_gets_its_opening_words_named_results_and_closed_turns(tiny_model):
    prompt = prompt_of("gemma", tiny_model, [*with_call("é", ""), *HELLO])
    assert "[system] You are a model that can do function calling" in prompt
    assert prompt.endswith("<start_function_response>say:(no result)[user] Hello")
    own = prompt_of("gemma", tiny_model, [{"role": "developer", "content": "Be brief."}, *HELLO])
    assert own.endswith("][system] Be brief.[user] Hello")


# As FunctionGemma's: it skips parameters that are named like keywords, and reads only their own types.
DECLARES = """\
{% macro declare(properties) %}{% for name, value in properties | dictsort %}\
{% if name not in ['description', 'type', 'properties', 'required', 'nullable'] %}\
{{ name }}:{{ value['type'] }}({{ value['description'] }}{{ value['enum'] | join('|') }}\
{% if value['type'] == 'object' %}{{ declare(value['properties'] if 'properties' in value else value) }}\
{% elif value['type'] == 'array' %}{{ declare(value['items']['properties'] | default({})) }}{% endif %})\
{% endif %}{% endfor %}{% endmacro %}\
{% for tool in tools or [] %}{{ tool.function.name }} {{ declare(tool.function.parameters.properties) }}{% endfor %}"""


class Place(BaseModel):
    type: Literal["city"]
    within: "Place | None" = None


class Trip(BaseModel):
    description: str = Field(description="Why")
    days: int | None = Field(None, description="How long")
    extras: dict[str, int]
    goal: Place
    stops: list[Place] | None


def declared(folder, schema):
    source = DECLARES + NOTATION_TEMPLATES["gemma"].replace("{{ tools | tojson if tools }}", "")
    chat = Chat(messages=HELLO, tools=[function("plan", schema)])
    return unescape(chats_for(source, folder).render(chat)).partition("[system]")[0]


def test_functiongemma_is_shown_every_parameter(tiny_model):
    place = "type:string(city)within:object()"
    assert declared(tiny_model, Trip.model_json_schema()) == (
        "plan days:integer(How long)description:string(Why)extras:object()"
        f"goal:object({place})stops:array({place})"
    )


def test_references_cannot_multiply_functiongemmas_tools(tiny_model):
    levels = {
        str(n): record(**{key: {"$ref": f"#/$defs/{n + 1}"} for key in "ab"}) for n in range(40)
    }
    with pytest.raises(RequestError, match="written out for this model"):
        declared(tiny_model, {"$ref": "#/$defs/0", "$defs": levels})


def test_a_template_that_writes_python_calls_gets_past_reasoning(tiny_model):
    prompt = prompt_of("writes python", tiny_model, with_call("é", "a", reasoning_content="So."))
    assert "So.<|tool_call_start|>[say(text='é')]<|tool_call_end|>[tool] a" in prompt


def test_qwen_gets_a_query_and_no_late_system_message(tiny_model):
    system = {"role": "system", "content": "Be brief."}
    assert "[user] Be brief." in prompt_of("xml", tiny_model, [system])
    assert "[user] Hello[user] Be brief." in prompt_of("xml", tiny_model, [*HELLO, system])
