"""The tokens of one decode."""

from collections.abc import Sequence

import numpy as np

from kvfs.engine.messages import Span
from kvfs.engine.native.library import llama
from kvfs.engine.settings import BATCH_TOKENS


class Batch:
    def __init__(self) -> None:
        self.handle = batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)
        self._tokens, self._positions, self._logits, counts = (
            np.ctypeslib.as_array(field, (BATCH_TOKENS,))
            for field in (batch.token, batch.pos, batch.logits, batch.n_seq_id)
        )
        counts[:] = 1
        self._sequences = [batch.seq_id[row] for row in range(BATCH_TOKENS)]

    def fill(self, spans: Sequence[Span]) -> list[int]:
        """Returns the rows that will have logits."""
        rows, end = list[int](), 0
        for sequence, start, tokens, wanted in spans:
            first, end = end, end + len(tokens)
            assert first < end <= BATCH_TOKENS
            self._tokens[first:end] = tokens
            self._positions[first:end] = range(start, start + len(tokens))
            self._logits[first:end] = False
            self._logits[end - wanted : end] = True
            for cell in self._sequences[first:end]:
                cell[0] = sequence
            rows += range(end - wanted, end)
        self.handle.n_tokens = end
        return rows

    def close(self) -> None:
        llama.llama_batch_free(self.handle)
