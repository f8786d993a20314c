"""Each family's way of calling: found from its template, enforced by its grammar, and read back by the parser."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from texts import load_text

from api.calls import HELLO, function, record
from api.templates import TEMPLATES, chats_for
from llamita.model.grammar.compiler import GrammarCompiler
from llamita.model.grammar.spec import GrammarSpec
from llamita.model.prompts.markers import unescape
from llamita.model.replies.parser import ReplyParser
from llamita.model.replies.reply_format import ReplyFormat, Thinking
from llamita.model.replies.tool_syntax import GRANITE, LLAMA3, MISTRAL, QWEN, SMOLLM2
from llamita.server.requests.request import Chat

SAY = function("say", record(text={"type": "string"}))
FUNCTION = {"name": "say", "arguments": {"text": "é"}}
HISTORY = [
    *HELLO,
    {"role": "assistant", "content": "", "tool_calls": [{"id": "a", "function": FUNCTION}]},
    {"role": "tool", "content": "first", "tool_call_id": "a"},
    {"role": "tool", "content": "second", "tool_call_id": "a"},
]
FORM = ReplyFormat(tools={"say": GrammarSpec("arguments", SAY["function"]["parameters"])})
CALL = '{"name": "say", "arguments": {"text": "é"}}'
SAID = ("say", '{"text": "é"}')


@pytest.mark.parametrize(
    ("name", "syntax", "written"),
    [
        ("qwen", QWEN, f"<tool_call>\n{CALL}\n</tool_call>"),
        ("llama", LLAMA3, '{"name": "say", "parameters": {"text": "é"}}'),
        ("granite", GRANITE, f"<|tool_call|>[{CALL}]"),
        ("mistral", MISTRAL, f"[TOOL_CALLS][{CALL[:-1]}"),
        *(
            (name, SMOLLM2, f"<tool_call>[{CALL}]</tool_call>")
            for name in ("unknown syntax", "no tools", "no system")
        ),
    ],
)
def test_a_prompt_has_the_tools_the_past_call_and_its_results_once_each(
    tiny_model, name, syntax, written
):
    chats, chat = chats_for(TEMPLATES[name], tiny_model), Chat(messages=HISTORY, tools=[SAY])
    prompt = unescape(chats.render(chat))
    assert chats.reply_format(chat, prompt).syntax == syntax
    assert [prompt.count(each) for each in (json.dumps([SAY]), written, "first", "second")] == [
        1
    ] * 4
    assert ("<tools>" in prompt) == (syntax == SMOLLM2)


@pytest.fixture(scope="module")
def accepts(model_folder):
    text = load_text(model_folder)
    compiler = GrammarCompiler(text, 49152)

    def check(format, reply):
        tokens = [*text.tokenizer.encode(reply), text.end_tokens[0]]
        # It takes forced text in any tokens.
        matcher = compiler.compile(format.specs()).grammar._state.matchers()[0]
        return matcher.consume_tokens(tokens[:-1]) and bool(
            matcher.compute_logit_bias()[tokens[-1]]
        )

    return check


def parse(format, *pieces):
    parser, reasoning, text, calls = ReplyParser(format), "", "", []
    for parts in (*map(parser.add, pieces), parser.add("", last=True)):
        reasoning, text = reasoning + parts.reasoning, text + parts.text
        for piece in parts.calls:
            calls += [(piece.name, "")] if piece.id else []
            calls[piece.index] = calls[piece.index][0], calls[piece.index][1] + piece.arguments
    return reasoning, text, calls, parser.finish


THINKS, BEGUN = {"thinking": Thinking.ALLOWED}, {"thinking": Thinking.BEGUN}
NUMBER = {"content": GrammarSpec("json", {"type": "integer"})}
NAMED = {"content": GrammarSpec("json", record(name={"type": "string"}))}
BARE = CALL.replace("arguments", "parameters")
IN_QWEN = f"<tool_call>\n{CALL}\n</tool_call>"
INDENTED = json.dumps({"type": "function", **json.loads(BARE)}, indent=4, ensure_ascii=False)
BACKWARDS = '{"arguments": {"text": "é"}, "name": "say"}'
NONE = {"tools": {}, "forbidden": ("say",)}
CONTENT = [
    ({}, "So <tool_call> is a marker"),
    ({"syntax": QWEN}, 'Put <tool_call>{"name": "say"} or <tool_call>\nfirst.'),
    ({"syntax": GRANITE}, "So <tool_call> is a marker"),
    ({"syntax": LLAMA3}, '{"name": "Rex", "age": 3}'),
    ({"syntax": LLAMA3}, '\n{"name": "say", "age": 3}'),
    (NONE, "So <tool_call> is a marker"),
    (NONE | {"syntax": LLAMA3}, '{"name": "Rex"}'),
]
REPLIES = [
    *((changes, reply, ("", reply, [], "stop")) for changes, reply in CONTENT),
    ({"syntax": QWEN}, f"Wait. {IN_QWEN}", ("", "Wait.", [SAID], "tool_calls")),
    ({"syntax": MISTRAL}, f"So[TOOL_CALLS][{CALL}]", ("", "So", [SAID], "tool_calls")),
    (
        {"syntax": GRANITE},
        f"<tool_call>[{BACKWARDS}, {CALL}, {BACKWARDS}]",
        ("", "", [SAID] * 3, "tool_calls"),
    ),
    ({"syntax": LLAMA3}, '{"type": "function", ' + BARE[1:], ("", "", [SAID], "tool_calls")),
    (
        {"syntax": LLAMA3},
        INDENTED,
        ("", "", [("say", '{\n        "text": "é"\n    }')], "tool_calls"),
    ),
    ({}, "a < b <tool_ c\n", ("", "a < b <tool_ c\n", [], "stop")),
    (
        {},
        f"Wait.\n<tool_call>[{CALL}, {CALL}]</tool_call>",
        ("", "Wait.", [SAID] * 2, "tool_calls"),
    ),
    ({"syntax": QWEN}, f"{IN_QWEN}\n{IN_QWEN}", ("", "", [SAID] * 2, "tool_calls")),
    ({"syntax": GRANITE}, f"<|tool_call|>[{CALL}]", ("", "", [SAID], "tool_calls")),
    ({"syntax": LLAMA3}, f" {BARE}", ("", "", [SAID], "tool_calls")),
    ({"syntax": LLAMA3}, f"So <|python_tag|>{BARE}", ("", "So", [SAID], "tool_calls")),
    ({"syntax": LLAMA3, "must_call": True}, BARE, ("", "", [SAID], "tool_calls")),
    (
        {"syntax": LLAMA3},
        '{"age": 3} or {"name": 4}',
        ("", '{"age": 3} or {"name": 4}', [], "stop"),
    ),
    ({"syntax": LLAMA3, **NAMED}, '{"name": "say"}', ("", '{"name": "say"}', [], "stop")),
    (NAMED, '{"name": "<tool_call>"}', ("", '{"name": "<tool_call>"}', [], "stop")),
    (NUMBER, f"<tool_call>[{CALL}]</tool_call>", ("", "", [SAID], "tool_calls")),
    (
        THINKS,
        "\n<think>\nUse <tool_call>?\n</think>\n\nNo.",
        ("Use <tool_call>?", "No.", [], "stop"),
    ),
    (THINKS, " <thin> <think>", ("", " <thin> <think>", [], "stop")),
    (THINKS | {"syntax": QWEN}, f"<think>a</think>\n\n{IN_QWEN}", ("a", "", [SAID], "tool_calls")),
    (THINKS | {"syntax": LLAMA3}, f"<think>a</think>\n{BARE}", ("a", "", [SAID], "tool_calls")),
    (
        THINKS | {"syntax": QWEN, "must_call": True},
        f"<think>a</think>{IN_QWEN}",
        ("a", "", [SAID], "tool_calls"),
    ),
    (THINKS | NUMBER | {"tools": {}}, "<think>1, 2</think>\n\n3", ("1, 2", "3", [], "stop")),
    (THINKS | NUMBER | {"tools": {}}, "3", ("", "3", [], "stop")),
    (BEGUN | NUMBER | {"tools": {}}, "a\n</think>\n3", ("a", "3", [], "stop")),
]


@pytest.mark.parametrize(
    ("changes", "reply", "parts"), REPLIES, ids=[reply for _, reply, _ in REPLIES]
)
def test_a_reply_is_allowed_and_read_the_same_however_it_is_split(accepts, changes, reply, parts):
    format = replace(FORM, **changes)
    assert accepts(format, reply)
    assert parse(format, *reply) == parts
    assert all(parse(format, reply[:cut], reply[cut:]) == parts for cut in range(len(reply)))


@pytest.mark.parametrize(
    ("changes", "reply"),
    [
        (NONE, f"<tool_call>[{CALL}]</tool_call>"),
        (NONE | {"syntax": QWEN}, f"Wait. {IN_QWEN}"),
        (NONE | {"syntax": LLAMA3}, BARE),
        ({}, "<tool_call>[]</tool_call>"),
        ({}, f"<tool_call>[{CALL.replace('say', 'sat')}]</tool_call>"),
        ({}, f"<tool_call>[{CALL.replace('text', 'word')}]</tool_call>"),
        ({"parallel": False}, f"<tool_call>[{CALL}, {CALL}]</tool_call>"),
        ({"must_call": True}, f"So <tool_call>[{CALL}]</tool_call>"),
        ({"syntax": LLAMA3}, BARE.replace("text", "word")),
        ({"syntax": LLAMA3}, f"{BARE}\n{BARE}"),
        (THINKS, "<think>a</think>\n<tool_call>b"),
        (THINKS | NUMBER, "<think>a</think>b</think>3"),
        (BEGUN | NUMBER, "3"),
    ],
)
def test_a_reply_is_forbidden(accepts, changes, reply):
    assert not accepts(replace(FORM, **changes), reply)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.data())
def test_any_text_gives_the_same_parts_in_any_pieces(data):
    words = [
        "<think>",
        "</think>",
        "<tool_call>",
        '{"name": "',
        "<",
        " ",
        "\n",
        "a",
        '"',
        "\\",
        "{",
        "}",
    ]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=16)))
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)))))
    format = replace(FORM, **data.draw(st.sampled_from([changes for changes, _, _ in REPLIES])))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert parse(format, *pieces) == parse(format, text)
    parser = ReplyParser(format)
    splits = [*(parser.split(piece, False) for piece in pieces), parser.split("", True)]
    assert (
        "".join(map("".join, splits)) == text
        and "".join(each[1] for each in splits) == parse(format, text)[1]
    )
