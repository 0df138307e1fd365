import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfs.chat.escaping import escape, restore
from kvfs.chat.families import FAMILIES, hermes, qwen_xml
from kvfs.chat.reasoning import style_of
from kvfs.chat.reply import Reply, Tools

SCHEMAS = {"f": {"properties": {"s": {"type": "string"}, "n": {"type": ["integer", "null"]}}}}
PIECES = [
    *[
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<function=f>",
        "</function>",
        "<parameter=s>",
    ],
    *["</parameter>", '{"name": "f", "arguments": {}}', " ", "\n", "<", "é", "word"],
]


def parse(pieces, family=hermes.FAMILY, template=""):
    reply = Reply(style_of(template), Tools(family, SCHEMAS))
    for piece in pieces:
        reply.feed(piece)
    reply.feed("", last=True)
    message = reply.message()
    calls = [json.loads(call.function.arguments) for call in reply.calls]
    return message.reasoning_content, message.content, calls


@given(st.lists(st.sampled_from(PIECES), max_size=12), st.sampled_from(FAMILIES))
def test_the_result_does_not_depend_on_how_the_text_is_cut(pieces, family):
    whole = "".join(pieces)
    assert parse(whole, family) == parse(pieces, family) == parse([whole], family)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\nHm.\n</think>\n\nYes\n", ("Hm.", "Yes\n", [])),
        (" I <think> so ", (None, " I <think> so ", [])),
        ("<think>cut o", ("cut o", "", [])),
        ("<tool_call>nonsense</tool_call> end", (None, "<tool_call>nonsense</tool_call> end", [])),
        ('<tool_call>{"name": "f", "argu', (None, '<tool_call>{"name": "f", "argu', [])),
        (
            'So\n<tool_call>{"name": "f", "arguments": {"s": "</tool_call>"}}</tool_call>',
            (None, "So", [{"s": "</tool_call>"}]),
        ),
    ],
)
def test_reasoning_content_and_calls(text, expected):
    assert parse(text) == expected


def test_channels_set_reasoning_apart():
    final = "<|channel|>final<|message|>"
    reasoned = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{final}Yes"
    assert parse(reasoned, template=final) == ("Hm.", "Yes", [])
    assert parse(f"{final}Yes", template=final) == (None, "Yes", [])


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("s", "5", "5"),
        ("s", "  two\nlines </parameter> x\n", "  two\nlines </parameter> x\n"),
        ("n", "5", 5),
        ("n", "None", None),
        ("other", '{"b": 1, "a": [true]}', {"b": 1, "a": [True]}),
    ],
)
def test_xml_values_are_typed_by_the_schema(name, written, value):
    call = f"<function=f>\n<parameter={name}>\n{written}\n</parameter>\n</function>"
    assert parse(f"<tool_call>{call}</tool_call>", qwen_xml.FAMILY)[2] == [{name: value}]


@given(st.lists(st.sampled_from(["<|a|>", "<|", "a|>", "<", "|><", "\N{PALM BRANCH}", "60;"])))
def test_escaped_text_spells_no_control_token_and_is_restored(pieces):
    controls, text = re.compile(r"(<\|a\|>|\|><)"), "".join(pieces)
    escaped = escape(text, controls)
    assert not controls.search(escaped)
    assert restore(escaped) == text
