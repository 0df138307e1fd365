"""Replies as models really write them, and as they never should."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfs.chat.escaping import Escaper, restore
from kvfs.chat.reply import Reply, Tools
from tests.support.pinned import SHAPES, calling, read, spoken, template, tool

PROPERTIES = {"s": {"type": "string"}, "n": {"type": ["integer", "null"]}}
SCHEMAS = {"f": {"properties": PROPERTIES}}
HERMES, XML, GLM, DSML, _, HARMONY, GEMMA, PYTHON, _, LLAMA, _ = SHAPES
KIMI = "Kimi-K2-Thinking"
GOOD = '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>'
ONE = [("f", {"n": 1})]
XML_CALL = "<function=f>\n<parameter=n>\n1\n</parameter>\n</function>"


def sample(name):
    calls = [("f", {"s": 'a "b"\\', "n": 1, "x": [{"k": "v"}]})] * 2
    message = calling(*calls[: 1 + (template(name).format.calls.joins is not None)])
    return spoken(name, message, [tool("f", SCHEMAS["f"])])


@pytest.mark.parametrize("name", SHAPES)
@settings(max_examples=120)
@given(data=st.data())
def test_no_text_raises_and_the_cuts_do_not_matter(name, data):
    """The texts are a real reply, with atoms dropped, doubled and put in."""
    atoms = re.findall(r"<[^<>]*>|\w+|.", sample(name)[1], re.DOTALL)
    strays = [*atoms, *template(name).format.frame.spellings, "\\ud83d", "é", " ", "\n", "STOP"]
    for _ in range(data.draw(st.integers(0, 5))):
        at, removed = data.draw(st.integers(0, len(atoms))), data.draw(st.integers(0, 2))
        atoms[at : at + removed] = data.draw(st.lists(st.sampled_from(strays), max_size=3))
    text = "".join(atoms)[: data.draw(st.none() | st.integers(0, 300))]
    prompt = data.draw(st.sampled_from(["", template(name).format.frame.thinks]))
    same = {"prompt": prompt, "cut": data.draw(st.booleans()), "stops": ["STOP"]}
    results = [read(name, pieces, SCHEMAS, **same) for pieces in ([text], text, atoms)]
    assert results[0] == results[1]
    assert results[2] == read(name, "".join(atoms), SCHEMAS, **same)


@pytest.mark.parametrize("name", SHAPES)
def test_a_call_that_is_cut_off_anywhere_leaves_no_markup_and_no_part_of_itself(name):
    prompt, text = sample(name)
    whole = read(name, text, SCHEMAS, prompt)[2]
    for end in range(re.search(r"\bf\b", text).end(), len(text)):
        _, content, calls = read(name, text[:end], SCHEMAS, prompt, cut=True)
        assert (content, calls) == ("", whole[: len(calls)]), text[:end]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (HERMES, "<think>\nHm.\n</think>\n\nYes\n", ("Hm.", "Yes\n", [])),
        (HERMES, " I <think> so ", (None, " I <think> so ", [])),
        (HERMES, "<think>cut o", ("cut o", "", [])),
        (HERMES, "</think>Yes", (None, "Yes", [])),
        (
            HERMES,
            "<tool_call>nonsense</tool_call> end",
            (None, "<tool_call>nonsense</tool_call> end", []),
        ),
        (HERMES, f"So\n{GOOD}", (None, "So", ONE)),
        (HERMES, '<tool_call>{"name":"f","arguments":{"n":1}}', (None, "", ONE)),
        (
            HERMES,
            '<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>' + GOOD,
            (None, "", ONE * 2),
        ),
        (
            HERMES,
            r'<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}</tool_call>',
            (None, "", ONE),
        ),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', (None, "", [("f", {})])),
        (HERMES, f"<think>Hm. {GOOD}", ("Hm.", "", ONE)),
        (HERMES, f"<think>Maybe {GOOD}?</think>No.", (f"Maybe {GOOD}?", "No.", [])),
        (XML, f"Now.\n{XML_CALL}\n</tool_call>", (None, "Now.", ONE)),
        (XML, XML_CALL.replace("\n", ""), (None, "", ONE)),
        (XML, "#include <functional>", (None, "#include <functional>", [])),
        (
            GLM,
            "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
            (None, "", ONE),
        ),
        (
            KIMI,
            '<|tool_call_begin|>functions.f:17<|tool_call_argument_begin|>{"n":1}<|tool_call_end|>',
            (None, "", ONE),
        ),
        (GEMMA, '<|tool_call>call:f{<|"|>n<|"|>: 1}<tool_call|>', (None, "", ONE)),
        (GEMMA, "<|channel>thought\nHm.<channel|>Yes<channel|>", ("Hm.", "Yes", [])),
        (
            PYTHON,
            "<|tool_call_start|>[f(n=None, s='it's (a), b')]<|tool_call_end|>",
            (None, "", [("f", {"n": None, "s": "it's (a), b"})]),
        ),
        (PYTHON, r'<|tool_call_start|>[f(s="a\nb\d")]', (None, "", [("f", {"s": "a\nb\\d"})])),
        (
            LLAMA,
            '<|python_tag|>{"type": "function", "name": "f", "parameters": {"n": 1}}',
            (None, "", ONE),
        ),
        (
            LLAMA,
            '{"name": "Ada", "parameters": {}}',
            (None, '{"name": "Ada", "parameters": {}}', []),
        ),
        (LLAMA, '{"name": "f", "age": 3} is her', (None, '{"name": "f", "age": 3} is her', [])),
    ],
)
def test_what_models_write(name, text, expected):
    assert read(name, text, SCHEMAS) == read(name, [text], SCHEMAS) == expected


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>analysis to=functions.f code",
        " to=functions.f<|channel|>commentary json",
        "<|channel|> commentary to=functions.f",
    ],
)
def test_gpt_oss_orders_its_header_in_either_way(header):
    blocks = "analysis<|message|>Hm.", "commentary<|message|>Looking."
    before = "".join(f"<|channel|>{block}<|end|><|start|>assistant" for block in blocks)
    assert read(HARMONY, f'{before}{header}<|message|>{{"n":1}}', SCHEMAS) == (
        "Hm.",
        "Looking.",
        ONE,
    )


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        (HERMES, '<tool_call>{"name": "f", "arguments": {"s": "open}}</tool_call>', GOOD),
        (HERMES, '<tool_call>{"name": "f", "arguments": {oops</tool_call>', GOOD),
        (XML, "<tool_call>\n<function=f>\noops\n</tool_call>", f"<tool_call>\n{XML_CALL}"),
    ],
)
def test_a_malformed_call_stays_text_and_spoils_no_other(name, bad, good):
    assert read(name, f"{bad}\n{good}", SCHEMAS)[1:] == (bad, ONE)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "5", "5"),
        ({"type": "string"}, "  two\nlines </parameter> x\n", "  two\nlines </parameter> x\n"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "array"]}, "['a']", ["a"]),
        ({"anyOf": [{"enum": ["1"]}, {"type": "integer"}]}, "1", "1"),
        ({"anyOf": [{"enum": ["1"]}, {"type": "integer"}]}, "2", 2),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"$ref": "#/properties/v"}, '{"b": 1, "a": [true]}', {"b": 1, "a": [True]}),
    ],
)
def test_values_without_quotes_are_typed_by_the_schema(schema, written, value):
    call = f"<tool_call><function=f>\n<parameter=v>\n{written}\n</parameter>\n</function>"
    assert read(XML, call, {"f": {"properties": {"v": schema}}})[2] == [("f", {"v": value})]


@pytest.mark.parametrize("name", SHAPES)
def test_a_long_argument_goes_out_as_it_comes(name):
    prompt, text = spoken(name, calling(("f", {"s": "word " * 50})), [tool("f", SCHEMAS["f"])])
    form = template(name).format
    reply = Reply(form, Tools(SCHEMAS, str), is_reasoning=form.frame.is_open(prompt))
    reply.feed(text[: text.index("word") + 100])
    assert "".join(part.text for part in reply.parts) == '{"s": "' + "word " * 20


def test_stops_apply_to_the_answer_alone():
    text = f"<think>a\n\nb</think>\n\nYes, so\n\nno {GOOD}"
    assert read(HERMES, text, SCHEMAS, stops=["\n\n"]) == ("a\n\nb", "Yes, so", [])


def test_values_that_nest_too_deep_are_no_call():
    text = '<tool_call>{"name": "f", "arguments": {"s": ' + "[" * 5000
    assert read(HERMES, [text], SCHEMAS) == (None, text, [])


PIECES = ["<|a|>", "<|", "a|>", "<", "|><", "<u>", "u>", "\N{PALM BRANCH}", "60;", "!"]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_escaped_text_spells_no_marker_and_is_restored(text):
    escaped = Escaper(["<|a|>", "|><"], ["<u>"])(text)
    assert not re.search(r"<\|a\|>|\|><|<u>", escaped)
    assert "".join(restore(escaped)) == text
    assert not any("<u>" in piece for piece in restore(escaped))


def test_a_call_in_reasoning_that_is_cut_off_may_be_a_draft_and_is_no_call():
    thought = f"Maybe {GOOD} but no, since"
    assert read(HERMES, f"<think>{thought}", SCHEMAS, cut=True) == (thought, "", [])


def test_a_call_with_no_argument_that_can_be_read_is_not_streamed():
    reply = Reply(template(XML).format, Tools(SCHEMAS, str))
    reply.feed(f"<tool_call>\n<function=f>\noops\n</tool_call><tool_call>{XML_CALL}", last=True)
    assert {part.number for part in reply.parts if hasattr(part, "number")} == {0}
