"""The outputs of a response. Each grows by deltas, and gives the events that tell of it."""

import uuid
from abc import ABC, abstractmethod
from typing import ClassVar

from llamita.model.utils.json_files import without_nulls
from llamita.server.requests.fields import Json
from llamita.server.requests.messages import read_arguments


class OutputItem(ABC):
    ID_PREFIX: ClassVar[str]

    def __init__(self) -> None:
        self.id = f"{self.ID_PREFIX}_{uuid.uuid4().hex}"
        self.status = "in_progress"
        self.text = ""

    @abstractmethod
    def json(self) -> Json: ...

    def add(self, text: str) -> list[Json]:
        self.text += text
        return []

    def open(self) -> list[Json]:
        return [{"type": "response.output_item.added", "item": self.json()}]

    def close(self, status: str) -> list[Json]:
        self.status = status
        return [{"type": "response.output_item.done", "item": self.json()}]

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "item_id": self.id, **fields}


class OutputCall(OutputItem):
    def __init__(self, call_id: str, name: str, namespace: str | None) -> None:
        super().__init__()
        self._call = without_nulls({"call_id": call_id, "name": name, "namespace": namespace})

    def _json(self, kind: str, **given: str) -> Json:
        return {"id": self.id, "type": kind, "status": self.status, **self._call, **given}


class FunctionCall(OutputCall):
    ID_PREFIX = "fc"

    def json(self) -> Json:
        return self._json("function_call", arguments=self.text)

    def add(self, text: str) -> list[Json]:
        self.text += text
        return [self._event("function_call_arguments.delta", delta=text)]

    def close(self, status: str) -> list[Json]:
        done = self._event(
            "function_call_arguments.done", name=self._call["name"], arguments=self.text
        )
        return [done, *super().close(status)]


class CustomCall(OutputCall):
    """The model writes its input as a JSON string, so that is sent when it ends."""

    ID_PREFIX = "ctc"
    _input = ""

    def json(self) -> Json:
        return self._json("custom_tool_call", input=self._input)

    def close(self, status: str) -> list[Json]:
        self._input = read_arguments(self.text).get("input", "")
        delta = self._event("custom_tool_call_input.delta", delta=self._input)
        return [
            delta,
            self._event("custom_tool_call_input.done", input=self._input),
            *super().close(status),
        ]


class OutputText(OutputItem):
    """It has one part, which is announced after the item."""

    FIELDS: ClassVar[Json]
    PART: ClassVar[Json]
    IN_TEXT_EVENTS: ClassVar[Json] = {}

    def json(self) -> Json:
        content = [self._part()] if self.text or self.status != "in_progress" else []
        return {"id": self.id, **self.FIELDS, "status": self.status, "content": content}

    def open(self) -> list[Json]:
        return [
            *super().open(),
            self._event("content_part.added", content_index=0, part=self._part()),
        ]

    def delta(self, text: str) -> Json:
        kind = f"{self.PART['type']}.delta"
        return self._event(kind, content_index=0, delta=text, **self.IN_TEXT_EVENTS)

    def close(self, status: str) -> list[Json]:
        done = self._event(
            f"{self.PART['type']}.done", content_index=0, text=self.text, **self.IN_TEXT_EVENTS
        )
        return [
            done,
            self._event("content_part.done", content_index=0, part=self._part()),
            *super().close(status),
        ]

    def _part(self) -> Json:
        return self.PART | {"text": self.text}


class OutputMessage(OutputText):
    ID_PREFIX = "msg"
    FIELDS: ClassVar[Json] = {"type": "message", "role": "assistant"}
    PART: ClassVar[Json] = {"type": "output_text", "annotations": [], "logprobs": []}
    IN_TEXT_EVENTS: ClassVar[Json] = {"logprobs": []}


class OutputReasoning(OutputText):
    ID_PREFIX = "rs"
    FIELDS: ClassVar[Json] = {"type": "reasoning", "summary": []}
    PART: ClassVar[Json] = {"type": "reasoning_text"}
