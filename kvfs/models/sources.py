"""What the files of a source say, and what they say after one more turn. Pure."""

from collections.abc import Mapping

from pydantic_core import to_json

from kvfs.chat.messages import Conversation, Message, read_conversation
from kvfs.errors import BadInput
from kvfs.inputs import read_json, read_text
from kvfs.names import MESSAGES, PROMPT, SYSTEM

Files = Mapping[str, bytes]


def conversation_in(files: Files) -> Conversation:
    system = [SYSTEM] if SYSTEM in files else []
    first = [Message(role="system", content=read_text(files[name], name)) for name in system]
    return read_conversation(_messages_text(files), MESSAGES, first)


def asked(conversation: Conversation, question: str, *, kept: bool) -> list[Message]:
    """What a question adds. An empty one lets the model reply to what is there."""
    if not question.strip():
        if conversation.messages[-1].role in ("user", "tool"):
            return []
        if kept:
            raise BadInput("it is empty, and the last message is not a user's or a tool's")
    return [Message(role="user", content=question)]


def with_turn(files: Files, say: bytes, reply: Message) -> tuple[str, bytes]:
    """The file that changes. All that a user has put in it stays."""
    question = read_text(say, "the say")
    if PROMPT in files:
        return PROMPT, files[PROMPT] + (question + reply.content).encode()
    whole = read_json(_messages_text(files), MESSAGES)
    messages = whole if isinstance(whole, list) else whole["messages"]
    added = [*asked(conversation_in(files), question, kept=True), reply]
    messages.extend(message.model_dump(exclude_none=True) for message in added)
    return MESSAGES, to_json(whole, indent=2) + b"\n"


def _messages_text(files: Files) -> str:
    """After a system text, an empty file is no messages yet."""
    text = read_text(files.get(MESSAGES, b""), MESSAGES)
    return "[]" if SYSTEM in files and not text.strip() else text
