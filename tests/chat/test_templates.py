"""Every template in llama.cpp's source: its calls are read back, and it drops no text."""

import re

import pytest

from kvfs.chat.escaping import restore
from kvfs.chat.messages import Conversation
from kvfs.chat.template import Specials, Template
from kvfs.errors import BadInput
from kvfs.models.rendering import next_turns
from kvfs.models.replying import ToolUse, offer_for
from tests.support.pinned import (
    FILES,
    QUESTION,
    WITH_CALLS,
    WITHOUT_CALLS,
    calling,
    read,
    rendered,
    results,
    shared_text,
    spoken,
    template,
    tool,
)  # fmt: skip

STRING = {"type": "string"}
SCHEMAS = {
    "edit_file": {
        "type": "object",
        "properties": {
            "path": STRING,
            "old": {"$ref": "#/$defs/Text"},
            "version": {"enum": ["1.10", "2"]},
            "count": {"type": "integer"},
            "force": {"type": "boolean"},
            "edits": {"type": "array", "items": {"type": "object"}},
            "note": {"anyOf": [STRING, {"type": "null"}]},
        },
        "required": ["path"],
        "$defs": {"Text": STRING},
    },
    "edit": {"type": "object", "properties": {}},
}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
ARGUMENTS = {
    "path": 'C:\\new\\"it\'s" здесь\n\t世界 🙂\n\n  indented ',
    "old": "1.10",
    "version": "1.10",
    "count": -12,
    "force": True,
    "edits": [{"lines": [1, 2.5], "text": 'say "a, b": {c}', "all": False}],
    "note": "none of it",
}


def test_enough_templates_and_each_well_known_family_have_calls():
    assert len(WITH_CALLS) >= 58
    for family in (
        *("gpt-oss", "gemma-4", "GLM", "DeepSeek", "Kimi", "Mistral", "MiniMax", "Llama-3"),
        *("Qwen", "Nemotron", "Seed", "LFM2.5"),
    ):
        assert any(family in name for name in WITH_CALLS)


def round_trip(name, *calls):
    """Where a turn holds one call, each gets its own."""
    turns = [calls] if template(name).format.calls.joins is not None else [[c] for c in calls]
    for some in turns:
        prompt, text = spoken(name, calling(*some), TOOLS)
        for pieces in [text], text:
            assert read(name, pieces, SCHEMAS, prompt)[1:] == ("", list(some)), text


@pytest.mark.parametrize("name", WITH_CALLS)
def test_calls_make_a_round_trip(name):
    round_trip(name, ("edit_file", ARGUMENTS), ("edit", {}), ("edit_file", {"path": ""}))


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_value_may_spell_the_formats_own_markers(name):
    _, text = spoken(name, calling(("edit_file", {"path": "P", "count": 1})), TOOLS)
    markers = dict.fromkeys(re.findall(r"<[^<>]+>|\[[A-Z_]+\]|[)}\]'\"]", text))
    markers = [
        marker
        for marker in markers
        if not re.search("think|THINK|channel|start|<.message.>", marker)
    ]
    round_trip(name, ("edit_file", {"path": " a ".join(["", *markers, ""]), "count": 1}))


@pytest.mark.parametrize("name", WITHOUT_CALLS)
def test_any_other_template_refuses_tools(name):
    conversation = Conversation.model_validate({"messages": [QUESTION], "tools": TOOLS})
    with pytest.raises(BadInput, match="does not show how a call is written"):
        offer_for(template(name), conversation, ToolUse())


REASONING = "MiniMax-M3", "Kimi-K3", "Cohere2MoE", "muse-spark", "thinkingmachines-Inkling"


@pytest.mark.parametrize(
    "name", [*REASONING, "openai-gpt-oss-120b", "ByteDance-Seed-OSS", "Qwen3.5-4B", "GLM-4.6"]
)
def test_reasoning_is_split_from_the_answer(name):
    reply = {"role": "assistant", "reasoning_content": "Let me see.", "content": "Yes."}
    prompt, text = spoken(name, reply)
    assert read(name, text, prompt=prompt) == ("Let me see.", "Yes.", [])


def said(role, number, **more):
    return {"role": role, "content": f"Word{number}", **more}


@pytest.mark.parametrize("name", FILES)
def test_no_text_is_dropped_and_a_later_system_message_keeps_its_place(name):
    roles = "system", "developer", "user", "user", "assistant", "system", "user", "developer"
    messages = [said(role, number) for number, role in enumerate(roles)]
    if name in WITH_CALLS:
        called = calling(("edit_file", {"path": "Word9"}), ("edit_file", {"path": "WordX"}))
        messages += [called | {"content": "Word8"}, *results(called), said("system", "Y")]
    try:
        text = rendered(name, messages, TOOLS if name in WITH_CALLS else None)
    except BadInput:
        assert re.search("tts|translate|firefunction|ASR", name)
        return
    expected = [*re.findall(r"Word\w", str(messages)), *re.findall(r"Donecall\d+", str(messages))]
    assert [word for word in expected if word not in text] == []
    assert name not in WITH_CALLS or "version" in text  # a tool's parameter
    assert text.index("Word4") < text.index("Word5") < text.index("Word6") < text.index("Word7")


@pytest.mark.parametrize("name", WITH_CALLS)
def test_what_is_stored_after_a_call_is_all_of_the_next_prompt_but_its_result(name):
    called = calling(("edit_file", ARGUMENTS), content="Looking.", reasoning_content="Hm.")
    messages = [said("system", 0), QUESTION, called]
    conversation = Conversation.model_validate({"messages": messages, "tools": TOOLS})
    texts = template(name).render(conversation, 0, next_turns(conversation))
    stored = "".join(restore(shared_text(*texts)))
    prompt = rendered(name, [*messages, *results(called)], TOOLS)
    assert prompt.startswith(stored)
    assert prompt.removeprefix(stored).startswith("Done")
    assert len(prompt) - len(stored) < 200


@pytest.mark.parametrize("name", WITH_CALLS)
def test_bare_tools_and_any_clients_ids_are_taken(name):
    called = calling(("edit", {}))
    for identifier in template(name).new_call_id(), "toolu_01-some/other":
        called["tool_calls"][0]["id"] = identifier
        bare = [{"type": "function", "function": {"name": "edit"}}]
        assert "Done" in rendered(name, [QUESTION, called, *results(called)], bare)


def test_mistral_gets_its_short_ids_and_kimi_a_result_that_names_its_call():
    assert re.fullmatch(r"\w{9}", template("mistralai-Mistral-Nemo-Instruct-2407").new_call_id())
    called = calling(("edit", {}))
    text = rendered("moonshotai-Kimi-K2", [QUESTION, called, *results(called)], TOOLS)
    assert text.count("functions.edit:0") == 2


def test_a_template_that_is_only_a_name_is_refused():
    with pytest.raises(BadInput, match="no place for any message"):
        Template("rwkv-world", Specials(), {}).render(Conversation(messages=[QUESTION]), 0)


def test_a_result_is_refused_where_it_would_be_dropped():
    called = calling(("edit", {}))
    with pytest.raises(BadInput, match="no place for tool calls"):
        rendered("microsoft-Phi-3.5-mini-instruct", [QUESTION, called, *results(called)])


@pytest.mark.parametrize("name", WITH_CALLS)
def test_calls_and_results_that_have_come_apart_lose_no_text(name):
    called = calling(("edit", {}), ("edit", {}))
    first, second = results(called)
    reply = {"role": "assistant", "content": "Word1 </think> Word2"}
    for middle in (
        [first],
        [called],
        [called, reply, first],
        [called, first, said("user", 3), second],
    ):
        messages = [QUESTION, *middle, said("user", 4)]
        text = rendered(name, messages, TOOLS)
        assert [w for w in re.findall(r"Word\d|Donecall\d+", str(messages)) if w not in text] == []


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_schema_that_a_template_cannot_spell_is_shown_as_text(name):
    properties = {"level": {"enum": [1, 2], "default": 1}, "note": {"type": ["string", "null"]}}
    odd = tool("odd", {"type": "object", "properties": properties})
    odd["function"]["description"] = None
    assert "level" in rendered(name, [QUESTION], [*TOOLS, odd])


@pytest.mark.parametrize("name", WITH_CALLS)
def test_results_are_read_in_the_order_of_their_calls(name):
    called = calling(("edit", {}), ("edit", {}))
    text = rendered(name, [QUESTION, called, *results(called)[::-1]], TOOLS)
    assert text.index("Donecall00000") < text.index("Donecall00001")
