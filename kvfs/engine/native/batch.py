"""The tokens of one decode, and the shape in which the CPU runs them fastest."""

from collections.abc import Sequence

import numpy as np

from kvfs.engine.messages import TILE, Span
from kvfs.engine.native.library import llama
from kvfs.engine.settings import BATCH_TOKENS

# What a multiplication in attention costs, with and without tiles, against one in the weights.
_TILED_COST, _UNTILED_COST = 2.0, 4.7


def padding(count: int, attention_share: float) -> int:
    """How many throwaway tokens make a batch of `count` faster by filling a tile.

    `attention_share` is attention's multiplications per multiplication in the weights.
    """
    # With exactly half a tile each, llama.cpp would run the two sequences apart.
    if not TILE // 2 < count < TILE:
        return 0
    tiled = TILE * (1 + _TILED_COST * attention_share)
    untiled = count * (1 + _UNTILED_COST * attention_share)
    return TILE - count if tiled < untiled else 0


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
        """Returns the row of each span's last token."""
        rows, end = [], 0
        for sequence, start, tokens, wants_logits in spans:
            first, end = end, end + len(tokens)
            assert first < end <= BATCH_TOKENS
            self._tokens[first:end] = tokens
            self._positions[first:end] = range(start, start + len(tokens))
            self._logits[first:end] = False
            self._logits[end - 1] = wants_logits
            for cell in self._sequences[first:end]:
                cell[0] = sequence
            rows.append(end - 1)
        self.handle.n_tokens = end
        return rows

    def close(self) -> None:
        llama.llama_batch_free(self.handle)
