"""The grammars, followed token by token through llguidance, with no model."""

import random
from contextlib import closing
from functools import cache

import jsonschema
import numpy as np
import pytest

from harness import PINNED_MODELS, model_path
from kvfs.chat.escaping import restore
from kvfs.chat.grammar import Start, answering, calling, not_calling
from kvfs.chat.messages import Conversation
from kvfs.chat.template import Specials, Template
from kvfs.engine.native.guiding import Guided
from kvfs.engine.native.loading import llama, load_vocabulary
from kvfs.engine.profile import Profile
from kvfs.engine.settings import Settings
from kvfs.guide import Guide
from tests.support import pinned
from tests.support.pinned import SHAPES, WITH_CALLS, read, spoken, template, tool
from tests.support.tools import BOUNDED

END = 259  # the tiny models' own; their other tokens are bytes
TEXT = {"type": "string"}
FREE = {
    "edit": {
        "properties": {
            "path": TEXT,
            "text": {"anyOf": [TEXT, {"type": "null"}]},
            "lines": {"type": "array", "items": {"type": "integer"}},
            "all": {"type": "boolean"},
        },
        "required": ["path"],
    },
    "edit_all": {"type": "object"},
}
FREE_TOOLS = [tool(*item) for item in FREE.items()]


@cache
def vocabulary(path=None):
    return llama.llama_model_get_vocab(load_vocabulary(path or model_path("tiny-dense")))


def guided(name, *grammars):
    return Guided(vocabulary(), Guide(grammars, template(name).format.markers), None)


def start(name, prompt):
    return Start(template(name).format.frame.is_open(prompt), True)


def follows(guide, tokens):
    for number, token in enumerate(tokens):
        if not guide.allows(token):
            print("refused:", bytes(t for t in tokens[: number + 1] if t < 256)[-70:], token)
            return False
        guide.accept(token)
    return True


def allows(name, message, schemas=FREE, change=lambda text: text, **use):
    prompt, text = spoken(name, message, FREE_TOOLS)
    use = {"required": False, "several": True} | use
    guide = guided(name, calling(template(name).format, start(name, prompt), schemas, **use))
    return follows(guide, [*change(text).encode(), END])


@pytest.mark.parametrize("name", WITH_CALLS)
def test_any_way_through_the_grammar_is_a_valid_call(name):
    grammar = calling(
        template(name).format, Start(False, False), BOUNDED, required=True, several=True
    )
    rng, names = random.Random(name), set()
    for _ in range(12):
        guide, tokens = guided(name, grammar), []
        while tokens[-1:] != [END]:
            allowed = np.flatnonzero(guide.allowed())
            tokens.append(
                END if END in allowed and rng.random() < 0.6 else int(rng.choice(allowed))
            )
            guide.accept(tokens[-1])
        text = bytes(token for token in tokens if token < 256).decode()
        reasoning, content, calls = read(name, [text], BOUNDED)
        assert (reasoning, content, bool(calls)) == (None, "", True), text
        for called, arguments in calls:
            jsonschema.validate(arguments, BOUNDED[called])
            names.add(called)
    assert len(names) > 1


@pytest.mark.parametrize("name", WITH_CALLS)
def test_what_the_template_writes_is_allowed_and_a_wrong_call_is_not(name):
    arguments = {"all": True, "text": 'a <b>\n"c" it\'s é', "lines": [1, 2], "path": "x"}
    calls = [("edit", arguments), ("edit_all", {"any": "thing"})]
    calls = calls[: 1 + (template(name).format.calls.joins is not None)]
    assert allows(name, pinned.calling(*calls))
    assert allows(name, {"role": "assistant", "content": 'Plain {"name": <b>.'})
    assert allows(name, pinned.calling(*calls), several=False) == (len(calls) == 1)
    assert not allows(name, {"role": "assistant", "content": "Plain."}, required=True)
    for wrong in {"all": True}, {"path": "x", "lines": ["one"]}, {"path": "x", "other": 1}:
        assert not allows(name, pinned.calling(("edit", wrong)))
    if "Llama-3" not in name or "Hermes" in name:  # there it could be an answer
        assert not allows(name, pinned.calling(("unknown", {"path": "x"})))


@pytest.mark.parametrize("name", SHAPES)
def test_none_forbids_calls_and_nothing_else(name):
    for message, allowed in (
        (pinned.calling(("edit", {"path": "x"})), False),
        ({"role": "assistant", "content": "Plain.", "reasoning_content": "Hm."}, True),
    ):
        prompt, text = spoken(name, message, FREE_TOOLS)
        guide = guided(name, not_calling(template(name).format, start(name, prompt), FREE))
        assert follows(guide, [*text.encode(), END]) == allowed


@pytest.mark.parametrize("name", SHAPES)
def test_a_reply_is_a_call_or_the_schema_after_any_reasoning(name):
    schema = {"properties": {"city": TEXT}, "required": ["city"], "type": "object"}
    for message, allowed in (
        (pinned.calling(("edit", {"path": "x"}), reasoning_content="Hm."), True),
        ({"role": "assistant", "content": '{"city": "Oslo"}', "reasoning_content": "Hm."}, True),
        ({"role": "assistant", "content": '{"town": "Oslo"}', "reasoning_content": "Hm."}, False),
    ):
        prompt, text = spoken(name, message, FREE_TOOLS)
        form, begun = template(name).format, start(name, prompt)
        calls = calling(form, begun, FREE, required=True, several=True)
        guide = guided(name, calls, answering(form, begun, schema))
        assert follows(guide, [*text.encode(), END]) == allowed, text


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    "odd",
    [
        {"properties": {"path": {"type": "string", "pattern": "(?<=a)b"}}},
        {"properties": {"path": {"type": "string", "minLength": 9, "maxLength": 2}}},
        {"properties": {"path": {"$ref": "#/nowhere"}}, "required": 5},
        {"properties": {"path": {"type": ["string", {}], "enum": 3}, "": False}},
    ],
)
def test_a_schema_that_cannot_be_enforced_frees_only_its_own_tool(name, odd):
    schemas = FREE | {"edit_all": odd}
    assert allows(name, pinned.calling(("edit_all", {"path": "xyz"})), schemas)
    assert not allows(name, pinned.calling(("edit", {"all": True})), schemas)


def test_a_call_in_the_reasoning_may_be_a_draft_or_the_reply():
    call = '<tool_call>\n{"name": "edit", "arguments": {"path": "x"}}\n</tool_call>'
    for text, allowed in (
        (f"Say {call} or not.\n</think>\n\n{call}", True),
        (f"So: {call}", True),
        ("I could write <tool_call> here.", False),
        (f"So: {call.replace('path', 'where')}", False),
    ):
        form = template(SHAPES[0]).format
        guide = guided(
            SHAPES[0], calling(form, Start(True, True), FREE, required=True, several=True)
        )
        assert follows(guide, [*text.encode(), END]) == allowed, text


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("google-gemma-4-31B-it", "gemma-4"),
        ("Qwen3.5-4B", "qwen35"),
        ("meta-llama-Llama-3.3-70B-Instruct", "llama-bpe"),
    ],
)
def test_with_the_models_own_vocabulary_markers_are_tokens_and_users_text_is_not(name, file):
    path = PINNED_MODELS / f"ggml-vocab-{file}.gguf"
    with closing(Profile(name, Settings(str(path)), {})) as profile:
        words = profile.vocabulary
        specials = Specials(words.controls, words.user_defined, words.turn_ends)
        own = Template(pinned.FILES[name].read_text(), specials, {"bos_token": words.bos_text})
        prompt, text = spoken(name, pinned.calling(("edit", {"path": "é <b>"})), FREE_TOOLS)
        tokens = words.continuation(text)
        grammar = calling(own.format, start(name, prompt), FREE, required=True, several=True)
        guide = Guided(vocabulary(path), Guide([grammar], own.format.markers), None)
        assert follows(guide, [*tokens, words.continuation(words.turn_ends[0])[0]])

        marked = [
            s for s in (*words.controls, *words.user_defined) if s in prompt + text and s[0] == "<"
        ]
        counts = []
        for content in "Hi", "Hi".join(marked):
            (chat,) = own.render(Conversation(messages=[{"role": "user", "content": content}]), 0)
            ids = words.tokenize(chat, restore)
            assert content in words.text(ids)
            counts.append(
                sum(words.piece(token).decode(errors="replace") in marked for token in ids)
            )
        assert marked and counts[0] == counts[1]


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


NUMBER = {"type": "integer"}
CHANGE = {"type": "object", "properties": {"old": TEXT, "new": TEXT}, "required": ["new"]}
TREE = {"properties": {"n": NUMBER, "kids": {"type": "array", "items": {"$ref": "#"}}}}
EMAIL = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z.]+$"}
MANY = {"properties": {f"k{n}": NUMBER for n in range(70)}, "required": ["k69"]}
PAGE = '<list>\n  <item key="a">1</item>\n</list>'


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            record(e={"type": "array", "items": CHANGE}),
            {"e": [{"new": "b", "old": "a"}]},
            {"e": [{}]},
        ),
        (TREE, {"kids": [{"kids": [], "n": 1}]}, {"kids": [{"n": "one"}]}),
        (
            record(a=CHANGE, b={"$ref": "#/properties/a"}),
            {"a": {"new": "1"}, "b": {"new": "2"}},
            {},
        ),
        (MANY, {"k0": 1, "k68": 2, "k69": 3}, {"k0": 1}),
        ({"additionalProperties": TEXT}, {"PORT": "8080"}, None),
        (record(n=NUMBER) | {"additionalProperties": True}, {"n": 1, "m": "x"}, {"n": 1.5}),
        ({"anyOf": [record(b=NUMBER), record(a=TEXT)]}, {"a": "123"}, {"c": "x"}),
        ({"allOf": [record(a=TEXT), record(b=NUMBER)]}, {"a": "1", "b": 1}, {"b": 1}),
        (record(to=EMAIL, n=NUMBER), {"to": "a@b.c", "n": 1}, {"to": "a@b.c"}),
        (record(m={"type": "object"}), {"m": {"src/a.py": 1, "a b": [{"1": True}]}}, {"m": 1}),
        (record(s=TEXT | {"minLength": 1}), {"s": "it's"}, {}),
        (record(s=TEXT), {"s": PAGE.replace("item", "parameter")}, {}),
    ],
)
def test_schemas_as_programs_write_them_allow_what_is_valid_and_no_more(name, schema, good, bad):
    schemas, message = {"edit": schema}, pinned.calling(("edit", good))
    assert allows(name, message, schemas)
    prompt, text = spoken(name, message, FREE_TOOLS)
    assert read(name, [text], schemas, prompt)[2] == [("edit", good)]
    assert bad is None or not allows(name, pinned.calling(("edit", bad)), schemas)


def test_llamas_other_way_to_open_a_call_is_held_too():
    def typed(text):
        return text.replace('{"name"', '{"type": "function", "name"')

    name = "meta-llama-Llama-3.3-70B-Instruct"
    assert allows(name, pinned.calling(("edit", {"path": "x"})), change=typed)
    assert not allows(name, pinned.calling(("edit", {"other": 1})), change=typed)
