"""`from llamita import LLM` gives what the server gives."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from pydantic import BaseModel
from servers import wait_until

from api.calls import HELLO, complete, function, record
from llamita import LLM
from llamita.kernels.errors import LlamitaError
from llamita.server.engine import RequestError, SamplingParams

SAMPLED = {"seed": 3, "max_tokens": 6, "stop": ("zebra",), "logit_bias": {2644: 4}}


@pytest.fixture(scope="module")
def llm():
    return LLM(kv_cache_mb=64)


def test_generate_gives_the_texts_and_logprobs_of_http(llm, server):
    prompts, options = ["One, two,", "Roses are"], SAMPLED | {"n": 2, "logprobs": 2}
    replies = llm.generate(prompts, **options)
    for reply, choice in zip(
        replies, complete(server, prompt=prompts, **options)["choices"], strict=True
    ):
        assert (reply.text, reply.finish_reason) == (choice["text"], choice["finish_reason"])
        assert [token.logprob for token in reply.logprobs] == choice["logprobs"]["token_logprobs"]
    assert llm.generate(prompts[0], **SAMPLED).text == replies[0].text
    assert llm.generate([]) == []


def test_chat_gives_the_reply_of_http_for_each_form_of_input(llm, server):
    expected = complete(server, messages=HELLO, **SAMPLED)
    replies = [
        llm.chat(HELLO, **SAMPLED),
        llm.chat("Hello", **SAMPLED),
        *llm.chat([HELLO, HELLO], **SAMPLED),
    ]
    assert [reply.message for reply in replies] == [expected["choices"][0]["message"]] * 4
    assert replies[0].usage.prompt_tokens == expected["usage"]["prompt_tokens"]
    assert replies[0].timings.keys() == expected["timings"].keys()


def test_a_pydantic_class_is_a_schema(llm):
    class Person(BaseModel):
        name: str
        age: int

    for given in ({"schema": Person}, {"response_format": Person}):
        assert llm.chat("As JSON: Alice is 31.", temperature=0, **given).parsed == Person(
            name="Alice", age=31
        )
    with pytest.raises(LlamitaError, match="max_tokens"):
        _ = llm.chat("As JSON: Alice is 31.", schema=Person, max_tokens=2).parsed


def test_a_call_goes_back_into_the_conversation(llm):
    messages = [{"role": "user", "content": "What's the weather in Paris?"}]
    options = {
        "tools": [function("get_weather", record(city={"type": "string"}))],
        "temperature": 0,
        "max_tokens": 60,
    }
    reply = llm.chat(messages, tool_choice="required", **options)
    (call,) = reply.tool_calls
    assert (call.name, call.arguments) == ("get_weather", '{"city": "Paris"}')
    messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 C"}]
    assert "21" in llm.chat(messages, **options).text


def test_chunks_join_to_the_replies(llm):
    for method, prompts in (
        (llm.generate, ["One, two,", "Roses are"]),
        (llm.chat, [HELLO, HELLO * 2]),
    ):
        texts = [""] * 4
        for chunk in llm.stream(prompts, n=2, **SAMPLED):
            texts[chunk.index] += chunk.text
        assert texts == [reply.text for reply in method(prompts, n=2, **SAMPLED)]


def test_leaving_a_stream_stops_its_work(llm):
    for _ in llm.stream("A", max_tokens=2000, ignore_eos=True):
        break
    llm.generate("A", max_tokens=1)
    assert not llm.engine.busy and llm.engine.scheduler.pool.in_use == 0


def test_threads_may_share_it(llm):
    with ThreadPoolExecutor(3) as pool:
        texts = list(
            pool.map(lambda seed: llm.generate("A", seed=seed, max_tokens=6).text, range(3))
        )
    assert texts == [reply.text for reply in llm.generate("A", seed=0, n=3, max_tokens=6)]


def test_scores_are_those_of_http(llm, server):
    context = "The capital of France is"
    paris, rome = llm.score([" Paris", " Rome"], context=context)
    echoed = complete(server, prompt=f"{context} Paris", echo=True, logprobs=0, max_tokens=0)[
        "choices"
    ][0]["logprobs"]
    assert paris.logprob == echoed["token_logprobs"][-1] > rome.logprob
    assert [token.logprob for token in llm.score(f"{context} Paris").tokens] == echoed[
        "token_logprobs"
    ]
    assert llm.score("is", context=f"{context} Par") == paris


def test_a_long_list_runs_in_batches_and_shows_progress(tiny_model, capsys):
    llm = LLM(tiny_model, max_batch=4, threads=1)
    prompts = [[token] for token in range(5, 45)]
    replies = llm.generate(prompts, max_tokens=1, echo=True, logprobs=0)
    assert [[reply.logprobs[0].id] for reply in replies] == prompts
    assert max(llm.engine.steps.values()) < 40
    assert "40/40" in capsys.readouterr().err
    llm.generate(prompts[:2])
    assert capsys.readouterr().err == ""


def test_a_model_without_a_template_completes_and_refuses_chats(tiny_model, tmp_path):
    folder = shutil.copytree(
        tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja")
    )
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": None}))
    llm = LLM(folder, threads=1)
    assert llm.generate("Hello", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
    with pytest.raises(RequestError, match="no chat template"):
        llm.chat("Hello")


def test_mistakes_are_named_before_anything_runs(llm):
    with pytest.raises(TypeError, match="temprature"):
        llm.generate("A", temprature=0)
    with pytest.raises(TypeError, match="wieghts"):
        LLM(wieghts="int8")
    with pytest.raises(RequestError, match="top_p"):
        llm.stream("A", top_p=2)
    with pytest.raises(RequestError, match="no tokens"):
        llm.generate(["A", ""])
    with pytest.raises(RequestError, match="a type that pydantic can describe"):
        llm.chat("A", schema=LLM)
    assert not llm.engine.busy


def test_many_prompts_with_a_schema_share_a_thread_and_hold_no_matchers_while_they_wait(tiny_model):
    llm, process = LLM(tiny_model, max_batch=4, threads=1), psutil.Process()
    options = {
        "schema": record(word={"type": "string", "pattern": "^[a-z]{1,5}$"}),
        "max_tokens": 3,
    }
    llm.chat("Hello", **options)
    threads, resident = process.num_threads(), process.memory_info().rss
    for _ in llm.stream([HELLO] * 1000, **options):
        assert process.num_threads() <= threads + 16 and process.memory_info().rss < resident + 50e6


def test_an_iterator_keeps_its_llm_alive(tiny_model):
    results = LLM(tiny_model, progress=False).iter_generate([[1], [2]], max_tokens=2)
    assert [reply.finish_reason for _, reply in results] == ["length"] * 2


def test_a_dead_engine_raises(tiny_model, monkeypatch):
    llm = LLM(tiny_model, threads=1)
    monkeypatch.setattr(llm.engine.scheduler, "schedule", lambda ready: 1 / 0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="the engine died: ZeroDivisionError"):
            llm.generate("A")


def test_interrupts_are_never_swallowed_and_lose_no_block(tiny_model):
    def interrupt(*_):
        raise KeyboardInterrupt

    llm, long = LLM(tiny_model, threads=1), {"max_tokens": 8000, "ignore_eos": True}
    expected, usual = llm.generate("A", seed=0).text, signal.signal(signal.SIGALRM, interrupt)
    runs = (
        lambda: llm.generate(["A"] * 8, **long),
        lambda: llm.engine.generate("A", SamplingParams(**long)),
    )
    try:
        for attempt in range(60):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.01 + attempt / 7000)
                runs[attempt % 2]()
            assert llm.generate("A", seed=0).text == expected
            wait_until(lambda: not llm.engine.busy)
            assert llm.engine.scheduler.pool.in_use == 0
    finally:
        signal.signal(signal.SIGALRM, usual)


FORKS = """
import os, sys, torch
from llamita import LLM

def ask(llm):
    return llm.chat("Hello", schema={"type": "string"}, seed=0, logprobs=True, max_tokens=5).text

(torch.ones(1 << 22) * 2).sum()  # which starts OpenMP's threads
expected = ask(parents := LLM(threads=2))
if os.fork() == 0:
    print([ask(LLM(threads=2, **each)) == expected for each in ({}, {"share_weights": False})])
    try:
        ask(parents)
    except RuntimeError as error:
        print(error)
    sys.exit()
os.wait()
"""


def test_a_forked_child_can_load_its_own_and_is_told_so_if_it_uses_its_parents():
    out = subprocess.run(
        [sys.executable, "-c", FORKS], capture_output=True, text=True, timeout=120
    ).stdout
    assert out.startswith("[True, True]\nthe model was loaded before this process forked")


def test_importing_the_package_loads_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import llamita, sys; assert 'torch' not in sys.modules"], check=True
    )


def test_a_message_outside_a_list_is_refused_by_name(llm):
    with pytest.raises(RequestError, match="messages must be a list"):
        llm.chat({"role": "user", "content": "Hello"})
