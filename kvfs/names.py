"""The names that mean something in the tree, and the limits on what users put there."""

import re

from kvfs.sizes import MIB

PROMPT, SYSTEM, MESSAGES = SOURCES = ("prompt", "system", "messages.json")
OPTIONS = "options.json"
ASK, SAY, PIN = "ask", "say", "pin"
CHUNKS = "chunks"
STATUS, META, TOKENS = REPORTS = ("status", "meta.json", "tokens")
STATE, TEXT = "state.bin", "text"
ASIDE = ".orig"
AUTO = "auto"
CONTROL = ".kvfs"
QUOTA, MODEL, STATS = "quota", "model.json", "stats.json"
CTL, LOG, MODELS, OVERVIEW = "ctl", "log", "models.json", "prefixes.json"

LISTED_IN_PREFIX = (CHUNKS, *REPORTS)
IN_PREFIX = (*LISTED_IN_PREFIX, STATE)
LISTED_IN_CONTROL = (CTL, LOG, MODEL, MODELS, QUOTA, STATS, STATUS)
IN_CONTROL = (*LISTED_IN_CONTROL, OVERVIEW)

MAX_FILE_BYTES = 16 * MIB
MAX_NAME_BYTES = 255
MAX_PENDING_ASKS = 1024

_BLOB = re.compile(
    r"(?P<name>[^.].*\.(?:kv|ckpt))(?:\.\w+\.partial)?|\.(?P<temporary>.+\.(?:kv|ckpt))\.\w+"
)


def answer_name(name: str) -> str | None:
    """The answer that belongs to an ask or a say, or None if the name is neither."""
    stem, dot, kind = name.rpartition(".")
    return f"{stem}{dot}answer" if kind in (ASK, SAY) else None


def ask_name(answer: str, kind: str = ASK) -> str:
    return answer.removesuffix("answer") + kind


def is_say(name: str) -> bool:
    return name.rpartition(".")[2] == SAY


def is_answer(name: str) -> bool:
    return name == "answer" or name.endswith(".answer")


def is_options(name: str) -> bool:
    return name == OPTIONS or name.endswith(f".{OPTIONS}")


def options_names(answer: str) -> list[str]:
    """The files that say how an answer is made. The last counts most."""
    return [*dict.fromkeys([OPTIONS, answer.removesuffix("answer") + OPTIONS])]


def blob_name(name: str) -> str | None:
    """The blob that a file in chunks/ is meant to be.

    rsync writes .NAME.XXXXXX first, and rclone NAME.XXXXXXXX.partial.
    """
    match = _BLOB.fullmatch(name)
    return match and (match["name"] or match["temporary"])
