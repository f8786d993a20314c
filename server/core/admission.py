"""Checks a request against the model and the pool, so that whatever enters the engine can finish."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from llamita.kernels.layouts.paged import BLOCK
from llamita.model.encoder_runner import EncoderRunner
from llamita.model.runner import Runner
from llamita.model.tokenizer.text_format import TextFormat
from llamita.server.core.detokenizer import Detokenizer, Split
from llamita.server.core.params import RequestError, SamplingParams
from llamita.server.core.sequence import Sequence

if TYPE_CHECKING:
    from llamita.model.grammar.grammar import Grammar


def create_sequence(
    runner: Runner,
    text: TextFormat | None,
    prompt: str | list[int],
    params: SamplingParams,
    grammar: "Grammar | None",
    split: Split | None,
) -> Sequence:
    if isinstance(prompt, str):
        if not text:
            raise RequestError("this engine has no tokenizer, so send token ids", "prompt")
        prompt = text.tokenizer.encode(prompt)
    if not prompt:
        raise RequestError("the prompt has no tokens", "prompt")
    max_tokens, vocab = _output_limit(len(prompt), params, runner), runner.config.vocab
    check_tokens(prompt, "prompt", vocab)
    check_tokens(params.logit_bias, "logit_bias", vocab)
    check_tokens(params.stop_token_ids, "stop_token_ids", vocab)
    end_tokens = set(params.stop_token_ids)
    if text and (grammar or not params.ignore_eos):  # a finished grammar allows nothing else
        end_tokens |= {token for token in text.end_tokens if 0 <= token < vocab}
    if (params.logprobs or 0) > vocab:
        params = replace(params, logprobs=vocab)
    detokenizer = Detokenizer(params, text.tokenizer if text else None, split)
    adapter, grammar = _adapter_number(params, runner), grammar and grammar.copy()
    return Sequence(prompt, params, max_tokens, end_tokens, detokenizer, grammar, adapter)


def _adapter_number(params: SamplingParams, runner: Runner) -> int:
    if params.adapter is None:
        return 0
    if not runner.adapters or params.adapter not in runner.adapters.sizes:
        raise RequestError(f"this model has no adapter {params.adapter!r}", "adapter")
    return runner.adapters.number(params.adapter)


def served_context(runner: Runner | EncoderRunner) -> int:
    """The most tokens in a sequence."""
    return min(runner.max_context, runner.kv.blocks * BLOCK)


def _output_limit(prompt_length: int, params: SamplingParams, runner: Runner) -> int:
    """The most tokens that may follow the prompt."""
    wanted = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
    room = served_context(runner)
    if prompt_length + wanted > room:
        cause = (
            ", which is all that the KV pool holds (LLAMITA_KV_CACHE_MB)"
            if room < runner.max_context
            else ""
        )
        message = (
            f"This model's maximum context length is {room} tokens{cause}. The request needs "
            f"{prompt_length + wanted}: {prompt_length} in the prompt and {wanted} in the completion."
        )
        raise RequestError(message, "prompt", "context_length_exceeded")
    return room - prompt_length if params.max_tokens is None else params.max_tokens


def check_tokens(tokens: Iterable[int], name: str, vocab: int) -> None:
    for token in tokens:
        if not (isinstance(token, int) and 0 <= token < vocab):
            raise RequestError(
                f"{name} has the token {token!r}; ids go from 0 to {vocab - 1}", name
            )
