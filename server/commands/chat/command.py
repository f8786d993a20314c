"""The command's arguments, its one answer to a prompt, and its conversation in a terminal."""

import argparse
import logging
import os
import re
import readline
import signal
import sys
from contextlib import closing

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.chat.client import ChatClient, HttpChatClient
from llamita.server.commands.options import MODEL_FLAGS, add_reply_arguments, api_key, reply_options
from llamita.server.commands.output import Json
from llamita.server.commands.terminal import printable
from llamita.server.settings import Settings, add_flags, flag

log = logging.getLogger(__name__)

PROMPT = ">>> "
HELP = "Ctrl-C stops a reply, /clear starts again, and Ctrl-D or /exit leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [MODEL] [PROMPT]"
    parser.add_argument(
        "words",
        nargs="*",
        metavar="[MODEL] [PROMPT]",
        help="with a prompt here or on stdin, or both, only the answer is printed",
    )
    parser.add_argument("--url", help="talk to this server, and load no model")
    add_reply_arguments(parser)
    add_flags(parser, (*MODEL_FLAGS, "api_key"))


def run(args: argparse.Namespace) -> int:
    words: list[str] = args.words
    if args.url and (
        own := [name for name in MODEL_FLAGS if name != "model" and getattr(args, name)]
    ):
        raise LlamitaError(f"{flag(own[0])} is for a model in this process, and not for --url")
    remote = HttpChatClient(args.url, api_key(args)) if args.url else None
    if words and not args.model and (_is_model(words[0]) or (remote and words[0] in remote.names)):
        args.model = [words.pop(0)]
    piped = "" if sys.stdin.isatty() else _read_stdin()
    prompt = "\n\n".join(filter(None, (" ".join(words).strip(), piped)))
    if not prompt and not sys.stdin.isatty():
        raise LlamitaError("there is no prompt: give one as an argument or on stdin")
    opening = [{"role": "system", "content": args.system}] if args.system else []

    if remote and args.model:
        remote.name = args.model[-1]
    client = remote or _load(args)
    if prompt:
        messages = [*opening, {"role": "user", "content": prompt}]
        _print_answer(client, reply_options(args) | {"messages": messages})
    else:
        _converse(client, opening, reply_options(args))
    return 0


def _is_model(word: str) -> bool:
    return os.path.exists(word) or bool(re.fullmatch(r"\S*/\S*|\S+\.gguf", word))


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").strip()
    except UnicodeError as error:
        raise LlamitaError(f"stdin is not UTF-8 text: {error}") from None


def _load(args: argparse.Namespace) -> ChatClient:
    from llamita.server.commands.chat.local import LocalChatClient  # here, since it loads torch

    return LocalChatClient(Settings.read(os.environ, args))


def _print_answer(client: ChatClient, request: Json) -> None:
    try:
        with closing(client.reply(request)) as deltas:
            for delta in deltas:
                print(printable(delta.text), end="", flush=True)
                if delta.finish_reason == "length" and "max_tokens" not in request:
                    log.warning("The answer was cut, since it filled the model's context")
        print(flush=True)
    except BrokenPipeError:  # its reader, such as `head`, has had enough
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)


def _converse(client: ChatClient, opening: list[Json], options: Json) -> None:
    readline.parse_and_bind("set enable-bracketed-paste on")  # so pasted lines are one message
    _note(f"{client.name}. {HELP}")
    messages = list(opening)
    while True:
        try:
            line = input(f"\n{PROMPT}").strip()
        except KeyboardInterrupt:
            print()
            continue
        except EOFError:
            return print()
        if line in ("/exit", "/quit", "/bye"):
            return
        if line == "/clear":
            messages = list(opening)
            _note("This is a new chat.")
        elif line in ("/help", "/?"):
            _note(HELP)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            if answer := _answer(client, options | {"messages": asked, "truncation": "auto"}):
                messages = [*asked, {"role": "assistant", "content": answer}]


def _answer(client: ChatClient, request: Json) -> str:
    """Shows it as it comes. What came before a stop stays in the chat."""
    text, notes, thinking = "", [], False
    try:
        with closing(client.reply(request)) as deltas:
            for delta in deltas:
                gap = "\n\n" if thinking and delta.text else ""
                thinking = bool(thinking or delta.reasoning) and not delta.text
                text += delta.text
                print(_dim(delta.reasoning) + gap + printable(delta.text), end="", flush=True)
                if delta.finish_reason == "length":
                    notes.append("reached the token limit")
                if delta.metrics:
                    notes = [*_summary(delta.metrics), *notes]
    except KeyboardInterrupt:
        notes.append("stopped")
    except LlamitaError as error:
        print(f"llamita: {printable(str(error))}", end="")
    print()
    if notes:
        _note(" · ".join(notes))
    return text


def _summary(metrics: Json) -> list[str]:
    timings = metrics["timings"]
    parts = [f"{timings['predicted_n']} tokens", f"{timings['predicted_per_second']:.0f} tokens/s"]
    if timings.get("ttft_ms"):
        parts.append(f"first in {timings['ttft_ms']:.0f} ms")
    parts.append(f"prompt {timings['prompt_n']} new, {timings.get('cache_n', 0)} cached")
    if dropped := (metrics.get("truncated") or {}).get("messages"):
        parts.append(f"{dropped} early messages left out")
    return parts


def _note(text: str) -> None:
    print(_dim(text))


def _dim(text: str) -> str:
    is_plain = not (text and sys.stdout.isatty()) or os.environ.get("NO_COLOR")
    return printable(text) if is_plain else f"\x1b[2m{printable(text)}\x1b[0m"
