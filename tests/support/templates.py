"""Small chat templates, each with one habit of the real ones."""

_TOOL_LIST = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def _template(body, before="", after=""):
    turn = "<|im_start|>{{ m.role }}\n" + body + "<|im_end|>\n"
    return before + "{% for m in messages %}" + turn + "{% endfor %}" + _PROMPT + after


HERMES = _template(
    "{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}",
    _TOOL_LIST,
)
# The same, and it keeps every turn's reasoning.
REASONED = HERMES.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}",
)
QWEN_XML = _template(
    "{{ m.content }}{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}",
    _TOOL_LIST,
)
# Opens the reasoning itself, and leaves it out of finished turns.
THINKING = _template("{{ m.content }}", after="{% if think is not false %}<think>\n{% endif %}")
# Wraps a finished reply in marks that the model never generated.
REWRITING = _template("{{ '[%s]' % m.content if m.role == 'assistant' else m.content }}")
CLOCK = _template("{{ m.content }}", "{{ strftime_now('%H:%M:%S.%f') }}\n")
ALTERNATING = _template(
    "{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Turns must alternate') }}{% endif %}"
    "{% if m.content == 'Forbidden' %}{{ raise_exception('That word') }}{% endif %}"
    "{% generation %}{{ m.content }}{% endgeneration %}"
)


def option(tmp_path, source):
    (path := tmp_path / "template.jinja").write_text(source)
    return "--chat-template-file", path
