"""Running a request, and keeping its conversation in /auto."""

import re
import secrets
import stat
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import trio

from kvfs.chat.messages import Conversation
from kvfs.conversations.exchanges import Exchange, chat_exchange, text_exchange
from kvfs.conversations.threads import Threads
from kvfs.errors import UNEXPECTED, Failed, KvfsError, Overloaded, Stopped, describe
from kvfs.files.node import Access, Node
from kvfs.files.tree import Change, Tree
from kvfs.models.model import Model
from kvfs.models.prompts import Prompts, Reading, ToolUse
from kvfs.names import AUTO, MAX_FILE_BYTES
from kvfs.options import Options
from kvfs.prefixes.prefills import Prefill
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.registry import Prefixes
from kvfs.runner.answer import Answer
from kvfs.runner.claim import Claim
from kvfs.runner.job import Job, Request
from kvfs.store.store import Store
from kvfs.tasks import Tasks
from kvfs.tokens import as_tokens

MAX_REQUESTS = 256
_SHOWN_AFTER_SECONDS = 1  # a request that runs this long gets its directory early
_TITLE_LENGTH = 40

# Describes a request, with its reply or without.
Recount = Callable[[Request, bool], Exchange]


class Conversations:
    def __init__(
        self, tree: Tree, store: Store, model: Model, prefixes: Prefixes, tasks: Tasks
    ) -> None:
        self._tree, self._store, self._model = tree, store, model
        self._prefixes, self._tasks = prefixes, tasks
        self._answers: set[Answer] = set()
        self._threads = Threads(_is_open)
        self._enter(tree.root)
        tree.follow(self._follow)
        tasks.repeat(self._follow_an_eviction)

    async def chat(self, conversation: Conversation, options: Options, use: ToolUse) -> Answer:
        make = partial(Prompts.chat, conversation=conversation, options=options, use=use)
        return await self._start(make, options, partial(chat_exchange, conversation))

    async def complete(self, prompt: str | list[int], options: Options) -> Answer:
        text = prompt if isinstance(prompt, str) else None
        given = prompt if isinstance(prompt, str) else as_tokens(prompt)
        make = partial(Prompts.completion, prompt=given, options=options)
        recount = partial(text_exchange, text, self._model.vocabulary)
        return await self._start(make, options, recount)

    def stop(self) -> None:
        for answer in self._answers:
            answer.end(Stopped("kvfs is stopping"))

    # A request

    async def _start(
        self, make: Callable[[Prompts], Request], options: Options, recount: Recount
    ) -> Answer:
        if len(self._answers) >= MAX_REQUESTS:
            raise Overloaded(f"{MAX_REQUESTS} requests are running or queued: try again shortly")
        self._answers.add(answer := Answer())
        try:
            request = await self._model.prompt(make, options)
            if self._tasks.stopping:
                raise Stopped("kvfs is stopping")
        except BaseException:
            self._answers.remove(answer)
            raise
        request = replace(request, claim=Claim(self._store))
        self._model.runner.stake_out(request)
        job = answer.submit(self._model.runner, request)
        self._tasks.spawn(self._serve, answer, job, recount)
        return answer

    async def _serve(self, answer: Answer, job: Job, recount: Recount) -> None:
        assert job.claim is not None
        # The last turn's short chunk, which this turn relies on until it has stored its own.
        borrowed = self._store.hold(
            blob.key for blob in self._store.index.match(job.chain).chunks[-1:]
        )
        try:
            await self._until_generated(answer, job, recount)
            prefix = self._remember(job, recount(job.request, answer.error is None))
            answer.end()
            if prefix:
                await self._settle(prefix, answer, job)
        finally:
            answer.end(Failed(UNEXPECTED))
            self._answers.remove(answer)
            job.claim.release()
            borrowed.release()

    async def _until_generated(self, answer: Answer, job: Job, recount: Recount) -> None:
        try:
            with trio.move_on_after(_SHOWN_AFTER_SECONDS):
                return await job.wait()
            if prefix := self._remember(job, recount(job.request, False)):
                self._tasks.spawn(prefix.measure)
            await job.wait()
        except KvfsError as error:
            answer.end(error)
        except OSError as error:
            answer.end(Failed(describe(error)))

    # Its directory

    def _remember(self, job: Job, exchange: Exchange) -> Prefix | None:
        """Write an exchange to its conversation's directory, making one if it is new."""
        tree = self._tree
        auto = tree.root.children.get(AUTO) or tree.create(
            tree.root, AUTO, Access.own(stat.S_IFDIR | 0o700)
        )
        if not auto.is_directory or len(exchange.source) > MAX_FILE_BYTES:
            return None
        prefix, thread = self._threads.find(exchange)
        if thread is None:
            return None
        with tree.at_once():
            if prefix is None:
                name, access = _name(exchange.title, auto), Access.own(stat.S_IFREG | 0o644)
                directory = tree.create(auto, name, Access.own(stat.S_IFDIR | 0o755))
            else:
                directory, access = prefix.directory, prefix.source.access
                self._threads.forget(prefix)
                tree.remove(prefix.source)  # whoever is reading it keeps the last turn, whole
            tree.write(tree.create(directory, exchange.name, access), exchange.source)
        prefix = self._prefixes.get(directory)
        assert prefix is not None
        self._threads.record(prefix, thread)
        prefix.record.ids = exchange.ids
        prefix.record_use(job.usage)
        return prefix

    async def _settle(self, prefix: Prefix, answer: Answer, job: Job) -> None:
        """Store the finished turn in the form that the client's next request will have."""
        assert job.claim is not None
        if job.position < len(job.chain):  # cut short: only keep what it had finished
            reading = await prefix.read()
            if isinstance(reading, Reading):
                prefix.stake_out(reading)
        else:
            prefix.claim.inherit(job.claim)
            tidy = Prefill(
                strict=False,
                unattended=True,
                reply_left=answer.dismissed,
                marks=[job.request.final],
                counted=False,
            )
            await self._prefixes.prefills.start(prefix, tidy).done.wait()
        self._remove_if_bare(prefix)

    async def _follow_an_eviction(self) -> None:
        prefix = await self._store.evicted.receive()
        assert isinstance(prefix, Prefix)
        self._remove_if_bare(prefix)

    def _remove_if_bare(self, prefix: Prefix) -> None:
        """Remove a conversation that has no chunk of its own, unless it holds a user's work."""
        if self._prefixes.prefills.get(prefix) or not _is_open(prefix):
            return
        unedited = any(r.thread and r.source == prefix.extent for r in prefix.records)
        alone = [*prefix.directory.children.values()] == [prefix.source]
        if unedited and alone and not prefix.has_own_chunk:
            with self._tree.at_once():
                self._tree.remove(prefix.source)
                self._tree.remove(prefix.directory)

    def _follow(self, change: Change) -> None:
        if change.relinked and change.node and change.node.is_directory and change.node.exists:
            self._enter(change.node)

    def _enter(self, directory: Node) -> None:
        """Its prefixes have new paths, which may be in /auto."""
        for prefix in self._prefixes.below(directory):
            if prefix.record.thread and prefix.in_auto:
                self._threads.enter(prefix)


def _is_open(prefix: Prefix) -> bool:
    """Whether a prefix is the daemon's to change: in /auto, and not being edited."""
    return prefix.has_source and prefix.in_auto and not prefix.is_being_edited


def _name(title: str, auto: Node) -> str:
    words = "-".join(re.findall(r"[^\W_]+", title[: 4 * _TITLE_LENGTH].lower()))
    while True:
        name = f"{words[:_TITLE_LENGTH].rstrip('-') or 'chat'}-{secrets.token_hex(2)}"
        if name not in auto.children:
            return name
