"""`llamita chat`, in a pipe and in a real terminal."""

import signal
import subprocess
from contextlib import contextmanager
from functools import partial

import pexpect
import pyte
import pytest
from published import MODEL
from servers import LLAMITA, environment, wait_until

from llamita.server.commands.chat.client import ChatDelta
from llamita.server.commands.chat.command import _answer

QUESTION = "What is the capital of France?"
METRICS = r"\x1b\[2m\d+ tokens · \d+ tokens/s · first in \d+ ms · prompt (\d+) new, (\d+) cached"


def chat(*arguments, stdin=""):
    command = [*LLAMITA, "chat", "--temperature=0", *arguments]
    return subprocess.run(
        command, input=stdin, env=environment(), capture_output=True, text=True, timeout=120
    )


@contextmanager
def terminal(*arguments):
    """The process, and a screen that shows what it has written."""
    env = environment() | {"TERM": "xterm", "NO_COLOR": ""}
    command = [*LLAMITA[1:], "chat", "--temperature=0", *arguments]
    # A job in the background ignores Ctrl-C, and so would its children.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with pexpect.spawn(
        LLAMITA[0], command, env=env, encoding="utf-8", timeout=120, preexec_fn=heed
    ) as process:
        screen = pyte.Screen(80, 200)
        stream = pyte.Stream(screen)
        stream.write, stream.flush = stream.feed, lambda: None
        process.logfile_read = stream
        process.expect_exact(">>> ")
        yield process, screen


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_conversation_in_a_terminal(server, is_remote):
    def say(keys):
        process.send(f"{keys}\r")
        process.expect(METRICS)
        prompt_tokens = sum(map(int, process.match.groups()))
        process.expect_exact(">>> ")
        return prompt_tokens

    with terminal(*(["--url", server.url] if is_remote else [])) as (process, screen):
        first = say("capital of France?\x01What is the ")  # Ctrl-A goes to the start of the line
        lines = [line.rstrip() for line in screen.display]
        assert "Paris" in lines[lines.index(f">>> {QUESTION}") + 1]
        assert say("\x1b[A") > first  # the arrow recalls it, and the chat has grown
        process.send("Write a very long story about a llama.\r")
        process.expect(r"[\r\n]\w+ \w+ \w+")  # readline may put a return before the reply
        process.sendintr()
        process.expect_exact("stopped")
        process.expect_exact(">>> ")
        process.send("/clear\r")
        process.expect_exact(">>> ")
        assert say(QUESTION) == first
        process.sendeof()
        process.expect(pexpect.EOF)
    assert process.exitstatus == 0
    wait_until(lambda: not server.http.get("/stats").json()["requests"]["running"])


def test_a_prompt_gives_only_the_answer(server):
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
    reply = server.http.post("/v1/chat/completions", json=body).json()
    expected = reply["choices"][0]["message"]["content"] + "\n"
    assert chat(MODEL, QUESTION).stdout == expected
    assert chat("--url", server.url, QUESTION).stdout == expected
    assert (
        chat("--url", f"{server.url}/v1", MODEL, stdin=f"\ufeff{QUESTION}\r\n").stdout == expected
    )


def test_faults_name_their_cause(server):
    for arguments, words in [
        (["--url", server.url], "there is no prompt"),
        (["--url", server.url, "--model=other", "Hi"], "not 'other'"),
        (["--url", server.url, "--temperature=-1", "Hi"], "temperature must be"),
        (["--url", server.url, "owner/other", "Hi"], "not 'owner/other'"),
        (["--url", server.url, "--weights=int4", "Hi"], "not for --url"),
        (["./nowhere", "Hi"], "nowhere"),
    ]:
        result = chat(*arguments)
        assert (result.returncode, result.stdout) == (2, "") and words in result.stderr


def test_control_characters_do_not_reach_the_terminal(capsys):
    class Rogue:
        def reply(self, request):
            yield from map(ChatDelta, ["a\x1b", "]0;title\x07\r\x08", "\x9b2J\u202e\tb\n"])

    _answer(Rogue(), {})
    assert capsys.readouterr().out == "a]0;title2J\tb\n\n"
