"""`POST /v1/responses`. A whole reply is the response that its stream would end with."""

import sys
import time

from pydantic_core import to_json, to_jsonable_python

from llamita.server.http.protocols.base import HOLE, EventTemplate, Formatter, dump, named_event
from llamita.server.http.protocols.responses_items import (
    CustomCall,
    FunctionCall,
    OutputItem,
    OutputMessage,
    OutputReasoning,
)
from llamita.server.http.protocols.responses_request import ITEMS, ResponsesRequest
from llamita.server.http.protocols.responses_store import ResponseStore
from llamita.server.http.protocols.responses_tools import CustomTool, HostedTool, offered
from llamita.server.requests.events import Delta, Event, Summary
from llamita.server.requests.fields import Json
from llamita.server.requests.job import Job


class ResponsesFormatter(Formatter[ResponsesRequest]):
    BODY = ResponsesRequest
    ID_PREFIX = "resp_"

    def __init__(self, body: ResponsesRequest, job: Job, model: str, store: ResponseStore) -> None:
        super().__init__(body, job, model)
        self._store = store
        self._history = ITEMS.dump_json(body.items) if body.store else b""
        self._stores = body.store and store.has_room_for(self._history)
        self._tools = {each.full_name: each for each in offered(body.tools)}
        params = job.sequences[0].params
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
        }
        self._head |= _repeated(body) | {"temperature": params.temperature, "top_p": params.top_p}
        self._head["store"] = self._stores
        self._items: list[OutputItem] = []
        self._events: list[str] = []  # not yet sent or numbered
        self._deltas = EventTemplate("")  # of the open text
        self._sent = 0
        self._reasoning_tokens = 0
        self._cut = False
        for kind in ("created", "in_progress"):
            self._send({"type": f"response.{kind}", "response": self._response("in_progress")})

    def whole(self, summary: Summary) -> str:
        for event in self.job.events(sys.maxsize, runs=True):
            if isinstance(event, Delta):
                self._read(event)
        return dump(self._final(summary))

    def stream(self, events: list[Event]) -> str:
        for event in events:
            if isinstance(event, Delta):
                self._read(event)
            else:
                response = self._final(event)
                self._send({"type": f"response.{response['status']}", "response": response})
        return self._flush()

    def fail(self, error: Json) -> str:
        details = error["error"]
        code = "server_error" if details["type"] == "server_error" else "invalid_prompt"
        response = self._response("failed") | {
            "error": {"code": code, "message": details["message"]}
        }
        self._send(details | error | {"type": "error"})
        self._send({"type": "response.failed", "response": response})
        return self._flush()

    def close(self) -> None:
        """A client that stopped the stream may still refer to what had come."""
        if self._stores:
            self._store_items()

    def _read(self, delta: Delta) -> None:
        self._reasoning_tokens += delta.tokens * delta.thinking
        for kind, texts in (
            (OutputReasoning, [delta.reasoning]),
            (OutputMessage, delta.run or [delta.text]),
        ):
            if any(texts):
                if not (self._items and isinstance(self._items[-1], kind)):
                    self._open(item := kind())
                    self._deltas = EventTemplate(named_event(self._placed(item.delta(HOLE))))
                self._items[-1].text += "".join(texts)
                self._events += self._deltas.fill(filter(None, texts))
        for piece in delta.calls:
            if piece.id:
                tool, namespace = self._tools[str(piece.name)]
                call = CustomCall if isinstance(tool, CustomTool) else FunctionCall
                self._open(call(piece.id, tool.name, namespace.name if namespace else None))
            if piece.arguments:
                self._tell(*self._items[-1].add(piece.arguments))
            if piece.complete:
                self._close("completed")
        if delta.finish_reason:
            self._cut = delta.finish_reason == "length"
            if not self._cut and all(isinstance(item, OutputReasoning) for item in self._items):
                self._open(OutputMessage())  # clients expect an answer, though it is empty
            self._close("incomplete" if self._cut else "completed")

    def _open(self, item: OutputItem) -> None:
        self._close("completed")
        self._items.append(item)
        self._tell(*item.open())

    def _close(self, status: str) -> None:
        if self._items and self._items[-1].status == "in_progress":
            self._tell(*self._items[-1].close(status))

    def _tell(self, *events: Json) -> None:
        for event in events:
            self._send(self._placed(event))

    def _placed(self, event: Json) -> Json:
        return event | {"output_index": len(self._items) - 1}

    def _send(self, event: Json) -> None:
        if self.body.stream:
            self._events.append(named_event(event))

    def _flush(self) -> str:
        events, first = self._events, self._sent
        self._events, self._sent = [], first + len(events)
        unclosed = enumerate((event.removesuffix("}\n\n") for event in events), first)
        return "".join([f'{event},"sequence_number":{number}}}\n\n' for number, event in unclosed])

    def _response(self, status: str) -> Json:
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        output = [item.json() for item in self._items]
        state = {
            "status": status,
            "incomplete_details": details,
            "error": None,
            "output": output,
            "usage": None,
        }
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
        response = self._response("incomplete" if self._cut else "completed")
        response |= {"usage": usage} | summary.metrics
        if self._stores:
            self._store_items()
            self._store.put("response", self.id, dump(response).encode())
            # Joined as text, since parsing a long history would hold up the event loop.
            lists = self._history[1:-1], to_json(response["output"])[1:-1]
            self._store.put("history", self.id, b"[%b]" % b",".join(filter(None, lists)))
        return response

    def _store_items(self) -> None:
        self._stores = False
        for item in self._items:
            self._store.put("item", item.id, to_json([item.json()]))


def _repeated(request: ResponsesRequest) -> Json:
    """The part of the request that a response states again."""
    names = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
    names |= {"previous_response_id", "truncation"}
    repeated = request.model_dump(mode="json", include=names)
    tools = [tool for tool in request.tools if not isinstance(tool, HostedTool)]
    repeated["tools"] = [tool.model_dump(mode="json") for tool in tools]
    choice = request.tool_choice
    repeated["tool_choice"] = (
        choice if isinstance(choice, str) else choice.model_dump(exclude_none=True)
    )
    format = request.text.format
    stated: Json = {"type": format.type}
    if format.type == "json_schema":
        stated |= {"name": format.name, "schema": format.stated_schema}
    repeated["text"] = {"format": stated}
    finite: Json = to_jsonable_python(repeated, inf_nan_mode="null")  # 1e999 was read as infinite
    return finite
