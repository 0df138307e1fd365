"""An HTTP request with its reply, as a source and as a transcript."""

from collections.abc import Collection
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from pydantic_core import to_json

from kvfs.chat.messages import Conversation, Message
from kvfs.engine.vocabulary import Vocabulary
from kvfs.names import MESSAGES, PROMPT
from kvfs.runner.job import Request
from kvfs.tokens import as_tokens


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


def chat_exchange(conversation: Conversation, request: Request, replied: bool) -> Exchange:
    assert request.generation is not None
    lines = [b"chat\n", *map(_line, conversation.messages)]
    asked = sum(map(len, lines))
    if replied:
        conversation = conversation.then(request.generation.reply.message())
        lines.append(_line(conversation.messages[-1]))
    title = next((m.content for m in conversation.messages if m.role == "user"), "")
    source = to_json(conversation, indent=2, exclude_none=True) + b"\n"
    return Exchange(MESSAGES, source, title, b"".join(lines), asked, {*accumulate(map(len, lines))})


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
    """Only what clients reliably send back: no reasoning, no ids, no spacing."""
    calls = message.for_template()["tool_calls"] if message.tool_calls else []
    return to_json([message.role, message.content.strip(), [c["function"] for c in calls]]) + b"\n"
