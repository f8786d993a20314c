"""Chat templates that write tool calls as each family does, and one that thinks."""

TURNS = """\
{{ bos_token }}{% if tools %}[tools] OFFER{{ tools | tojson }}
{% endif %}{% for message in messages %}[{{ message.role }}] {{ message.content }}CALLS
{% endfor %}{% if add_generation_prompt %}[assistant] {{ opening }}{% endif %}"""


def template(call="", offer=""):
    calls = "{% for call in message.tool_calls %}" + call + "{% endfor %}" if call else ""
    named = calls.replace("NAME", "{{ call.function.name }}").replace("ARGS", "{{ call.function.arguments | tojson }}")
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
}
