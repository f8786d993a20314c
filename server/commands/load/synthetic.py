"""Prompts of a given length that no prefix cache has seen, even when a seed is used again."""

import random
import secrets

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.load.prompt_file import Prompt
from llamita.server.commands.load.target import Json, Target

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


async def synthetic_prompt(target: Target, tokens: int, draw: random.Random) -> Prompt:
    words = draw.choices(WORDS, k=tokens)
    if target.is_llamita:  # a cache salt keeps these apart
        return await _cut_to_length(target, " ".join(words), tokens)
    # No switch for the cache is common to other servers, but none can reuse a prompt whose start is new.
    words[:UNSEEDED_WORDS] = [secrets.choice(WORDS) for _ in words[:UNSEEDED_WORDS]]
    return " ".join(words)


async def _cut_to_length(target: Target, text: str, tokens: int) -> Prompt:
    """By the server's own tokenizer. The count takes in BOS and the chat template, as `usage.prompt_tokens` does."""
    if not (target.chat or target.embeddings):
        return list((await target.ask("tokenize", {"prompt": text}))["tokens"][:tokens])
    framed: Json = (
        {"messages": [{"role": "user", "content": text}]} if target.chat else {"prompt": text}
    )
    whole = (await target.ask("tokenize", framed))["count"]
    own = (await target.ask("tokenize", {"prompt": text, "add_special_tokens": False}))["tokens"]
    template = whole - len(own)
    if tokens <= template:
        what = "the chat template" if target.chat else "an empty text"
        raise LlamitaError(f"--prompt-tokens is {tokens}, but {what} alone takes {template} tokens")
    return str((await target.ask("detokenize", {"tokens": own[: tokens - template]}))["prompt"])
