"""What is known of models, in a file. It can all be found out again, so damage only costs time."""

import json
import threading
from collections import UserDict
from contextlib import suppress
from pathlib import Path
from typing import Any


class Memo(UserDict[str, Any]):
    """Setting a value writes the file, so do that on a thread."""

    def __init__(self, cache: Path) -> None:
        super().__init__()
        self._file, self._lock = cache / "models.json", threading.Lock()
        with suppress(OSError, ValueError, TypeError):
            self.data = dict(json.loads(self._file.read_bytes()))

    def __setitem__(self, key: str, value: Any) -> None:
        with self._lock, suppress(OSError):
            if self.data.get(key) != value:
                self.data[key] = value
                (draft := self._file.with_suffix(".new")).write_text(json.dumps(self.data))
                draft.rename(self._file)
