"""Taking over those of llama.cpp's attention nodes that `products.py` computes faster.

Below a tile, the processor's flash attention walks the cache once for each head of each token, a
row at a time. llama.cpp has a faster way with flash attention off, but then it prefills slowly and
stores another kind of state. So flash attention stays on, and llama.cpp's callback for each node of
its graph stops at some of them.
"""

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvfs.engine.messages import TILE, Span
from kvfs.engine.native.graph import MUST_COMPUTE, Tensor, operation_name
from kvfs.engine.native.products import attend, can_attend, is_enough_work
from kvfs.errors import Failed

_FLASH = next(n for n in itertools.count() if operation_name(n) == b"FLASH_ATTN_EXT")
_Callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_bool)


class Attention:
    """Give `callback` only to a context that is all on the processor."""

    def __init__(self) -> None:
        self.callback = _Callback(self._visit)
        self.fewest_tokens = TILE  # of a sequence in a batch, from which products are faster
        self.repeated_rows = 0  # that share their positions with others, as in a timing
        self._threads, self._may_stop = 1, False
        self._error: Exception | None = None

    @contextmanager
    def decoding(self, spans: Sequence[Span], threads: int) -> Iterator[None]:
        tokens, depth = len(spans[0].tokens), max(span.start for span in spans)
        self._may_stop = (
            self.fewest_tokens <= tokens < TILE
            and is_enough_work(self.repeated_rows + depth + tokens, tokens)
            # Unequal spans share a slice, where one sequence's damaged state would reach another.
            and all(len(span.tokens) == tokens for span in spans)
        )
        self._threads, self._error = threads, None
        yield
        if self._error:
            raise Failed(f"attention failed ({self._error!r})")

    def _visit(self, address: int, is_asked: bool) -> bool:
        """Says whether to stop at a node. If so it is called again there, and says to go on."""
        if not self._may_stop:  # first, since a step asks a thousand times
            return False
        node = Tensor.from_address(address)
        if node.operation != _FLASH:
            return False
        if is_asked:
            if stops := can_attend(node):
                node.flags &= ~MUST_COMPUTE
            return stops
        node.flags |= MUST_COMPUTE  # llama.cpp may use its graph again
        try:
            attend(node, self._threads)
        except Exception as error:  # ctypes would print it, and go on with rubbish
            self._error = error
        return True
