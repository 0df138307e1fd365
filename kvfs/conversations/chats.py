"""A chat request in no protocol's words, and the changes to it that need no history."""

import re
from dataclasses import dataclass, field

from kvfs.chat.messages import Conversation, Message
from kvfs.models.replying import Wish

_SYSTEM = "system", "developer"
_BILLING = re.compile(r"x-anthropic-billing-header:(?: [\w-]+=[^;\s]*;?)*\s*")


@dataclass(frozen=True)
class Chat:
    conversation: Conversation
    wish: Wish = field(default_factory=Wish)
    reply_id: str | None = None  # by which a later request may go on from this one
    follows: str | None = None  # the reply whose conversation comes before these messages
    own_messages: int = 0  # how many stay at the start, and are not handed on with the reply


def tidied(conversation: Conversation) -> Conversation:
    """With all that stays the same between an agent's conversations ahead of what does not."""
    messages = [*conversation.messages]
    if messages and messages[0].role in _SYSTEM and (found := _BILLING.match(messages[0].content)):
        rest = messages[0].content[found.end() :]
        messages[:1] = [Message(role="system", content=rest)] if rest or not messages[1:] else []
    first = next((n for n, m in enumerate(messages) if m.role not in _SYSTEM), 0)
    if first and messages[first].role == "user":
        while messages[first + 1 :] and messages[first + 1].role in _SYSTEM:
            messages.insert(first, messages.pop(first + 1))
            first += 1
    return conversation.with_messages(messages)
