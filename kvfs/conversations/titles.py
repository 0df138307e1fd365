"""Naming a conversation after what its user asked. Pure."""

import re
import secrets
from collections.abc import Container, Sequence
from itertools import takewhile

from kvfs.chat.messages import Message

_LENGTH = 40
_OPENS = re.compile(r"\s*<([A-Za-z][\w-]*)[^<>]{0,200}>")


def title(messages: Sequence[Message]) -> str:
    """Agents put examples and context first, and wrap what they add in tags."""
    before_calls = takewhile(lambda message: not message.tool_calls, messages)
    texts = [message.content for message in before_calls if message.role == "user"][::-1]
    own = next(filter(None, map(_after_tags, texts)), None)
    return own or next((re.sub("<[^<>]*>", " ", text[:1000]) for text in texts), "")


def directory_name(title: str, taken: Container[str]) -> str:
    words = "-".join(re.findall(r"[^\W_]+", title[: 4 * _LENGTH].lower()))
    while True:
        name = f"{words[:_LENGTH].rstrip('-') or 'chat'}-{secrets.token_hex(2)}"
        if name not in taken:
            return name


def _after_tags(text: str) -> str:
    """Its first paragraph."""
    at = 0
    while (opens := _OPENS.match(text, at)) and (end := text.find(f"</{opens[1]}>", at)) >= 0:
        at = end + len(opens[1]) + 3
    return text[at:].strip().partition("\n\n")[0]
