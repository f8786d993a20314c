"""The loop of prompts and replies in a terminal."""

import os
import readline
import sys
from contextlib import closing

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.chat.client import ChatClient
from llamita.server.commands.output import Json
from llamita.server.commands.terminal import printable

PROMPT = ">>> "
HELP = "Ctrl-C stops a reply, /clear starts again, and Ctrl-D or /exit leaves."


def converse(client: ChatClient, opening: list[Json], options: Json) -> None:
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
                if delta.figures:
                    notes = [*_figures(delta.figures), *notes]
    except KeyboardInterrupt:
        notes.append("stopped")
    except LlamitaError as error:
        print(f"llamita: {printable(str(error))}", end="")
    print()
    if notes:
        _note(" · ".join(notes))
    return text


def _figures(figures: Json) -> list[str]:
    timings = figures["timings"]
    parts = [f"{timings['predicted_n']} tokens", f"{timings['predicted_per_second']:.0f} tokens/s"]
    if timings.get("ttft_ms"):
        parts.append(f"first in {timings['ttft_ms']:.0f} ms")
    parts.append(f"prompt {timings['prompt_n']} new, {timings.get('cache_n', 0)} cached")
    if dropped := (figures.get("truncated") or {}).get("messages"):
        parts.append(f"{dropped} early messages left out")
    return parts


def _note(text: str) -> None:
    print(_dim(text))


def _dim(text: str) -> str:
    is_plain = not (text and sys.stdout.isatty()) or os.environ.get("NO_COLOR")
    return printable(text) if is_plain else f"\x1b[2m{printable(text)}\x1b[0m"
