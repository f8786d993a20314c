"""`POST /v1/responses` on the wire. A whole reply is the response that its stream would end with."""

import sys
import time
import uuid

from llamita.server.api.endpoints.responses_items import Call, Item, Message, Reasoning
from llamita.server.api.endpoints.responses_request import FIELDS_OF_CHAT, ResponsesRequest, in_own_terms
from llamita.server.api.prompts import JobMaker
from llamita.server.api.wire import Json, Wire, dump
from llamita.server.engine import RequestError
from llamita.server.engine.events import Delta, Event, Summary


class ResponsesWire(Wire):
    def __init__(self, request: ResponsesRequest, maker: JobMaker, model: str) -> None:
        try:
            self.job = job = maker.make(request.as_chat())
        except RequestError as error:
            raise in_own_terms(error) from error
        job.constraint_field = FIELDS_OF_CHAT.get(job.constraint_field, job.constraint_field)
        self.id = f"resp_{uuid.uuid4().hex}"
        params = job.sequences[0].params
        self._head = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= _repeated(request) | {"temperature": params.temperature, "top_p": params.top_p}
        self._items: list[Item] = []
        self._events: list[Json] = []  # not yet sent
        self._sent = 0
        self._reasoning_tokens = 0
        self._cut = False
        for kind in ("created", "in_progress"):
            self._events.append({"type": f"response.{kind}", "response": self._response("in_progress")})

    def whole(self, summary: Summary) -> str:
        for event in self.job.events(sys.maxsize):
            if isinstance(event, Delta):
                self._read(event)
        return dump(self._final(summary))

    def stream(self, events: list[Event]) -> str:
        for event in events:
            if isinstance(event, Delta):
                self._read(event)
            else:
                response = self._final(event)
                self._events.append({"type": f"response.{response['status']}", "response": response})
        return self._flush()

    def fail(self, error: Json) -> str:
        details = error["error"]
        code = "server_error" if details["type"] == "server_error" else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": details["message"]}}
        self._events += [details | error | {"type": "error"}, {"type": "response.failed", "response": response}]
        return self._flush()

    def _read(self, delta: Delta) -> None:
        self._reasoning_tokens += delta.tokens * delta.thinking
        for kind, text in ((Reasoning, delta.reasoning), (Message, delta.text)):
            if text:
                if not (self._items and isinstance(self._items[-1], kind)):
                    self._open(kind())
                self._tell(self._items[-1].add(text))
        for piece in delta.calls:
            if piece.id:
                self._open(Call(piece.id, piece.name))
            if piece.arguments:
                self._tell(self._items[-1].add(piece.arguments))
            if piece.complete:
                self._close("completed")
        if delta.finish_reason:
            self._cut = delta.finish_reason == "length"
            if not self._cut and all(isinstance(item, Reasoning) for item in self._items):
                self._open(Message())  # clients expect an answer, though it is empty
            self._close("incomplete" if self._cut else "completed")

    def _open(self, item: Item) -> None:
        self._close("completed")
        self._items.append(item)
        self._tell(*item.open())

    def _close(self, status: str) -> None:
        if self._items and self._items[-1].status == "in_progress":
            self._tell(*self._items[-1].close(status))

    def _tell(self, *events: Json) -> None:
        self._events += (event | {"output_index": len(self._items) - 1} for event in events)

    def _flush(self) -> str:
        numbered = [event | {"sequence_number": number} for number, event in enumerate(self._events, self._sent)]
        self._events, self._sent = [], self._sent + len(numbered)
        return "".join(f"event: {event['type']}\ndata: {dump(event)}\n\n" for event in numbered)

    def _response(self, status: str) -> Json:
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        output = [item.json() for item in self._items]
        state = {"status": status, "incomplete_details": details, "error": None, "output": output, "usage": None}
        return self._head | state

    def _final(self, summary: Summary) -> Json:
        prompt_tokens, cached_tokens, completion_tokens = summary.usage
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
            "output_tokens": completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt_tokens + completion_tokens,
        }
        return self._response("incomplete" if self._cut else "completed") | {"usage": usage} | summary.figures


def _repeated(request: ResponsesRequest) -> Json:
    """The part of the request that a response states again."""
    names = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice", "tools"}
    format = request.text.format
    stated: Json = {"name": format.name, "schema": (format.json_schema or format).body}
    text = {"format": {"type": format.type} | (stated if format.type == "json_schema" else {})}
    fixed = {"previous_response_id": None, "store": False, "truncation": "disabled"}
    return request.model_dump(mode="json", include=names) | {"text": text} | fixed
