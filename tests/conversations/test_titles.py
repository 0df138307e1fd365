import pytest

from harness import turn
from kvfs.chat.messages import Conversation
from kvfs.conversations.titles import directory_name, title

CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "read"}}]}


@pytest.mark.parametrize(
    ("messages", "name"),
    [
        (["<note>a <b>b</b></note>\n<note>c</note>\nFix the café!"], "fix-the-café"),
        (["# Rules of this folder", "<place>/src</place>", "Fix it"], "fix-it"),
        (["Fix it", "<place>/src</place>"], "fix-it"),
        (["An example", turn("assistant", "So"), "Fix it"], "fix-it"),
        (["Fix it", CALL, turn("tool", "Text"), "Go on"], "fix-it"),
        (["Fix it\n\nRemember the format"], "fix-it"),
        (["<task>Fix it</task>"], "fix-it"),
        (["<div> is not closed"], "div-is-not-closed"),
        ([turn("system", "Rules")], "chat"),
    ],
)
def test_a_conversation_is_named_after_its_users_own_words(messages, name):
    given = [turn("user", one) if isinstance(one, str) else one for one in messages]
    assert directory_name(title(Conversation(messages=given).messages), ())[:-5] == name
