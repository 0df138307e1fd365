import os
import subprocess

import pytest

from kvfs.store.prefetch import Prefetcher


def resident_bytes(path):
    return int(subprocess.check_output(["fincore", "-bno", "RES", path]))


@pytest.mark.parametrize("can_probe", [True, False])
def test_each_blob_is_in_the_page_cache_at_its_turn_and_far_ones_not(store, monkeypatch, can_probe):
    if not can_probe:
        monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    chain, _ = store.fill(range(256 * 12))
    blobs = store.index.match(chain).chunks
    paths = [store.disk.path(blob.key) for blob in blobs]
    for path in paths:
        with open(path) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if resident_bytes(paths[0]):
        pytest.skip("the temporary directory is in memory")
    for number, blob in enumerate(Prefetcher(store.disk).fetched(blobs)):
        assert blob is blobs[number]
        assert resident_bytes(paths[number]) >= blob.size
        assert not any(map(resident_bytes, paths[number + 3 :]))
    assert number == 11


def test_a_missing_file_is_left_for_the_reader_to_report(store):
    chain, hold = store.fill(range(600))
    blobs = store.index.match(chain).chunks
    os.unlink(store.disk.path(blobs[1].key))
    assert list(Prefetcher(store.disk).fetched(blobs)) == blobs
    hold.release()
