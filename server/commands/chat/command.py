"""The command's arguments, and the one answer that it gives to a prompt."""

import argparse
import logging
import os
import re
import signal
import sys
from contextlib import ExitStack, closing

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.chat.client import ChatClient, HttpChatClient
from llamita.server.commands.chat.conversation import converse
from llamita.server.commands.options import MODEL_FLAGS, add_reply_arguments, api_key, reply_options
from llamita.server.commands.output import Json
from llamita.server.commands.terminal import printable
from llamita.server.settings import Settings, add_flags, flag

log = logging.getLogger(__name__)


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

    with ExitStack() as stack:
        if remote:
            remote.name = args.model[-1] if args.model else remote.name
        client = remote or _load(Settings.read(os.environ, args), stack)
        if prompt:
            messages = [*opening, {"role": "user", "content": prompt}]
            _print_answer(client, reply_options(args) | {"messages": messages})
        else:
            converse(client, opening, reply_options(args))
    return 0


def _is_model(word: str) -> bool:
    return os.path.exists(word) or bool(re.fullmatch(r"\S*/\S*|\S+\.gguf", word))


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").strip()
    except UnicodeError as error:
        raise LlamitaError(f"stdin is not UTF-8 text: {error}") from None


def _load(settings: Settings, stack: ExitStack) -> ChatClient:
    from llamita.server.commands.chat.local import LocalChatClient  # here, since it loads torch

    local = LocalChatClient(settings)
    stack.callback(local.models.stop)
    return local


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
