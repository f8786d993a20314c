"""From a chat's fields to its prompt and the format of its reply."""

from collections.abc import Callable
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.grammar.spec import GrammarSpec
from llamita.model.prompts.chat import ChatPrompt
from llamita.model.prompts.markers import Markers
from llamita.model.replies.reply_format import END_THINK, THINK, WHITESPACE, ReplyFormat, Thinking
from llamita.model.replies.tool_syntax import LFM2
from llamita.model.tokenizer.chat_template import ChatTemplate
from llamita.server.core.params import RequestError
from llamita.server.requests.messages import Conversation, NamedTool, text_of
from llamita.server.requests.request import Chat

THINKING_SWITCHES = ("enable_thinking", "thinking")  # as templates name their variable


class ChatRenderer:
    def __init__(self, template: ChatTemplate, markers: Markers, reasoning: str) -> None:
        self._prompt = ChatPrompt(template, markers)
        self._markers = markers
        self._thinks = THINK in template.source or END_THINK in template.source
        self._setting = reasoning
        # LFM2.5's models share a template whether they think or not, and it never opens a block.
        is_shared = self._prompt.syntax is LFM2 and reasoning != "true"
        self._takes_empty_block = self._thinks and reasoning != "false" and not is_shared

    def render(self, chat: Conversation) -> str:
        """Text for `encode`, in which only the template has written markers."""
        effort = chat.effort
        if effort is None:
            return self._render(chat, {})
        switches = dict.fromkeys(THINKING_SWITCHES, effort != "none")
        prompt = self._render(chat, switches | {"reasoning_effort": effort})
        if effort != "none" or not chat.opens_turn or prompt.rstrip().endswith(END_THINK):
            return prompt
        if prompt.rstrip().endswith(THINK):
            return f"{prompt}\n{END_THINK}\n\n"
        # A template with no switch gets the empty block that a switch would write.
        if self._takes_empty_block and prompt == self._render(
            chat, dict.fromkeys(THINKING_SWITCHES, True)
        ):
            stated_on = any(map(chat.chat_template_kwargs.get, THINKING_SWITCHES))
            return prompt if stated_on else f"{prompt}{THINK}\n\n{END_THINK}\n\n"
        return prompt

    def encode(self, rendered: str, check: Callable[[], None]) -> list[int]:
        return self._markers.encode(rendered, check)

    def reply_format(self, chat: Chat, prompt: str) -> ReplyFormat:
        content, functions = chat.content_spec(), chat.callable_functions
        if functions and content and content.kind != "json":
            raise RequestError(
                "beside tools, structured_outputs takes only json", "structured_outputs"
            )
        thinking = self._thinking(chat, prompt)
        if chat.must_call:
            content = None
        elif content and thinking is Thinking.NEVER and (begun := _begun_answer(chat, content)):
            content, functions = content._replace(begun=begun), []  # no call can follow it
        return ReplyFormat(
            content=content,
            thinking=thinking,
            tools={
                each.name: GrammarSpec("arguments", each.parameters, each.strict)
                for each in functions
            },
            syntax=self._prompt.syntax,
            must_call=chat.must_call,
            parallel=chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedTool),
            forbidden=() if functions else tuple(tool.function.name for tool in chat.tools),
            marker_is_token=self._prompt.syntax.marker in self._markers.tokens,
        )

    def _render(self, chat: Conversation, variables: dict[str, Any]) -> str:
        kept = filter(None, (message.without_billing_header() for message in chat.messages))
        if not (messages := [message.for_template() for message in kept]):
            raise RequestError("there is no message but a billing header", chat.PROMPT_FIELD)
        tools = [
            {"type": "function", "function": tool.function.as_function()} for tool in chat.tools
        ]
        variables = (
            variables | {"add_generation_prompt": chat.opens_turn} | chat.chat_template_kwargs
        )
        try:
            return self._prompt.render(messages, tools, variables, chat.continue_final_message)
        except LlamitaError as error:
            raise RequestError(str(error), chat.PROMPT_FIELD) from error

    def _thinking(self, chat: Chat, prompt: str) -> Thinking:
        if self._setting == "false":
            return Thinking.NEVER
        begun = text_of(chat.messages[-1].content).lstrip() if chat.continue_final_message else ""
        if prompt.rstrip().endswith(THINK):
            return Thinking.BEGUN
        if not (self._thinks or self._setting == "true"):
            return Thinking.NEVER
        if begun.startswith(THINK) and END_THINK not in begun:
            return Thinking.BEGUN
        # Templates turn thinking off with an empty block.
        return Thinking.NEVER if begun or prompt.rstrip().endswith(END_THINK) else Thinking.ALLOWED


def _begun_answer(chat: Chat, content: GrammarSpec) -> str:
    """What the message that is continued has after any reasoning."""
    text = text_of(chat.messages[-1].content) if chat.continue_final_message else ""
    if text.lstrip().startswith(THINK) and END_THINK in text:
        text = text.partition(END_THINK)[2].lstrip("\n")
    return text.lstrip(WHITESPACE) if content.kind == "json" else text
