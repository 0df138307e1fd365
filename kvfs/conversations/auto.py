"""Running a request, and keeping its conversation in /auto."""

import json
import stat
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

import trio

from kvfs.conversations.chats import Chat
from kvfs.conversations.exchanges import Exchange, text_exchange
from kvfs.conversations.recall import Recall
from kvfs.conversations.threads import Threads, cues_of
from kvfs.conversations.titles import directory_name
from kvfs.errors import UNEXPECTED, Failed, KvfsError, Overloaded, Stopped, describe
from kvfs.files.database import digest
from kvfs.files.node import Access, Node
from kvfs.files.tree import Change, Tree
from kvfs.models.model import Model
from kvfs.models.models import Models
from kvfs.models.prompts import Reading
from kvfs.names import AUTO, MAX_FILE_BYTES, OPTIONS, SOURCES
from kvfs.options import Options
from kvfs.prefixes.log import Log
from kvfs.prefixes.options_file import chosen_model
from kvfs.prefixes.prefills import Prefill
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.registry import Prefixes
from kvfs.prefixes.view import View
from kvfs.runner.answer import Answer
from kvfs.runner.claim import Claim
from kvfs.runner.job import Job, Request
from kvfs.store.store import Store
from kvfs.tasks import Tasks
from kvfs.tokens import as_tokens

MAX_REQUESTS = 256
_SHOWN_AFTER_SECONDS = 1  # a request that runs this long gets its directory early
_DEFAULTS = {"temperature": 1, "max_tokens": 2**31 - 1}  # those of the APIs, and not of the files
_FILE = Access.own(stat.S_IFREG | 0o644)

# Describes a request, with its reply or without.
Recount = Callable[[Request, bool], Exchange]
Prepare = Callable[[Options], Awaitable[tuple[Request, Recount]]]


class Conversations:
    def __init__(
        self, tree: Tree, store: Store, models: Models, prefixes: Prefixes, tasks: Tasks, log: Log
    ) -> None:
        self._log = log
        self._tree, self._store, self._models = tree, store, models
        self._prefixes, self._tasks = prefixes, tasks
        self._answers: set[Answer] = set()
        self._threads = Threads(_is_open)
        self._recall = Recall(tree, self._threads)
        self._enter(tree.root)
        tree.follow(self._follow)
        tasks.repeat(self._follow_an_eviction)

    async def chat(self, model: Model, chat: Chat, options: Options) -> Answer:
        async def prepare(options: Options) -> tuple[Request, Recount]:
            sent, read = await self._recall.recalled(chat)
            request = await model.prompt(
                lambda prompts: prompts.chat(read.conversation, options, read.wish), options
            )
            return request, partial(sent.exchange, read.conversation)

        return await self._start(model, prepare, options)

    async def count(self, model: Model, chat: Chat) -> int:
        _, read = await self._recall.recalled(chat)
        return await model.prompt(lambda prompts: prompts.count(read.conversation, read.wish))

    async def complete(self, model: Model, prompt: str | list[int], options: Options) -> Answer:
        text = prompt if isinstance(prompt, str) else None
        given = prompt if isinstance(prompt, str) else as_tokens(prompt)

        async def prepare(options: Options) -> tuple[Request, Recount]:
            request = await model.prompt(
                lambda prompts: prompts.completion(given, options), options
            )
            return request, partial(text_exchange, text, model.vocabulary)

        return await self._start(model, prepare, options)

    def note_refusal(self, error: Exception) -> None:
        self._log.add("request", None, error=error)

    def stop(self) -> None:
        for answer in self._answers:
            answer.end(Stopped("kvfs is stopping"))

    # A request

    async def _start(self, model: Model, prepare: Prepare, options: Options) -> Answer:
        if len(self._answers) >= MAX_REQUESTS:
            raise Overloaded(f"{MAX_REQUESTS} requests are running or queued: try again shortly")
        self._answers.add(answer := Answer())
        try:
            await model.prepare()
            request, recount = await prepare(
                options.over(_DEFAULTS | model.recommended | model.sampling)
            )
            if self._tasks.stopping:
                raise Stopped("kvfs is stopping")
        except BaseException:
            self._answers.remove(answer)
            raise
        request = replace(request, claim=Claim(self._store))
        model.runner.stake_out(request)
        job = answer.submit(model.runner, request)
        self._tasks.spawn(self._serve, model, answer, job, recount)
        return answer

    async def _serve(self, model: Model, answer: Answer, job: Job, recount: Recount) -> None:
        assert job.claim is not None
        # The last turn's short chunk, which this turn relies on until it has stored its own.
        borrowed = self._store.hold(
            blob.key for blob in self._store.index.match(job.chain).chunks[-1:]
        )
        try:
            await self._until_generated(model, answer, job, recount)
            view = self._remember(model, job, recount(job.request, answer.error is None))
            directory = view.prefix.directory if view else None
            self._log.add("request", directory, None, model.name, job, answer.error)
            answer.end()
            if view:
                await self._settle(view, answer, job)
        finally:
            answer.end(Failed(UNEXPECTED))
            self._answers.remove(answer)
            job.claim.release()
            borrowed.release()

    async def _until_generated(
        self, model: Model, answer: Answer, job: Job, recount: Recount
    ) -> None:
        try:
            with trio.move_on_after(_SHOWN_AFTER_SECONDS):
                return await job.wait()
            if view := self._remember(model, job, recount(job.request, False)):
                self._tasks.spawn(view.measure)
            await job.wait()
        except KvfsError as error:
            answer.end(error)
        except OSError as error:
            answer.end(Failed(describe(error)))

    # Its directory

    def _remember(self, model: Model, job: Job, exchange: Exchange) -> View | None:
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
        cues = exchange.cues_after(cues_of(prefix))
        with tree.at_once():
            if prefix is None:
                name, access = directory_name(exchange.title, auto.children), _FILE
                directory = tree.create(auto, name, Access.own(stat.S_IFDIR | 0o755))
            else:
                directory, access = prefix.directory, prefix.source.access
                self._threads.forget(prefix)
                tree.remove(prefix.source)  # whoever is reading it keeps the last turn, whole
            tree.write(tree.create(directory, exchange.name, access), exchange.source)
            self._name_model(directory, model)
        prefix = self._prefixes.get(directory)
        assert prefix is not None
        for record in prefix.records:
            record.cues = None
        prefix.view.record.cues = cues
        self._threads.record(prefix, thread)
        if exchange.conversation:
            self._recall.keep(prefix, exchange.conversation)
        view = prefix.view_for(model)
        view.record.ids = exchange.ids
        view.record_use(job.usage)
        return view

    def _name_model(self, directory: Node, model: Model) -> None:
        """Where there is a choice. Options that a user has put there stay as they are."""
        tree, file = self._tree, directory.children.get(OPTIONS)
        if file is None and len(self._models) > 1:
            tree.write(tree.create(directory, OPTIONS, _FILE), _options(model.name))
        elif file and self._is_ours(file) and chosen_model(tree, directory) != model.name:
            tree.write(file, _options(model.name))

    def _is_ours(self, file: Node) -> bool:
        """Whether a file is an options.json as `_name_model` writes it."""
        if file.name != OPTIONS or file.parent is None or self._tree.open[file].handles:
            return False
        return file.digest == digest(_options(chosen_model(self._tree, file.parent)))

    async def _settle(self, view: View, answer: Answer, job: Job) -> None:
        """Store the finished turn in the form that the client's next request will have."""
        assert job.claim is not None
        if job.position < len(job.chain):  # cut short: only keep what it had finished
            reading = await view.read()
            if isinstance(reading, Reading):
                view.stake_out(reading)
        else:
            view.claim.inherit(job.claim)
            tidy = Prefill.after_reply(answer.dismissed, [job.request.final])
            await self._prefixes.prefills.start(view, tidy).done.wait()
        self._remove_if_bare(view.prefix)

    async def _follow_an_eviction(self) -> None:
        prefix = await self._store.evicted.receive()
        assert isinstance(prefix, Prefix)
        self._remove_if_bare(prefix)

    def _remove_if_bare(self, prefix: Prefix) -> None:
        """Remove a conversation that has no chunk of its own, unless it holds a user's work."""
        if self._prefixes.prefills.of(prefix) or not _is_open(prefix):
            return
        unedited = any(r.thread and r.source == prefix.extent for r in prefix.records)
        files = [*prefix.directory.children.values()]
        alone = all(file is prefix.source or self._is_ours(file) for file in files)
        if unedited and alone and not prefix.has_own_chunk:
            with self._tree.at_once():
                for node in *files, prefix.directory:
                    self._tree.remove(node)

    def _follow(self, change: Change) -> None:
        if change.relinked and change.node and change.node.is_directory and change.node.exists:
            self._enter(change.node)
        elif change.name in SOURCES and change.directory.path.startswith(f"{AUTO}/"):
            # A directory's name may quote what is being erased, so it must become empty.
            left = [*change.directory.children.values()]
            if len(left) == 1 and self._is_ours(left[0]):
                self._tree.remove(left[0])

    def _enter(self, directory: Node) -> None:
        """Its prefixes have new paths, which may be in /auto."""
        for prefix in self._prefixes.below(directory):
            if prefix.in_auto and any(record.thread for record in prefix.records):
                self._threads.enter(prefix)


def _is_open(prefix: Prefix) -> bool:
    """Whether a prefix is the daemon's to change: in /auto, and not being edited."""
    return prefix.has_source and prefix.in_auto and not (prefix.parts[1:] or prefix.is_being_edited)


def _options(model: str | None) -> bytes:
    return f"{json.dumps({'model': model}, ensure_ascii=False)}\n".encode()
