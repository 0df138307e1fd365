import os
import threading

import pytest

from harness import wait_until
from kvfs.sizes import MIB
from kvfs.store.unlinking import Unlinker


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def test_names_go_at_once_while_a_bounded_number_of_files_wait_to_be_freed(tmp_path):
    unlinker, go_on, before = Unlinker(), threading.Event(), descriptors()
    unlinker._thread.submit(go_on.wait, 30)
    for number in range(500):
        (path := tmp_path / str(number)).touch()
        unlinker.unlink(str(path), MIB)
    assert os.listdir(tmp_path) == []
    assert (descriptors() - before, unlinker.unfreed_bytes) == (400, 400 * MIB)
    go_on.set()
    wait_until(lambda: unlinker.unfreed_bytes == 0)
    assert descriptors() == before


def test_a_failure_is_raised_and_keeps_no_descriptor(tmp_path):
    unlinker, before = Unlinker(), descriptors()
    with pytest.raises(FileNotFoundError):
        unlinker.unlink(str(tmp_path / "absent"), MIB)
    with pytest.raises(IsADirectoryError):
        unlinker.unlink(str(tmp_path), MIB)
    wait_until(lambda: unlinker.unfreed_bytes == 0)
    assert descriptors() == before
