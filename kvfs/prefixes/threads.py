"""Recognising the conversation that a request continues. HTTP itself does not say."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xxhash
from pydantic_core import to_json

from kvfs.chat.messages import Conversation, Message
from kvfs.engine.vocabulary import Vocabulary
from kvfs.prefixes.names import MESSAGES, PROMPT
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.record import Extent, Thread
from kvfs.runner.job import Job
from kvfs.tokens import as_tokens


class Exchange(NamedTuple):
    """A request and its reply, if it got one."""

    name: str  # of the source
    source: bytes
    title: str
    # The exchange in a form that a later request of the same conversation begins with.
    transcript: bytes
    asked: int  # where the reply starts in that
    ids: bytes | None = None


def chat_exchange(conversation: Conversation, job: Job, replied: bool) -> Exchange:
    assert job.generation is not None
    asked = transcript = b"chat\n" + b"".join(map(_line, conversation.messages))
    if replied:
        conversation = conversation.then(job.generation.reply.message())
        transcript += _line(conversation.messages[-1])
    title = next((m.content for m in conversation.messages if m.role == "user"), "")
    source = to_json(conversation, indent=2, exclude_none=True) + b"\n"
    return Exchange(MESSAGES, source, title, transcript, len(asked))


def text_exchange(text: str | None, vocabulary: Vocabulary, job: Job, replied: bool) -> Exchange:
    """`text` is None if the client sent tokens, which their text need not tokenize back to."""
    assert job.generation is not None
    prompt = vocabulary.text(job.chain.tokens) if text is None else text
    source, tokens = prompt, job.chain.tokens
    if replied:
        source += job.generation.reply.message().content
        generated = [token for token in job.generation.tokens if not vocabulary.ends_turn(token)]
        tokens = np.concatenate([tokens, as_tokens(generated)])
    asked, ids = len(f"text\n{prompt}".encode()), tokens.tobytes() if text is None else None
    return Exchange(PROMPT, source.encode(), prompt, f"text\n{source}".encode(), asked, ids)


def find_thread(
    prefixes: Iterable[Prefix], exchange: Exchange
) -> tuple[Prefix | None, Thread | None]:
    """The conversation that an exchange continues, if any, and its thread afterwards.

    There is no thread if the exchange adds nothing to one that exists.
    """
    threads = {prefix: thread for prefix in prefixes if (thread := prefix.record.thread)}
    sizes = {extent.size for thread in threads.values() for extent in thread if extent}
    starts = _extents(exchange.transcript, {*sizes, exchange.asked, len(exchange.transcript)})
    asked, said = starts[exchange.asked], starts[len(exchange.transcript)]
    repeats = [prefix for prefix, thread in threads.items() if thread.asked == asked]

    def continued(thread: Thread) -> int:
        if starts.get(thread.said.size) == thread.said:
            return thread.said.size
        # Some clients send a reply back changed.
        if thread.asked and thread.asked != asked and starts.get(thread.asked.size) == thread.asked:
            return thread.asked.size
        return 0

    best = max(threads, key=lambda prefix: continued(threads[prefix]), default=None)
    if best is not None and threads[best].said == said:
        return best, threads[best]
    if repeats and said == asked:
        return None, None
    # Where a turn was regenerated, only the exact reply can tell the branches apart.
    rivals = [prefix for prefix in repeats if prefix is not best]
    for prefix in rivals:
        prefix.record.thread = threads[prefix]._replace(asked=None)
        prefix.save()
    follows = best is not None and continued(threads[best])
    return best if follows else None, Thread(None if rivals else asked, said)


def _line(message: Message) -> bytes:
    """Only what clients reliably send back: no reasoning, no ids, no spacing."""
    calls = message.for_template()["tool_calls"] if message.tool_calls else []
    return to_json([message.role, message.content.strip(), [c["function"] for c in calls]]) + b"\n"


def _extents(data: bytes, sizes: set[int]) -> dict[int, Extent]:
    """The extent of each of several beginnings, in one pass."""
    found, running, done = {}, xxhash.xxh3_128(), 0
    for size in sorted(size for size in sizes if size <= len(data)):
        running.update(memoryview(data)[done:size])
        found[size], done = Extent(size, running.digest()), size
    return found
