"""Generating the answer to an ask."""

from contextlib import suppress
from dataclasses import replace

from pydantic_core import to_json

from kvfs.errors import BadInput, Failed
from kvfs.inputs import without_nulls
from kvfs.models.model import Model
from kvfs.models.sources import Files
from kvfs.namespace.ask import Ask
from kvfs.namespace.folder import Folder
from kvfs.options import Options
from kvfs.prefixes.view import View
from kvfs.runner.answer import Answer
from kvfs.runner.generation import Generation
from kvfs.runner.job import Usage


async def generate(folder: Folder, ask: Ask, source: Files, model: Model, options: Options) -> str:
    """Returns when `ask.answer` is complete or was ended, with the limit that cut it, if any."""
    await ask.answer.unless_ended(model.prepare)
    if ask.answer.done or (prefix := folder.live_prefix) is None:
        return ""
    assert ask.question is not None
    if options.wants_odds and options.format != "json":
        raise BadInput('logprobs needs "format": "json"')
    view, arguments = prefix.view_for(model), (source, ask.question, options)
    request = await model.prompt(lambda prompts: prompts.ask(*arguments, kept=ask.is_say), options)
    refill = await _refill(folder, view, ask)
    if ask.answer.done:
        return ""
    view.claim.touch()
    # The prefix's record outlasts the ask and has other readers, so it may quote only the source.
    job = ask.answer.submit(model.runner, replace(request, after=refill, quotable=False))
    await job.wait()
    if job.met_damage:
        await _refill(folder, view, ask)
    if ask.answer.done:
        return ""
    view.record_use(job.usage)
    assert request.generation is not None
    return _cut(request.generation, options, strict=ask.is_say or options.format == "text")


def content_of(answer: Answer, model: Model, options: Options) -> bytes:
    """Of the answer's file."""
    message, generation = answer.reply.message(), answer.generation
    if options.format == "text":
        return message.content.encode()
    fields = {
        "content": message.content,
        "reasoning": message.reasoning_content,
        "tool_calls": message.tool_calls or [],
        "finish_reason": answer.finish_reason,
        "usage": answer.counts(),
        "model": model.name,
    }
    extras = {"choices": generation.probabilities, "logprobs": generation.odds}
    return to_json(fields | without_nulls(extras)) + b"\n"


async def _refill(folder: Folder, view: View, ask: Ask) -> Usage:
    """Store what the prefix lacks, as far as there is room. A failed prefill must now pass."""
    usage = Usage()

    async def fill() -> None:
        nonlocal usage
        if not view.ready:
            with suppress(OSError):  # a faulty disk leaves the answer uncached
                usage = await folder.fill(view, strict=view.record.error is not None, counted=False)

    await ask.answer.unless_ended(fill)
    return usage


def _cut(generation: Generation, options: Options, *, strict: bool) -> str:
    """Where it has no finish_reason to show, an answer that is of no use as it is must fail."""
    limit = ""
    if generation.finish_reason == "length":
        limit = "max_tokens" if len(generation.tokens) >= options.max_tokens else "ctx_size"
    if not strict:
        return limit
    reached = f"reached {limit or 'a stop'}"
    if generation.reply.is_reasoning:
        raise Failed(f"the reply {reached} inside its reasoning, so there is no answer")
    if generation.reply.has_broken_call:
        raise Failed(f"the reply {reached} inside a call")
    if generation.is_malformed:
        form = "grammar" if options.json_schema is None else "json_schema"
        raise Failed(f"the answer {reached} before it was whole by its {form}")
    return limit
