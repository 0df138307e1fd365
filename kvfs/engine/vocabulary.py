"""Text to tokens and back. Any thread may use it, and it needs no loaded model."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from cachetools import LRUCache

from kvfs.engine.child import Child, Died
from kvfs.engine.messages import Sampling
from kvfs.engine.weights import Weights
from kvfs.errors import BadInput
from kvfs.sizes import MIB
from kvfs.tokens import Tokens, as_tokens, unpack_tokens

if TYPE_CHECKING:
    from kvfs.engine.native.reader import Reader

Result = TypeVar("Result")

_WHITESPACE = " \t\n\v\f\r"


class Helper:
    """A child with the vocabulary, which is started when it is needed, and again if it dies."""

    def __init__(self, role: str, weights: Weights) -> None:
        self._role = role
        self._weights = weights
        self._child: Child | None = None
        self._loaded = False
        self._lock = threading.Lock()

    def call(self, work: Callable[["Reader"], Result], blame: str) -> Result:
        """The input is to blame if the child crashes on it. One that was killed is replaced."""
        with self._lock:
            with suppress(Died):
                return self._attempt(work, blame)
            return self._attempt(work, blame)

    def dismiss(self) -> None:
        """End the child, unless it is at work."""
        if self._lock.acquire(blocking=False):
            self.close()
            self._lock.release()

    def close(self) -> None:
        if self._child:
            self._child.close()

    def _attempt(self, work: Callable[["Reader"], Result], blame: str) -> Result:
        if self._child is None or not self._child.is_alive:
            self.close()
            self._child, self._loaded = Child(self._role), False
        reader: Reader = self._child.line()
        if not self._loaded:
            self._weights.verify()
            reader.load(self._weights.files)
            self._loaded = True
        try:
            return work(reader)
        except Died as death:
            if death.crashed or death.overran:
                raise BadInput(blame) from None
            raise


class Vocabulary:
    def __init__(self, tokenizer: Helper, checker: Helper) -> None:
        """They are apart so that a grammar that runs away holds up no text."""
        self._tokenizer, self._checker = tokenizer, checker
        cause = "llama.cpp cannot read the model's vocabulary"
        self._lexicon = lexicon = tokenizer.call(lambda reader: reader.lexicon(), cause)
        self.size = len(lexicon.pieces)
        self.longest_piece = max(map(len, lexicon.pieces))
        self.bos_text, self.eos_text = lexicon.bos_text, lexicon.eos_text
        self._control_ids = {text: token for token, text in lexicon.controls.items() if text}
        self.controls, self.user_defined = [*self._control_ids], lexicon.user_defined
        self.turn_ends = [self.piece(token).decode(errors="replace") for token in lexicon.turn_ends]
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._control_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._segments: LRUCache[str, Tokens] = LRUCache(8 * MIB, lambda ids: 8 * len(ids) + 256)
        self._lock = threading.Lock()

    def tokenize(self, text: str, restore: Callable[[str], list[str]] | None = None) -> Tokens:
        """Parse control tokens, and start with one BOS if the model wants it.

        The text between control tokens goes through `restore`, whose pieces are read as plain text.
        llama.cpp tokenizes each such segment alone, so they can be remembered: one more turn
        of a long chat then costs one segment.
        """
        lexicon, parts = self._lexicon, self._control_pattern.split(text)
        controls = [self._control_ids[spelling] for spelling in parts[1::2]]
        segments = parts[::2]
        for i, token in enumerate(controls):
            if token in lexicon.strips_left:
                segments[i] = segments[i].rstrip(_WHITESPACE)
            if token in lexicon.strips_right:
                segments[i + 1] = segments[i + 1].lstrip(_WHITESPACE)
        between, pieces = as_tokens(controls), []
        texts = [restore(segment) if restore else [segment] for segment in segments]
        plain = iter(self.plain([*chain.from_iterable(texts)]))
        for i, some in enumerate(texts):
            pieces += [*islice(plain, len(some)), between[i : i + 1]]
        tokens = np.concatenate(pieces)
        if lexicon.first is not None and tokens[:1].tolist() != [lexicon.first]:
            return np.concatenate([as_tokens([lexicon.first]), tokens])
        return tokens

    def check(self, sampling: Sampling) -> None:
        """Raises if the options cannot be used with these tokens."""
        if unknown := [token for token in sampling.logit_bias if not 0 <= token < self.size]:
            raise BadInput(f"logit_bias: the model has no token {unknown[0]}")
        if sampling.grammar is not None or sampling.json_schema is not None:
            cause = "the grammar or schema takes too long to follow: look for left recursion"
            self._checker.call(lambda reader: reader.check(sampling), cause)

    def piece(self, token: int) -> bytes:
        """A token's bytes, which need not be whole characters."""
        return self._lexicon.pieces[token]

    def spelling(self, tokens: Tokens) -> bytes:
        return b"".join(map(self.piece, tokens.tolist()))

    def text(self, tokens: Tokens) -> str:
        return self.spelling(tokens).decode(errors="replace")

    def continuation(self, text: str) -> list[int]:
        """The tokens of a text that goes on from others, and so has no BOS."""
        return [token for token in self.tokenize(text).tolist() if token != self._lexicon.first]

    def is_control(self, token: int) -> bool:
        return token in self._lexicon.controls

    def ends_turn(self, token: int) -> bool:
        return token in self._lexicon.turn_ends

    def plain(self, texts: list[str]) -> list[Tokens]:
        """Each by itself, with no control token."""
        with self._lock:
            found = {text: ids for text in texts if (ids := self._segments.get(text)) is not None}
        if new := [*dict.fromkeys(text for text in texts if text not in found)]:
            cause = "llama.cpp cannot tokenize this text: look for a very long run of one kind"
            packed = self._tokenizer.call(lambda reader: reader.tokenize(new), cause)
            found |= zip(new, map(unpack_tokens, packed), strict=True)
            with self._lock:
                self._segments.update({text: found[text] for text in new if len(text) < MIB // 4})
        return [found[text] for text in texts]
