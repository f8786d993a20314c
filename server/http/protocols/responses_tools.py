"""The tools of the Responses API, as the functions that a model is offered."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Discriminator, Field, Tag

from llamita.server.core.params import RequestError
from llamita.server.requests.fields import UNSUPPORTED, Fields, Json
from llamita.server.requests.messages import MAX_TOOLS, Function, ToolName


class FunctionTool(Function):
    type: Literal["function"] = "function"


class InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Fields):
    """It takes free text, which the model gives as the one argument of a function."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: InputFormat | None = None

    def as_function(self) -> Json:
        text: Json = {"type": "string"}
        if self.format and self.format.type == "grammar":
            if self.format.syntax == "regex":
                text["pattern"] = f"^(?:{self.format.definition})$"
            else:
                text["description"] = f"It must follow this Lark grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return {"name": self.name, "description": self.description, "parameters": parameters}


class Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[FunctionTool | CustomTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class HostedTool(Fields):
    """One that OpenAI's own servers would run, such as a web search."""

    type: str


def _tool_kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    if kind in ("custom", "namespace", "function", None):
        return kind or "function"
    return "hosted"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_tool_kind),
]


class Offered(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: Namespace | None = None

    @property
    def full_name(self) -> str:
        return full_name(self.namespace.name if self.namespace else None, self.tool.name)

    def for_chat(self) -> Json:
        function = self.tool.as_function() | {"name": self.full_name}
        if self.namespace and self.namespace.description:
            function["description"] = (
                f"{self.namespace.description} {self.tool.description or ''}".strip()
            )
        return {"type": "function", "function": function}


def offered(tools: list[AnyTool]) -> Iterator[Offered]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from (Offered(each, tool) for each in tool.tools)
        elif not isinstance(tool, HostedTool):
            yield Offered(tool)


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class ToolChoice(Fields):
    """One tool or namespace by its name, or with `tools`, several."""

    model_config = ConfigDict(extra="allow")  # a response repeats it

    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list["ToolChoice"] | None = Field(None, max_length=MAX_TOOLS)

    def for_chat(self, tools: list[Offered]) -> Json:
        several = self.type == "allowed_tools"
        if several and (self.mode is None or self.tools is None):
            raise RequestError("tool_choice: allowed_tools needs mode and tools", "tool_choice")
        names = [
            name
            for each in (self.tools or () if several else [self])
            for name in each._names(tools)
        ]
        mode = self.mode if several else "required"
        if not names and mode == "required":
            message = "tool_choice needs a tool that is not offered, or a hosted one; this server runs none"
            raise RequestError(message, "tool_choice", UNSUPPORTED)
        named = [{"type": "function", "function": {"name": name}} for name in names]
        if self.type in ("function", "custom") and len(named) == 1:
            return named[0]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}

    def _names(self, tools: list[Offered]) -> list[str]:
        if self.type == "namespace":
            return [
                each.full_name
                for each in tools
                if each.namespace and each.namespace.name == self.name
            ]
        if self.type not in ("function", "custom"):
            return []
        wanted = full_name(self.namespace, self.name or "")
        exact = [each.full_name for each in tools if each.full_name == wanted]
        return exact or [each.full_name for each in tools if each.tool.name == wanted] or [wanted]
