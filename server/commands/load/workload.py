"""The request bodies of a run, all made before its clock starts."""

import argparse
import random
import secrets
from itertools import cycle

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.load.options import Run
from llamita.server.commands.load.prompt_file import Prompt
from llamita.server.commands.load.synthetic import synthetic_prompt
from llamita.server.commands.load.target import Json, Target


async def make_bodies(
    target: Target, run: Run, count: int, file: list[Prompt], args: argparse.Namespace
) -> list[Json]:
    draw = random.Random(f"requests {args.seed}")
    salt, from_file = secrets.token_hex(8), cycle(file)

    async def next_prompt() -> Prompt:
        if run.prompt_tokens:
            return await synthetic_prompt(target, run.prompt_tokens, draw)
        return next(from_file)

    async def completion(index: int) -> Json:
        body = {
            **_prompt_field(await next_prompt(), target.chat),
            "max_tokens": run.output_tokens,
            "ignore_eos": None if args.allow_eos else True,
            "temperature": args.temperature,
            "seed": draw.getrandbits(31),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if target.is_llamita:
            # A file's prompts may share a prefix on purpose, so they share a salt, but only for one pass through it.
            body["cache_salt"] = f"{salt}-{index // (len(file) or 1)}"
        return body

    async def embeddings() -> Json:
        texts = [await next_prompt() for _ in range(run.texts)]
        if not all(isinstance(text, str) for text in texts):
            raise LlamitaError(
                "--embeddings sends text, and the --prompts file has messages or ids"
            )
        return {"input": texts, "encoding_format": "base64"}

    bodies = []
    for index in range(count):
        own = await (embeddings() if run.texts else completion(index))
        body = {"model": target.model} | own | args.extra_body
        bodies.append({name: value for name, value in body.items() if value is not None})
    return bodies


def _prompt_field(prompt: Prompt, chat: bool) -> Json:
    if isinstance(prompt, str):
        return {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    if isinstance(prompt[0], dict):
        return {"messages": prompt}
    if chat:
        raise LlamitaError("--chat cannot send the token ids in the --prompts file")
    return {"prompt": prompt}
