"""What a protocol must do with a job's events."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii
from typing import ClassVar, Generic, TypeVar

from llamita.server.http.body import GenerationBody
from llamita.server.requests.events import Event, Summary
from llamita.server.requests.fields import Json
from llamita.server.requests.job import Job

Parsed = TypeVar("Parsed", bound=GenerationBody)

# ASCII, since some clients split lines at U+2028.
dump = json.JSONEncoder(separators=(",", ":")).encode
HOLE = "\ud800"  # no text has a lone surrogate


def data_event(chunk: Json) -> str:
    return f"data: {dump(chunk)}\n\n"


def named_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {dump(event)}\n\n"


class EventTemplate:
    """An event that is written once, and then filled with each token's text where it has HOLE."""

    def __init__(self, written: str) -> None:
        self._before, _, self._after = written.rpartition(dump(HOLE))

    def fill(self, texts: Iterable[str]) -> list[str]:
        before, after = self._before, self._after
        return [f"{before}{text}{after}" for text in map(encode_basestring_ascii, texts)]


class Formatter(ABC, Generic[Parsed]):
    """Writes one reply in one protocol."""

    BODY: type[Parsed]
    ID_PREFIX: ClassVar[str]

    def __init__(self, body: Parsed, job: Job, model: str) -> None:
        self.id = self.ID_PREFIX + uuid.uuid4().hex
        self.job = job
        self.body = body
        self.model = model  # its name, or its adapter's

    @abstractmethod
    def whole(self, summary: Summary) -> str:
        """The JSON of a finished job that has not been read."""

    @abstractmethod
    def stream(self, events: list[Event]) -> str:
        """Server-sent events. A summary ends the stream."""

    @abstractmethod
    def fail(self, error: Json) -> str:
        """The end of a stream that has begun and cannot go on."""

    def close(self) -> None:
        """Called last, however the reply has ended."""
