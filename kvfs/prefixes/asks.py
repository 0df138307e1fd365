"""Asks: from opening the file to the finished answer."""

import errno
import stat
from contextlib import suppress

import trio

from kvfs.errors import UNEXPECTED, Busy, Failed, KvfsError, Overloaded, describe
from kvfs.files.tree import Access, Node
from kvfs.inputs import check, read_json, read_text
from kvfs.options import Options
from kvfs.prefixes.drafts import Drafts
from kvfs.prefixes.folder import Ask, Folder
from kvfs.prefixes.names import MAX_PENDING_ASKS, OPTIONS, answer_name
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.services import Services
from kvfs.runner.job import Report


def read_options(data: bytes) -> Options:
    text = read_text(data, OPTIONS)
    return check(Options, read_json(text, OPTIONS), OPTIONS) if text.strip() else Options()


class Asks:
    def __init__(self, services: Services, drafts: Drafts) -> None:
        self._services = services
        self._drafts = drafts
        self._pending: set[Ask] = set()

    def admit(self, folder: Folder, name: str) -> str | None:
        """The answer that writing this name would start, if any. Raises if it cannot start."""
        answer = answer_name(name)
        if answer is None or folder.live_prefix is None:
            return None
        if answer in folder.asks:
            raise Busy(f"{name} is still being answered")
        if len(self._pending) >= MAX_PENDING_ASKS:
            folder.report(
                name, f"{MAX_PENDING_ASKS} asks are pending: try again when some are done"
            )
            raise Overloaded(folder.problems[name])
        if (old := folder.directory.children.get(answer)) and old.is_directory:
            raise OSError(errno.EISDIR, f"{answer} is a directory")
        return answer

    def open(self, folder: Folder, name: str, access: Access) -> Ask | None:
        """Replace an ask's answer with a pending one. Every ask that is opened must be started."""
        if (answer := self.admit(folder, name)) is None:
            return None
        if folder.source:  # the ask must see what a reader of the source would
            self._drafts.save(folder.source)
            folder.refresh()
        if old := folder.directory.children.get(answer):
            self._services.tree.remove(old)
            self._services.announce(folder.directory, answer)
        folder.report(name, None)
        mode = stat.S_IFREG | access.mode & 0o666 | 0o600
        folder.asks[answer] = ask = Ask(name, access._replace(mode=mode))
        self._pending.add(ask)
        return ask

    def start(self, folder: Folder, ask: Ask, file: Node) -> None:
        self._services.spawn(self._run, folder, ask, self._drafts.content(file))

    async def _run(self, folder: Folder, ask: Ask, question: bytes) -> None:
        try:
            if not ask.answer.done:
                await self._answer(folder, ask, question)
        except (KvfsError, OSError) as error:
            folder.fail(ask, Failed(describe(error)))
        finally:
            self._pending.remove(ask)
            folder.fail(ask, Failed(UNEXPECTED))

    async def _answer(self, folder: Folder, ask: Ask, question: bytes) -> None:
        services, prefix = self._services, folder.live_prefix
        assert prefix is not None
        file = folder.directory.children.get(OPTIONS)
        options = read_options(self._drafts.content(file) if file else b"")
        name, source = prefix.source.name, services.tree.read(prefix.source)
        job = await trio.to_thread.run_sync(services.prompts.ask, name, source, question, options)
        await folder.end_copy()
        refill = await self._refill(prefix, ask)
        if ask.answer.done:
            return
        prefix.record.claim.hold.touch()
        ask.answer.attach(job)
        await services.runner.run(job)
        job.report.after(refill)
        if job.met_damage:
            await self._refill(prefix, ask)
        if not ask.answer.done:
            services.runner.counts.reused_tokens += job.report.reused_tokens
            prefix.note(job.report)
            await self._publish(folder, ask)

    async def _refill(self, prefix: Prefix, ask: Ask) -> Report:
        """Store what the prefix lacks, as far as there is room. A failed prefill must now pass."""
        report = Report()

        async def fill() -> None:
            nonlocal report
            await prefix.measure()
            if not prefix.ready:
                with suppress(OSError):  # a faulty disk leaves the answer uncached
                    report = await prefix.fill(
                        strict=prefix.record.error is not None, counted=False
                    )

        await ask.answer.unless_ended(fill)
        return report

    async def _publish(self, folder: Folder, ask: Ask) -> None:
        tree, name = self._services.tree, answer_name(ask.name)
        assert name is not None
        del folder.asks[name]
        file = tree.create(folder.directory, name, ask.access)
        tree.write(file, ask.answer.reply.message().content.encode())
        self._services.announce(folder.directory, name)
        await self._services.try_commit()
        ask.answer.end()
