"""The changes to a chat that need history, so that the model reads it as it did before."""

from contextlib import suppress
from dataclasses import replace

import trio
from cachetools import LRUCache

from kvfs.chat.messages import Conversation, read_conversation
from kvfs.conversations.chats import Chat, tidied
from kvfs.conversations.exchanges import Sent
from kvfs.conversations.likeness import messages_as_before, tools_as_before
from kvfs.conversations.threads import Threads, cues_of
from kvfs.errors import BadInput, Forgotten
from kvfs.files.tree import Tree
from kvfs.inputs import read_text
from kvfs.models.replying import ToolUse
from kvfs.names import MESSAGES
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.record import Extent

_LIVE_CONVERSATIONS = 8


class Recall:
    def __init__(self, tree: Tree, threads: Threads) -> None:
        self._tree, self._threads = tree, threads
        self._parsed = LRUCache[Extent, Conversation](_LIVE_CONVERSATIONS)

    def keep(self, prefix: Prefix, conversation: Conversation) -> None:
        """What was just written there, which the next turn then need not parse."""
        self._parsed[prefix.extent] = conversation

    async def recalled(self, chat: Chat) -> tuple[Sent, Chat]:
        """A chat as its client has it, and as the model is to read it."""
        if chat.follows:
            chat = await self._with_history(chat, chat.follows)
        given = tidied(chat.conversation)
        dropped = len(chat.conversation.messages) - len(given.messages)
        chat = replace(chat, conversation=given, own_messages=max(chat.own_messages - dropped, 0))
        sent, threads = Sent(chat), self._threads
        before, finished = None, len(given.messages) - chat.wish.goes_on
        if len(given.opening) < finished:
            before = await self._conversation(
                threads.continued_by(sent) or threads.latest(lambda c: c.opening == sent.opening)
            )
        if before:
            given.messages, alike = messages_as_before(
                given.messages, before.messages[:finished], given.tools or before.tools or ()
            )
            goes_on = alike > len(given.opening) and alike >= len(before.messages) - 1
            if goes_on and before.tools and not (given.tools or chat.wish.use.required):
                # A request for a summary has no tools, but their text begins all that is cached.
                given.tools = before.tools
                chat = replace(chat, wish=chat.wish._replace(use=ToolUse(allowed=False)))
        if given.tools and sent.tools:
            if not (before and before.tools):
                before = await self._conversation(threads.latest(lambda c: c.tools == sent.tools))
            given.tools = tools_as_before(given.tools, (before and before.tools) or ())
        return sent, chat

    async def _with_history(self, chat: Chat, reply_id: str) -> Chat:
        prefix = self._threads.latest(lambda cues: reply_id in cues.replies)
        cues = cues_of(prefix)
        if not (cues and (before := await self._conversation(prefix))):
            raise Forgotten(
                f"previous_response_id: {reply_id!r:.80} is not found in /auto: send the whole "
                "conversation",
                "previous_response_id",
            )
        own, given = chat.own_messages, chat.conversation
        history = before.messages[cues.own :][: cues.replies[reply_id]]
        messages = [*given.messages[:own], *history, *given.messages[own:]]
        return replace(chat, conversation=given.with_messages(messages))

    async def _conversation(self, prefix: Prefix | None) -> Conversation | None:
        if prefix is None:
            return None
        if (known := self._parsed.get(prefix.extent)) is None:
            with suppress(BadInput, OSError):  # it was edited or removed just now
                text = read_text(await self._tree.fetch(prefix.source), MESSAGES)
                known = await trio.to_thread.run_sync(read_conversation, text, MESSAGES)
        return known
