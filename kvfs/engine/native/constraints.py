"""Holding an answer to a grammar or a JSON schema."""

import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kvfs.engine.messages import Sampling
from kvfs.engine.native.context import Logits
from kvfs.engine.native.library import first_error, forget_errors, llama
from kvfs.engine.native.native_sampler import NativeSampler
from kvfs.errors import BadInput
from kvfs.sizes import GIB

_MOST_SECONDS, _MOST_BYTES = 3, GIB  # of the processor, so a busy machine does not count


class Constraint(Protocol):
    def allows(self, token: int) -> bool: ...

    def allowed(self) -> NDArray[np.bool_]:
        """For every token. This is slow, so ask `allows` first."""

    def accept(self, token: int) -> None: ...


def constraint_for(vocabulary: Any, options: Sampling) -> Constraint | None:
    if options.guide or options.json_schema is not None:
        from kvfs.engine.native.guiding import Guided  # llguidance is loaded only if it is used

        return Guided(vocabulary, options.guide, options.json_schema)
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
