"""Looking for text that should be gone."""

import re

from tests.support import snapshot


def traces(m, pattern):
    """Matches in the cache directory's files, as text or as the tiny models' tokens."""
    files = snapshot(m.cache).values()
    return {word for data in files for word in re.findall(pattern, data.replace(b"\0", b""))}
