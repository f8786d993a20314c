"""What one client's request may cost the others."""

import json
from contextlib import ExitStack

import psutil
import pytest
from servers import wait_until

from api.calls import (
    CAT,
    HELLO,
    TEXT,
    complete,
    error_of,
    function,
    post,
    raw_request,
    record,
    stats,
    wait_until_idle,
)
from llamita.server.http.body import MAX_PARTS

ENDLESS = record(
    first={"type": "boolean"},
    rest={"type": "array", "items": {"const": "x" * 1000}, "minItems": 100_000},
)
BRIEF = {"prompt": "A", "max_tokens": 2}


def requests(server, state):
    return stats(server)["requests"][state]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("response_format", {"type": "json_schema", "schema": ENDLESS}),
        ("tools", [function("flood", ENDLESS)]),
        ("structured_outputs", {"grammar": f'start: /[ab]/ X{{100000}}\nX: "{"x" * 1000}"'}),
        ("structured_outputs", {"grammar": "start: pair\npair: pair pair | /[a-z ]/"}),
    ],
    ids=["schema", "tool", "forced", "ambiguous"],
)
def test_a_grammar_that_turns_costly_fails_alone(server, field, value):
    before = stats(server)["memory"]["process_bytes"]
    options = {"tool_choice": "required"} if field == "tools" else {}
    error = error_of(
        post(server, messages=HELLO, max_tokens=500, **{field: value}, **options, **CAT)
    )
    assert error["param"] == field and "cannot be enforced" in error["message"]
    assert stats(server)["memory"]["process_bytes"] - before < 300e6


def test_a_long_constant_is_still_written(tiny):
    text = "the cat sat " * 200
    reply = complete(
        tiny, prompt="A", max_tokens=4000, structured_outputs={"json": {"const": text}}
    )
    assert json.loads(reply["choices"][0]["text"]) == text


def test_new_schemas_hold_up_no_known_one_and_stop_when_their_clients_go(server):
    known, process = (
        BRIEF | {"response_format": {"type": "json_object"}},
        psutil.Process(server.process.pid),
    )
    complete(server, **known)
    with ExitStack() as connections:
        for number in range(12):
            schema = {"type": "string", "pattern": f"^{'a?' * 30_000}{number}$"}
            connections.enter_context(
                raw_request(server, BRIEF | {"structured_outputs": {"json": schema}})
            )
        wait_until(lambda: requests(server, "preparing") == 12 and len(process.children()) == 4)
        trials = process.children()
        for trial in trials:
            trial.suspend()  # so that none can end by itself
        complete(server, **known)
        assert process.children() == trials
    wait_until(lambda: not process.children() and not requests(server, "preparing"))


def test_a_gbnf_that_is_slow_to_convert_is_under_the_limits_and_ends_with_its_client(tiny):
    rules = [f'r{number} ::= "a" r{number + 1}' for number in range(2400)]
    body = BRIEF | {
        "structured_outputs": {"grammar": "\n".join(["root ::= r0", *rules, 'r2400 ::= "a"'])}
    }
    process = psutil.Process(tiny.process.pid)
    with raw_request(tiny, body), raw_request(tiny, body):
        wait_until(process.children)
    wait_until(lambda: not process.children() and not requests(tiny, "preparing"))
    assert "too complex" in error_of(post(tiny, **body))["message"]


def test_many_grammars_take_few_threads(server):
    complete(server, **BRIEF, structured_outputs={"regex": "a"})
    process = psutil.Process(server.process.pid)
    before = process.num_threads()
    with ExitStack() as connections:
        for _ in range(120):
            body = {
                "prompt": "A",
                "max_tokens": 900,
                "structured_outputs": {"regex": "[a-z ]{4000}"},
            }
            connections.enter_context(raw_request(server, body))
        wait_until(lambda: requests(server, "running") + requests(server, "waiting") == 120)
        wait_until(lambda: requests(server, "running") == 64)
        assert process.num_threads() <= before + 16
    wait_until_idle(server)


def test_large_bodies_are_bounded_hold_up_no_smaller_one_and_are_dropped_with_their_clients(server):
    before = stats(server)["requests"]
    with ExitStack() as connections:
        for _ in range(30):
            connections.enter_context(raw_request(server, {"prompt": ["1" * 4000] * 250}))
        wait_until(lambda: "refused status=429" in server.log.read_text())
        assert server.http.post(TEXT, content=json.dumps(BRIEF).ljust(70_000)).status_code == 200
        assert requests(server, "preparing") > 8
    wait_until(lambda: not requests(server, "preparing"))
    wait_until_idle(server)
    assert requests(server, "refused") - before["refused"] > 22


def test_many_choices_leave_room_for_another_request(tiny):
    with raw_request(tiny, {"prompt": "A", "n": 3, "max_tokens": 4000, "ignore_eos": True}):
        wait_until(lambda: requests(tiny, "running") == 2)
        preemptions = stats(tiny)["kv"]["preemptions"]
        complete(tiny, **BRIEF)
        assert stats(tiny)["kv"]["preemptions"] > preemptions
        assert requests(tiny, "running") + requests(tiny, "waiting") == 3


def test_arrays_objects_and_keys_are_counted_before_they_are_built(tiny):
    assert str(MAX_PARTS) in error_of(post(tiny, **BRIEF, unknown=[[]] * MAX_PARTS))["message"]
    error_of(post(tiny, **BRIEF, quoted='"\\', unknown=[{}] * MAX_PARTS))
    error_of(post(tiny, **BRIEF, unknown=dict.fromkeys(range(MAX_PARTS))))
    complete(tiny, **BRIEF, quoted='\\"[{:' * MAX_PARTS, unknown=[[]] * (MAX_PARTS - 6))
