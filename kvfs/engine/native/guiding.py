"""Holding an answer to a JSON schema or to a chat's format, through llguidance.

llama-cpp-python's own converter of schemas ignores bounds, and turns escapes into invalid JSON.
"""

import ctypes
import json
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from kvfs.engine.native.library import llama
from kvfs.engine.native.loading import is_control, pieces_of
from kvfs.errors import BadInput, Failed
from kvfs.guide import JSON_LAYOUT, Budget, Grammar, Guide

# A forced spelling would be tokenized without its control tokens, so the model chooses them.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_SPECIAL = b"\xff"  # begins a token that is no text
_LIMITS = LLParserLimits(initial_lexer_fuel=20_000_000, max_grammar_size=5_000_000)


class Guided:
    """Follows all of its grammars that the text so far allows."""

    def __init__(self, vocabulary: Any, guide: Guide | None, schema: dict[str, Any] | None) -> None:
        """A guide includes the schema. Without one, calls that cannot be followed go free."""
        self._tokenizer = tokenizer = _tokenizer(vocabulary, guide.markers if guide else "")
        self._ends = tokenizer.eos_tokens
        self._has_schema, self._budget = schema is not None, guide and guide.budget
        self._drawn: list[int] = []
        self._forced: list[int] = []
        if guide:
            compiled = (_compiled(tokenizer, grammar) for grammar in guide.grammars)
            self._matchers = [matcher.deep_copy() for matcher in compiled if not matcher.is_error()]
        else:
            self._matchers = [_for_schema(tokenizer, schema)]
        self._require_a_matcher()

    def allows(self, token: int) -> bool:
        if self._forced:
            return token == self._forced[0]
        if self._matchers and token in self._ends:  # llguidance would validate only the first
            return any(matcher.is_accepting() for matcher in self._matchers)
        return self._may_follow([token])

    def allowed(self) -> NDArray[np.bool_]:
        if self._forced:
            return np.asarray(np.arange(self._tokenizer.vocab_size) == self._forced[0])
        masks = [np.frombuffer(m.compute_logit_bias(), np.uint8) > 0 for m in self._matchers]
        masks = [mask for mask, m in zip(masks, self._matchers, strict=True) if not m.is_error()]
        return np.asarray(np.any(masks, axis=0) if masks else True)

    def accept(self, token: int) -> None:
        if token in self._ends:
            return
        self._matchers = [matcher for matcher in self._matchers if matcher.consume_token(token)]
        self._require_a_matcher()
        del self._forced[:1]
        if self._budget:
            self._drawn.append(token)
            if len(self._drawn) >= self._budget.tokens:
                self._end_reasoning(self._budget)

    def _may_follow(self, tokens: list[int]) -> bool:
        matchers = self._matchers
        return not matchers or any(m.validate_tokens(tokens) == len(tokens) for m in matchers)

    def _require_a_matcher(self) -> None:
        if self._has_schema and not self._matchers:
            raise Failed("json_schema is too complex to follow")

    def _end_reasoning(self, budget: Budget) -> None:
        text, closing = _solid(self._tokenizer.decode_str(self._drawn)), list(budget.closing)
        if len(text) < len(opens := _solid(budget.opens)) and opens.startswith(text):
            return  # it may be about to begin
        if not text.startswith(opens) or any(_solid(end) in text for end in budget.ends):
            self._budget = None
        elif self._may_follow(closing):
            self._budget, self._forced = None, closing


def _solid(text: str) -> str:
    return "".join(text.split())


def _for_schema(tokenizer: LLTokenizer, schema: dict[str, Any] | None) -> LLMatcher:
    layout: Any = JSON_LAYOUT
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), layout)
    except ValueError as error:
        raise BadInput(f"json_schema cannot be used: {error}") from None
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0]
        raise BadInput(f"json_schema cannot be used: {cause}")
    return matcher


@lru_cache(maxsize=8)
def _compiled(tokenizer: LLTokenizer, grammar: Grammar) -> LLMatcher:
    """With as many of its parts strict as can be. An agent sends the same ones at every turn."""

    def attempt(rules: str) -> LLMatcher:
        return LLMatcher(tokenizer, _OPTIONS + rules, log_level=0, limits=_LIMITS)

    matcher = attempt(grammar.rules + "".join(part.strict for part in grammar.parts))
    if matcher.is_error():
        usable = (
            part.loose if attempt(f"start: {part.name}\n{part.strict}").is_error() else part.strict
            for part in grammar.parts
        )
        matcher = attempt(grammar.rules + "".join(usable))
    return matcher


@lru_cache(maxsize=2)
def _tokenizer(vocabulary: Any, markers: str) -> LLTokenizer:
    """A token is to the grammar what it is to the reply: a control token is text if a marker."""
    pieces, ends, text = pieces_of(vocabulary), [], markers.encode()
    for token, piece in enumerate(pieces):
        if ends_turn := llama.llama_vocab_is_eog(vocabulary, token):
            ends.append(token)
        if ends_turn or (is_control(vocabulary, token) and not (piece and piece in text)):
            pieces[token] = _SPECIAL + piece
    tokenize = ctypes.cast(llama._lib.llama_tokenize, ctypes.c_void_p).value
    make: Any = LLTokenizer
    made: LLTokenizer = make.from_llamacpp(
        tokens=pieces, vocab_ptr=vocabulary, tokenize_fptr=tokenize, eos_token=ends
    )
    return made
