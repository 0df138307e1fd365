"""The time that a template sees. It is frozen for each opening, or no day would reuse another's."""

import threading
from collections import deque
from dataclasses import dataclass
from weakref import WeakValueDictionary


@dataclass(frozen=True)
class Clock:
    opening: bytes
    time: float


class Clocks:
    """A clock lasts while a prefix has it, or it is among the latest."""

    def __init__(self) -> None:
        self._clocks: WeakValueDictionary[tuple[str, bytes], Clock] = WeakValueDictionary()
        self._latest: deque[Clock] = deque(maxlen=1024)
        self._lock = threading.Lock()

    def get(self, fingerprint: str, opening: bytes, now: float) -> Clock:
        with self._lock:
            clock = self._clocks.setdefault((fingerprint, opening), Clock(opening, now))
            self._latest.append(clock)
            return clock
