"""The figures of docs/tool-calls.md. In process; LLAMITA_MODEL and the other variables apply."""

import argparse
import json
import sys
from functools import partial

import jsonschema_rs

from benchmarks.rounds import alternate, row
from benchmarks.tool_calls.toolbox import NEEDS_NO_TOOL, REQUESTS, name_of, tool
from llamita import LLM
from llamita.server.requests.caller import Caller
from llamita.server.requests.messages import Conversation

SAMPLES = 20  # for each tool


def validity(llm, options):
    """Calls under `required`, drawn at a temperature of 1 with no filter."""
    finished = valid = 0
    for model, requests in REQUESTS.items():
        sampling = {
            "temperature": 1,
            "top_k": 0,
            "top_p": 1,
            "seed": 0,
            "n": SAMPLES,
            "max_tokens": 256,
        }
        replies = llm.chat(requests[0], tools=[tool(model)], tool_choice="required", **sampling)
        whole = [reply for reply in replies if reply.finish_reason == "tool_calls"]
        fits = jsonschema_rs.validator_for(
            model.model_json_schema(), validate_formats=True
        ).is_valid
        good = sum(
            all(fits(json.loads(call.arguments)) for call in reply.tool_calls) for reply in whole
        )
        print(f"{name_of(model)}: {len(whole)} finished, {good} valid", file=sys.stderr)
        finished, valid = finished + len(whole), valid + good
    print(
        f"Of {SAMPLES * len(REQUESTS)} forced calls, {finished} finished within 256 tokens; {valid} were valid"
    )


def choice(llm, options):
    """Greedy, under `auto`, with all the tools on offer."""
    wanted = {
        request: [name_of(model)] for model, requests in REQUESTS.items() for request in requests
    }
    wanted |= {request: [] for request in NEEDS_NO_TOOL}
    replies = llm.chat(list(wanted), tools=list(map(tool, REQUESTS)), temperature=0, max_tokens=96)
    right = set()
    for (request, names), reply in zip(wanted.items(), replies, strict=True):
        called = [call.name for call in reply.tool_calls]
        if called == names:
            right.add(request)
        else:
            print(f"{request} -> {called or repr(reply.text)}", file=sys.stderr)
    quiet = len(right & set(NEEDS_NO_TOOL))
    print(
        f"The right tool, and no other: {len(right) - quiet} of {len(wanted) - len(NEEDS_NO_TOOL)}"
    )
    print(f"No call where none is needed: {quiet} of {len(NEEDS_NO_TOOL)}")


def speed(llm, options):
    """Decoding alone. Free text continues the same prompts for as long as a typical call."""
    sampling = {"temperature": 0.8, "top_p": 0.95, "max_tokens": 32}
    asks = [(requests[0], [tool(model)]) for model, requests in list(REQUESTS.items())[::3]]
    speculator = llm.engine.speculator

    def forced(request, tools, seed):
        return llm.chat(request, tools=tools, tool_choice="required", seed=seed, **sampling)

    def free(request, tools, seed):
        # Not `tool_choice: "none"`, which has a grammar of its own.
        chat = Conversation(messages=[{"role": "user", "content": request}], tools=tools)
        prompt = llm._maker.chat_tokens(chat, Caller())
        return llm.generate(prompt, ignore_eos=True, seed=seed, **sampling)

    def rate(answer, number):
        timings = [answer(*ask, number).timings for ask in asks]
        return (
            1000
            * sum(each["predicted_n"] - 1 for each in timings)
            / sum(each["predicted_ms"] for each in timings)
        )

    for speculate in (True, False):
        llm.engine.speculator = speculator if speculate else None
        rates = alternate(options.rounds, partial(rate, forced), partial(rate, free))
        row(f"Forced calls, {'with' if speculate else 'without'} speculation", "free text", *rates)


def main() -> None:
    benchmarks = {"validity": validity, "choice": choice, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=benchmarks)
    parser.add_argument("--rounds", type=int, default=7, help="of speed")
    options = parser.parse_args()
    benchmarks[options.name](LLM(progress=False), options)
