"""HTTP requests, and the directory under /auto that each conversation leaves."""

import os
import re
import secrets
import stat
from collections.abc import Callable
from functools import partial

import trio

from kvfs.chat.messages import Conversation
from kvfs.errors import UNEXPECTED, Failed, KvfsError, Overloaded, Stopped
from kvfs.files.tree import Access, Node
from kvfs.options import Options
from kvfs.prefixes.answers import Answer
from kvfs.prefixes.exchanges import Exchange, chat_exchange, text_exchange
from kvfs.prefixes.folders import Folders
from kvfs.prefixes.names import AUTO, MAX_FILE_BYTES
from kvfs.prefixes.prefix import Prefill, Prefix
from kvfs.prefixes.prompts import Reading, ToolUse
from kvfs.prefixes.services import Services
from kvfs.prefixes.threads import Threads
from kvfs.runner.claim import Claim
from kvfs.runner.job import Job
from kvfs.store.keys import Kind
from kvfs.tokens import as_tokens

MAX_REQUESTS = 256
_SHOWN_AFTER_SECONDS = 1  # a request that runs this long gets its directory early
_TITLE_LENGTH = 40

# Describes a request, with its reply or without.
Describe = Callable[[Job, bool], Exchange]


class Conversations:
    def __init__(self, services: Services, folders: Folders) -> None:
        self.answers: set[Answer] = set()
        self._services = services
        self._folders = folders
        self._threads = Threads(self._is_open)
        for prefix in folders.prefixes_in(services.tree.root):
            self.placed(prefix)

    async def chat(self, conversation: Conversation, options: Options, use: ToolUse) -> Answer:
        prepare = partial(self._services.prompts.chat, conversation, options, use)
        return await self._start(prepare, partial(chat_exchange, conversation))

    async def complete(self, prompt: str | list[int], options: Options) -> Answer:
        text = prompt if isinstance(prompt, str) else None
        given = prompt if isinstance(prompt, str) else as_tokens(prompt)
        prepare = partial(self._services.prompts.completion, given, options)
        vocabulary = self._services.runner.engine.vocabulary
        return await self._start(prepare, partial(text_exchange, text, vocabulary))

    def placed(self, prefix: Prefix) -> None:
        """A prefix has a new path, which may be in /auto."""
        if prefix.record.thread and prefix.in_auto:
            self._threads.enter(prefix)

    def evicted(self, prefix: Prefix) -> None:
        """Remove a conversation that has no chunk of its own, unless it holds a user's work."""
        directory, records = prefix.directory, prefix.records
        if prefix.prefill or not self._is_open(prefix):
            return
        unedited = any(record.thread and record.source == prefix.extent for record in records)
        if not unedited or [*directory.children.values()] != [prefix.source]:
            return
        blobs = (blob for record in records for blob in prefix.blobs(record))
        if self._folders[directory].asks or any(
            blob.label.kind is Kind.CHUNK and prefix.owns(blob) for blob in blobs
        ):
            return
        assert directory.parent is not None
        self._services.announce(directory.parent, directory.name)
        self._services.tree.remove(prefix.source)
        self._folders.remove(directory)

    async def _start(self, prepare: Callable[[], Job], describe: Describe) -> Answer:
        if len(self.answers) >= MAX_REQUESTS:
            raise Overloaded(f"{MAX_REQUESTS} requests are running or queued: try again shortly")
        self.answers.add(answer := Answer())
        try:
            answer.attach(job := await trio.to_thread.run_sync(prepare))
            if self._services.stopping:
                raise Stopped("kvfs is stopping")
        except BaseException:
            self.answers.remove(answer)
            raise
        self._services.spawn(self._serve, answer, job, describe)
        return answer

    async def _serve(self, answer: Answer, job: Job, describe: Describe) -> None:
        store = self._services.store
        job.claim = Claim(store.hold())
        # The last turn's short chunk, which this turn relies on until it has stored its own.
        borrowed = store.hold(blob.key for blob in store.index.match(job.chain).chunks[-1:])
        try:
            await self._run(answer, job, describe)
            exchange = describe(job, answer.error is None)
            prefix = self._remember(job, exchange)
            answer.end()
            if prefix:
                await self._settle(prefix, job)
        finally:
            answer.end(Failed(UNEXPECTED))
            self.answers.remove(answer)
            job.claim.release()
            borrowed.release()

    async def _run(self, answer: Answer, job: Job, describe: Describe) -> None:
        async def show_early() -> None:
            await trio.sleep(_SHOWN_AFTER_SECONDS)
            if prefix := self._remember(job, describe(job, False)):
                await prefix.measure()

        runner = self._services.runner
        async with trio.open_nursery() as nursery:
            nursery.start_soon(show_early)
            try:
                runner.claim(job)
                await runner.run(job)
            except KvfsError as error:
                answer.end(error)
            nursery.cancel_scope.cancel()
        runner.counts.reused_tokens += job.report.reused_tokens

    def _remember(self, job: Job, exchange: Exchange) -> Prefix | None:
        """Write an exchange to its conversation's directory, making one if it is new."""
        tree, auto = self._services.tree, self._auto()
        if not auto.is_directory or len(exchange.source) > MAX_FILE_BYTES:
            return None
        prefix, thread = self._threads.find(exchange)
        if thread is None:
            return None
        if prefix is None:
            directory = tree.create(auto, _name(exchange.title, auto), _own(stat.S_IFDIR | 0o755))
            access = _own(stat.S_IFREG | 0o644)
            self._services.announce(auto, directory.name)
        else:
            directory, access = prefix.directory, prefix.source.access
            self._threads.forget(prefix)
            tree.remove(prefix.source)  # whoever is reading it keeps the last turn, whole
        source = tree.create(directory, exchange.name, access)
        tree.write(source, exchange.source)
        self._services.announce(directory, source.name)
        prefix = self._folders.changed(directory, source.name).prefix
        assert prefix is not None
        self._threads.record(prefix, thread)
        prefix.record.ids = exchange.ids
        prefix.note(job.report)
        return prefix

    async def _settle(self, prefix: Prefix, job: Job) -> None:
        """Store the finished turn in the form that the client's next request will have."""
        assert job.claim is not None
        if job.position < len(job.chain):  # cut short: only keep what it had finished
            reading = await prefix.read()
            if isinstance(reading, Reading):
                prefix.claim(reading)
        else:
            prefix.record.claim.inherit(job.claim)
            tidy = Prefill(False, unattended=True, patient=True, marks=[job.final], counted=False)
            await prefix.start(tidy).done.wait()
        self.evicted(prefix)

    def _is_open(self, prefix: Prefix) -> bool:
        """Whether a prefix is the daemon's to change: in /auto, and not being edited."""
        in_place = prefix.has_source and prefix.in_auto
        return in_place and not self._folders[prefix.directory].is_being_edited

    def _auto(self) -> Node:
        tree = self._services.tree
        if AUTO not in tree.root.children:
            tree.create(tree.root, AUTO, _own(stat.S_IFDIR | 0o700))
            self._services.announce(tree.root, AUTO)
        return tree.root.children[AUTO]


def _own(mode: int) -> Access:
    return Access(mode, os.getuid(), os.getgid())


def _name(title: str, auto: Node) -> str:
    words = "-".join(re.findall(r"[^\W_]+", title[: 4 * _TITLE_LENGTH].lower()))
    while True:
        name = f"{words[:_TITLE_LENGTH].rstrip('-') or 'chat'}-{secrets.token_hex(2)}"
        if name not in auto.children:
            return name
