"""For any tokens, stop strings and form of reply, the chunks join to the whole reply, and logprobs agree with text."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import serving

from api.calls import CAT, HELLO, both_ways, stream
from llamita.model.replies.reply_format import ReplyFormat, Thinking
from llamita.model.replies.tool_syntax import LLAMA3, QWEN, SMOLLM2
from llamita.model.sampling import Logprobs
from llamita.server.core.detokenizer import Detokenizer
from llamita.server.engine import SamplingParams, Sequence
from llamita.server.http.streaming import EVENTS_IN_A_WRITE
from llamita.server.requests.job import Choice

END, START = 0, 1
CALL = '{"name": "say", "arguments": {"a": "é}"}}'
WORDS = [
    "a",
    "b",
    " ",
    "\n",
    "é",
    "🦙",
    "<",
    "<think>",
    "</think>",
    "<tool_call>",
    f"[{CALL}",
    CALL,
]
FORMS = st.builds(
    ReplyFormat,
    content=st.none(),
    thinking=st.sampled_from(Thinking),
    tools=st.sampled_from([{}, {"say": {}}]),
    syntax=st.sampled_from([SMOLLM2, QWEN, LLAMA3]),
)


class Pieces:
    """A vocabulary made for one reply."""

    special = frozenset((END, START))

    def __init__(self, pieces):
        self.pieces = [b"<end>", b"<start>", *pieces]
        self.piece = self.pieces.__getitem__


def reply(pieces, params, format, ends=True):
    """The deltas of a stream, and the whole. None among the pieces is the special token."""
    vocabulary = Pieces(pieces)
    tokens = [START if piece is None else token for token, piece in enumerate(pieces, 2)]
    tokens += [END] * ends
    sequence = Sequence([START], params, len(tokens), {END}, Detokenizer(params, vocabulary, None))
    streamed, whole = (Choice(0, sequence, vocabulary, format, None) for _ in range(2))
    deltas = []
    for token in tokens:
        sequence.finish_reason = sequence.append_and_check(token, Logprobs(-1, []), 1)
        deltas += iter(streamed.next, None)
        if sequence.finish_reason:
            break
    assert [delta.tokens for delta in deltas] == [1] * len(sequence.outputs) + [0]
    return deltas, whole.whole(), vocabulary


def joined(deltas):
    calls = {}
    for piece in (piece for delta in deltas for piece in delta.calls):
        calls[piece.index] = calls.get(piece.index, piece.name) + piece.arguments
    texts = ("".join(getattr(delta, part) for delta in deltas) for part in ("reasoning", "text"))
    return *texts, calls, deltas[-1].finish_reason


@settings(derandomize=True, deadline=None, database=None, max_examples=1000)
@given(
    st.data(),
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=10).map("".join),
    FORMS,
    st.booleans(),
)
def test_chunks_join_to_the_whole_reply_and_entries_spell_its_content(data, text, format, ends):
    encoded = text.encode()
    cuts = sorted(data.draw(st.sets(st.integers(1, len(encoded)))) | {0, len(encoded)})
    pieces = [encoded[start:end] for start, end in pairwise(cuts)]
    near = st.tuples(st.integers(0, len(text)), st.integers(1, 5), st.sampled_from(["", "z"]))
    stops = [
        text[at : at + size] + miss for at, size, miss in data.draw(st.lists(near, max_size=3))
    ]
    params = SamplingParams(stop=stops, logprobs=0)

    deltas, whole, vocabulary = reply(pieces, params, format, ends)
    plain = reply(pieces, replace(params, logprobs=None), format, ends)[0]
    assert joined(deltas) == joined([whole]) == joined(plain)
    assert [score for delta in deltas for score in delta.scores] == whole.scores
    spelled, sent = b"", ""
    for delta in deltas:
        sent += delta.text
        spelled += b"".join(
            each.piece or vocabulary.piece(each.token) for each in delta.scores if each.token != END
        )
        assert sent.encode().startswith(spelled)
        if format.thinking is Thinking.NEVER and not format.tools:
            assert len(sent.encode()) - len(spelled) < 4  # a token may finish a character and go on
    assert spelled == whole.text.encode()
    if ends and not any(stop and stop in text for stop in stops):
        assert whole.scores[-1].token == END


@pytest.mark.parametrize(
    ("stop", "pieces", "text", "reason"),
    [
        ("<start>user", [b"Hi", None, b"us", b"er", b"!"], "Hi", "stop"),
        ("\n<start>user", [b"Hi\n", None, b"user"], "Hi", "stop"),
        ("<start>user", [b"Hi<st", b"art>user"], "Hi", "stop"),
        ("<start>user", [b"Hi", None, b"us", None, b"ual user"], "Hiusual user", "length"),
        ("start", [b"Hi", None, b"!"], "Hi!", "length"),
        ("i!", [b"Hi", None, b"!"], "H", "stop"),
    ],
)
def test_a_stop_string_may_name_a_special_token(stop, pieces, text, reason):
    deltas, whole, _ = reply(pieces, SamplingParams(stop=stop), ReplyFormat(), ends=False)
    assert joined(deltas) == joined([whole]) == ("", text, {}, reason)


def test_a_stop_string_matches_the_real_models_special_token(server):
    options = {"logit_bias": {1: 100}, "temperature": 0}
    (choice,), usage = both_ways(
        server, messages=HELLO, max_tokens=5, stop="<|im_start|><|im_start|>", **options
    )
    assert (choice["text"], choice["finish_reason"], usage["completion_tokens"]) == ("", "stop", 2)


@pytest.mark.parametrize(
    ("stop", "chunks"),
    [("t dog", ["", " cat", " cat cat", ""]), (" cat cat dog", ["", "", " cat cat cat", ""])],
)
def test_an_entry_travels_with_its_text(server, stop, chunks):
    choices = [
        event["choices"][0]
        for event in stream(server, messages=HELLO, max_tokens=3, logprobs=True, stop=stop, **CAT)
    ]
    assert [each["delta"].get("content", "") for each in choices] == chunks
    assert [
        "".join(entry["token"] for entry in each["logprobs"]["content"]) for each in choices
    ] == chunks


def test_a_chats_entry_is_cut_with_its_text(server):
    (choice,), usage = both_ways(server, messages=HELLO, logprobs=True, stop="t cat", **CAT)
    assert [(each["token"], bytes(each["bytes"])) for each in choice["logprobs"]["content"]] == [
        (" ca", b" ca")
    ]
    assert (choice["text"], usage["completion_tokens"]) == (" ca", 2)


def test_paced_tokens_share_writes_for_the_whole_reply(tiny_model):
    """The bound follows from the reply's own length, so a slow machine keeps to it too."""
    body = {"prompt": [1], "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with (
        serving(model=tiny_model, threads=1, stream_interval_ms=20, speculate="off") as server,
        server.http.stream("POST", "/v1/completions", json=body) as reply,
    ):
        writes = list(reply.iter_raw())
    *chunks, _, _ = b"".join(writes).split(b"\n\n")
    milliseconds = json.loads(chunks[-1].removeprefix(b"data: "))["timings"]["total_ms"]
    assert len(chunks) == 4001
    assert len(writes) < 1.5 * milliseconds / 20 + 2 * 4000 / EVENTS_IN_A_WRITE
