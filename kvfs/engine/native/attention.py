"""Taking over those of llama.cpp's attention nodes that `products.py` computes faster.

Below a tile, the processor's flash attention walks the cache once for each head of each token, a
row at a time. llama.cpp has a faster way with flash attention off, but then it prefills slowly and
stores another kind of state. So flash attention stays on, and llama.cpp's callback for each node of
its graph stops at some of them.
"""

import ctypes
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from kvfs.engine.messages import TILE
from kvfs.engine.native.graph import MUST_COMPUTE, Tensor, operation_name
from kvfs.engine.native.products import Products, can_attend
from kvfs.errors import Failed

_FLASH = next(n for n in itertools.count() if operation_name(n) == b"FLASH_ATTN_EXT")
_Callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_bool)


class Attention:
    """Give `callback` only to a context that is all on the processor."""

    def __init__(self) -> None:
        self.callback = _Callback(self._visit)
        self.fewest_tokens = TILE  # of a sequence in a batch, from which products are faster
        self._products = Products(1)
        self._error: Exception | None = None

    @contextmanager
    def decoding(self, threads: int) -> Iterator[None]:
        self._products, self._error = Products(threads), None
        yield
        if self._error:
            raise Failed(f"attention failed ({self._error!r})")

    def _visit(self, address: int, is_asked: bool) -> bool:
        """It is asked whether to stop at a node, and if so, called again in that node's turn."""
        node = Tensor.from_address(address)
        if node.operation != _FLASH:
            return False
        if is_asked:
            if stops := self.fewest_tokens <= node.shape[2] < TILE and can_attend(node):
                node.flags &= ~MUST_COMPUTE
            return stops
        try:
            self._products.attend(node)
        except Exception as error:  # ctypes would print it, and go on with rubbish
            self._error = error
        node.flags |= MUST_COMPUTE
        return True
