from contextlib import closing
from pathlib import Path
from threading import get_ident

import pytest
import trio

from kvfs.errors import BadBlob
from kvfs.store.blob import pack_head
from kvfs.store.incoming import Incoming
from kvfs.store.keys import Chain, Fingerprint


def blob(store):
    label = store.chain([1, 2, 3]).chunks[0]
    return label, pack_head(store.fingerprint, label, b"the payload") + b"the payload"


def adopt(store, hold, data, piece=7):
    async def judge(fingerprint):
        return None if fingerprint == store.fingerprint else "foreign"

    with closing(Incoming(store, judge, "000000.kv", hold)) as incoming:
        for start in range(0, len(data), piece):
            incoming.feed(data[start : start + piece])
        trio.run(incoming.drain)
        return incoming.finish()


def test_keys_depend_on_the_fingerprint_and_on_every_earlier_token(store):
    chain = store.chain(range(600))
    assert store.chain(range(700)).keys[:2] == chain.keys[:2]
    assert not set(store.chain([9, *range(1, 600)]).keys) & set(chain.keys)
    assert not set(Chain(Fingerprint.of({}), chain.tokens).keys) & set(chain.keys)
    assert chain.checkpoint(600).key not in chain.keys


def test_a_blob_arrives_in_pieces_and_reads_back(store):
    label, data = blob(store)
    assert adopt(store, store.hold(), data).label == label
    assert store.disk.read(label.key, memoryview(bytearray(len(data)))) == b"the payload"


def test_every_changed_byte_and_every_changed_length_is_noticed(store):
    label, data = blob(store)
    flipped = [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in range(len(data))]
    path = Path(store.disk.path(label.key))
    for damaged in [*flipped, *(data[:length] for length in range(len(data))), data + b"\0"]:
        with store.hold() as hold, pytest.raises(BadBlob):
            adopt(store, hold, damaged)
        path.write_bytes(damaged)
        with pytest.raises(BadBlob):
            store.disk.read(label.key, memoryview(bytearray(len(data))))
        path.unlink()


def test_an_arriving_blob_is_written_off_the_event_loop(store, monkeypatch):
    threads, flush = [], store.disk.flush
    monkeypatch.setattr(store.disk, "flush", lambda f: threads.append(get_ident()) or flush(f))
    adopt(store, store.hold(), blob(store)[1])
    assert threads
    assert get_ident() not in threads
