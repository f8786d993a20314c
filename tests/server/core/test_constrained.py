"""Drafts under a grammar or a penalty save steps, and change no token or logprob."""

import hashlib
import threading
from dataclasses import replace

import numpy as np
import psutil
import pytest
from small_model import SMALL, small_runner
from texts import engine_grammar, grammar_of

from llamita.model.grammar.compiler import GrammarCompiler
from llamita.model.grammar.grammar import allowed_tokens
from llamita.model.grammar.mask_threads import MAX_LEFT_BEHIND, Budget, MaskQueue, MaskThreads
from llamita.server.engine import Engine, RequestError, SamplingParams
from llamita.server.http.heap import return_memory

PROMPT = "Ada Lovelace of Upper Norwood Park is 36. As JSON, Ada Lovelace of Upper Norwood Park:\n"
FIELDS = {
    "full_name": {"type": "string", "maxLength": 20},
    "age_in_years": {"type": "integer", "maximum": 99},
}
PERSON = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
GREEDY = SamplingParams(max_tokens=32, temperature=0, logprobs=2)
SEEDED = replace(
    GREEDY, temperature=0.9, top_p=0.95, seed=3, repetition_penalty=1.1, frequency_penalty=0.2
)
LARK = {
    "text before a call": r'start: /[A-Za-z ]{0,24}/ "<call>{\"name\": \"look_up\", \"age\": " /[0-9]{1,2}/ "}"',
    "no rollback": 'start: head ", and so the answer is " /[0-9]/\nhead[max_tokens=3]: /[A-Z][a-z]{0,20}/',
}


@pytest.fixture(scope="module")
def compiler(real_engine):
    return GrammarCompiler(real_engine.text, real_engine.runner.config.vocab)


@pytest.fixture(scope="module")
def lark(compiler):
    return lambda grammar: grammar_of(compiler, grammar, "grammar")


def answer(sequence):
    return [
        (output.token, output.text, output.logprobs) for output in sequence.outputs
    ], sequence.finish_reason


def with_and_without_drafts(real_engine, params, grammar):
    """The sequence that had drafts, and its steps."""
    plain, drafting = (
        Engine(real_engine.runner, real_engine.text, speculate=flag) for flag in (False, True)
    )
    expected, sequence = (
        engine.run([engine.create(PROMPT, params, grammar)])[0] for engine in (plain, drafting)
    )
    assert answer(sequence) == answer(expected)
    assert expected.costs.drafted == 0
    return sequence, drafting.steps["linear", "native"]


@pytest.mark.parametrize("params", [GREEDY, SEEDED], ids=["greedy", "seeded"])
@pytest.mark.parametrize("kind", ["schema", *LARK])
def test_forced_text_takes_fewer_steps_for_the_same_answer(
    real_engine, compiler, lark, kind, params
):
    grammar = lark(LARK[kind]) if kind in LARK else grammar_of(compiler, PERSON)
    sequence, steps = with_and_without_drafts(real_engine, params, grammar)
    assert steps == len(sequence.outputs) - sequence.costs.accepted <= len(sequence.outputs) - 4


def test_text_that_is_all_forced_takes_one_step_after_the_prompt(real_engine, compiler):
    text = "The quick brown fox jumps over the lazy dog, and then it goes home to bed"
    sequence, steps = with_and_without_drafts(
        real_engine, GREEDY, grammar_of(compiler, {"const": text})
    )
    assert (sequence.text, sequence.finish_reason, steps) == (f'"{text}"', "stop", 2)


@pytest.mark.parametrize(
    ("ending", "text"), [({"max_tokens": 4}, "one two three four"), ({"stop": "ee"}, "one two thr")]
)
def test_a_reply_can_end_inside_forced_text(real_engine, lark, ending, text):
    grammar = lark('start: "one two three four five six"')
    assert with_and_without_drafts(real_engine, replace(GREEDY, **ending), grammar)[0].text == text


def test_guesses_run_under_a_grammar_that_forces_nothing(real_engine, lark):
    grammar = lark("start: /[A-Za-z ]+/")
    only_the_name = dict.fromkeys(
        real_engine.text.tokenizer.encode("Ada Lovelace of Upper Norwood Park"), 8
    )
    costs = with_and_without_drafts(
        real_engine, replace(GREEDY, logit_bias=only_the_name), grammar
    )[0].costs
    assert 0 < costs.accepted < costs.drafted


def test_a_dead_end_after_forced_text_fails_at_the_same_token(real_engine, compiler):
    # No token has that character's first byte.
    grammar = grammar_of(compiler, ['"one two three four\U00040000"'], "choice")
    texts = []
    for speculate in (False, True):
        engine = Engine(real_engine.runner, real_engine.text, speculate=speculate)
        with pytest.raises(RequestError, match="no token can follow"):
            engine.run([sequence := engine.create(PROMPT * 2, GREEDY, grammar)])
        texts.append(sequence.text)
        assert engine.scheduler.pool.cached > 0  # the grammar failed, and not the model
    assert texts[0] == texts[1]
    assert texts[0].startswith('"one two three')


def test_a_mask_that_never_comes_holds_up_only_its_own_sequence(real_engine, lark):
    engine, grammar, release = (
        Engine(real_engine.runner, real_engine.text),
        lark("start: /[a-z ]+/"),
        threading.Event(),
    )
    expected = engine.run([engine.create(PROMPT, GREEDY, grammar)])[0]

    def busy():
        while not release.is_set():
            hashlib.sha256(bytes(1 << 20))  # without the GIL, like llguidance

    grammar._queue.run(busy, Budget(1))
    try:
        engine.add(stuck := engine.create(PROMPT, GREEDY, grammar))
        engine.add(other := engine.create(PROMPT, replace(GREEDY, max_tokens=3)))
        while not other.finish_reason:
            engine.step()
        assert not stuck.outputs
    finally:
        release.set()
    engine.run([])
    assert answer(stuck) == answer(expected)


@pytest.mark.parametrize(
    "pattern", ["(.{0,50}a){0,50}", f'"{"a?" * 2000}SEED"'], ids=["the same", "new ones"]
)
def test_a_grammar_leaves_no_memory_behind(compiler, pattern):
    def resident_after(seeds):
        for seed in seeds:  # each takes about 10 MB
            grammar = grammar_of(compiler, pattern.replace("SEED", str(seed)), "regex")
            grammar.mask()
            dice = np.random.default_rng(seed)
            for _ in range(0 if "SEED" in pattern else 28):
                grammar = grammar.after(int(dice.choice(list(allowed_tokens(grammar.mask())))))
        return_memory()
        return psutil.Process().memory_info().rss

    before = resident_after(range(2))
    assert resident_after(range(2, 14)) - before < 50e6


def test_slow_masks_take_a_bounded_number_of_threads():
    threads, release, before = MaskThreads(), threading.Event(), threading.active_count()

    def busy():
        while not release.is_set():
            hashlib.sha256(bytes(1 << 20))

    try:
        for _ in range(30):
            MaskQueue(threads).run(busy, Budget(1))
        assert threading.active_count() - before <= MAX_LEFT_BEHIND
    finally:
        release.set()


def test_a_thread_that_cannot_start_fails_only_its_request(real_engine, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    engine = Engine(real_engine.runner, real_engine.text)
    doomed, other = (
        engine.create(PROMPT, GREEDY, engine_grammar(engine, PERSON)),
        engine.create(PROMPT, GREEDY),
    )
    monkeypatch.setattr(MaskThreads, "run", refuse)
    with pytest.raises(RequestError, match="can't start new thread"):
        engine.run([doomed, other])
    assert other.finish_reason == "length"


def test_forced_text_keeps_its_answer_in_a_crowd(real_engine, compiler):
    engine, grammar = Engine(real_engine.runner, real_engine.text), grammar_of(compiler, PERSON)
    requests = [(PROMPT, replace(SEEDED, seed=seed, max_tokens=12), grammar) for seed in range(9)]
    crowd = engine.run(engine.create(*request) for request in requests)
    assert all(sequence.costs.accepted >= 3 for sequence in crowd)
    engine.speculator = None
    assert list(map(answer, crowd)) == list(
        map(answer, engine.run(engine.create(*each) for each in requests))
    )


@pytest.mark.parametrize("penalty", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_guesses_run_under_a_penalty(penalty):
    few = dict.fromkeys(range(4), 30)
    params = SamplingParams(
        200, temperature=0.3, seed=1, logprobs=1, logit_bias=few, **{penalty: 1.01}
    )
    plain, drafting = (
        Engine(small_runner(), speculate=flag).generate([SMALL.vocab - 1], params)
        for flag in (False, True)
    )
    assert answer(drafting) == answer(plain)
    assert 0 < drafting.costs.accepted < drafting.costs.drafted
