"""Requests of the shapes that coding agents send, in our own words."""

import json
import os

import gguf
import pytest

import make_models
from harness import chatml, turn
from tests.support import cached, pinned, said, scripted, text
from tests.support.dialects import body, call, shown

FLAG = {"type": "boolean", "default": False}
EDIT = {"properties": {"to": {"type": "string"}, "at": {"type": "number"}, "all": FLAG}}
TOOLS = [pinned.tool("edit", EDIT), pinned.tool("read", {"properties": {}})]
ASKED = [turn("system", text(900)), turn("user", "Change it")]
SCRIPT = scripted("<think>Carefully.</think>On it." + call("edit", to="b", at=1.0))


def fresh(response):
    return response.usage.prompt_tokens - cached(response)


def sorted_keys(value):
    return json.loads(json.dumps(value, sort_keys=True))


def returned(message, arguments='{"at":1,"to":"b"}', **changes):
    """A reply as a client sends it back, with its result."""
    made = {"id": "theirs", "function": {"name": "edit", "arguments": arguments}}
    reply = turn("assistant", message.content + "\n") | {"tool_calls": [made]} | changes
    return [reply, {"role": "tool", "tool_call_id": "theirs", "content": "Done"}]


def test_tools_in_another_order_or_absent_are_read_as_they_first_were(agent):
    first = agent.chat(ASKED, tools=TOOLS)
    other = agent.restart().chat([ASKED[0], turn("user", "Other")], tools=sorted_keys(TOOLS[::-1]))
    assert fresh(other) < 30
    summary = [*ASKED, turn("assistant", said(first)), turn("user", "Sum up")]
    towards_a_call = dict.fromkeys(map(ord, "<tool_call>"), 100)
    response = agent.chat(summary, tools=[], logit_bias=towards_a_call)
    assert fresh(response) < 30 and response.choices[0].message.tool_calls is None
    agent.chat(ASKED)
    assert "edit" not in shown(agent)
    changed = [pinned.tool("edit", EDIT | {"required": ["to"]}), TOOLS[1]]
    agent.chat(ASKED, tools=changed)
    assert "required" in shown(agent)


def test_a_turn_that_comes_back_equal_in_meaning_is_read_as_it_was_generated(agent):
    messages = [*ASKED]
    thought = {"type": "thinking", "thinking": "Carefully."}
    forms = [
        {},
        {"arguments": '{"all": false, "to": "b", "at": 1.0}', "reasoning": "Carefully."},
        {"content": [thought, {"type": "text", "text": "On it."}]},
    ]
    response = agent.chat(messages, tools=TOOLS, **SCRIPT)
    for changes in forms:
        total = response.usage.total_tokens
        messages += returned(response.choices[0].message, **changes)
        response = agent.restart().chat(messages, tools=TOOLS, **SCRIPT)
        assert cached(response) >= total
    assert shown(agent).count("<think>Carefully.</think>On it.<tool_call>") == 4
    assert len(os.listdir(agent / "auto")) == 1
    rewound = agent.chat([*messages[:-2], turn("user", "No")], tools=TOOLS)
    assert shown(agent).count("Carefully") == 2 and cached(rewound) > 1200


def test_a_turn_that_comes_back_changed_is_read_as_it_came(agent):
    for number, (changes, read) in enumerate(
        [
            ({"arguments": '{"at": 1, "to": "b", "all": true}'}, '"all": true'),
            ({"arguments": '{"at": true, "to": "b"}'}, '"at": true'),
            ({"content": "Off it."}, "Off it."),
            ({"reasoning_content": "Quickly."}, "Quickly."),
        ]
    ):
        asked = [turn("user", f"Task {number}")]
        message = agent.chat(asked, tools=TOOLS, **SCRIPT).choices[0].message
        agent.chat([*asked, *returned(message, **changes)], tools=TOOLS)
        assert read in shown(agent)


def test_what_varies_between_conversations_goes_after_what_does_not(agent):
    def opening(serial, words):
        system = f"x-anthropic-billing-header: version=1.{serial}; from=cli;", text(700)
        reminder = "<system-reminder>Today is Monday</system-reminder>\n"
        blocks = [{"type": "text", "text": one} for one in system]
        return [
            turn("system", blocks),
            turn("user", reminder + words),
            turn("system", text(900, 1)),
        ]

    reply = said(agent.chat(opening(1, "Fix the parser")))
    system, *messages = opening(2, "Write the manual")
    usage = agent.post("messages", body("messages", system=system["content"], messages=messages))
    assert usage.json()["usage"]["input_tokens"] < 100
    later = [turn("assistant", reply), turn("user", "Go on"), turn("system", "It is Tuesday")]
    assert fresh(agent.chat([*opening(3, "Fix the parser"), *later])) < 60
    assert "billing" not in shown(agent) and shown(agent).index("Tuesday") > shown(agent).index(
        "Go on"
    )
    assert sorted(name[:-5] for name in os.listdir(agent / "auto")) == [
        "fix-the-parser",
        "write-the-manual",
    ]


def test_an_odd_history_is_served_and_the_model_is_told(serve):
    m = serve("tiny-dense", "--chat-template-file", pinned.FILES["Qwen3.5-4B"])
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]

    def step(arguments, result):
        made = {"id": "a", "function": {"name": "edit", "arguments": arguments}}
        return [{"role": "assistant", "tool_calls": [made]}, turn("tool", result)]

    for messages, told in [
        (
            [turn("user", "Half \ud83d, whole \ud83d\ude00, text \\ud83d")],
            "\ufffd, whole 😀, text \\ud83d",
        ),
        ([*ASKED, *step('{"to": "cut o', "Failed")], "cut o"),
        ([*ASKED, *step("[1, 2]", "Failed")], "[1, 2]"),
        ([*ASKED, *step("{}", image)], "Here was an image"),
        ([*ASKED, *step("{}", "See"), turn("user", image)], "Here was an image"),
        ([ASKED[0], *step("{}", "Alone")], "Alone"),
        ([*ASKED, turn("assistant", [{"type": "refusal", "refusal": "Never"}]), ASKED[1]], "Never"),
    ]:
        request = {"messages": messages, "tools": TOOLS, "max_tokens": 1}
        assert m.post("chat/completions", request).status_code == 200, told
        assert told in shown(m)
    blanks = {"max_tokens": -1, "top_k": -1, "stop": [""], "grammar": 'root ::= "Yes"'}
    assert '"Yes"' in m.post("chat/completions", body("chat/completions", **blanks)).text
    form = {"type": "json_object", "schema": {"enum": [17]}}
    assert said(m.chat(ASKED, response_format=form, reasoning_effort="none")) == "17"


def test_a_last_message_of_the_assistants_is_continued(serve):
    m, begun = serve(), [*ASKED, turn("assistant", "Well, ")]
    rest = said(m.chat(begun))
    assert m.cold.agrees(chatml(ASKED) + "Well, ", rest)
    assert said(m.chat(begun, extra_body={"continue_final_message": True})) == rest
    whole = [*ASKED, turn("assistant", "Well, " + rest)]
    assert fresh(m.chat([*whole, turn("user", "And?")])) < 30
    assert len(os.listdir(m / "auto")) == 1
    anew = said(m.chat(begun, extra_body={"add_generation_prompt": True}))
    assert m.cold.agrees(chatml(begun), anew)


def test_the_models_own_sampling_is_the_default(serve, tmp_path):
    writer = make_models.tiny_dense()
    writer.add_int32(gguf.Keys.General.SAMPLING_TOP_K, 1)
    writer.add_float32(gguf.Keys.General.SAMPLING_TOP_P, -3)
    make_models.write(writer, model := tmp_path / "advised.gguf")
    m = serve(model)
    greedy, warm = said(m.chat(ASKED)), {"temperature": None, "seed": 1}
    assert (
        said(m.chat(ASKED, **warm))
        == greedy
        != said(m.chat(ASKED, extra_body={"top_k": 0}, **warm))
    )


@pytest.mark.parametrize(("length", "most"), [(9000, 2048), (30_000, 3760)])
def test_the_first_prompt_to_part_inside_an_opening_replays_little(serve, length, most):
    m, system = serve("tiny-recurrent", "-c", 65536), text(length)
    messages = [turn("system", system)]
    for number in range(4):
        messages.append(turn("user", text(1500 if number else 20, number)))
        messages.append(turn("assistant", said(m.chat(messages))))
    m.settle()
    m.restart()
    for shared in length // 5, length // 2 - 50, length * 3 // 4 - 50:
        response = m.chat([turn("system", system[:shared] + "#"), turn("user", f"Sub {shared}")])
        assert shared - cached(response) <= most
        (directory,) = (m / "auto").glob(f"sub-{shared}-*")
        miss = m.last(directory)["miss"]
        assert (miss["token"], miss["text"][0]) == (len("_system\n") + shared, "#")


def test_nothing_of_one_conversation_reaches_another_that_opens_alike(agent):
    example = [turn("user", "An example"), turn("assistant", "Its answer")]
    message = agent.chat([*example, turn("user", "Mine")], tools=TOOLS, **SCRIPT).choices[0].message
    agent.chat([*example, turn("user", "Yours"), *returned(message)], tools=TOOLS)
    assert "Carefully" not in shown(agent)
    agent.chat([*example, turn("user", "Theirs")])
    assert "edit" not in shown(agent)
    agent.chat(ASKED, tools=TOOLS)
    agent.chat([*ASKED, turn("assistant", "Another reply"), turn("user", "And?")])
    assert "edit" not in shown(agent)
