"""A draft model saves steps, and changes no token or logprob."""

import random
import shutil
from dataclasses import replace

import pytest
from checkpoints import random_llama, save_sentencepiece
from servers import serving
from small_model import SMALL, guessing_at_random, small_runner
from texts import engine_grammar

from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.paged import BLOCK
from llamita.model.runner import Runner
from llamita.server.engine import Engine, RequestError, SamplingParams
from llamita.server.settings import Settings

GREEDY = SamplingParams(max_tokens=80, temperature=0, logprobs=1)
SEEDED = replace(GREEDY, temperature=0.7, top_p=0.95, seed=1)
PENALIZED = replace(SEEDED, repetition_penalty=1.3, frequency_penalty=0.4, logit_bias={3: 2})
PROMPT = [index * index % SMALL.vocab for index in range(3 * BLOCK + 5)]


def answer(sequence):
    return [(output.token, output.logprobs) for output in sequence.outputs]


def drafting(format="fp8", linear="auto", **draft):
    engine = Engine(small_runner(linear=linear), draft=small_runner(format, linear=linear, **draft))
    return guessing_at_random(engine, random.Random(0))


def plain(prompt, params, **settings):
    return answer(Engine(small_runner(**settings), speculate=False).generate(prompt, params))


@pytest.mark.parametrize("params", [GREEDY, SEEDED, PENALIZED])
def test_a_model_that_drafts_for_itself_never_misses(params):
    """So the draft has the target's context, penalties and noise, in a crowd and from a cached prefix too."""
    engine = drafting()
    requests = [([*PROMPT, ending], replace(params, seed=ending)) for ending in range(4)]
    for sequence, request in zip(
        engine.run(engine.create(*each) for each in requests), requests, strict=True
    ):
        assert answer(sequence) == plain(*request)
        assert sequence.costs.model_accepted == sequence.costs.model_drafted > 0


def test_blocks_that_change_hands_are_read_again():
    engine = Engine(small_runner(blocks=10), draft=small_runner(blocks=10))
    guessing_at_random(engine, random.Random(0))
    sequences = engine.run(engine.create([first, *PROMPT], SEEDED) for first in (1, 2, 3, 1))
    assert engine.scheduler.preemptions
    assert all(each.costs.model_accepted == each.costs.model_drafted > 0 for each in sequences)


def test_a_cached_prefix_is_not_read_again():
    engine = drafting()
    engine.generate(PROMPT, SEEDED)
    starts, launch = [], engine.draft_runner.launch
    engine.draft_runner.launch = lambda step: starts.append(step.segments[0].start) or launch(step)
    engine.generate(PROMPT, SEEDED)
    assert min(starts) == 3 * BLOCK


def test_a_rougher_model_agrees_on_most_draws():
    engine = drafting("int4")
    engine.speculator._guessers[-1].lengths.choose = lambda rates, rows: {
        each: 1 for each, (_, limit) in rates.items() if limit > 0
    }
    sequence = engine.generate(PROMPT, replace(SEEDED, max_tokens=400, temperature=1))
    assert answer(sequence) == plain(PROMPT, sequence.params)
    assert (
        0.7 * sequence.costs.model_drafted
        < sequence.costs.model_accepted
        < sequence.costs.model_drafted
    )


def test_guesses_end_with_the_drafts_own_context():
    sequence = drafting(context=len(PROMPT) + 20).generate(PROMPT, SEEDED)
    assert answer(sequence) == plain(PROMPT, SEEDED) and 0 < sequence.costs.model_drafted <= 20


def test_a_draft_that_fails_costs_only_its_guesses(caplog):
    engine = drafting()
    engine.draft_runner.launch = None
    assert answer(engine.generate(PROMPT, SEEDED)) == plain(PROMPT, SEEDED)
    assert "A step of the draft model failed" in caplog.text


def test_the_real_model_is_drafted_for_under_a_schema(real_engine):
    engine = guessing_at_random(
        Engine.load(Settings(device="cpu", draft_model=Settings.model)), random.Random(0)
    )
    schema = {
        "type": "object",
        "properties": {"about_the_sea": {"type": "string"}},
        "required": ["about_the_sea"],
    }
    grammar = engine_grammar(engine, schema)
    request = "A sentence about the sea, as JSON:", replace(PENALIZED, max_tokens=30), grammar
    expected, sequence = (each.run([each.create(*request)])[0] for each in (real_engine, engine))
    assert answer(sequence) == answer(expected)
    assert sequence.costs.accepted > sequence.costs.model_accepted > 0


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    target, draft = (tmp_path_factory.mktemp(name) for name in ("target", "draft"))
    random_llama(num_hidden_layers=12).save_pretrained(target)
    save_sentencepiece(target)
    shutil.copytree(target, draft, dirs_exist_ok=True)
    random_llama(num_hidden_layers=1).save_pretrained(draft)
    return target, draft


def test_a_reply_shows_the_drafts_memory_and_counts(pair):
    body = {"prompt": "The licence", "max_tokens": 40, "seed": 1, "ignore_eos": True}
    with serving(model=pair[0], draft_model=pair[1], draft_weights="int4") as server:
        reply, stats = (
            server.http.post("/v1/completions", json=body).json(),
            server.http.get("/stats").json(),
        )
    target, draft = (
        Engine.load(Settings(str(model), weights=format))
        for model, format in zip(pair, ("fp8", "int4"), strict=True)
    )
    memory, timings = reply["memory"], reply["timings"]
    assert (
        memory["draft_weights_bytes"]
        == stats["memory"]["draft_weights_bytes"]
        == draft.runner.model.nbytes
    )
    assert memory["weights_bytes"] == target.runner.model.nbytes + memory["draft_weights_bytes"]
    assert memory["kv_bytes"] == 13 * memory["draft_kv_bytes"] > 0
    assert timings["draft_model_n_accepted"] <= timings["draft_model_n"] <= timings["draft_n"]


def test_another_vocabulary_is_refused_at_start_up(pair, tmp_path):
    with pytest.raises(
        LlamitaError, match=r"LLAMITA_DRAFT_MODEL: .* another vocabulary .* token 0 is"
    ):
        Engine.load(Settings(draft_model=str(pair[1])))
    random_llama().save_pretrained(tmp_path)
    save_sentencepiece(tmp_path, user_defined_symbols=["<new>"])
    with pytest.raises(LlamitaError, match=r"another vocabulary .* token 3 is '<new>' against"):
        Engine.load(Settings(str(pair[0]), draft_model=str(tmp_path)))


@pytest.mark.parametrize("sizes", [(400, 448), (448, 400)])
def test_vocabularies_may_differ_in_their_padding(tmp_path, sizes):
    for size in sizes:
        model = random_llama(vocab_size=448)
        model.resize_token_embeddings(size)
        model.save_pretrained(tmp_path / str(size))
        save_sentencepiece(tmp_path / str(size))
    target, draft = (str(tmp_path / str(size)) for size in sizes)
    plain = Engine.load(Settings(target, "cpu", speculate="off"))
    drafted = guessing_at_random(
        Engine.load(Settings(target, "cpu", draft_model=draft)), random.Random(0)
    )
    params = replace(PENALIZED, max_tokens=100, logit_bias={sizes[0] - 1: 2}, ignore_eos=True)
    for grammar in (None, engine_grammar(plain, {"type": "string", "minLength": 200})):
        expected, sequence = (
            each.run([each.create("The", params, grammar)])[0] for each in (plain, drafted)
        )
        assert answer(sequence) == answer(expected) and sequence.costs.model_accepted


def test_a_missing_draft_is_named_as_the_draft(pair, tmp_path):
    with pytest.raises(LlamitaError, match=r"^LLAMITA_DRAFT_MODEL is .*absent"):
        Engine.load(Settings(str(pair[0]), draft_model=str(tmp_path / "absent")))


def test_a_draft_that_is_the_larger_gets_a_warning(pair, caplog):
    Engine.load(Settings(str(pair[0]), draft_model=str(pair[1])))
    assert "swapped" not in caplog.text
    Engine.load(Settings(str(pair[1]), draft_model=str(pair[0])))
    assert "swapped" in caplog.text


@pytest.mark.parametrize("pattern", [r"[a-z]\x04", r"\x04", r"a{9}\x04"])
def test_a_grammar_that_no_token_can_follow_fails_only_its_own_request(real_engine, pattern):
    target = real_engine.runner
    draft = Runner(target.model, target.selection, target.capacity)
    engine = Engine(target, real_engine.text, draft=draft)
    engine.speculator._guessers[-1].lengths.choose = lambda rates, rows: dict.fromkeys(rates, 1)
    params = replace(GREEDY, max_tokens=12, ignore_eos=True)
    doomed = engine.create("Say:", params, engine_grammar(real_engine, pattern, "regex"))
    other = engine.create("Count:", params)
    with pytest.raises(RequestError, match="no token can follow"):
        engine.run([doomed, other])
    assert (doomed.finish_reason, other.finish_reason) == ("error", "length")
