"""An answer in the making, as asks and HTTP requests both see it."""

from collections.abc import Awaitable, Callable
from typing import Any

import trio

from kvfs.bell import Bell
from kvfs.chat.reply import Part, Reply
from kvfs.errors import Stopped
from kvfs.runner.generation import Generation
from kvfs.runner.job import Job, Request, Usage
from kvfs.runner.runner import Runner


class Answer:
    def __init__(self) -> None:
        self.job: Job | None = None
        self.done = False
        self.error: Exception | None = None
        self.dismissed = trio.Event()  # its reader has all of it, or has left
        self._changed = Bell()
        self._preparing = trio.CancelScope()

    @property
    def generation(self) -> Generation:
        assert self.job is not None and self.job.generation is not None
        return self.job.generation

    @property
    def reply(self) -> Reply:
        return self.generation.reply

    @property
    def usage(self) -> Usage:
        assert self.job is not None
        return self.job.usage

    @property
    def prompt_tokens(self) -> int:
        assert self.job is not None
        return len(self.job.chain)

    @property
    def cached_tokens(self) -> int:
        return min(self.usage.reused_tokens, self.prompt_tokens)

    @property
    def finish_reason(self) -> str | None:
        reason = self.usage.finish_reason
        return "tool_calls" if self.reply.calls and reason == "stop" else reason

    def counts(self) -> dict[str, Any]:
        """As OpenAI's chat completions give them."""
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.usage.generated_tokens,
            "total_tokens": self.prompt_tokens + self.usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def submit(self, runner: Runner, request: Request) -> Job:
        self.job = runner.submit(request, self._changed)
        return self.job

    async def parts_after(self, count: int) -> list[Part]:
        """Wait for more than `count` parts. An empty list is the end."""
        await self._changed.until(lambda: self.done or (self.job and self.reply.parts[count:]))
        if self.error:
            raise self.error
        return self.reply.parts[count:] if self.job else []

    async def wait(self) -> None:
        await self._changed.until(lambda: self.done)
        if self.error:
            raise self.error

    async def unless_ended(self, work: Callable[[], Awaitable[None]]) -> None:
        """Do something for this answer's sake, and give it up if the answer ends meanwhile."""
        if not self.done:
            with trio.CancelScope() as self._preparing:
                await work()

    def end(self, error: Exception | None = None) -> None:
        """Tell the readers. With an error, this also stops the work."""
        if not self.done:
            self.done, self.error = True, error
            self._changed.ring()
            self._preparing.cancel()
            if error and self.job:
                self.job.cancel()

    def dismiss(self) -> None:
        self.dismissed.set()
        self.end(Stopped("it was interrupted"))
