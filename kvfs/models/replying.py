"""How a prompt's reply is read, and what the sampler holds it to."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from kvfs.chat.format import Format
from kvfs.chat.grammar import Start, answering, calling, not_calling
from kvfs.chat.reply import Reply, Tools
from kvfs.chat.schemas import Schema
from kvfs.engine.vocabulary import Vocabulary
from kvfs.guide import Budget, Guide
from kvfs.options import Options


class ToolUse(NamedTuple):
    """What a request allows the model to do with its tools."""

    allowed: bool = True
    required: bool = False
    name: str | None = None
    several: bool = True


class Offer(NamedTuple):
    """The tools that a reply may be meant for."""

    schemas: Mapping[str, Schema]
    use: ToolUse
    new_id: Callable[[], str]


def reply_for(form: Format, prompt: str, options: Options, offer: Offer | None) -> Reply:
    tools = None
    if offer and offer.use.allowed:
        tools = Tools(offer.schemas, offer.new_id, None if offer.use.several else 1)
    return Reply(form, tools, options.stop, is_reasoning=form.frame.is_open(prompt))


def guide_for(
    form: Format,
    prompt: str,
    options: Options,
    offer: Offer | None,
    limit: int,
    vocabulary: Vocabulary,
) -> Guide | None:
    """None where a user's grammar governs, or there is nothing to add to a schema."""
    frame, schema, grammars = form.frame, options.json_schema, []
    start = Start(frame.is_open(prompt), frame.may_think(prompt))
    required = bool(offer and offer.use.required)
    if options.grammar is not None:
        return None
    if offer and offer.use.allowed:
        tools = {n: one for n, one in offer.schemas.items() if offer.use.name in (None, n)}
        must = required or schema is not None  # or else the answer is the schema's
        grammars.append(calling(form, start, tools, required=must, several=offer.use.several))
    elif offer and schema is None:
        grammars.append(not_calling(form, start, offer.schemas))
    if schema is not None and not required and (grammars or any(start) or frame.says):
        grammars.append(answering(form, start, schema))
    budget = None
    if any(start) and (required or schema is not None):
        ends = [frame.thought, *(form.triggers if offer else ())]
        closing = vocabulary.continuation(frame.thought)
        budget = Budget(max(limit // 2, 1), "" if start.is_open else frame.thinks, ends, closing)
    return Guide(grammars, form.markers, budget) if grammars else None
