"""Checks a request against the model and the pool, so that whatever is added to the engine can finish."""

from collections.abc import Iterable

from llamita.kernels.memory.paged import BLOCK
from llamita.model.runner import Runner
from llamita.model.text.format import TextFormat
from llamita.server.engine.params import RequestError, SamplingParams


def prompt_tokens(prompt: str | list[int], text: TextFormat | None) -> list[int]:
    if isinstance(prompt, str):
        if not text:
            raise RequestError("this engine has no tokenizer, so a prompt must be token ids", "prompt")
        prompt = text.tokenizer.encode(prompt)
    if not prompt:
        raise RequestError("the prompt has no tokens", "prompt")
    return prompt


def served_context(runner: Runner) -> int:
    """The most tokens in a sequence."""
    return min(runner.max_context, runner.kv.blocks * BLOCK)


def output_limit(prompt_length: int, params: SamplingParams, runner: Runner) -> int:
    """The most tokens that may follow the prompt."""
    wanted = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
    room = served_context(runner)
    if prompt_length + wanted > room:
        cause = ", which is all that the KV pool holds (LLAMITA_KV_CACHE_MB)" if room < runner.max_context else ""
        message = (
            f"This model's maximum context length is {room} tokens{cause}. The request needs "
            f"{prompt_length + wanted}: {prompt_length} in the prompt and {wanted} in the completion."
        )
        raise RequestError(message, "prompt", "context_length_exceeded")
    return room - prompt_length if params.max_tokens is None else params.max_tokens


def check_in_vocabulary(tokens: Iterable[int], name: str, vocab: int) -> None:
    for token in tokens:
        if not (isinstance(token, int) and 0 <= token < vocab):
            raise RequestError(f"{name} has the token {token!r}; ids go from 0 to {vocab - 1}", name)
