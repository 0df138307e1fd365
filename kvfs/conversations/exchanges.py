"""An HTTP request with its reply, as a source and as a transcript."""

import json
from collections.abc import Collection
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from pydantic_core import to_json

from kvfs.chat.messages import Conversation, Message
from kvfs.conversations.chats import Chat
from kvfs.conversations.likeness import tool_meaning
from kvfs.conversations.titles import title
from kvfs.engine.vocabulary import Vocabulary
from kvfs.files.database import digest
from kvfs.names import MESSAGES, PROMPT
from kvfs.prefixes.record import Cues
from kvfs.runner.job import Request
from kvfs.tokens import as_tokens

_CHAT = b"chat\n"


class Exchange(NamedTuple):
    """A request and its reply, if it got one."""

    name: str  # of the source
    source: bytes
    title: str
    # The exchange in a form that a later request of the same conversation begins with.
    transcript: bytes
    asked: int  # where the reply starts in that
    ends: Collection[int]  # where an earlier exchange's transcript could end in it
    ids: bytes | None = None
    conversation: Conversation | None = None  # what a chat's source holds
    cues: Cues | None = None
    follows: str | None = None

    def keeps(self, earlier: Cues | None) -> bool:
        """Whether it may replace a conversation whose replies have been given ids."""
        return not (earlier and earlier.replies) or self._promised(earlier) == earlier.promised

    def cues_after(self, earlier: Cues | None) -> Cues | None:
        if (cues := self.cues) is None:
            return None
        if earlier:
            replies = earlier.replies | cues.replies
            cues = cues._replace(tools=cues.tools or earlier.tools, replies=replies)
        return cues._replace(promised=self._promised(cues))

    def _promised(self, by: Cues) -> bytes:
        if not (self.conversation and self.cues and by.replies):
            return b""
        messages = self.conversation.messages[self.cues.own :][: max(by.replies.values())]
        return digest(to_json(messages, exclude_none=True))


class Sent:
    """A chat as its client has it, by which the client's next request will be known."""

    def __init__(self, chat: Chat) -> None:
        conversation, self._chat = chat.conversation, chat
        asked = conversation.messages[: len(conversation.messages) - chat.wish.goes_on]
        lines = [_CHAT, *map(_line, asked)]
        self.transcript, self.ends = b"".join(lines), {*accumulate(map(len, lines))}
        self.opening = digest(b"".join(lines[: 1 + len(conversation.opening)]))
        meanings = sorted(map(tool_meaning, conversation.tools or ()))
        self.tools = digest("".join(meanings).encode()) if meanings else None

    def exchange(self, read: Conversation, request: Request, replied: bool) -> Exchange:
        """`read` is the conversation as the model got it."""
        assert request.generation is not None
        chat, transcript, replies = self._chat, self.transcript, {}
        if replied:
            reply = request.generation.reply.message()
            read = _completed(read, reply) if chat.wish.goes_on else read.then(reply)
            transcript += _line(read.messages[-1])
            if chat.reply_id:
                replies[chat.reply_id] = len(read.messages) - chat.own_messages
        return Exchange(
            MESSAGES,
            to_json(read, indent=2, exclude_none=True) + b"\n",
            title(read.messages),
            transcript,
            len(self.transcript),
            {*self.ends, len(transcript)},
            conversation=read,
            cues=Cues(self.opening, self.tools, replies, chat.own_messages, b""),
            follows=chat.follows,
        )


def has_reply_at(transcript: bytes, place: int) -> bool:
    """Or ends there. In plain text, anything may be a reply."""
    is_chat = transcript.startswith(_CHAT) and place < len(transcript)
    return not is_chat or transcript.startswith(b'["assistant"', place)


def _completed(conversation: Conversation, rest: Message) -> Conversation:
    *earlier, begun = conversation.messages
    whole = {
        "content": begun.content + rest.content,
        "reasoning_content": begun.reasoning_content or rest.reasoning_content,
    }
    return conversation.with_messages([*earlier, rest.model_copy(update=whole)])


def text_exchange(
    text: str | None, vocabulary: Vocabulary, request: Request, replied: bool
) -> Exchange:
    """`text` is None if the client sent tokens, which their text need not tokenize back to."""
    assert request.generation is not None
    prompt = vocabulary.text(request.chain.tokens) if text is None else text
    source, tokens = prompt, request.chain.tokens
    if replied:
        source += request.generation.reply.message().content
        generated = [
            token for token in request.generation.tokens if not vocabulary.ends_turn(token)
        ]
        tokens = np.concatenate([tokens, as_tokens(generated)])
    readable = text is not None and "\0" not in source  # a file's text may hold no NUL
    asked, ids = len(f"text\n{prompt}".encode()), None if readable else tokens.tobytes()
    transcript = f"text\n{source}".encode()
    ends = range(len(transcript) + 1)
    return Exchange(PROMPT, source.encode(), prompt, transcript, asked, ends, ids)


def _line(message: Message) -> bytes:
    """Only what clients reliably send back: no reasoning, ids, spacing, order or empty values."""
    line: list[object] = [message.role, message.content.strip()]
    functions = (call.function for call in message.tool_calls or ())
    calls = [
        [f.name, {key: value for key, value in f.parsed().items() if value}] for f in functions
    ]
    return to_json([*line, json.dumps(calls, sort_keys=True) if calls else []]) + b"\n"
