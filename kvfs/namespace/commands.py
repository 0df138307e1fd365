"""The words that can be written to /.kvfs/ctl."""

from collections.abc import Callable

from kvfs.errors import BadInput
from kvfs.inputs import read_text
from kvfs.models.models import Models
from kvfs.names import CTL

_WORDS = "use MODEL, sleep, drop MODEL, clear or stop"


class Commands:
    def __init__(self, models: Models, stop: Callable[[], None]) -> None:
        self.stop = stop
        self._models = models

    async def obey(self, data: bytes) -> bool:
        """Each line in turn, up to a bad one. Returns whether the daemon is to stop."""
        models = self._models
        for line in filter(None, map(str.strip, read_text(data, CTL).splitlines())):
            match line.split(maxsplit=1):
                case ["use", name]:
                    models.default = models.named(name, "use")
                case ["drop", name]:
                    await models.drop(name)
                case ["sleep"]:
                    await models.sleep()
                case ["clear"]:
                    models.clear()
                case ["stop"]:
                    return True
                case _:
                    raise BadInput(f"{line!r:.80} is no command: write {_WORDS}")
        return False
