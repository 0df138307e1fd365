"""How a model spells a reply. The parser and the grammar both follow from this alone.

The fields are spellings: see spelling.py.
"""

from dataclasses import astuple, dataclass
from functools import cached_property

from kvfs.chat.spelling import CHANNEL, ID, INDEX, beginnings, markers, shared_start

# What fills each slot but the name's.
SLOTS = {
    ID: r"[A-Za-z0-9_\-]{1,40}",
    INDEX: r"[0-9]{1,6}",
    CHANNEL: r"(?:<\|channel\|> ?(?:commentary|analysis))?"
    r"(?:(?: ?<\|constrain\|> ?| )(?:json|code))?",
}


@dataclass(frozen=True)
class Frame:
    """What sets reasoning apart from the answer. Many models use the default unannounced."""

    thinks: str = "<think>"
    thought: str = "</think>"
    pause: str = "\n\n"  # after that
    reasons: bool = False  # whether the template itself knows of reasoning
    # Where there are any, a reply is a row of blocks: reasoning, text or calls, each with a header.
    says: tuple[str, ...] = ()
    said: str = ""
    skipped: str = ""  # what the template puts in place of reasoning that it would open

    @property
    def spellings(self) -> list[str]:
        return [*filter(None, (self.thinks, self.thought, *self.says, self.said))]

    def is_open(self, prompt: str) -> bool:
        """Whether a prompt has begun the reasoning."""
        return prompt.rstrip().endswith(self.thinks)

    def may_think(self, prompt: str) -> bool:
        """Whether a model can be expected to begin it. A template may have closed it unused."""
        closed = self.thinks + self.thought if self.says else self.thought
        return self.reasons and not prompt.rstrip().endswith(closed)

    def closed(self, prompt: str) -> str:
        """With no reasoning left open."""
        if not self.is_open(prompt):
            return prompt
        if self.skipped:
            return prompt.rpartition(self.thinks)[0] + self.skipped
        return prompt + self.thought + self.pause


@dataclass(frozen=True)
class Brackets:
    """Arguments like JSON's, like a Python call's, or with a marker for a quote."""

    opens: str
    key_quote: str
    assigns: str
    quote: str

    @property
    def closes(self) -> str:
        return "}" if self.opens == "{" else ")"

    @property
    def is_json(self) -> bool:
        return self.key_quote == self.quote == '"'

    @property
    def escapes(self) -> bool:
        return len(self.quote) == 1


@dataclass(frozen=True)
class Tags:
    """Each key and each value between literals, with no quotes."""

    key_opens: str
    key_closes: tuple[tuple[str, str], ...]  # by the value's type, which some formats name
    value_closes: str
    wraps: tuple[str, str] | None  # a value that holds awkward characters


@dataclass(frozen=True)
class Calls:
    """One of `opens`, the name, `head`, the arguments; `joins` and more of the same; `closes`."""

    opens: tuple[str, ...]  # the template's own way first
    head: str
    arguments: Brackets | Tags
    joins: str | None  # None if a turn holds only one call
    closes: str

    @property
    def ends(self) -> str:
        """What closes any call, be it the last or not."""
        return self.closes if self.joins is None else shared_start(self.joins, self.closes)

    @property
    def shape(self) -> str:
        common = self.opens[0].startswith("<tool_call>")
        if isinstance(self.arguments, Tags):
            return "Qwen XML" if common and "<function=" in self.opens[0] else "tags"
        if self.arguments.is_json:
            return "Hermes JSON" if common else "JSON"
        return "Python" if self.arguments.opens == "(" else "marked strings"


@dataclass(frozen=True)
class Format:
    frame: Frame = Frame()
    calls: Calls | None = None

    @cached_property
    def triggers(self) -> dict[str, str]:
        """Of the openers that count anywhere, the beginning that commits a model to a call.

        The others could be ordinary text, or another block's header, and count only at a start.
        """
        found = {}
        for opens in self.calls.opens if self.calls else ():
            own = [
                start
                for start in beginnings(opens)
                if not any(start in other for other in self.frame.spellings)
            ]
            if own and (markers(opens) or opens.startswith("<")):
                found[opens] = own[0]
        return found

    @cached_property
    def markers(self) -> str:
        """The control tokens that occur in this are part of the reply's text."""
        calls = self.calls and [*self.calls.opens, self.calls.head, self.calls.joins or ""]
        if calls and self.calls:
            calls += [self.calls.closes, *_strings(astuple(self.calls.arguments))]
        text = " ".join([*self.frame.spellings, *(calls or ())])
        return text.replace(CHANNEL, "<|channel|><|constrain|>")


def _strings(value: object) -> list[str]:
    if isinstance(value, tuple):
        return [string for item in value for string in _strings(item)]
    return [value] if isinstance(value, str) else []
