"""The body of `POST /v1/responses`, and the chat that it amounts to."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag, model_validator

from llamita.server.engine import RequestError
from llamita.server.http.body import GenerationBody
from llamita.server.http.protocols.responses_tools import AnyTool, ToolChoice, full_name, offered
from llamita.server.requests.constraints import ResponseFormat
from llamita.server.requests.fields import UNSUPPORTED, Fields, Json, Texts, naming_fields
from llamita.server.requests.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    CalledFunction,
    Content,
    TemplateOptions,
    text_of,
)
from llamita.server.requests.request import Chat, Count, Sampling

STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
NO_STORE = "this server stores nothing, so send the whole conversation as input"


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


def _item_type(item: Any) -> Any:
    kind = (item.get("type") or "message") if isinstance(item, dict) else "message"
    if kind == "item_reference":
        raise RequestError(
            f"input: an item_reference is not supported: {NO_STORE}", "input", UNSUPPORTED
        )
    return str(kind)[:64].replace("custom_tool_call", "function_call")


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")],
    Discriminator(_item_type),
]


class NamedFormat(ResponseFormat):
    name: str = "reply"


class TextOptions(Fields):
    format: NamedFormat = NamedFormat(type="text")


class ResponsesChat(Chat):
    PROMPT_FIELD: ClassVar[str] = "input"
    FORMAT_FIELD: ClassVar[str] = "text"


class ResponsesRequest(Sampling, TemplateOptions, GenerationBody):
    input: (
        str
        | Annotated[
            list[InputItem], Field(min_length=1, max_length=MAX_MESSAGES - 1, fail_fast=True)
        ]
    )
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: TextOptions = TextOptions()
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    metadata: Json = Field({})
    include: Texts = Field([])

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, raw: Any) -> Any:
        for name in STATEFUL:
            if isinstance(raw, dict) and raw.get(name):
                raise RequestError(f"{name} is not supported: {NO_STORE}", name, UNSUPPORTED)
        return raw

    @property
    def constrained(self) -> bool:
        return bool(self.structured_outputs or self.tools) or self.text.format.type != "text"

    def as_chat(self) -> Chat:
        if "message.output_text.logprobs" in self.include:
            raise RequestError(
                "include: logprobs are given by /v1/chat/completions", "include", UNSUPPORTED
            )
        tools, choice = list(offered(self.tools)), self.tool_choice
        shared = {name: value for name, value in self if name in Chat.model_fields}
        translated = {
            "messages": self._messages(),
            "max_completion_tokens": self.max_output_tokens,
            "response_format": self.text.format,
            "tools": [tool.for_chat() for tool in tools],
            "tool_choice": choice if isinstance(choice, str) else choice.for_chat(tools),
        }
        with naming_fields():
            return ResponsesChat.model_validate(shared | translated)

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

        for item in (
            [MessageItem(role="user", content=self.input)]
            if isinstance(self.input, str)
            else self.input
        ):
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
                    messages.append(
                        {
                            "role": "tool",
                            "tool_call_id": item.call_id,
                            "content": text_of(item.output),
                        }
                    )
        return messages
