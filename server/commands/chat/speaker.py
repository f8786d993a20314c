"""Whatever answers in a chat: a model in this process, or a server."""

from collections.abc import Generator
from typing import Any, NamedTuple, Protocol

Json = dict[str, Any]


class Piece(NamedTuple):
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    figures: Json | None = None  # with the last


class Speaker(Protocol):
    name: str

    def reply(self, request: Json) -> Generator[Piece, None, None]:
        """To the body of a chat completion. Closing it stops the work."""
