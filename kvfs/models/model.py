"""One model: how it reads, and what runs it.

It is known in steps, each taken when it is first needed: its facts, its fingerprint, its
vocabulary, and the probe's verdict. Only the last loads it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from os.path import realpath
from pathlib import Path
from typing import Any, TypeVar

import trio

from kvfs.bell import Bell
from kvfs.chat.template import Specials, Template, compiled, template_digest
from kvfs.engine.engine import Engine
from kvfs.engine.profile import Profile
from kvfs.engine.settings import Mode
from kvfs.engine.vocabulary import Vocabulary
from kvfs.errors import BadInput, KvfsError, describe
from kvfs.inputs import check, read_text
from kvfs.models.clocks import Clocks
from kvfs.models.preset import Preset
from kvfs.models.prompts import Prompts
from kvfs.models.rendering import Renderer
from kvfs.options import Options
from kvfs.runner.runner import Runner
from kvfs.store.keys import CHUNK_TOKENS, Fingerprint
from kvfs.store.store import Store

Made = TypeVar("Made")


class Model:
    def __init__(
        self,
        preset: Preset,
        profile: Profile,
        engine: Engine,
        runner: Runner,
        store: Store,
        clocks: Clocks,
    ) -> None:
        self.name, self.sampling, self.runner = preset.name, preset.sampling, runner
        self.file = realpath(preset.settings.model)
        self.is_twin = False  # an earlier model has the same file, and so perhaps the same state
        self._preset, self._profile, self._engine = preset, profile, engine
        self._store, self._clocks = store, clocks
        self._own_template = _read_template(preset.chat_template_file)
        self._prompts: Prompts | None = None
        self._failure: str | None = None
        # Threads that nothing else needs, since they may wait for a child.
        self._learning, self._checking = trio.CapacityLimiter(1), trio.CapacityLimiter(2)
        self._tokenizing = trio.CapacityLimiter(8)
        self._helpers_used: float | None = None
        self._helped = Bell()
        self._recognize_stored_state()

    # What is known

    @property
    def fingerprint(self) -> Fingerprint | None:
        return self._profile.fingerprint if self._profile.is_identified else None

    @property
    def is_probed(self) -> bool:
        return self._profile.verdict is not None

    @property
    def checkpointed(self) -> bool:
        return self._profile.layout.checkpointed

    @property
    def vocabulary(self) -> Vocabulary:
        """Of a model that has made a prompt."""
        return self._profile.vocabulary

    @cached_property
    def recommended(self) -> dict[str, Any]:
        """The options that its file recommends, if they are valid. Of a model that is known."""
        assert self._profile.facts is not None
        found: dict[str, Any] = {}
        for key, value in self._profile.facts.sampling.items():
            with suppress(BadInput):
                found |= check(Options, {key: value}, key).model_dump(exclude_unset=True)
        return found

    def recognizes(self, fingerprint: Fingerprint) -> bool:
        return self._profile.recognizes(fingerprint)

    def view(self, chat_source: str | None) -> str:
        """Names all that decides a source's keys: the fingerprint and, for a chat, the template."""
        if (fingerprint := self.fingerprint) is None:
            return f"? {self.name}"
        view = fingerprint.key.hex()
        view = f"{view} {chat_source} {self._template_digest}" if chat_source else view
        return f"{view} as {self.name}" if self.is_twin else view

    # Finding out

    async def context_size(self) -> int | None:
        """None if the file cannot be read."""
        with suppress(KvfsError, OSError):
            if self._profile.facts is None:
                await self._learn(self._profile.learn_facts)
            return self._profile.context_size
        return None

    async def identify(self) -> None:
        if not self._profile.is_identified:
            await self._learn(self._profile.identify)
            self._recognize_stored_state()

    async def prompts(self) -> Prompts:
        if self._prompts is None:
            await self.identify()
            prompts = await self._learn(self._make_prompts)
            self._prompts = self._prompts or prompts
        return self._prompts

    async def prepare(self) -> None:
        """Call before making a request that will compute."""
        await self.prompts()
        if not self.is_probed:
            await self.runner.wake()

    async def prompt(self, make: Callable[[Prompts], Made], options: Options | None = None) -> Made:
        prompts = await self.prompts()
        threads = self._checking if options and options.constrained else self._tokenizing
        try:
            return await trio.to_thread.run_sync(make, prompts, limiter=threads)
        finally:
            self._note_helpers()

    # Helpers

    async def dismiss_idle_helpers(self, seconds: float) -> None:
        """Those of a loaded model stay, and leave with it."""
        await self._helped.until(lambda: self._helpers_used is not None)
        await trio.sleep_until((used := self._helpers_used or 0) + seconds)
        if used == self._helpers_used:
            self._helpers_used = None
            await self.dismiss_helpers()

    async def dismiss_helpers(self) -> None:
        if not self._engine.is_alive:
            await trio.to_thread.run_sync(self._profile.dismiss_helpers)

    # Reports

    def summary(self) -> dict[str, Any]:
        profile, fingerprint = self._profile, self.fingerprint
        return {
            "loaded": self._engine.is_alive,
            "bytes": self._store.bytes_by_model[fingerprint] if fingerprint else 0,
            "fingerprint": fingerprint.key.hex() if fingerprint else None,
            "context_size": profile.context_size if profile.facts else None,
            "mode": profile.verdict.mode if profile.verdict else None,
            "notice": self._engine.notice,
            "error": self._failure or self._engine.failure,
        }

    async def description(self) -> dict[str, Any]:
        """What is not known without loading the model is None."""
        calls, profile = None, self._profile
        with suppress(KvfsError, OSError):
            if templates := (await self.prompts()).templates:
                calls = await self.prompt(lambda prompts: templates[-1].format.calls)
        summary, layout = self.summary(), profile.verdict
        checkpoint = layout and layout.checkpointed * layout.checkpoint_size(profile.context_size)
        return {
            "name": self.name,
            "architecture": profile.facts and profile.facts.architecture,
            "mode": summary["mode"],
            "context_size": summary["context_size"],
            "chunk_tokens": CHUNK_TOKENS,
            "chunk_bytes": layout and layout.chunk_size(CHUNK_TOKENS),
            "checkpoint_bytes": checkpoint,
            "parallel": 1 if summary["mode"] is Mode.WHOLE else profile.settings.parallel,
            "tool_calls": calls and calls.shape,
            "fingerprint": summary["fingerprint"],
            "settings": self.fingerprint and self.fingerprint.settings,
        }

    @property
    def pid(self) -> int | None:
        return self._engine.pid

    def counts(self) -> dict[str, Any]:
        runner = self.runner
        return {
            "engine_starts": self._engine.starts,
            **asdict(runner.counts),
            "running_jobs": runner.running,
            "waiting_jobs": len(runner.jobs) - runner.running,
        }

    @property
    def _template_sources(self) -> list[str]:
        facts, own = self._profile.facts, self._own_template
        assert facts is not None
        return [*filter(None, (facts.chat_template, facts.tool_template))] if own is None else [own]

    @cached_property
    def _template_digest(self) -> str:
        """A model's other template is told by its fingerprint."""
        sources, variables = self._template_sources, self._preset.chat_template_kwargs
        return template_digest(sources[-1], variables) if sources else ""

    def _make_prompts(self) -> Prompts:
        vocabulary = self._profile.vocabulary
        specials = Specials(vocabulary.controls, vocabulary.user_defined, vocabulary.turn_ends)
        defaults = {"bos_token": vocabulary.bos_text, "eos_token": vocabulary.eos_text}
        defaults |= self._preset.chat_template_kwargs
        templates = [Template(source, specials, defaults) for source in self._template_sources]
        return Prompts(self._profile, Renderer(self._profile, templates, self._clocks))

    async def _learn(self, work: Callable[[], Made]) -> Made:
        """Hashing can take minutes, so a caller may leave it to finish alone."""
        try:
            made = await trio.to_thread.run_sync(
                work, abandon_on_cancel=True, limiter=self._learning
            )
        except (KvfsError, OSError) as error:
            self._failure = describe(error)
            raise
        finally:
            self._note_helpers()
        self._failure = None
        return made

    def _note_helpers(self) -> None:
        self._helpers_used = trio.current_time()
        self._helped.ring()

    def _recognize_stored_state(self) -> None:
        for fingerprint in self._store.bytes_by_model:
            self.recognizes(fingerprint)


def _read_template(path: str | None) -> str | None:
    if path is None:
        return None
    compiled(source := read_text(Path(path).read_bytes(), path))
    return source
