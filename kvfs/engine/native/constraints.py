"""Holding an answer to a grammar or a JSON schema."""

import json
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kvfs.engine.messages import Sampling
from kvfs.engine.native.context import Logits
from kvfs.engine.native.library import first_error, forget_errors, llama
from kvfs.engine.native.native_sampler import NativeSampler
from kvfs.errors import BadInput, Failed
from kvfs.sizes import GIB

if TYPE_CHECKING:
    from llguidance import LLTokenizer


_MOST_SECONDS, _MOST_BYTES = 3, GIB  # of the processor, so a busy machine does not count


class Constraint(Protocol):
    def allows(self, token: int) -> bool: ...

    def allowed(self) -> NDArray[np.bool_]:
        """For every token. This is slow, so ask `allows` first."""

    def accept(self, token: int) -> None: ...


def constraint_for(vocabulary: Any, options: Sampling) -> Constraint | None:
    if options.json_schema is not None:
        return _Schema(vocabulary, options.json_schema)
    return None if options.grammar is None else _Grammar(vocabulary, options.grammar)


@contextmanager
def _bounded() -> Iterator[None]:
    """Ends this process if llama.cpp's grammar takes too much time or memory for one step.

    It follows every way to parse a text at once, and cannot be interrupted.
    """
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    with open("/proc/self/statm", "rb", buffering=0) as sizes:
        most = int(sizes.read(256).split()[5]) * resource.getpagesize() + _MOST_BYTES
    if limits[0] == resource.RLIM_INFINITY or most < limits[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (most, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


class _Grammar:
    def __init__(self, vocabulary: Any, source: str) -> None:
        if not source.strip("\0"):
            raise BadInput("grammar is empty")
        forget_errors()
        with _bounded():
            handle = llama.llama_sampler_init_grammar(vocabulary, source.encode(), b"root")
        if not handle:
            raise BadInput(f"grammar is not valid GBNF with a rule named root: {first_error()}")
        self._sampler = NativeSampler(handle)
        self._size = llama.llama_vocab_n_tokens(vocabulary)

    def allows(self, token: int) -> bool:
        return bool(self._test(np.array([token]))[0])

    def allowed(self) -> NDArray[np.bool_]:
        return self._test(np.arange(self._size))

    def accept(self, token: int) -> None:
        with _bounded():
            self._sampler.accept(token)

    def _test(self, ids: NDArray[Any]) -> NDArray[np.bool_]:
        with _bounded():
            masked: Logits = self._sampler.apply(ids, np.zeros(len(ids), np.float32))[0]["logit"]
        return np.isfinite(masked)


class _Schema:
    """llguidance enforces a schema or refuses it. llama-cpp-python's own converter ignores
    bounds, and turns escapes into invalid JSON."""

    def __init__(self, vocabulary: Any, schema: dict[str, Any]) -> None:
        from llguidance import LLMatcher

        # Unbounded whitespace would let a model idle until its tokens run out.
        layout: Any = {
            "whitespace_flexible": False,
            "item_separator": ", ?",
            "key_separator": ": ?",
        }
        try:
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), layout)
        except ValueError as error:
            raise BadInput(f"json_schema cannot be used: {error}") from None
        self._matcher = LLMatcher(_tokenizer(vocabulary), grammar, log_level=0)
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise BadInput(f"json_schema cannot be used: {cause}")

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def allowed(self) -> NDArray[np.bool_]:
        return np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise Failed("json_schema is too complex to follow")


@lru_cache(maxsize=1)
def _tokenizer(vocabulary: Any) -> "LLTokenizer":
    from llguidance.llamacpp import lltokenizer_from_vocab

    tokens = range(llama.llama_vocab_n_tokens(vocabulary))
    ends = [token for token in tokens if llama.llama_vocab_is_eog(vocabulary, token)]
    return lltokenizer_from_vocab(vocabulary, eos_token=ends)
