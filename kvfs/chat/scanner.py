"""Finding markers in text that arrives in pieces."""

from collections.abc import Sequence


class Scanner:
    def __init__(self) -> None:
        self.pending = ""

    def take(self, markers: Sequence[str], *, last: bool = False) -> tuple[str, str | None]:
        """The text up to the first marker, and that marker.

        Without a marker, an ending that could begin one stays pending, unless it is the last.
        """
        text = self.pending
        if found := [(place, marker) for marker in markers if (place := text.find(marker)) >= 0]:
            place, marker = min(found)
            self.pending = text[place + len(marker) :]
            return text[:place], marker
        place = len(text) if last else min((_begins(text, m) for m in markers), default=len(text))
        self.pending = text[place:]
        return text[:place], None


def _begins(text: str, marker: str) -> int:
    place = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while place >= 0 and not marker.startswith(text[place:]):
        place = text.find(marker[0], place + 1)
    return place if place >= 0 else len(text)
