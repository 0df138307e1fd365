"""Wiping the one place in an SQLite file that `secure_delete` misses.

When SQLite moves rows between pages it can leave their bytes in a page's unused gap, where they
outlast the row. Only VACUUM would clear that, by writing the whole database again. The gap means
nothing to SQLite, so zeroing it in the file is safe between transactions, even in a crash.
"""

import os
import struct

# Only table leaves hold rows. No other page starts with this byte, unless it starts with the
# number of a page beyond MOST_PAGES.
_TABLE_LEAF = 0x0D
MOST_PAGES = (_TABLE_LEAF << 24) - 1
_LEAF_HEADER = struct.Struct(">3xHHx")  # the number of rows, and where their bytes start
_ROW_POINTER_BYTES = 2
_PAGES_AT_ONCE = 64


def zero_gaps(file: int, page_size: int) -> bool:
    """Returns whether any held something."""
    found, zeros, offset = False, bytes(page_size), 0
    while pages := os.pread(file, _PAGES_AT_ONCE * page_size, offset):
        for page in range(0, len(pages), page_size):
            if pages[page] == _TABLE_LEAF:
                rows, content = _LEAF_HEADER.unpack_from(pages, page)
                start = page + _LEAF_HEADER.size + _ROW_POINTER_BYTES * rows
                gap = pages[start : page + content]
                if not zeros.startswith(gap):
                    os.pwrite(file, bytes(len(gap)), offset + start)
                    found = True
        offset += len(pages)
    if found:
        os.fdatasync(file)
    return found
