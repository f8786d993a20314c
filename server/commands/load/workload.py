"""The runs that the flags ask for, and the bodies of each, all made before its clock starts."""

import argparse
import math
import random
import secrets
from dataclasses import dataclass
from itertools import cycle, product

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.load.prompt_file import Prompt
from llamita.server.commands.load.target import Target
from llamita.server.commands.output import Json, counted

DEFAULT_PROMPT_TOKENS = 128
DEFAULT_REQUESTS = 32
DEFAULT_REQUESTS_A_STREAM = 4
# After a space, each is one token in the common vocabularies.
WORDS = """
time year people way day man thing woman life child world school state family student group country problem hand part
place case week company system program question work night point home water room mother area money story fact month lot
right study book eye job word business issue side kind head house service friend father power hour game line end member
law car city name team minute idea body back parent face level office door health person art war history party result
change morning reason girl moment air teacher force foot boy age policy music market sense nation plan college interest
death effect class control care field role effort rate heart show leader light voice wife mind price report son view
town road arm value action model season tax player record paper space ground form event matter center site project star
table need court oil cost figure street image phone data picture piece land product doctor wall news test movie north
love support step baby type film tree source hair window good new first last long great little own other old big high
small large next early young few public bad same able be have do say get make go know take see come think look want give
use find tell ask seem feel try leave call keep let begin help talk turn start hear play run move like live hold bring
write sit stand lose pay meet set learn lead watch follow stop speak read add spend grow open walk win offer buy wait
""".split()  # noqa: SIM905
UNSEEDED_WORDS = 6


@dataclass(frozen=True)
class Run:
    """One point of a sweep. It has a concurrency or a rate."""

    requests: int
    concurrency: int | None
    rate: float | None
    prompt_tokens: int | None  # None when the prompts come from a file
    output_tokens: int
    texts: int = 0  # in a request for embeddings, which has no output tokens

    def __str__(self) -> str:
        return f"{self.load()}, {self.lengths()}"

    def load(self) -> str:
        return f"{self.rate:g}/s" if self.rate else counted(self.concurrency or 1, "stream")

    def lengths(self) -> str:
        prompt = f"{self.prompt_tokens} in, " if self.prompt_tokens else ""
        return prompt + (counted(self.texts, "text") if self.texts else f"{self.output_tokens} out")


def runs_of(args: argparse.Namespace, prompts_in_file: int, embeddings: bool) -> list[Run]:
    if args.texts and not embeddings:
        raise LlamitaError("--texts is for --embeddings")
    loads = product([None] if args.rate else args.concurrency or [1], args.rate or [None])
    prompt_lengths = [None] if prompts_in_file else args.prompt_tokens or [DEFAULT_PROMPT_TOKENS]
    outputs, batches = ([0], args.texts or [1]) if embeddings else (args.output_tokens, [0])
    runs = []
    for prompt, output, texts, (streams, rate) in product(prompt_lengths, outputs, batches, loads):
        requests = (
            args.requests
            or math.ceil(prompts_in_file / (texts or 1))
            or max(DEFAULT_REQUESTS, DEFAULT_REQUESTS_A_STREAM * (streams or 0))
        )
        runs.append(Run(requests, streams, rate, prompt, output, texts))
    return runs


async def make_bodies(target: Target, run: Run) -> list[Json]:
    """Those of the warm-up come last."""
    args, file = target.args, target.prompts
    rng = random.Random(f"requests {args.seed}")
    salt, from_file = secrets.token_hex(8), cycle(file)

    async def next_prompt() -> Prompt:
        if run.prompt_tokens:
            return await _synthetic_prompt(target, run.prompt_tokens, rng)
        return next(from_file)

    async def completion(index: int) -> Json:
        body = {
            **_prompt_field(await next_prompt(), target.chat),
            "max_tokens": run.output_tokens,
            "ignore_eos": None if args.allow_eos else True,
            "temperature": args.temperature,
            "seed": rng.getrandbits(31),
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
    for index in range(run.requests + args.warmup):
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


async def _synthetic_prompt(target: Target, tokens: int, rng: random.Random) -> Prompt:
    """One that no prefix cache has seen, even when a seed is used again."""
    words = rng.choices(WORDS, k=tokens)
    if target.is_llamita:  # a cache salt keeps these apart
        return await _cut_to_length(target, " ".join(words), tokens)
    # No switch for the cache is common to other servers, but none can reuse a prompt whose start is new.
    words[:UNSEEDED_WORDS] = [secrets.choice(WORDS) for _ in words[:UNSEEDED_WORDS]]
    return " ".join(words)


async def _cut_to_length(target: Target, text: str, tokens: int) -> Prompt:
    """By the server's own tokenizer. The count takes in BOS and the chat template, as `usage.prompt_tokens` does."""
    if not (target.chat or target.embeddings):
        return list((await target.ask("tokenize", {"prompt": text}))["tokens"][:tokens])
    whole = (await target.ask("tokenize", _prompt_field(text, target.chat)))["count"]
    own = (await target.ask("tokenize", {"prompt": text, "add_special_tokens": False}))["tokens"]
    template = whole - len(own)
    if tokens <= template:
        what = "the chat template" if target.chat else "an empty text"
        raise LlamitaError(f"--prompt-tokens is {tokens}, but {what} alone takes {template} tokens")
    return str((await target.ask("detokenize", {"tokens": own[: tokens - template]}))["prompt"])
