"""The body of Anthropic's `POST /v1/messages`, and the chat that it amounts to."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from llamita.model.utils.json_files import without_nulls
from llamita.server.http.body import GenerationBody
from llamita.server.requests.fields import Fields, Json, Texts, unsupported
from llamita.server.requests.messages import MAX_MESSAGES, MAX_TOOLS, Content, ToolName, text_of
from llamita.server.requests.request import Chat, Count, Sampling

TEXT_TYPES = ("text", "search_result", "tool_reference")
BLOCK_TYPES = (*TEXT_TYPES, "thinking", "redacted_thinking", "tool_use", "tool_result")


class TextBlock(Fields):
    type: Literal["text"]
    text: str


class SearchResult(Fields):
    type: Literal["search_result"]
    title: str
    source: str
    content: Content

    @property
    def text(self) -> str:
        return f"{self.title} ({self.source})\n{text_of(self.content)}"


class ToolReference(Fields):
    """What a search for tools has found. Every tool is in the prompt already, so its name will do."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"Tool: {self.tool_name}"


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


def _only(*types: str) -> BeforeValidator:
    def refuse_others(raw: Any) -> Any:
        for block in raw if isinstance(raw, list) else ():
            if isinstance(block, dict) and (kind := block.get("type")) not in types:
                raise unsupported(f"a block has the type {kind!r:.64}; use {', '.join(types)}")
        return raw

    return BeforeValidator(refuse_others)


ResultBlock = Annotated[TextBlock | SearchResult | ToolReference, Field(discriminator="type")]
ResultBlocks = Annotated[list[ResultBlock], Field(fail_fast=True)]


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[str | ResultBlocks, _only(*TEXT_TYPES)] = ""
    is_error: bool = False

    @property
    def text(self) -> str:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(each.text for each in content)
        return "Error: " * self.is_error + text


Block = Annotated[
    TextBlock | SearchResult | ToolReference | ThinkingBlock | ToolUse | ToolResult,
    Field(discriminator="type"),
]
Blocks = Annotated[list[Block], Field(fail_fast=True)]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[str | Blocks, _only(*BLOCK_TYPES)]

    def for_chat(self) -> Iterator[Json]:
        """Results are blocks of a user's turn here, and messages of their own in a chat."""
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        texts, thoughts, calls, has_results = [], [], [], False
        for block in self.content:
            match block:
                case TextBlock() | SearchResult() | ToolReference():
                    texts.append(block.text)
                case ThinkingBlock():
                    thoughts.append(block.thinking)
                case ToolUse():
                    function = {"name": block.name, "arguments": block.input}
                    calls.append({"id": block.id, "function": function})
                case ToolResult():
                    has_results = True
                    yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": block.text}
        if texts or calls or not has_results:
            own = {"reasoning_content": "\n\n".join(thoughts), "tool_calls": calls}
            yield {"role": self.role, "content": "\n".join(texts), **own}


class ClientTool(Fields):
    """One of another type is Anthropic's own, whose schema only its models know. It is left out."""

    type: str = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json = Field({})
    strict: bool = False

    def for_chat(self) -> Json:
        function = {"name": self.name, "description": self.description}
        return {
            "function": function | {"parameters": self.input_schema, "strict": self.strict or None}
        }


class ToolUseChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingOptions(Fields):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Fields):
    type: Literal["json_schema"]
    stated_schema: Json = Field(alias="schema")


class OutputConfig(Fields):
    format: OutputFormat | None = None
    effort: str = "medium"


class Metadata(Fields):
    user_id: str | None = None


class MessagesChat(Chat):
    FORMAT_FIELD: ClassVar[str] = "output_config"
    # The protocol makes a client send a limit, which is mostly meant for a far longer context.
    CAPS_OUTPUT: ClassVar[bool] = True


class MessagesRequest(Sampling, GenerationBody):
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES - 1, fail_fast=True)
    system: Content = ""
    max_tokens: Count | None = None
    stop_sequences: Texts | None = None
    tools: list[ClientTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolUseChoice = ToolUseChoice(type="auto")
    thinking: ThinkingOptions = ThinkingOptions(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # its name in the beta
    metadata: Metadata = Metadata()
    truncation: Literal["auto", "disabled"] = "disabled"

    @property
    def constrained(self) -> bool:
        return bool(self.structured_outputs or self.tools or self._format)

    @property
    def _format(self) -> OutputFormat | None:
        return self.output_config.format or self.output_format

    def as_request(self) -> Chat:
        messages = [each for turn in self.messages for each in turn.for_chat()]
        if text_of(self.system):
            messages.insert(0, {"role": "system", "content": self.system})
        last = messages[-1]
        chat = {name: value for name, value in self if name in Sampling.model_fields}
        thinks = self.thinking.type != "disabled"
        translated = {
            "messages": messages,
            "continue_final_message": last["role"] == "assistant" and not last.get("tool_calls"),
            "stop": self.stop_sequences,
            "user": self.metadata.user_id,
            "tools": [tool.for_chat() for tool in self.tools if tool.type == "custom"],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort if thinks else "none",
            "response_format": self._format and self._format.model_dump(by_alias=True),
            "truncation": self.truncation,
        }
        return MessagesChat.read(chat | without_nulls(translated))
