"""Keeps each token's logprobs back until its text is sent, so that the two agree."""

import codecs
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from llamita.server.core.detokenizer import Output
from llamita.server.requests.events import ScoredToken


class _Held(NamedTuple):
    score: ScoredToken
    piece: bytes
    places: Sequence[int]  # for each byte, the character of the generated text that it is part of
    end: int  # the characters up to here have all of it
    is_end_token: bool


class HeldScores:
    """With `trim`, entries are cut to the content or dropped, but for an end token's. Without, all are kept whole."""

    def __init__(self, echoed: int, trim: bool) -> None:
        self._echoed = echoed
        self._trim = trim
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoded = self._end = 0  # characters, without and with one that has only begun
        self._held: deque[_Held] = deque()
        self._text = ""  # released by the engine, but not yet a whole token's
        self._passed = 0  # characters
        self._sent = 0  # characters of content

    def add(self, output: Output, is_end_token: bool) -> None:
        score = ScoredToken(output.token, self._echoed + output.offset, output.logprobs)
        places = self._places(output.piece)
        self._held.append(_Held(score, output.piece, places, self._end, is_end_token))
        self._text += output.text

    def take_text(self, last: bool) -> str:
        """The released text, as far as it is that of whole tokens."""
        released = self._passed + len(self._text)
        whole = next((each.end for each in reversed(self._held) if each.end <= released), 0)
        size = len(self._text) if last else max(whole - self._passed, 0)
        text, self._text, self._passed = self._text[:size], self._text[size:], self._passed + size
        return text

    def take_scores(self, start: int | None, sent: int, last: bool) -> list[ScoredToken]:
        """The entries that `sent` more characters of content complete. The content is at `start` in the text."""
        self._sent += sent
        content, scores = range(start or 0, (start or 0) + self._sent), []
        while self._held and (last or self._held[0].end <= content.stop):
            score, piece, places, _, is_end_token = self._held.popleft()
            is_whole = places and places[0] in content and places[-1] in content
            if is_end_token or not self._trim or is_whole:
                scores.append(score)
                continue
            kept = bytes(byte for byte, at in zip(piece, places, strict=True) if at in content)
            if kept or not piece:  # a special token that is skipped has an entry with no text
                scores.append(score._replace(piece=kept))
        return scores

    def _places(self, piece: bytes) -> Sequence[int]:
        if piece.isascii() and self._end == self._decoded:
            self._end = self._decoded = self._decoded + len(piece)
            return range(self._end - len(piece), self._end)
        places = []
        for index in range(len(piece)):
            self._decoded += len(self._decoder.decode(piece[index : index + 1]))
            self._end = self._decoded + bool(self._decoder.getstate()[0])
            places.append(self._end - 1)
        return places
