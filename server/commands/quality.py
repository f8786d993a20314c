"""`llamita quality`: how far each weight format, run through the real kernels, is from float32 on a text."""

import argparse
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from llamita.kernels.batch import Segment
from llamita.kernels.device import Device, probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.formats import NAMES as FORMATS
from llamita.kernels.layouts.paged import blocks_for
from llamita.model.runner import Runner
from llamita.model.tokenizer.tokenizer import Tokenizer
from llamita.model.utils.progress import Progress
from llamita.server.commands import output
from llamita.server.commands.files import read_text
from llamita.server.commands.models import capacity_for, open_generator, read_settings
from llamita.server.commands.options import JSON_FLAG, count, file, list_of, one_of
from llamita.server.commands.output import Json, counted
from llamita.server.settings import Settings, add_flags

YARDSTICK = "f32"
STEP_ROWS = 256
# Far more than any text needs, so only the start of a large corpus is read.
CHARACTERS_PER_TOKEN = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", **file("UTF-8 text; its start is scored"), required=True)
    add("--windows", **count("stretches of text to score (default: 4)"), default=4)
    add("--length", **count("tokens in a window (default: 512)", least=2), default=512)
    formats = list_of(one_of(FORMATS), "FORMAT", "(default: all that the backends read)")
    add("--weights", **formats, dest="formats")
    add("--json", **JSON_FLAG)
    kernels = ("attention", "linear", "isa", "threads", "kv_format")
    add_flags(parser, ("model", "adapter", "device", *kernels, "cache_dir"))


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    text = read_text(args.text, args.windows * args.length * CHARACTERS_PER_TOKEN)
    device = probe(settings.device, settings.threads, settings.isa)
    selections = {YARDSTICK: Selection(device, YARDSTICK, "sdpa", "reference")}
    backends = settings.attention, settings.linear, settings.kv_format
    selections |= {
        format: Selection(device, format, *backends)
        for format in args.formats or readable(device, settings)
    }
    loader = open_generator(settings)
    if loader.format:
        raise LlamitaError(
            f"{loader.name} is packed, and float32 needs the checkpoint that it was made from"
        )
    config = loader.config
    windows = cut_windows(loader.text.tokenizer, text, args.windows, args.length)
    if not windows:
        raise LlamitaError(f"{args.text} is too short to score: it needs at least two tokens")
    if len(windows[0]) > config.max_context:
        raise LlamitaError(
            f"--length is {args.length}: this model allows 2 to {config.max_context}"
        )
    targets = torch.tensor([token for window in windows for token in window[1:]])
    if (held := 4 * len(targets) * config.vocab) > probe("cpu").memory_bytes / 2:
        raise LlamitaError(
            f"the float32 scores of {len(targets)} tokens take {held / 1e9:.0f} GB: lower --windows"
        )

    capacity = capacity_for(config, len(windows[0]), rows=STEP_ROWS, logit_rows=STEP_ROWS)
    expected: list[Tensor] = []
    results = {}
    for format in Progress(list(selections), "Scoring", leave=True):
        runner = Runner(loader.load(selections[format], keep=False), selections[format], capacity)
        actual: Iterable[Tensor] = logprobs(runner, windows)
        if format == YARDSTICK:
            actual = expected = list(actual)
        figures = compare(expected, actual, targets)
        used = {kind: list(rule.names) for kind, rule in runner.selection.rules.items()}
        results[format] = {"weights_bytes": runner.weights_bytes, "backends": used, **figures}
        del runner

    if args.json:
        scored = {"text": str(args.text), "windows": len(windows), "tokens_scored": len(targets)}
        where = {"model": loader.name, "device": output.describe_device(device)}
        output.print_json(where | scored | {"formats": results})
    else:
        print(f"{loader.name} on {output.name_device(device)}")
        print(
            f"{len(targets):,} tokens scored in {counted(len(windows), 'window')}, against float32"
        )
        print(table(results))
    return 0


def readable(device: Device, settings: Settings) -> list[str]:
    selection = Selection(device, "fp8", settings.attention, settings.linear, settings.kv_format)
    backends = [(kind, name) for kind, rule in selection.rules.items() for name in rule.names]
    return [
        each
        for each in FORMATS
        if not any(selection.registry.unavailable(*one, each) for one in backends)
    ]


def cut_windows(tokenizer: Tokenizer, text: str, count: int, length: int) -> list[list[int]]:
    """Consecutive windows, each after BOS if the model uses one. A short text gives fewer, the last of them partial."""
    tokens, start = tokenizer.encode(text, add_special_tokens=False), tokenizer.encode("")[:1]
    stride = length - len(start)
    windows = [
        start + tokens[first : first + stride] for first in range(0, len(tokens), stride)[:count]
    ]
    return [window for window in windows if len(window) > 1]


def logprobs(runner: Runner, windows: Sequence[Sequence[int]]) -> Iterator[Tensor]:
    """The distribution of every token but a window's first, some rows at a time."""
    for window in windows:
        inputs, blocks = window[:-1], range(blocks_for(len(window)))
        for start in range(0, len(inputs), STEP_ROWS):
            tokens = inputs[start : start + STEP_ROWS]
            yield runner.logits([Segment(tokens, start, blocks, len(tokens))]).log_softmax(dim=1)


def compare(
    expected: Sequence[Tensor], actual: Iterable[Tensor], targets: Tensor
) -> dict[str, float]:
    divergences, agreed, loss = [], 0, 0.0
    for p, q, target in zip(
        expected, actual, targets.split([len(part) for part in expected]), strict=True
    ):
        divergences.append((p - q).mul_(p.exp()).sum(dim=1))
        agreed += int((p.argmax(dim=1) == q.argmax(dim=1)).sum())
        loss -= float(q.gather(1, target[:, None]).sum())
    kl = torch.cat(divergences)
    if not kl.isfinite().all():
        raise LlamitaError("the model's logits are NaN or infinite")
    return {
        "mean_kl": float(kl.mean()),
        "p99_kl": float(kl.quantile(0.99)),
        "top1_agreement": agreed / len(kl),
        "perplexity": math.exp(loss / len(kl)),
    }


def table(results: dict[str, Json]) -> str:
    rows = [
        {
            "weights": format,
            "MB": f"{each['weights_bytes'] / 1e6:,.0f}",
            "mean KL": f"{each['mean_kl']:.5f}",
            "p99 KL": f"{each['p99_kl']:.4f}",
            "same top token": f"{each['top1_agreement']:.1%}",
            "perplexity": f"{each['perplexity']:.2f}",
            "change": f"{each['perplexity'] / results[YARDSTICK]['perplexity'] - 1:+.1%}",
        }
        for format, each in results.items()
    ]
    return output.markdown_of(rows)
