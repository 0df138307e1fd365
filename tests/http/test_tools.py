import json
import re
from concurrent.futures import ThreadPoolExecutor

import gguf
import jsonschema
import openai
import pytest

import make_models
from harness import turn
from tests.support import cached, pinned, said, scripted, templates, text
from tests.support.tools import BOUNDED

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


def test_calls_are_streamed_as_they_are_generated(family):
    m, call = family
    long = call.replace("0150", "0150" * 200)
    script = scripted(f"<think>Two places.</think>{call}\n{long}") | {"max_tokens": 2000}
    # A stop string has each token looked at as it comes, however fast the model is.
    request = {"messages": QUESTION, "tools": TOOLS, "temperature": 0, "stop": "never", **script}
    with m.client().chat.completions.stream(model="m", **request) as events:
        pieces = [e for e in events if e.type == "tool_calls.function.arguments.delta"]
        choice = events.get_final_completion().choices[0]
    arguments = [c.function.arguments for c in choice.message.tool_calls]
    assert arguments == [ARGUMENTS, ARGUMENTS.replace("0150", "0150" * 200)]
    assert len(pieces) > 10
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Two places.", "tool_calls")
    assert not choice.message.content
    single = m.chat(QUESTION, tools=TOOLS, parallel_tool_calls=False, **script)
    assert len(single.choices[0].message.tool_calls) == 1
    cut = m.chat(QUESTION, tools=TOOLS, **script | {"max_tokens": 300}).choices[0]
    assert (cut.finish_reason, cut.message.content, len(cut.message.tool_calls)) == (
        "length",
        None,
        1,
    )


def test_none_keeps_the_tools_cached_and_forbids_calls(family):
    m, call = family
    first = m.chat(QUESTION, tools=TOOLS)
    towards_a_call = dict.fromkeys(map(ord, "<tool_call>"), 100)
    reply = m.chat(QUESTION, tools=TOOLS, tool_choice="none", logit_bias=towards_a_call)
    assert cached(reply) > first.usage.prompt_tokens - 8
    assert reply.choices[0].message.tool_calls is None
    assert said(m.chat(QUESTION, tools=TOOLS, tool_choice="none", **scripted(call))) == call


def with_pinned(serve, name, model="tiny-dense"):
    return serve(model, "--chat-template-file", pinned.FILES[name])


BOUNDED_TOOLS = [pinned.tool(*item) for item in BOUNDED.items()]


# The grammars' own tests walk at random through every template.
@pytest.mark.parametrize(
    "name", [n for n in pinned.SHAPES if not re.search("Kimi|muse|Llama|Deep", n)]
)
def test_a_random_model_that_is_made_to_call_makes_100_valid_calls(serve, name):
    m = with_pinned(serve, name, "tiny-recurrent")
    options = {"temperature": 1, "parallel_tool_calls": False}
    client = m.client().chat.completions

    def call(seed):
        named = {"type": "function", "function": {"name": "forecast"}}
        choice = client.create(
            model="m",
            messages=[turn("user", "Go")],
            tools=BOUNDED_TOOLS,
            tool_choice=named if seed % 4 == 0 else "required",
            seed=seed,
            max_tokens=800,
            # It would ramble until its reasoning is closed for it, which one in 25 shows.
            extra_body={"chat_template_kwargs": {"enable_thinking": seed % 25 == 0}},
            **options,
        ).choices[0]
        (made,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        jsonschema.validate(json.loads(made.function.arguments), BOUNDED[made.function.name])
        return made.function.name

    with ThreadPoolExecutor(4) as pool:
        names = list(pool.map(call, range(100)))
    assert (set(names[::4]), len(set(names)) > 1) == ({"forecast"}, True)


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3.5-4B",
        "openai-gpt-oss-120b",
        "google-gemma-4-31B-it",
        "unsloth-mistral-Devstral-Small-2507",
    ],
)
def test_the_turn_after_a_call_computes_only_the_result_and_its_framing(serve, name):
    m = with_pinned(serve, name, "tiny-hybrid")
    options = {"tools": BOUNDED_TOOLS, "parallel_tool_calls": False}
    message = m.chat(QUESTION, tool_choice="required", max_tokens=900, **options).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
    m.settle()
    second = m.restart().chat([*QUESTION, message.model_dump(), result], **options)
    framed = pinned.rendered(name, [*QUESTION, message.model_dump(), result], BOUNDED_TOOLS)
    assert second.usage.prompt_tokens - cached(second) <= len(framed.rpartition("Rain")[2]) + 4


def test_a_template_without_calls_refuses_tools(serve):
    with pytest.raises(openai.BadRequestError, match="does not show how a call is written"):
        (m := serve()).chat(QUESTION, tools=TOOLS)
    assert len(said(m.chat(QUESTION, tools=TOOLS, tool_choice="none"))) == 32


def test_with_a_schema_a_reply_is_a_call_or_that(family):
    m, _ = family
    form = {"type": "json_schema", "json_schema": {"schema": {"enum": [17]}}}
    request = {"tools": BOUNDED_TOOLS, "response_format": form, "parallel_tool_calls": False}
    request["max_tokens"] = 900
    assert said(m.chat(QUESTION, logit_bias={ord("1"): 100}, **request)) == "17"
    for more in {"logit_bias": {ord("<"): 50}}, {"tool_choice": "required"}:
        assert len(m.chat(QUESTION, **request, **more).choices[0].message.tool_calls) == 1


def test_reasoning_that_the_template_opens_is_kept_apart(serve, tmp_path):
    m = serve("tiny-dense", *templates.option(tmp_path, templates.THINKING))
    message = m.chat(QUESTION, stop=list("aeiou ")).choices[0].message
    assert (message.content, len(message.reasoning_content) > 28) == ("", True)
    plain = m.chat(QUESTION, extra_body={"chat_template_kwargs": {"think": False}})
    assert len(said(plain)) == 32
    assert said(m.chat(QUESTION, **scripted("42"))) == "42"
    form = {"type": "json_schema", "json_schema": {"schema": {"enum": [17]}}}
    message = m.chat(QUESTION, response_format=form, max_tokens=80).choices[0].message
    assert (message.content, 35 < len(message.reasoning_content) <= 40) == ("17", True)
    m.write("a", json.dumps(QUESTION), "messages.json")
    with pytest.raises(OSError):
        m.ask("a", "?", max_tokens=8)
    assert "inside its reasoning" in m.status("a")
    assert len(m.ask("a", "?", max_tokens=8, chat_template_kwargs={"think": False})) == 8


def test_a_control_token_can_be_a_stop(serve):
    m, script = serve(), {"extra_body": {"grammar": 'root ::= "a" <[258]> "b"'}}
    assert [said(m.chat(QUESTION, stop=stop, **script)) for stop in ("x", "<|im_start|>")] == [
        "ab",
        "a",
    ]


def test_a_template_for_tools_serves_only_conversations_with_tools(serve, tmp_path):
    writer = make_models.tiny_dense()
    writer.add_string(
        gguf.Keys.Tokenizer.CHAT_TEMPLATE_N.format(name="tool_use"), "FOR TOOLS" + templates.HERMES
    )
    make_models.write(writer, model := tmp_path / "two.gguf")
    m = serve(model)
    m.write("plain", "Be brief", "system")
    m.write("tools", json.dumps({"messages": QUESTION, "tools": TOOLS}), "messages.json")
    assert ["FOR TOOLS" in (m / name / "text").read_text() for name in ("plain", "tools")] == [
        False,
        True,
    ]
