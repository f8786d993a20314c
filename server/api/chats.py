"""From a chat's fields to the text of its prompt and the form of its reply."""

from typing import NamedTuple

from llamita.kernels.errors import LlamitaError
from llamita.model.text.chat import ChatTemplate
from llamita.model.text.grammar.rules import argument_rules
from llamita.model.text.reply_form import END_THINK, THINK, ReplyForm, Thinking
from llamita.model.text.tool_prompt import ToolPrompt
from llamita.server.api.constraints import Constraint
from llamita.server.api.conversation import Conversation, NamedTool, text_of
from llamita.server.api.schemas import ChatRequest
from llamita.server.engine import RequestError


class Plan(NamedTuple):
    prompt: str
    form: ReplyForm
    lead_in: str  # the start of the reply, which the model reads and does not write


class Chats:
    def __init__(self, template: ChatTemplate | None, architecture: str, reasoning: str) -> None:
        self._template = template
        self._tools = template and ToolPrompt(template)
        self._parts_reasoning = reasoning == "true" or (reasoning == "auto" and architecture != "LlamaForCausalLM")
        self._known_to_think = reasoning == "true" or (template is not None and THINK in template.source)

    def render(self, chat: Conversation) -> str:
        if not (self._template and self._tools):
            raise RequestError("this model has no chat template; use /v1/completions", "messages")
        offered = [] if chat.tool_choice == "none" else [tool.function.for_template() for tool in chat.tools]
        messages, tools = self._tools.fit([message.for_template() for message in chat.messages], offered)
        variables = {"add_generation_prompt": chat.add_generation_prompt is not False} | chat.chat_template_kwargs
        render = self._template.render_unfinished if chat.continue_final_message else self._template.render
        try:
            return render(messages, tools, variables)
        except LlamitaError as error:
            raise RequestError(str(error), "messages") from error

    def plan(self, chat: ChatRequest, constraint: Constraint | None) -> Plan:
        prompt, functions = self.render(chat), chat.callable_functions
        assert self._tools
        if functions and constraint and not constraint.is_json:
            raise RequestError("beside tools, structured_outputs takes only json", "structured_outputs")
        try:
            tools = {each.name: argument_rules(each.parameters, each.strict) for each in functions}
        except LlamitaError as error:
            raise RequestError(f"tools: {error}", "tools") from error
        content = constraint.rules if constraint and not chat.must_call else None
        parallel = chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedTool)
        form = ReplyForm(content, self._thinking(chat, prompt), tools, self._tools.syntax, chat.must_call, parallel)
        opens_turn = not chat.continue_final_message and chat.add_generation_prompt is not False
        leads_in = opens_turn and not tools and form.thinking is Thinking.NEVER
        return Plan(prompt, form, constraint.lead_in if constraint and leads_in else "")

    def _thinking(self, chat: ChatRequest, prompt: str) -> Thinking:
        if not self._parts_reasoning:
            return Thinking.NEVER
        begun = text_of(chat.messages[-1].content).lstrip() if chat.continue_final_message else ""
        if prompt.rstrip().endswith(THINK) or (begun.startswith(THINK) and END_THINK not in begun):
            return Thinking.BEGUN
        if begun or prompt.rstrip().endswith(END_THINK):  # templates turn thinking off with an empty block
            return Thinking.NEVER
        # A grammar that offered the block to any other model could trap it there.
        return Thinking.ALLOWED if self._known_to_think or not chat.constrained else Thinking.NEVER
