"""Makes exported prefixes without the hours of prefill that large ones would take.

The blobs have real labels and checksums, but their state does not belong to their tokens. They
serve to measure moving state, and never to check an answer.
"""

import ctypes
import json

import llama_cpp as llama

from kvfs.store.blob import pack_head
from kvfs.store.keys import CHUNK_TOKENS, Chain, Fingerprint
from kvfs.tokens import as_tokens


def fingerprint_of(m):
    return Fingerprint.of(json.loads((m / ".kvfs/model.json").read_bytes())["settings"])


def write_export(directory, fingerprint, text, tokens, payloads):
    (directory / "chunks").mkdir(parents=True)
    (directory / "prompt").write_text(text)
    for label, payload in zip(Chain(fingerprint, as_tokens(tokens)).chunks, payloads, strict=False):
        head = pack_head(fingerprint, label, payload)
        (directory / "chunks" / label.name).write_bytes(head + payload)


def restorable_payloads(cold):
    """One chunk's state, moved along by a chunk each time."""
    cold.logits([100] * CHUNK_TOKENS)
    buffer = (ctypes.c_uint8 * llama.llama_state_seq_get_size(cold.context, 0))()
    while True:
        llama.llama_state_seq_get_data(cold.context, buffer, len(buffer), 0)
        yield bytes(buffer)
        llama.llama_memory_seq_add(cold.memory, 0, -1, -1, CHUNK_TOKENS)
