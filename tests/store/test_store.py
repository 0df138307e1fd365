import os
import random
from pathlib import Path

import pytest

from kvfs.errors import Busy, OverQuota
from kvfs.store.holds import Grip
from kvfs.tokens import as_tokens, shared_length
from tests.support import flip_byte


def present(store, chain):
    return [key in store.index for key in chain.keys]


def test_deleting_a_fork_keeps_the_shared_chunks(store):
    first, _ = store.fill(range(600))
    fork, hold = store.fill([*range(512), 7])
    hold.release()
    assert (present(store, first), present(store, fork)) == ([True] * 3, [True, True, False])


def test_the_longest_match_is_found_among_siblings(store):
    rng = random.Random(1)

    def draw():
        return [*range(256), *rng.choices([0, 1, 255, 256, 70_000], k=rng.randint(0, 6))]

    texts = [store.fill(draw())[0].tokens for _ in range(60)]
    for query in (draw() for _ in range(300)):
        longest = max(shared_length(as_tokens(query), text) for text in texts)
        assert store.index.match(store.chain(query)).length == longest


def test_eviction_goes_by_age_then_from_the_end_with_checkpoints_first(store):
    old, hold = store.fill(range(600), used=1)
    new, _ = store.fill([*range(256), 9], used=2)
    hold.add([(checkpoint := old.checkpoint(300)).key])
    store.put_payload(checkpoint, bytes(10_000))
    for key in old.keys[2], checkpoint.key, old.keys[1], new.keys[1], old.keys[0]:
        assert key in store.index
        store.set_quota(store.used_bytes - 1)
        assert key not in store.index


def test_a_refused_reservation_evicts_nothing(store):
    loose, _ = store.fill(range(300))
    _, pin = store.fill(range(1, 301))
    pin.regrip(Grip.PINNED)
    store.set_quota(store.used_bytes)
    with pytest.raises(OverQuota), store.reserve(30_000):
        pass
    with pytest.raises(Busy):
        store.set_quota(100)
    assert present(store, loose) == [True, True]
    pin.regrip(Grip.LOOSE)
    with store.reserve(store.quota):
        assert store.stored_bytes == 0


def test_the_filesystems_last_gib_is_left_free(store, monkeypatch):
    chain, _ = store.fill(range(600))
    real = os.statvfs(store.disk.blobs)
    nearly_full = os.statvfs_result((1, 1, 10 * 2**30, 0, 2**30 + 5000, *real[5:]))
    monkeypatch.setattr(os, "statvfs", lambda path: nearly_full)
    with store.reserve(8000):
        assert present(store, chain) == [True, True, False]
    with pytest.raises(OSError, match="filesystem is full"), store.reserve(80_000):
        pass
    assert present(store, chain) == [True, True, False]


def test_the_index_is_rebuilt_from_the_files_and_unheld_blobs_are_swept(store, tmp_path):
    kept, _ = store.fill(range(600))
    _, other = store.fill(range(1, 300))
    (store.disk.temporaries / "half-written").touch()
    reopened = type(store)(tmp_path)
    reopened.hold(kept.keys)
    reopened.sweep()
    assert (reopened.index.match(kept).length, reopened.problems()) == (600, [])
    other.release()


def test_the_audit_sees_damage_and_leftovers(store):
    chain, hold = store.fill(range(600))
    flip_byte(Path(store.disk.path(chain.keys[0])), -1)
    (stray := store.disk.temporaries / "stray").touch()
    holders = store.ledger.holders.pop(chain.keys[1])
    causes = [problem.partition(": ")[2] for problem in store.problems()]
    assert causes == ["damaged: its checksum does not match", "no prefix holds it", "half written"]
    store.ledger.holders[chain.keys[1]] = holders
    stray.unlink()
    hold.release()


def test_random_use_keeps_the_quota_and_never_evicts_what_is_safe(store):
    rng, holds = random.Random(2), []
    store.set_quota(150_000)
    for step in range(400):
        safe = {key for key in store.ledger.holders if store.ledger.is_safe(key)}
        safe = {key for key in safe if key in store.index}
        try:
            tokens = [token for _ in range(rng.randint(1, 4)) for token in [rng.randrange(3)] * 256]
            holds.append(store.fill(tokens, used=step)[1])
        except OverQuota:
            pass
        assert all(key in store.index for key in safe)
        assert store.used_bytes <= store.quota
        rng.choice(holds).regrip(rng.choice([*Grip, Grip.LOOSE]))
        if len(holds) > 8:
            holds.pop(rng.randrange(len(holds))).release()
    assert store.counts.evicted_chunks > 100
