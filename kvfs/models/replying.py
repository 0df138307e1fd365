"""How a prompt's reply is read, and what the sampler holds it to."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Self

from kvfs.chat.format import Format
from kvfs.chat.grammar import Start, answering, calling, not_calling
from kvfs.chat.messages import Conversation
from kvfs.chat.reply import Reply, Tools
from kvfs.chat.schemas import Schema, part
from kvfs.chat.template import Template
from kvfs.engine.vocabulary import Vocabulary
from kvfs.errors import BadInput
from kvfs.guide import Budget, Guide
from kvfs.options import NamedTool, Options, ToolChoice


class ToolUse(NamedTuple):
    """What a request allows the model to do with its tools."""

    allowed: bool = True
    required: bool = False
    names: Collection[str] | None = None
    several: bool = True

    @classmethod
    def of(cls, mode: str, several: bool, names: Collection[str] | None = None) -> Self:
        """`mode` is none, auto or required."""
        return cls(mode != "none" and names != [], mode == "required", names, several)

    @classmethod
    def chosen(cls, choice: ToolChoice | None, several: bool = True) -> Self:
        if isinstance(choice, NamedTool):
            return cls.only(choice.function.name)
        return cls.of(choice or "auto", several)

    @classmethod
    def only(cls, name: str) -> Self:
        return cls.of("required", several=False, names=[name])


class Wish(NamedTuple):
    """What a request wants of a reply, besides its options."""

    use: ToolUse = ToolUse()
    goes_on: bool = False  # from the last message, which is the assistant's
    most_reasoning: int | None = None
    calls_apart: bool = True  # where they have no other place, they stay in the text


class Offer(NamedTuple):
    """The tools that a reply may be meant for."""

    schemas: Mapping[str, Schema]
    use: ToolUse
    new_id: Callable[[], str]


def offer_for(template: Template, conversation: Conversation, use: ToolUse) -> Offer | None:
    if not conversation.tools:
        if use.required:
            raise BadInput("tool_choice asks for a call, but there are no tools", "tool_choice")
        return None
    if template.format.calls is None:
        if use.allowed:
            raise BadInput(
                "tools: this model's chat template does not show how a call is written: "
                "give --chat-template-file one that does"
            )
        if not template.takes_tools:
            conversation.tools = None  # it could neither read them nor call them
        return None
    functions = [tool["function"] for tool in conversation.tools]
    schemas = {one["name"]: part(one, "parameters") or {"properties": {}} for one in functions}
    if unknown := [name for name in use.names or () if name not in schemas]:
        raise BadInput(f"tool_choice: there is no tool named {unknown[0]}", "tool_choice")
    return Offer(schemas, use, template.new_call_id)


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
    wish: Wish,
    limit: int,
    vocabulary: Vocabulary,
) -> Guide | None:
    """None where a user's grammar governs, or there is nothing to add to a schema."""
    frame, schema, grammars = form.frame, options.json_schema, []
    start = Start(frame.is_open(prompt), frame.may_think(prompt) and not wish.goes_on, wish.goes_on)
    required, reasons = wish.use.required, start.is_open or start.may_think
    if options.grammar is not None:
        return None
    if wish.goes_on and (required or schema is not None):
        raise BadInput("a reply that goes on from the last message cannot be a schema or a call")
    if offer and offer.use.allowed:
        names = offer.use.names or offer.schemas
        tools = {name: one for name, one in offer.schemas.items() if name in names}
        must = required or schema is not None  # or else the answer is the schema's
        grammars.append(calling(form, start, tools, required=must, several=offer.use.several))
    elif offer and schema is None:
        grammars.append(not_calling(form, start, offer.schemas))
    if schema is not None and not required and (grammars or reasons or frame.says):
        grammars.append(answering(form, start, schema))
    half = max(limit // 2, 1) if required or schema is not None else None
    budget = None
    if reasons and (most := min(filter(None, (half, wish.most_reasoning)), default=None)):
        ends = [frame.thought, *(form.triggers if offer else ())]
        closing = vocabulary.continuation(frame.thought)
        budget = Budget(most, "" if start.is_open else frame.thinks, ends, closing)
    return Guide(grammars, form.markers, budget) if grammars or budget else None
