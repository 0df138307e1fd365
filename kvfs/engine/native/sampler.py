"""Choosing the next token."""

import ctypes
import random

import numpy as np

from kvfs.engine.messages import Drawn, Sampling
from kvfs.engine.native.constraints import constraint_for
from kvfs.engine.native.context import Logits
from kvfs.engine.native.library import llama
from kvfs.engine.native.model import Model
from kvfs.engine.native.native_sampler import NativeSampler
from kvfs.errors import Failed

_RANDOM_SEED = 0xFFFFFFFF
_PENALTY_WINDOW = 32768


class Sampler:
    """The sampling state of one generation."""

    def __init__(self, model: Model, options: Sampling) -> None:
        count = ctypes.c_int32()
        suppressed = llama.llama_vocab_get_suppress_tokens(model.vocabulary, count)[: count.value]
        bias = options.logit_bias | dict.fromkeys(suppressed, -np.inf)
        self._biased, self._bias = list(bias), np.array(list(bias.values()), np.float32)
        self._constraint = constraint_for(model.vocabulary, options)
        self._ends_turn, self._end = model.ends_turn, llama.llama_vocab_eos(model.vocabulary)
        self._alternatives = options.alternatives
        plain = options.temperature == 0 and not _penalizes(options)
        self._chain = None if plain else _chain(model.vocabulary_size, options)
        self._seeds = random.Random(options.seed) if options.temperature else None

    def sample(self, logits: Logits) -> Drawn:
        self.accept(token := self._draw(logits))
        held = self._constraint if self._end >= 0 and not self._ends_turn(token) else None
        odds = [] if self._alternatives is None else _odds(logits, token, self._alternatives)
        return Drawn(token, held is None or held.allows(self._end), odds)

    def accept(self, token: int) -> None:
        if self._constraint:
            self._constraint.accept(token)
        if self._chain:
            self._chain.accept(token)
            if self._seeds:  # so that accepting an answer's tokens again restores its randomness
                self._chain.reseed(self._seeds.randrange(_RANDOM_SEED))

    def _draw(self, logits: Logits) -> int:
        if self._biased:
            logits = logits.copy()
            logits[self._biased] += self._bias
        token = self._choose(logits)
        if self._constraint and not self._constraint.allows(token):
            logits = np.where(self._constraint.allowed(), logits, np.float32(-np.inf))
            if not np.isfinite(logits.max()):  # a grammar aborts on a token that it refuses
                raise Failed("the grammar or schema allows no next token")
            token = self._choose(logits)
        return token

    def _choose(self, logits: Logits) -> int:
        if self._chain is None:
            return int(logits.argmax())
        candidates, selected = self._chain.apply(np.arange(len(logits), dtype=np.int32), logits)
        token = int(candidates["id"][selected])
        return token if np.isfinite(logits[token]) else int(logits.argmax())


def logprobs(logits: Logits) -> Logits:
    """The model's own, before any bias, constraint or temperature."""
    shifted: Logits = np.maximum(logits - logits.max(), -9999)  # JSON has no infinity
    total: np.float32 = np.log(np.exp(shifted).sum())
    return shifted - total


def _odds(logits: Logits, token: int, count: int) -> list[tuple[int, float]]:
    each = logprobs(logits)
    likeliest = sorted(np.argpartition(-each, count)[:count].tolist(), key=lambda t: -each[t])
    return [(one, float(each[one])) for one in (token, *likeliest)]


def _penalizes(options: Sampling) -> bool:
    return bool(options.presence_penalty or options.frequency_penalty or options.repeat_penalty - 1)


def _chain(vocabulary_size: int, options: Sampling) -> NativeSampler:
    steps = []
    if _penalizes(options):
        window = min(options.max_tokens, _PENALTY_WINDOW)
        penalties = options.repeat_penalty, options.frequency_penalty, options.presence_penalty
        steps.append(llama.llama_sampler_init_penalties(vocabulary_size, window, *penalties))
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
    return NativeSampler(chain)
