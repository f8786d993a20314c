"""The body of `POST /v1/responses`, and the chat that it amounts to."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Discriminator, Field, Tag, TypeAdapter, model_validator

from llamita.server.core.params import RequestError
from llamita.server.http.body import GenerationBody
from llamita.server.http.protocols.responses_store import ResponseStore
from llamita.server.http.protocols.responses_tools import AnyTool, ToolChoice, full_name, offered
from llamita.server.requests.caller import Caller
from llamita.server.requests.constraints import ResponseFormat
from llamita.server.requests.fields import (
    TOO_LONG,
    UNSUPPORTED,
    Fields,
    Json,
    Texts,
    check_schema_size,
    naming_fields,
)
from llamita.server.requests.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    CalledFunction,
    Content,
    TemplateOptions,
    text_of,
)
from llamita.server.requests.request import Chat, Count, Sampling

STATEFUL = ("conversation", "prompt", "background")
MAX_RECALLED_BYTES = 4 << 20  # as much as a body could have sent

# OpenAI's limits. A stored response repeats these, and would otherwise push out those of others.
Name = Annotated[str, Field(max_length=64)]
Metadata = Annotated[dict[Name, Annotated[str, Field(max_length=512)]], Field(max_length=16)]


class MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Content = ""
    summary: Content = ""


class CallItem(CalledFunction):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    namespace: str | None = None
    input: str = ""  # of a custom tool

    def for_chat(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        function = {"name": full_name(self.namespace, self.name), "arguments": arguments}
        return {"id": self.call_id, "function": function}


class ResultItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class ItemReference(Fields):
    id: str


def _item_type(item: Any) -> Any:
    match item:
        case {"type": kind} if kind:
            pass
        case {"id": _} if "role" not in item:
            kind = "item_reference"
        case _:
            kind = getattr(item, "type", "message")
    return str(kind)[:64].replace("custom_tool_call", "function_call")


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ItemReference, Tag("item_reference")],
    Discriminator(_item_type),
]
ITEMS = TypeAdapter(list[InputItem], config=ConfigDict(ser_json_inf_nan="constants"))


class NamedFormat(ResponseFormat):
    name: Name = "reply"


class TextOptions(Fields):
    format: NamedFormat = NamedFormat(type="text")


class ResponsesChat(Chat):
    PROMPT_FIELD: ClassVar[str] = "input"
    FORMAT_FIELD: ClassVar[str] = "text"


class ResponsesRequest(Sampling, TemplateOptions, GenerationBody):
    input: str | Annotated[list[InputItem], Field(max_length=MAX_MESSAGES - 1, fail_fast=True)] = (
        Field([])
    )
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: TextOptions = TextOptions()
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    metadata: Metadata = Field({})
    include: Texts = Field([])
    store: bool = True
    previous_response_id: str | None = None
    truncation: Literal["auto", "disabled"] = "disabled"

    @classmethod
    def _screen(cls, raw: Json) -> Json:
        for name in STATEFUL:
            if raw.get(name):
                advice = "; use previous_response_id" if name == "conversation" else ""
                raise RequestError(f"{name} is not supported{advice}", name, UNSUPPORTED)
        return super()._screen(raw)

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        if self.input == [] and not self.previous_response_id:
            message = (
                "input needs a text or at least 1 item, unless there is a previous_response_id"
            )
            raise RequestError(message, "input")
        return self

    @property
    def items(self) -> list[InputItem]:
        text = self.input
        return [MessageItem(role="user", content=text)] if isinstance(text, str) else text

    def recall(self, store: ResponseStore, caller: Caller) -> Self:
        """With the earlier conversation before its input, and each reference replaced by its item."""
        items, recalled = [], 0

        def read(stored: bytes) -> list[InputItem]:
            nonlocal recalled
            if (recalled := recalled + len(stored)) > MAX_RECALLED_BYTES:
                message = f"the stored conversation has over {MAX_RECALLED_BYTES} bytes; start anew"
                raise RequestError(message, "input", TOO_LONG)
            caller.reading(len(stored))
            with naming_fields():
                return ITEMS.validate_json(stored)

        if id := self.previous_response_id:
            items = read(
                store.get("history", id, "previous_response_id", "previous_response_not_found")
            )
        for item in self.items:
            if isinstance(item, ItemReference):
                items += read(store.get("item", item.id, "input", "item_not_found"))
            else:
                items.append(item)
        return self.model_copy(update={"input": items})

    @property
    def constrained(self) -> bool:
        return bool(self.structured_outputs or self.tools) or self.text.format.type != "text"

    def as_request(self) -> Chat:
        if "message.output_text.logprobs" in self.include:
            raise RequestError(
                "include: logprobs are given by /v1/chat/completions", "include", UNSUPPORTED
            )
        tools, choice = list(offered(self.tools)), self.tool_choice
        if isinstance(choice, ToolChoice):  # a stored response repeats even its unknown keys
            check_schema_size(choice.model_dump(), "tool_choice")
        shared = {name: value for name, value in self if name in Chat.model_fields}
        translated = {
            "messages": self._messages(),
            "max_completion_tokens": self.max_output_tokens,
            "response_format": self.text.format,
            "tools": [tool.for_chat() for tool in tools],
            "tool_choice": choice if isinstance(choice, str) else choice.for_chat(tools),
        }
        return ResponsesChat.read(shared | translated)

    def _messages(self) -> list[Json]:
        """The reasoning, text and calls of one reply are items here, and one message in a chat."""
        messages: list[Json] = (
            [{"role": "system", "content": self.instructions}] if self.instructions else []
        )

        def reply(*without: str) -> Json:
            """The assistant's last message, or a new one if that already has any of these keys."""
            if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & without:
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in self.items:
            match item:
                case ReasoningItem():
                    message = reply("content", "tool_calls")
                    thoughts = (
                        message.get("reasoning_content"),
                        text_of(item.content or item.summary),
                    )
                    message["reasoning_content"] = "\n\n".join(filter(None, thoughts))
                case MessageItem(role="assistant"):
                    reply("content")["content"] = text_of(item.content)
                case MessageItem():
                    messages.append({"role": item.role, "content": text_of(item.content)})
                case CallItem():
                    reply().setdefault("tool_calls", []).append(item.for_chat())
                case ResultItem():
                    result = {"tool_call_id": item.call_id, "content": text_of(item.output)}
                    messages.append({"role": "tool", **result})
        return messages
