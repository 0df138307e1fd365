"""What `status` says of asks."""

from collections.abc import Iterator
from contextlib import suppress

from kvfs.errors import BadInput
from kvfs.names import ASK, SAY, answer_name, ask_name, is_answer
from kvfs.namespace.evidence import SAID, seal
from kvfs.namespace.folder import Folder
from kvfs.namespace.pairs import receipt_of
from kvfs.namespace.standing import Standing

# A stored remark is one of these words, or else the cause of a failure.
UNANSWERED, NO_SOURCE, REFUSED = "unanswered", "sourceless", "refused"
_WORDING = {
    UNANSWERED: "kvfs stopped before it was answered: write it again",
    NO_SOURCE: "waiting for a source",
    REFUSED: "its text, source or options could not be used: write it again",
}


def status_lines(folder: Folder, standing: Standing) -> Iterator[str]:
    """What is to be said of each ask: why it waits or failed, or what its answer lacks."""
    children = folder.directory.children
    for name, file in children.items():
        if is_answer(name) and name not in folder.asks and (receipt := receipt_of(file)):
            context = None
            with suppress(BadInput):
                context = standing.context(folder, name) if folder.parts else None
            said = receipt.context == SAID
            name = ask_name(name, SAY if said else ASK)
            asked = None if said else children.get(name)
            if receipt.cut:
                yield f"{name}: its answer was cut short by {receipt.cut}"
            if context and asked and not receipt.is_for(seal(asked.digest), context):
                yield f"{name}: its answer is from an earlier text, source or options"
        elif file.remark and (answer := answer_name(name)):
            if (ask := folder.asks.get(answer)) and ask.file is file:
                if ask.waiting_for:
                    yield f"{name}: waiting for {ask.waiting_for}"
            elif not (file.remark == REFUSED and name in folder.problems):
                yield f"{name}: {_WORDING.get(file.remark, file.remark)}"
