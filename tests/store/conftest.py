from functools import partial

import pytest
import trio

from kvfs.store.audit import audit
from kvfs.store.blob import write_blob
from kvfs.store.disk import Disk
from kvfs.store.keys import Chain, Fingerprint
from kvfs.store.store import Store
from kvfs.tokens import as_tokens


class Shelf(Store):
    fingerprint = Fingerprint.of({"weights": "test"})

    def __init__(self, root, quota=2**30):
        super().__init__(Disk(root), quota)

    def chain(self, tokens):
        return Chain(self.fingerprint, as_tokens(tokens))

    def fill(self, tokens, used=1.0):
        """Store a text's chunks, each with 10,000 bytes, under a new hold."""
        chain = self.chain(tokens)
        hold = self.hold(chain.keys, used=used)
        for label in chain.chunks:
            self.put_payload(label, bytes(10_000))
        return chain, hold

    def put_payload(self, label, payload):
        fill = partial(write_blob, fingerprint=self.fingerprint, label=label, payload=payload)
        trio.run(self.put, self.fingerprint, label, len(payload), fill)

    def problems(self):
        found = audit(self.disk, set(self.ledger.holders))
        return found.problems or ([] if found.size == self.used_bytes else ["miscounted"])


@pytest.fixture
def store(tmp_path):
    yield (store := Shelf(tmp_path))
    assert store.problems() == []
