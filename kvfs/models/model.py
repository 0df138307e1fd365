"""One model: how it reads, what runs it, and where its state is shared."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any, TypeVar

import trio

from kvfs.chat.template import Template
from kvfs.engine.engine import Engine
from kvfs.engine.settings import Mode
from kvfs.models.prompts import Prompts
from kvfs.options import Options
from kvfs.runner.runner import Runner
from kvfs.store.keys import CHUNK_TOKENS, Key
from kvfs.store.remote import Remote, RemoteCounts

Made = TypeVar("Made")


class Model:
    def __init__(
        self,
        engine: Engine,
        runner: Runner,
        template: Template | None,
        remote: Remote | None = None,
        *,
        shares_auto: bool = False,
    ) -> None:
        self.name, self.fingerprint = engine.model.name, engine.fingerprint
        self.vocabulary, self.checkpointed = engine.vocabulary, engine.layout.checkpointed
        self.runner = runner
        self.prompts = Prompts(engine, template)
        self.has_remote = remote is not None
        self._engine, self._template, self._remote = engine, template, remote
        self._shares_auto = shares_auto
        self._tokenizing, self._checking = trio.CapacityLimiter(8), trio.CapacityLimiter(2)

    def view(self, chat_source: str | None) -> str:
        """Names all that decides a source's keys: the model and, for a chat, the template."""
        view, digest = self.fingerprint.key.hex(), self._template.digest if self._template else ""
        return f"{view} {chat_source} {digest}" if chat_source else view

    async def prompt(self, make: Callable[[Prompts], Made], options: Options | None = None) -> Made:
        """Use the prompts, on threads that nothing else needs: they may wait for a child."""
        threads = self._checking if options and options.constrained else self._tokenizing
        return await trio.to_thread.run_sync(make, self.prompts, limiter=threads)

    def share(self, keys: Iterable[Key], readers: int, *, in_auto: bool) -> None:
        if self._remote and (self._shares_auto or not in_auto):
            self._remote.share(keys, readers)

    def description(self) -> dict[str, Any]:
        facts, layout = self._engine.model, self._engine.layout
        family = self._template.family if self._template else None
        return {
            "name": facts.name,
            "architecture": facts.architecture,
            "mode": layout.mode,
            "context_size": facts.context_size,
            "chunk_tokens": CHUNK_TOKENS,
            "chunk_bytes": layout.chunk_size(CHUNK_TOKENS),
            "checkpoint_bytes": layout.checkpointed * layout.checkpoint_size(facts.context_size),
            "parallel": 1 if layout.mode is Mode.WHOLE else self._engine.settings.parallel,
            "tool_calls": family.name if family else None,
            "fingerprint": self.fingerprint.key.hex(),
            "settings": self.fingerprint.settings,
        }

    def counts(self) -> dict[str, Any]:
        runner, remote = self.runner, self._remote
        return {
            "engine_pid": self._engine.pid,
            "engine_starts": self._engine.starts,
            **asdict(runner.counts),
            "running_jobs": runner.running,
            "waiting_jobs": len(runner.jobs) - runner.running,
            **asdict(remote.counts if remote else RemoteCounts()),
            "remote_pending_uploads": remote.pending_uploads if remote else 0,
        }
