import json

import pytest

from harness import turn
from tests.support import cached, said, scripted, templates, text

SCHEMA = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}]
QUESTION = [turn("user", text(400))]
CALLS = {
    "HERMES": '<tool_call>\n{"name": "forecast", "arguments": {"zip": "0150", "days": 3}}\n'
    "</tool_call>",
    "QWEN_XML": "<tool_call>\n<function=forecast>\n<parameter=zip>\n0150\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
}
ARGUMENTS = '{"zip": "0150", "days": 3}'


@pytest.fixture(params=CALLS)
def family(request, serve, tmp_path):
    m = serve("tiny-hybrid", *templates.option(tmp_path, getattr(templates, request.param)))
    return m, CALLS[request.param]


def test_calls_are_parsed_and_the_history_renders_to_what_is_cached(family):
    m, call = family
    first = m.chat(QUESTION, tools=TOOLS, **scripted("Checking." + call))
    message = first.choices[0].message
    assert (message.content, first.choices[0].finish_reason) == ("Checking.", "tool_calls")
    (parsed,) = message.tool_calls
    assert (parsed.function.name, parsed.function.arguments) == ("forecast", ARGUMENTS)
    result = {"role": "tool", "tool_call_id": parsed.id, "content": "Rain"}
    m.restart()
    second = m.chat([*QUESTION, message.model_dump(), result], tools=TOOLS)
    assert cached(second) >= first.usage.total_tokens
    assert len(list((m / "auto").iterdir())) == 1


def test_calls_are_streamed(family):
    m, call = family
    script = scripted("<think>Two places.</think>" + call + "\n" + call)
    stream = m.client().chat.completions.stream
    with stream(model="m", messages=QUESTION, tools=TOOLS, temperature=0, **script) as events:
        choice = events.get_final_completion().choices[0]
    assert [c.function.arguments for c in choice.message.tool_calls] == [ARGUMENTS] * 2
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Two places.", "tool_calls")
    assert not choice.message.content
    single = m.chat(QUESTION, tools=TOOLS, parallel_tool_calls=False, **script)
    assert len(single.choices[0].message.tool_calls) == 1


def test_tool_choice_forces_a_call_or_forbids_one(family):
    m, call = family
    rest = call.partition('"arguments":' if "{" in call else "forecast>\n")[2]
    choice = {"type": "function", "function": {"name": "forecast"}}
    forced = m.chat(QUESTION, tools=TOOLS, tool_choice=choice, **scripted(rest))
    assert forced.choices[0].message.tool_calls[0].function.arguments == ARGUMENTS
    assert said(m.chat(QUESTION, tools=TOOLS, tool_choice="none", **scripted(call))) == call


def test_reasoning_that_the_template_opens_is_kept_apart(serve, tmp_path):
    m = serve("tiny-dense", *templates.option(tmp_path, templates.THINKING))
    message = m.chat(QUESTION).choices[0].message
    assert (message.content, len(message.reasoning_content) > 28) == ("", True)
    plain = m.chat(QUESTION, extra_body={"chat_template_kwargs": {"think": False}})
    assert len(said(plain)) == 32
    assert said(m.chat(QUESTION, **scripted("42"))) == "42"
    m.write("a", json.dumps(QUESTION), "messages.json")
    with pytest.raises(OSError):
        m.ask("a", "?", max_tokens=8)
    assert "inside its reasoning" in m.status("a")
    assert len(m.ask("a", "?", max_tokens=8, chat_template_kwargs={"think": False})) == 8
