"""The body of `POST /v1/responses`, and the chat that it amounts to."""

import re
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, model_validator

from llamita.server.api.body import Body, Texts, unsupported
from llamita.server.api.constraints import ResponseFormat
from llamita.server.api.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    CalledFunction,
    Content,
    Function,
    Json,
    Named,
    TemplateOptions,
    ToolReference,
    text_of,
)
from llamita.server.api.schemas import ChatRequest, Sampling
from llamita.server.engine import RequestError

STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
NO_STORE = "this server stores nothing, so send the whole conversation as input"
FIELDS_OF_CHAT = {"messages": "input", "response_format": "text"}


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Content = ""


class CallItem(CalledFunction):
    type: Literal["function_call"]
    call_id: str

    @model_validator(mode="before")
    @classmethod
    def _drop_cut_arguments(cls, raw: Any) -> Any:
        return raw | {"arguments": ""} if isinstance(raw, dict) and raw.get("status") == "incomplete" else raw


class ResultItem(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


def _item_type(item: Any) -> Any:
    kind = (item.get("type") or "message") if isinstance(item, dict) else "message"
    if kind == "item_reference":
        raise unsupported(f"input: an item_reference is not supported: {NO_STORE}", "input")
    return str(kind)[:64]


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")],
    Discriminator(_item_type),
]


class FunctionTool(Function, ToolReference):
    def for_template(self) -> Json:
        return {"type": "function", "function": {key: value for key, value in self._given.items() if key != "type"}}


class NamedFunction(Named):
    type: Literal["function"]

    def for_chat(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class AllowedFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedFunction] = Field(max_length=MAX_TOOLS, fail_fast=True)

    def for_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}


class TextFormat(ResponseFormat):
    name: str = "reply"


class TextOptions(Body):
    format: TextFormat = TextFormat(type="text")


class ResponsesRequest(Sampling, TemplateOptions):
    input: str | Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES - 1, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0, lt=2**63)
    text: TextOptions = TextOptions()
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    metadata: Json = Field({})
    include: Texts = Field([])
    top_logprobs: int = 0

    @classmethod
    def parse(cls, body: bytes | bytearray) -> "ResponsesRequest":
        try:
            return super().parse(body)
        except RequestError as error:
            raise in_own_terms(error) from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_state_and_chat_fields(cls, raw: Any) -> Any:
        for name in STATEFUL:
            if isinstance(raw, dict) and raw.get(name):
                raise unsupported(f"{name} is not supported: {NO_STORE}", name)
        for name, own_name in (("response_format", "text.format"), ("max_completion_tokens", "max_output_tokens")):
            if isinstance(raw, dict) and raw.get(name) is not None:
                raise unsupported(f"{name} is a chat's field, which this route calls {own_name}", name)
        return raw

    @property
    def constrained(self) -> bool:
        return bool(self.structured_outputs or self.tools) or self.text.format.type != "text"

    def as_chat(self) -> ChatRequest:
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            field = "top_logprobs" if self.top_logprobs else "include"
            raise unsupported(f"{field}: logprobs are given by /v1/chat/completions, not here", field)
        shared = {name: value for name, value in self if name in ChatRequest.model_fields}
        translated = {
            "messages": self._messages(),
            "max_completion_tokens": self.max_output_tokens,
            "response_format": self.text.format,
            "tools": [tool.for_template() for tool in self.tools],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
        }
        return ChatRequest.model_validate(shared | translated)

    def _messages(self) -> list[Json]:
        """The reasoning, text and calls of one reply are items here, and one message in a chat."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def reply(*without: str) -> Json:
            if not messages or messages[-1]["role"] != "assistant" or any(key in messages[-1] for key in without):
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            match item:
                case ReasoningItem():
                    reply("content", "tool_calls")["reasoning_content"] = text_of(item.content)
                case MessageItem(role="assistant"):
                    reply("content")["content"] = text_of(item.content)
                case MessageItem():
                    messages.append({"role": item.role, "content": text_of(item.content)})
                case CallItem():
                    call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                    reply().setdefault("tool_calls", []).append(call)
                case ResultItem():
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output)})
        return messages


def in_own_terms(error: RequestError) -> RequestError:
    """An error about a chat's field, as one about the field that it came from."""
    if error.param not in FIELDS_OF_CHAT:
        return error
    field = FIELDS_OF_CHAT[error.param]
    return RequestError(re.sub(f"^{error.param}", field, str(error)), field, error.code)
