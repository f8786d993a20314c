"""The fields that make a chat's prompt: its messages, its tools and the template's options."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, field_validator, model_validator
from pydantic_core import from_json

from llamita.server.core.params import RequestError
from llamita.server.requests.fields import Fields, Json, check_schema_size, unsupported

MAX_MESSAGES = 4096
MAX_TOOLS = 128
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
# Claude Code's. It differs in each request, so nothing after it would come from the cache.
BILLING_HEADER = re.compile(r"\s*x-anthropic-billing-header:( *[\w-]+=[^;\s]*;?)* *[\r\n]*")

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class TextPart(Fields):
    type: Literal["text"]
    text: str

    @classmethod
    def _screen(cls, raw: Json) -> Json:
        if (kind := raw.get("type")) not in (*TEXT_PARTS, "refusal"):
            raise unsupported(
                f"a content part has the type {kind!r:.64}, and only text is supported"
            )
        return {"type": "text", "text": raw.get("refusal" if kind == "refusal" else "text")}


Content = str | Annotated[list[TextPart], Field(fail_fast=True)]


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def read_arguments(text: str) -> Any:
    """As far as they go, since a call may have been cut by its limit on tokens."""
    try:
        return from_json(text.strip() or "{}", allow_inf_nan=False)
    except ValueError as error:
        # A partial reading would also pass over what follows the end.
        if not str(error).startswith("EOF"):
            raise
        return from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")


class CalledFunction(Fields):
    name: str
    arguments: str | Json = Field({})

    @field_validator("arguments")
    @classmethod
    def _read(cls, given: str | Json) -> Json:
        """Templates write arguments as JSON themselves, so a string would be encoded twice."""
        arguments = read_arguments(given) if isinstance(given, str) else given
        if not isinstance(arguments, dict):
            raise ValueError("the arguments must be a JSON object")
        return arguments


class PastToolCall(Fields):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @classmethod
    def _screen(cls, raw: Json) -> Json:
        if raw.get("function_call") or raw.get("role") == "function":
            raise unsupported(
                "function_call and the role function are not supported; use tool calls"
            )
        # vLLM's name for it.
        if isinstance(raw.get("reasoning"), str) and not raw.get("reasoning_content"):
            raw = raw | {"reasoning_content": raw["reasoning"]}
        silent = raw.get("role") == "assistant" and raw.get("content") is None  # OpenAI allows it
        return raw | {"content": raw.get("refusal") or ""} if silent else raw

    def without_billing_header(self) -> Self | None:
        """None if that is all that it has."""
        if self.role not in ("system", "developer"):
            return self
        content = self.content
        parts = [content] if isinstance(content, str) else [each.text for each in content]
        rests = [
            part[found.end() :] if (found := BILLING_HEADER.match(part)) else part for part in parts
        ]
        if rests == parts:
            return self
        text = "\n".join(filter(None, rests))
        return self.model_copy(update={"content": text}) if text else None

    def for_template(self) -> Json:
        """Without empty keys, since templates test for a key's presence."""
        role = "system" if self.role == "developer" else self.role
        others = self.model_dump(exclude={"role", "content"})
        optional = {name: value for name, value in others.items() if value}
        return {"role": role, "content": text_of(self.content)} | optional


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Json = Field({})
    strict: bool = False
    _given: Json

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, raw: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        function = handler(raw)
        if isinstance(raw, dict):
            function._given = {
                key: raw[key] for key in raw if key in function.model_fields_set - {"type"}
            }
        return function

    @field_validator("parameters")
    @classmethod
    def _check_type(cls, parameters: Json) -> Json:
        stated = parameters.get("type") or "object"
        if "object" not in (stated if isinstance(stated, list) else [stated]):
            raise ValueError("a tool's parameters must have the type object")
        return parameters

    def as_function(self) -> Json:
        """With its keys in the client's order, as transformers would give it."""
        return self._given


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function

    @classmethod
    def _screen(cls, raw: Json) -> Json:
        if (kind := raw.get("type")) not in ("function", None):
            raise unsupported(f"it has the type {kind!r:.64}, and a chat takes only function tools")
        return raw


class FunctionName(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"]
    function: FunctionName


class Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class ReasoningOptions(Fields):
    effort: str | None = None


class TemplateOptions(Fields):
    chat_template_kwargs: Json = Field({})
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions | None = None

    @property
    def effort(self) -> str | None:
        return self.reasoning_effort or (self.reasoning.effort if self.reasoning else None)

    @property
    def opens_turn(self) -> bool:
        return not self.continue_final_message and self.add_generation_prompt is not False

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise RequestError(message, "continue_final_message")
        for name in ("messages", "tools", "chat_template", "continue_final_message"):
            if name in self.chat_template_kwargs:
                raise RequestError(
                    f"chat_template_kwargs cannot set {name}", "chat_template_kwargs"
                )
        return self


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class Conversation(TemplateOptions):
    PROMPT_FIELD: ClassVar[str] = "messages"  # for errors, since a protocol may rename it

    messages: Messages
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True

    @property
    def must_call(self) -> bool:
        choice = self.tool_choice
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
        return mode not in ("none", "auto")

    @property
    def callable_functions(self) -> list[Function]:
        functions = {tool.function.name: tool.function for tool in self.tools}
        match self.tool_choice:
            case NamedTool(function=named):
                names = [named.name]
            case AllowedTools(allowed_tools=allowed):
                names = [tool.function.name for tool in allowed.tools]
            case mode:
                names = [] if mode == "none" else list(functions)
        if unknown := [name for name in names if name not in functions]:
            raise RequestError(
                f"tool_choice names {unknown[0]!r:.130}, which is not among the tools",
                "tool_choice",
            )
        return [functions[name] for name in names]

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise RequestError(f"tools: two have the name {repeated[0]!r}", "tools")
        check_schema_size([tool.function.parameters for tool in self.tools], "tools")
        if not self.callable_functions and self.must_call:
            raise RequestError(
                "tool_choice asks for a call, but there is no tool to call", "tool_choice"
            )
        return self

    @model_validator(mode="after")
    def _check_history(self) -> Self:
        calls: set[str] = set()
        for message in self.messages or ():
            if message.tool_calls and message.role != "assistant":
                raise RequestError(
                    f"a {message.role} message cannot have tool_calls", self.PROMPT_FIELD
                )
            calls.update(call.id for call in message.tool_calls)
            if message.role == "tool" and message.tool_call_id is None:
                raise RequestError("a tool message needs a tool_call_id", self.PROMPT_FIELD)
            if message.role == "tool" and message.tool_call_id not in calls:
                cause = (
                    f"a tool's result answers the call {message.tool_call_id!r:.64}, "
                    "but no earlier call has that id"
                )
                raise RequestError(cause, self.PROMPT_FIELD)
        return self
