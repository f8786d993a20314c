"""Chat templates that write tool calls as each family does, with the rules that published ones have."""

from functools import cache

from texts import load_text

from llamita.model.prompts.markers import Markers
from llamita.model.tokenizer.chat_template import ChatTemplate
from llamita.server.requests.chats import ChatRenderer

text_of = cache(load_text)


def chats_for(source, folder, reasoning="auto"):
    text = text_of(folder)
    return ChatRenderer(
        ChatTemplate(source, {}), Markers(text.tokenizer, source, text.end_tokens), reasoning
    )


TURNS = """\
{{ bos_token }}{% if tools %}[tools] OFFER{{ tools | tojson }}
{% endif %}{% for message in messages %}[{{ message.role }}] {{ message.content }}CALLS
{% endfor %}{% if add_generation_prompt %}[assistant] {{ opening }}{% endif %}"""


def template(call="", offer=""):
    calls = "{% for call in message.tool_calls %}" + call + "{% endfor %}" if call else ""
    named = calls.replace("NAME", "{{ call.function.name }}").replace(
        "ARGS", "{{ call.function.arguments | tojson }}"
    )
    return TURNS.replace("CALLS", named).replace("OFFER", offer)


TEMPLATES = {
    "qwen": template('<tool_call>\n{"name": "NAME", "arguments": ARGS}\n</tool_call>'),
    "llama": template('{"name": "NAME", "parameters": ARGS}'),
    "granite": template(offer="Start a list of calls with <|tool_call|>. "),
    "unknown syntax": template("<function=NAME>ARGS</function>"),
    "no tools": "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}",
    "no system": """\
{% for message in messages %}{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}
{{ raise_exception('roles must alternate') }}{% endif %}[{{ message.role }}] {{ message.content }}
{% endfor %}""",
    # As Qwen3's: it writes the reasoning of past turns, and cuts any out of their content.
    "has a switch": """\
{% if tools %}[system] {{ tools | tojson }}{% endif %}{% for message in messages %}[{{ message.role }}] \
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}\
{{ message.content if loop.last else message.content.split('</think>')[-1] }}{% for call in message.tool_calls %}\
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>\
{% endfor %}{% endfor %}{% if add_generation_prompt %}[assistant] {% if enable_thinking is false %}<think></think>\
{% endif %}{% endif %}""",
    # As R1-Distill's: only the last system message counts, and no turn opens after a result.
    "opens a block": """\
{{ (messages | selectattr('role', 'eq', 'system') | list | last or {}).content }}\
{% for message in messages if message.role != 'system' %}[{{ message.role }}] {{ message.content }}{% endfor %}\
{% if add_generation_prompt and messages[-1].role != 'tool' %}[assistant] <think>{% endif %}""",
    # As SmolLM3's: only a first system message counts, and a result is a user's turn.
    "first system only": """\
{% for message in messages %}{% if message.role != 'system' or loop.first %}\
[{{ message.role | replace('tool', 'user') }}] {{ message.content }}{% endif %}{% endfor %}""",
    # As Llama 3.2's: one call in a turn, and no content beside it.
    "one call": """\
{{ tools | tojson if tools }}{% for message in messages %}[{{ message.role }}] {% if 'tool_calls' in message %}\
{% if message.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}\
{% set call = message.tool_calls[0].function %}{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}\
{% else %}{{ message.content }}{% endif %}{% endfor %}""",
    # As Mistral-Nemo's: ids of nine characters, turns that alternate, and a system message only before a last user's.
    "mistral": """\
{% set system = messages[0].content if messages[0].role == 'system' else '' %}\
{% set turns = messages[1:] if system else messages %}{{ tools | tojson if tools }}\
{% for message in turns if message.role != 'tool' and not message.tool_calls %}\
{% if (message.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}\
{% endfor %}{% for message in turns %}{% if message.tool_calls %}[TOOL_CALLS][{% for call in message.tool_calls %}\
{% if call.id | length != 9 %}{{ raise_exception('a bad id') }}{% endif %}\
{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}{{ ', ' if not loop.last }}{% endfor %}]\
{% elif message.role == 'tool' %}{% if message.tool_call_id | length != 9 %}{{ raise_exception('a bad id') }}\
{% endif %}[RESULT]{{ message.content }}{% elif message.role == 'system' %}{{ raise_exception('a late system') }}\
{% else %}[{{ message.role }}] {{ system if loop.last and message.role == 'user' }} {{ message.content }}\
{% endif %}{% endfor %}""",
}

# These write calls in a notation other than JSON.
NOTATION_TEMPLATES = {
    # As Qwen3.5's: it opens a block, and insists on a user's query and on no late system message.
    "xml": """\
{% if 'user' not in messages | map(attribute='role') %}{{ raise_exception('no query') }}{% endif %}\
{{ tools | tojson if tools }}{% for message in messages %}\
{% if message.role == 'system' and not loop.first %}{{ raise_exception('a late system') }}{% endif %}\
[{{ message.role }}] {{ message.content }}{% for call in message.tool_calls %}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>
{{ value | tojson if value is iterable and value is not string else value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}{% endfor %}[assistant] <think>{{ '</think>' if enable_thinking is false }}""",
    # As LFM2's: it lists the tools, and says nothing of calls.
    "python": template(),
    # As that of a later LFM2.5, with single quotes and its own name for reasoning.
    "writes python": """\
{{ tools | tojson if tools }}{% for message in messages %}[{{ message.role }}] {{ message.thinking }}\
{{ message.content }}{% for call in message.tool_calls %}<|tool_call_start|>[{{ call.function.name }}(\
{% for key, value in call.function.arguments.items() %}{{ key }}='{{ value }}'{% endfor %})]<|tool_call_end|>\
{% endfor %}{% endfor %}""",
    # As FunctionGemma's: a result needs a name and some text, and stays inside the model's turn.
    "gemma": """\
{{ tools | tojson if tools }}{% for message in messages %}{% if message.role != 'tool' %}\
{% if loop.first or loop.previtem.role != 'tool' %}[{{ message.role }}] {% endif %}{{ message.content }}\
{% for call in message.tool_calls %}<start_function_call>call:{{ call.function.name }}{{ '{' }}\
{% for key, value in call.function.arguments.items() %}{{ key }}:<escape>{{ value }}<escape>{% endfor %}}\
<end_function_call>{% endfor %}{% elif not message.name %}{{ raise_exception('no name') }}\
{% elif message.content %}<start_function_response>{{ message.name }}:{{ message.content }}{% endif %}{% endfor %}""",
}
