"""What the three chat protocols have in common, and what is each one's own."""

from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from harness import chatml, turn
from kvfs.http.dialects.messages_out import MessageWriter
from kvfs.http.sending import KEEP_ALIVE_SECONDS
from kvfs.runner.job import Usage
from tests.support import templates, text
from tests.support.dialects import DIALECTS, PATHS, Messages, body, call, events, exactly, shown

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [{"name": "read", "description": "Reads a file", "parameters": SCHEMA}]


def test_a_tool_loop_runs_through_each_client_and_is_computed_once(agent):
    script = f"<think>Both.</think>Looking.{call('read', path='é')}{call('read', path='b')}"
    prompts = set()
    for number, (kind, stream) in enumerate((k, s) for k in DIALECTS for s in (False, True)):
        talk = kind(agent, text(600), TOOLS)
        talk.user("Compare them")
        first = talk.reply(stream, grammar=exactly(script))
        assert first[:2] == ("Both.", "Looking.")
        assert [c[1:] for c in first.calls] == [("read", {"path": "é"}), ("read", {"path": "b"})]
        for call_id, _, arguments in first.calls:
            talk.result(call_id, f"Text of {arguments['path']}")
        last = talk.reply(stream, grammar=exactly("Alike."))
        assert (last.text, first.ending, last.ending) == ("Alike.", *kind.endings[:2])
        assert last.cached >= first.prompt + len(script.encode())
        if number:
            assert first.prompt - first.cached == last.prompt - last.cached == 4
        prompts.add((first.prompt, last.prompt))
        agent.settle()
    assert len(prompts) == 1
    assert shown(agent).count("<think>Both.</think>") == 1


def test_each_answers_as_a_cold_context_and_takes_the_keys_of_options_json(serve):
    m = serve()
    prompt = chatml([turn("system", "Be brief"), turn("user", "Hello")])
    greedy = m.cold.answer(prompt, 32)
    for kind in DIALECTS:

        def reply(stream=False, kind=kind, **options):
            talk = kind(m, "Be brief", [])
            talk.user("Hello")
            return talk.reply(stream, **{"temperature": 0, "max_tokens": 32} | options)

        for stream in False, True:
            whole = reply(stream)
            assert m.cold.agrees(prompt, whole.text) and whole.ending == kind.endings[2]
            assert reply(stream, schema={"enum": [17]}).text == "17"
        assert reply(stop=greedy[10:13]).text == greedy[:10]
        assert reply(logit_bias={ord("z"): 100}).text == "z" * 32
        assert reply(json_schema={"const": 5}).text == "5"
        assert reply(temperature=2, top_k=1).text == greedy
        assert reply(temperature=2, seed=1).text == reply(temperature=2, seed=1).text != greedy
    stopped = m.post("messages", body("messages", grammar=exactly("a;b"), stop_sequences=[";"]))
    assert [stopped.json()[key] for key in ("stop_reason", "stop_sequence")] == [
        "stop_sequence",
        ";",
    ]


def test_streams_hold_the_events_that_the_protocols_define(agent):
    script = exactly(f"<think>Hm.</think>So.{call('read', path='a')}")
    more = {"grammar": script, "max_tokens": 999, "stream": True}
    tools = [{"type": "function", **TOOLS[0], "strict": False}]
    stream = events(agent.post("responses", body("responses", tools=tools, **more)))
    for number, event in enumerate(stream):
        assert TypeAdapter(ResponseStreamEvent).validate_python(event).sequence_number == number
    done = [event["item"] for event in stream if event["type"] == "response.output_item.done"]
    assert done == stream[-1]["response"]["output"]
    assert [item["type"] for item in done] == ["reasoning", "message", "function_call"]
    assert stream[-1]["response"]["usage"]["output_tokens_details"]["reasoning_tokens"] >= 3

    tools = Messages(agent, "", TOOLS).request()["tools"]
    stream = events(agent.post("messages?beta=true", body("messages", tools=tools, **more)))
    for event in stream:
        TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    kinds = [event["type"].split("_")[-1] for event in stream]
    assert [kind for kind in kinds if kind != "delta"] == ["start", *["start", "stop"] * 3, "stop"]


def test_a_long_prefill_has_real_events(serve):
    m = serve()
    for number, (path, sign) in enumerate(
        zip(PATHS, ('"delta":{}', "ping", "in_progress"), strict=True)
    ):
        request = body(path, text(32000, number), stream=True)
        with httpx.stream("POST", f"{m.url}/v1/{path}", json=request, verify=False) as response:
            next(line for line in response.iter_lines() if sign in line)
            assert m.stat("generated_tokens") == 0


def test_counting_tokens_computes_nothing_and_knows_no_limit(serve):
    m = serve("tiny-dense", "-c", 512)
    for words in "Hello", text(9000):
        counted = m.anthropic().messages.count_tokens(model="m", messages=[turn("user", words)])
        assert counted.input_tokens == len(m.cold.tokenize(chatml([turn("user", words)])))
    assert m.stat("computed_tokens") == 0


def user(*blocks):
    return [turn("user", [*blocks])]


def test_errors_have_their_protocols_shape_and_name_the_field(serve):
    m = serve("tiny-dense", "-c", 512)
    for path, wrong, field in [
        *((path, {"temperature": "hot"}, "temperature") for path in PATHS),
        *((path, {"tools": [{"type": "function"}]}, "tools") for path in PATHS),
        *((path, {"tool_choice": 5}, "tool_choice") for path in PATHS),
        ("messages", {"max_tokens": None}, "max_tokens"),
        ("messages", {"messages": []}, "messages"),
        ("messages", {"messages": [turn("tool", "")]}, "messages.0.role"),
        ("messages", {"messages": user({"type": "text"})}, "messages.0.content.0: text"),
        ("messages", {"messages": user({"type": "odd"})}, "messages.0.content.0: type"),
        ("messages", {"messages": user({"type": "tool_result"})}, "tool_use_id"),
        ("messages", {"stop_sequences": [1]}, "stop_sequences"),
        ("messages", {"system": 5}, "system"),
        ("messages", {"thinking": {"type": "deep"}}, "thinking.type"),
        ("messages/count_tokens", {"messages": 5}, "messages"),
        ("responses", {"input": []}, "input"),
        ("responses", {"input": [{"type": "function_call"}]}, "input.0: call_id"),
        ("responses", {"max_output_tokens": 0}, "max_output_tokens"),
        ("responses", {"background": True}, "background"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
    ]:
        response = m.post(path, body(path, **wrong))
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error"), field
        assert field in error["message"]
        assert response.json().get("type") == ("error" if "messages" in path else None)
        assert "messages" in path or field.startswith(error["param"].split(".")[0])
    for path in PATHS:
        response = m.post(path, body(path, text(600), stream=True))
        assert response.status_code == 400
        assert "prompt is too long: 619 tokens > 511 maximum" in response.text
        assert "exceeds the available context size" in response.text


def test_the_guards_hold_on_every_endpoint(serve):
    m = serve("tiny-dense", "--api-key", "secret", "--cors-origins", "app://chat,https://a.example")
    key = {"x-api-key": "secret"}
    upload = "head -c 17M /dev/zero | curl -s -H 'x-api-key: secret' --data-binary @-"
    for path in *PATHS, "messages/count_tokens":
        request = body(path)
        assert m.post(path, request, **key).status_code == 200
        refused = [
            m.post(path, request, **{"x-api-key": "wrong"}),
            m.post(path, request, host="evil.example", **key),
            m.post(path, request, origin="https://b.example", **key),
        ]
        assert [response.status_code for response in refused] == [401, 403, 403]
        kind = "authentication_error" if "messages" in path else "invalid_request_error"
        assert refused[0].json()["error"]["type"] == kind
        assert "request_too_large" in m.sh(f"{upload} {m.url}/v1/{path}")
        allowed = m.post(path, request, origin="app://chat", **key)
        assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (
            200,
            "app://chat",
        )
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    for origin, may in ("https://a.example", True), ("https://b.example", False):
        response = httpx.options(f"{m.url}/v1/messages", headers=asking | {"origin": origin})
        assert ("access-control-allow-origin" in response.headers) == response.is_success == may


def test_a_previous_response_is_continued_while_it_is_in_auto(serve):
    m = serve()

    def ask(words, after=None, **more):
        return m.client().responses.create(
            model="m",
            input=words,
            previous_response_id=after and after.id,
            temperature=0,
            max_output_tokens=32,
            **more,
        )

    first = ask("One", instructions="Old rules")
    m.restart()
    second = ask("Two", first, instructions="Old rules")
    history = [turn("user", "One"), turn("assistant", first.output_text)]
    asked = [turn("system", "Old rules"), *history, turn("user", "Two")]
    assert m.cold.agrees(chatml(asked), second.output_text)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens
    assert len(list((m / "auto").iterdir())) == 1
    assert m.cold.agrees(chatml([*history, turn("user", "Or")]), ask("Or", first).output_text)
    unstored = ask("Three", second, store=False)
    with pytest.raises(openai.BadRequestError, match="not found"):
        ask("Four", unstored)
    m.sh("rm -r auto/*")
    with pytest.raises(openai.BadRequestError) as caught:
        ask("Four", second)
    assert caught.value.code == "previous_response_not_found"


def test_namespaced_and_custom_tools_are_functions_to_the_model(agent):
    space = {"type": "namespace", "name": "files", "description": "On disk"}
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [
        space | {"tools": [{"type": "function", **TOOLS[0]}]},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "web_search"},
    ]
    script = call("files__read", path="a") + call("patch", input='- "a"\n+ b')
    request = body("responses", tools=tools, max_tokens=999, grammar=exactly(script))
    first = events(agent.post("responses", request | {"stream": True}))[-1]["response"]
    read, patch = first["output"]
    assert (read["namespace"], read["name"], read["arguments"]) == (
        "files",
        "read",
        '{"path": "a"}',
    )
    assert (patch["type"], patch["input"]) == ("custom_tool_call", '- "a"\n+ b')
    results = [
        {"type": f"{c['type']}_output", "call_id": c["call_id"], "output": "Ok"}
        for c in (read, patch)
    ]
    request["input"] += [read, patch, *results]
    usage = agent.post("responses", request).json()["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] >= first["usage"]["total_tokens"] - 1
    assert "On disk" in shown(agent) and "start: PATCH" in shown(agent)
    assert "web_search" not in shown(agent)


def test_a_deferred_tool_is_read_where_it_is_found_and_can_then_be_called(agent):
    late = {"name": "late", "input_schema": {"properties": {}}, "defer_loading": True}
    search = {"type": "web_search_20250305", "name": "web_search"}
    tools = [late, {"name": "find", "input_schema": SCHEMA}, search]
    request = body("messages", tools=tools, max_tokens=999)
    first = agent.post("messages", request | {"grammar": exactly(call("find"))}).json()
    assert "late" not in shown(agent) and "web_search" not in shown(agent)
    found = [{"type": "tool_reference", "tool_name": "late"}]
    result = {"type": "tool_result", "tool_use_id": first["content"][0]["id"], "content": found}
    request["messages"] += [turn("assistant", first["content"]), *user(result)]
    second = agent.post(
        "messages", request | {"tool_choice": {"type": "tool", "name": "late"}}
    ).json()
    assert second["content"][-1]["name"] == "late"
    assert second["usage"]["cache_read_input_tokens"] > first["usage"]["input_tokens"]
    assert shown(agent).index('"late"') > shown(agent).index("Hello")


def test_all_that_a_message_holds_reaches_the_model(agent):
    source = {"type": "text", "media_type": "text/plain", "data": "Word1"}
    found = {"type": "search_result", "source": "Word3", "title": "Word4", "content": "Word5"}
    picture = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True}
    messages = [
        *user({"type": "document", "source": source, "title": "Word2"}, found, picture),
        turn("assistant", [{"type": "tool_use", "id": "a", "name": "read", "input": {}}]),
        *user(result | {"content": [picture]}, {"type": "text", "text": "Word6"}),
    ]
    assert agent.post("messages", body("messages", messages=messages)).status_code == 200
    assert all(f"Word{number}" in shown(agent) for number in range(1, 7))
    assert "Error:\n[Here was an image" in shown(agent) and "AAAA" not in shown(agent)
    assert agent.post("messages", body("messages", [picture])).status_code == 400


def test_reasoning_is_held_to_a_budget_or_turned_off(serve, tmp_path):
    m = serve("tiny-dense", *templates.option(tmp_path, templates.THINKING))
    budget = {"type": "enabled", "budget_tokens": 10}
    thought, said = m.post("messages", body("messages", thinking=budget, max_tokens=60)).json()[
        "content"
    ]
    assert (len(thought["thinking"]) <= 10, len(said["text"]) > 30) == (True, True)
    for path, off in zip(
        PATHS,
        [
            {"reasoning_effort": "none"},
            {"thinking": {"type": "disabled"}},
            {"reasoning": {"effort": "none"}},
        ],
        strict=True,
    ):
        kinds = "reasoning_content", '"thinking"', "summary_text"
        found = [any(k in m.post(path, body(path, **o)).text for k in kinds) for o in ({}, off)]
        assert found == [True, False]


def test_minutes_of_pings_are_broken_by_a_delta_that_ends_nothing():
    writer = MessageWriter(SimpleNamespace(usage=Usage(), prompt_tokens=9, cached_tokens=0), "m")
    waits = int(300 / KEEP_ALIVE_SECONDS)
    (delta,) = [e for _ in range(waits) for e in writer.wait() if e["type"] != "ping"]
    assert anthropic.types.RawMessageDeltaEvent(**delta).delta.stop_reason is None


def test_a_response_stands_for_its_own_messages_whatever_else_arrives(agent, tmp_path):
    def ask(words, reply, after=None, **more):
        request = body("responses", grammar=exactly(reply), max_tokens=99, **more)
        request |= {"input": words, "previous_response_id": after}
        return agent.post("responses", request).raise_for_status().json()["id"]

    first = ask("Hi", "Hello Ann", instructions="x-anthropic-billing-header: a=b;")
    ask([turn("user", "Hi"), turn("user", "Other")], "No")
    ask(
        [turn("user", "Hi"), turn("assistant", "A"), turn("assistant", "B"), turn("user", "C")],
        "No",
    )
    assert "A\n\nB" in shown(agent)
    second = ask("More", "Yes", first, instructions="Rules")
    ask([turn("user", "More"), turn("user", "Other")], "No", first, instructions="Rules")
    agent.options += map(str, templates.option(tmp_path, templates.HERMES))
    agent.restart()
    ask("Last", "Bye", second)
    texts = "Hi", "Hello Ann", "More", "Yes", "Last", "Bye"
    roles = ["user", "assistant"] * 3
    assert shown(agent).startswith(chatml([*map(turn, roles, texts)], generation_prompt=False))
    assert len(list((agent / "auto").glob("hi-*"))) == 1
