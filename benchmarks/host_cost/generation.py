"""The host's CPU time for each generated token."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.servers import Server, llamita
from llamita import LLM
from llamita.server.cli import main

VOCAB, ROUNDS = 512, 3
SETTINGS = {"device": "cpu", "max_batch": 256, "cache_dir": "off"}
SAMPLING = {"ignore_eos": True, "top_p": 0.9}
HI = {"messages": [{"role": "user", "content": "hi"}]}
STREAM = {"stream": True}
DIGITS = {"type": "array", "items": {"type": "integer"}, "minItems": 200}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "digits", "schema": DIGITS}}
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5}


class Case(NamedTuple):
    requests: int
    tokens: int  # of each reply
    fields: dict[str, Any]
    route: str = "completions"
    prompt_tokens: int = 16


CASES = {
    "1 stream": Case(1, 1500, STREAM),
    "256 streams": Case(256, 192, STREAM),
    "256 chats, streamed": Case(256, 192, STREAM | HI, "chat/completions"),
    "256 Anthropic streams": Case(256, 192, STREAM | HI, "messages"),
    "256 Responses streams": Case(256, 192, STREAM | {"input": "hi"}, "responses"),
    "256 whole": Case(256, 192, {}),
    "256 whole, penalties": Case(256, 192, PENALTIES),
    "256 whole, logprobs": Case(256, 96, {"logprobs": 1}),
    "256 whole, a JSON schema": Case(256, 48, {"response_format": SCHEMA}),
    "256 of 8 tokens": Case(256, 8, {}, prompt_tokens=64),
}


def generation_costs(
    folder: Path, wanted: Callable[[str], bool], source: Path | None
) -> Iterator[tuple[str, float]]:
    """Each case's name, and its microseconds for a token. `source` holds another build, to serve with."""
    model = save_checkpoint(folder / "model")
    defaults = {"speculate": None, "prefix_cache": None}
    with (
        llamita(1, source, model=model, **SETTINGS, **defaults) as server,
        asyncio.Runner() as runner,
    ):
        process, session = psutil.Process(server.pid), runner.run(connect(server))
        for name in filter(wanted, CASES):
            run = partial(post_all, runner, session, CASES[name])
            yield name, least(run, lambda: sum(process.cpu_times()[:2]))
        runner.run(session.close())
    if wanted("LLM.generate") and not source:
        llm = LLM(model, progress=False, threads=1, **SETTINGS)
        yield "LLM.generate", least(partial(generate, llm), time.process_time)
    if wanted("llamita batch") and not source:
        yield "llamita batch", least(partial(batch, model), time.process_time)


def least(run: Callable[[], int], clock: Callable[[], float]) -> float:
    spent = []
    for _ in range(ROUNDS):
        before, tokens = clock(), run()
        spent.append((clock() - before) / tokens * 1e6)
    return min(spent)


def random_prompt(tokens: int) -> list[int]:
    return random.choices(range(1, VOCAB), k=tokens)


async def connect(server: Server) -> aiohttp.ClientSession:
    """Its connections are kept from round to round."""
    return aiohttp.ClientSession(str(server.http.base_url), connector=aiohttp.TCPConnector(limit=0))


def post_all(runner: asyncio.Runner, session: aiohttp.ClientSession, case: Case) -> int:
    async def post() -> None:
        limit = "max_output_tokens" if case.route == "responses" else "max_tokens"
        body = {limit: case.tokens, **SAMPLING, **case.fields}
        if case.route == "completions":
            body["prompt"] = random_prompt(case.prompt_tokens)
        async with session.post(f"/v1/{case.route}", json=body) as reply:
            text = await reply.text()
            assert f'"predicted_n":{case.tokens},' in text, text[-1000:]

    async def post_together() -> None:
        await asyncio.gather(*(post() for _ in range(case.requests)))

    runner.run(post_together())
    return case.requests * case.tokens


def generate(llm: LLM) -> int:
    replies = llm.generate([random_prompt(16) for _ in range(256)], max_tokens=192, **SAMPLING)
    return 192 * len(replies)


def batch(model: Path) -> int:
    """The command in this process, with its start, which loads the model."""
    rows, out = model.with_name("rows.jsonl"), model.with_name("out.jsonl")
    body = {"max_tokens": 192, **SAMPLING}
    lines = (
        json.dumps({"url": "/v1/completions", "body": body | {"prompt": f"Row {row}"}})
        for row in range(1024)
    )
    rows.write_text("\n".join(lines))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    status = main(["batch", str(rows), f"--out={out}", f"--model={model}", "--threads=1", *flags])
    assert not status
    out.unlink()
    return 192 * 1024


def save_checkpoint(folder: Path) -> Path:
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=VOCAB, eos_token_id=0, num_hidden_layers=1, **shape)
    LlamaForCausalLM(config).save_pretrained(folder)
    words = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"Ġword{index}" for index in range(VOCAB - len(words))]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    turns = "{% for each in messages %}{{ each.role }}: {{ each.content }}</s>{% endfor %}"
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=turns + "assistant:"
    ).save_pretrained(folder)
    return folder
