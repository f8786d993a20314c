"""The outputs of a response. Each grows by deltas, and gives the events that tell of it."""

import uuid
from abc import ABC, abstractmethod
from typing import ClassVar

from llamita.server.api.wire import Json


class Item(ABC):
    ID_PREFIX: ClassVar[str]

    def __init__(self) -> None:
        self.id = f"{self.ID_PREFIX}_{uuid.uuid4().hex}"
        self.status = "in_progress"
        self.text = ""

    @abstractmethod
    def json(self) -> Json: ...

    @abstractmethod
    def add(self, text: str) -> Json: ...

    def open(self) -> list[Json]:
        return [{"type": "response.output_item.added", "item": self.json()}]

    def close(self, status: str) -> list[Json]:
        self.status = status
        return [{"type": "response.output_item.done", "item": self.json()}]

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "item_id": self.id, **fields}


class Call(Item):
    ID_PREFIX = "fc"

    def __init__(self, call_id: str | None, name: str | None) -> None:
        super().__init__()
        self._call_id = call_id
        self._name = name

    def json(self) -> Json:
        call = {"call_id": self._call_id, "name": self._name, "arguments": self.text}
        return {"id": self.id, "type": "function_call", "status": self.status, **call}

    def add(self, text: str) -> Json:
        self.text += text
        return self._event("function_call_arguments.delta", delta=text)

    def close(self, status: str) -> list[Json]:
        done = self._event("function_call_arguments.done", name=self._name, arguments=self.text)
        return [done, *super().close(status)]


class TextItem(Item):
    """It has one part, which is announced after the item."""

    FIELDS: ClassVar[Json]
    PART: ClassVar[Json]
    IN_TEXT_EVENTS: ClassVar[Json] = {}

    def json(self) -> Json:
        content = [self._part()] if self.text or self.status != "in_progress" else []
        return {"id": self.id, **self.FIELDS, "status": self.status, "content": content}

    def open(self) -> list[Json]:
        return [*super().open(), self._event("content_part.added", content_index=0, part=self._part())]

    def add(self, text: str) -> Json:
        self.text += text
        return self._event(f"{self.PART['type']}.delta", content_index=0, delta=text, **self.IN_TEXT_EVENTS)

    def close(self, status: str) -> list[Json]:
        done = self._event(f"{self.PART['type']}.done", content_index=0, text=self.text, **self.IN_TEXT_EVENTS)
        return [done, self._event("content_part.done", content_index=0, part=self._part()), *super().close(status)]

    def _part(self) -> Json:
        return self.PART | {"text": self.text}


class Message(TextItem):
    ID_PREFIX = "msg"
    FIELDS: ClassVar[Json] = {"type": "message", "role": "assistant"}
    PART: ClassVar[Json] = {"type": "output_text", "annotations": [], "logprobs": []}
    IN_TEXT_EVENTS: ClassVar[Json] = {"logprobs": []}


class Reasoning(TextItem):
    ID_PREFIX = "rs"
    FIELDS: ClassVar[Json] = {"type": "reasoning", "summary": []}
    PART: ClassVar[Json] = {"type": "reasoning_text"}
