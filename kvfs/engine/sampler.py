"""Choosing the next token."""

import ctypes
import json
import weakref
from typing import Any

import numpy as np
from llama_cpp.llama_grammar import json_schema_to_gbnf
from numpy.typing import NDArray

from kvfs.engine.context import Logits
from kvfs.engine.library import first_error, forget_errors, llama
from kvfs.engine.vocabulary import Vocabulary
from kvfs.errors import BadInput
from kvfs.options import Options

_CANDIDATE = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])
_RANDOM_SEED = 0xFFFFFFFF
_PENALTY_WINDOW = 32768


class Sampler:
    """The sampling state of one generation. Making one checks the options."""

    def __init__(self, vocabulary: Vocabulary, options: Options) -> None:
        if unknown := [token for token in options.logit_bias if not 0 <= token < vocabulary.size]:
            raise BadInput(f"logit_bias: the model has no token {unknown[0]}")
        bias = options.logit_bias | dict.fromkeys(vocabulary.suppressed, -np.inf)
        self._biased, self._bias = list(bias), np.array(list(bias.values()), np.float32)
        self._grammar = self._owned(_grammar(vocabulary, options)) if options.constrained else None
        self._chain = self._owned(_chain(vocabulary, options))
        self._plain = options.temperature == 0 and not _penalizes(options)
        self._ids = np.arange(0 if self._plain and not self._grammar else vocabulary.size)

    def sample(self, logits: Logits) -> int | None:
        """None if the grammar allows no token at all."""
        if self._biased:
            logits = logits.copy()
            logits[self._biased] += self._bias
        token = self._choose(logits)
        if self._grammar:
            # Masking the whole vocabulary is slow, so it is done only when the choice is refused.
            if not np.isfinite(self._masked(np.array([token]), logits[token : token + 1])[0]):
                logits = self._masked(self._ids, logits)
                if not np.isfinite(logits.max()):
                    return None  # accepting a refused token would abort the process
                token = self._choose(logits)
            llama.llama_sampler_accept(self._grammar, token)
        if not self._plain:
            llama.llama_sampler_accept(self._chain, token)
        return token

    def _choose(self, logits: Logits) -> int:
        if self._plain:
            return int(logits.argmax())
        candidates, selected = _apply(self._chain, self._ids, logits)
        token = int(candidates["id"][selected])
        return token if np.isfinite(logits[token]) else int(logits.argmax())

    def _masked(self, ids: NDArray[Any], logits: Logits) -> Logits:
        masked: Logits = _apply(self._grammar, ids, logits)[0]["logit"]
        return masked

    def _owned(self, handle: Any) -> Any:
        weakref.finalize(self, llama.llama_sampler_free, handle).atexit = False
        return handle


def _apply(sampler: Any, ids: NDArray[Any], logits: Logits) -> tuple[NDArray[Any], int]:
    candidates = np.zeros(len(ids), _CANDIDATE)
    candidates["id"], candidates["logit"] = ids, logits
    data = ctypes.cast(candidates.ctypes.data, llama.llama_token_data_p)
    array = llama.llama_token_data_array(data, len(ids), -1, False)
    llama.llama_sampler_apply(sampler, ctypes.byref(array))
    return candidates, array.selected


def _penalizes(options: Options) -> bool:
    return bool(options.presence_penalty or options.frequency_penalty or options.repeat_penalty - 1)


def _chain(vocabulary: Vocabulary, options: Options) -> Any:
    steps = []
    if _penalizes(options):
        window = min(options.max_tokens, _PENALTY_WINDOW)
        penalties = options.repeat_penalty, options.frequency_penalty, options.presence_penalty
        steps.append(llama.llama_sampler_init_penalties(vocabulary.size, window, *penalties))
    if options.temperature == 0:
        steps.append(llama.llama_sampler_init_greedy())
    else:
        seed = _RANDOM_SEED if options.seed is None else options.seed % _RANDOM_SEED
        steps += [
            llama.llama_sampler_init_top_k(options.top_k),
            llama.llama_sampler_init_top_p(options.top_p, 1),
            llama.llama_sampler_init_min_p(options.min_p, 1),
            llama.llama_sampler_init_temp(max(options.temperature, 1e-6)),
            llama.llama_sampler_init_dist(seed),
        ]
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    for step in steps:
        llama.llama_sampler_chain_add(chain, step)
    return chain


def _grammar(vocabulary: Vocabulary, options: Options) -> Any:
    source = options.grammar
    if source is None:
        try:
            source = json_schema_to_gbnf(json.dumps(options.json_schema))
        except Exception as error:  # the converter checks nothing, and fails in any way it likes
            raise BadInput(f"json_schema cannot be used: {error!r}") from None
    if not source:
        raise BadInput("grammar is empty")
    forget_errors()
    if grammar := llama.llama_sampler_init_grammar(vocabulary.handle, source.encode(), b"root"):
        return grammar
    raise BadInput(f"grammar is not valid GBNF with a rule named root: {first_error()}")
