"""Generating the answer to an ask."""

from contextlib import suppress
from dataclasses import replace

import trio

from kvfs.errors import Failed
from kvfs.options import Options
from kvfs.prefixes.answers import Ask
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.services import Services
from kvfs.runner.generation import Generation
from kvfs.runner.job import Report


async def generate(
    services: Services, prefix: Prefix, ask: Ask, source: bytes, options: Options
) -> str:
    """Returns when `ask.answer` is complete or was ended, with the limit that cut it, if any."""
    assert ask.question is not None
    arguments = prefix.source.name, source, ask.question, options
    job = await trio.to_thread.run_sync(services.prompts.ask, *arguments)
    refill = await _refill(prefix, ask)
    if ask.answer.done:
        return ""
    prefix.record.claim.hold.touch()
    ask.answer.attach(job)
    await services.runner.run(job)
    # The prefix's record outlasts the ask and has other readers, so it may quote only the source.
    job.report.miss = job.report.miss and replace(job.report.miss, text="")
    job.report.after(refill)
    if job.met_damage:
        await _refill(prefix, ask)
    if ask.answer.done:
        return ""
    services.runner.counts.reused_tokens += job.report.reused_tokens
    prefix.note(job.report)
    assert job.generation is not None
    return _cut(job.generation, options)


async def _refill(prefix: Prefix, ask: Ask) -> Report:
    """Store what the prefix lacks, as far as there is room. A failed prefill must now pass."""
    report = Report()

    async def fill() -> None:
        nonlocal report
        await prefix.measure()
        if not prefix.ready:
            with suppress(OSError):  # a faulty disk leaves the answer uncached
                report = await prefix.fill(strict=prefix.record.error is not None, counted=False)

    await ask.answer.unless_ended(fill)
    return report


def _cut(generation: Generation, options: Options) -> str:
    """A file has no finish_reason, so an answer that is of no use as it is must fail."""
    limit = ""
    if generation.finish_reason == "length":
        limit = "max_tokens" if len(generation.tokens) >= options.max_tokens else "ctx_size"
    reached = f"reached {limit or 'a stop'}"
    if generation.reply.is_reasoning:
        raise Failed(f"the reply {reached} inside its reasoning, so there is no answer")
    if generation.is_malformed:
        form = "grammar" if options.json_schema is None else "json_schema"
        raise Failed(f"the answer {reached} before it was whole by its {form}")
    return limit
