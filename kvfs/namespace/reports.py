"""The text of the files that the daemon writes."""

import json
import os
import time
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from kvfs.files.node import Node
from kvfs.models.models import Models
from kvfs.names import PIN, SOURCES, ask_name, is_answer
from kvfs.namespace.ask import Ask
from kvfs.namespace.asks import Asks
from kvfs.namespace.folder import Folder
from kvfs.namespace.folders import Folders
from kvfs.namespace.pairs import listed_inputs, listed_receipt, listed_says
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.registry import Prefixes
from kvfs.processes import pid_namespace
from kvfs.runner.job import Job
from kvfs.store.holds import Grip
from kvfs.store.keys import Kind
from kvfs.store.remote import Remote, RemoteCounts
from kvfs.store.store import Store


def as_json(value: Any, indent: int | None = 2) -> bytes:
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return f"{text}\n".encode(errors="backslashreplace")


class Reports:
    def __init__(
        self,
        store: Store,
        remote: Remote | None,
        models: Models,
        prefixes: Prefixes,
        folders: Folders,
        asks: Asks,
    ) -> None:
        self._store, self._remote, self._models, self._prefixes = store, remote, models, prefixes
        self._folders, self._asks = folders, asks

    def status(self, folder: Folder) -> bytes:
        state = self._state(folder, folder.prefix) if folder.prefix else "ready"
        if not folder.parts and folder.sourceless_asks:
            state = f"error: there is no source: name it {' or '.join(SOURCES)}"
        lines = [state, *filter(None, [folder.prefix and folder.prefix.unknown_model])]
        for name, problem in folder.problems.items():
            lines.append(
                problem if problem.startswith((f"{name} ", f"{name}:")) else f"{name}: {problem}"
            )
        lines += self._asks.status_lines(folder)
        return "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")

    def meta(self, prefix: Prefix) -> dict[str, Any]:
        record, blobs = prefix.view.record, prefix.view.blobs()
        return {
            "tokens": record.tokens,
            "cached_tokens": self._cached_tokens(prefix),
            "bytes": sum(blob.size for blob in blobs),
            "exclusive_bytes": sum(blob.size for blob in blobs if prefix.owns(blob)),
            "model": prefix.view.model.name,
            "created": _time(record.created),
            "modified": _time(max(part.mtime_ns for part in prefix.parts) / 1e9),
            "used": _time(prefix.view.claim.used),
            "last": record.last and _rounded(record.last),
            "inputs": listed_inputs(prefix.directory),
            "answers": _receipts(prefix.directory),
        } | ({"says": says} if (says := listed_says(prefix.directory)) else {})

    async def model(self) -> dict[str, Any]:
        return await self._models.default.description()

    def models(self) -> dict[str, Any]:
        return self._models.listing()

    def stats(self) -> dict[str, Any]:
        return {
            "pid": os.getpid(),
            "pid_namespace": pid_namespace(),
            "quota_bytes": self._store.quota,
            "used_bytes": self._store.used_bytes,
            "pending_asks": self._asks.docket.count,
            **asdict(self._store.counts),
            **_rounded(self._models.counts()),
            **asdict(self._remote.counts if self._remote else RemoteCounts()),
            "remote_pending_uploads": self._remote.pending_uploads if self._remote else 0,
        }

    def overview(self) -> dict[str, Any]:
        """All that `kvfs status` draws, in one read that never waits."""
        prefixes = [(self._folders[prefix.directory], prefix) for prefix in self._prefixes]
        asks: dict[str, Ask] = {}
        owners: dict[Job | None, str] = {}
        for folder, prefix in prefixes:
            path = prefix.directory.path or "."
            owners |= {prefill.job: path for prefill in self._prefixes.prefills.of(prefix)}
            asks |= {f"{path}/{ask.name}": ask for ask in folder.asks.values()}
        owners |= {ask.answer.job: name for name, ask in asks.items()}
        jobs = (j for model in self._models for j in model.runner.jobs if not j.request.state_file)
        work = [_progress(owners.get(job, "HTTP request"), job) for job in jobs]
        return {
            "models": self.models(),
            "stats": self.stats(),
            "remote": self._remote is not None,
            "pinned_bytes": self._store.size_of(self._store.ledger.gripped[Grip.PINNED]),
            "prefixes": [self._summary(folder, prefix) for folder, prefix in prefixes],
            "work": work,
            "asks": list(asks),
        }

    def _summary(self, folder: Folder, prefix: Prefix) -> dict[str, Any]:
        blobs = prefix.view.blobs()
        return {
            "path": prefix.directory.path or ".",
            "state": self._state(folder, prefix) if prefix.view.measured else "not read yet",
            "model": prefix.view.model.name,
            "pinned": PIN in prefix.directory.children,
            "tokens": prefix.view.record.tokens,
            "used": prefix.view.claim.used,
            "blobs": [(blob.key[:8].hex(), blob.label.kind, blob.size) for blob in blobs],
        }

    def _state(self, folder: Folder, prefix: Prefix) -> str:
        record, prefill = prefix.view.record, folder.prefill
        job = prefill and not prefill.stopped and prefill.job
        if prefill and job and job.usage.computed_tokens:
            rate = job.usage.computed_tokens / (time.monotonic() - prefill.started)
            return f"prefilling {job.position}/{record.tokens} at {rate:.0f} tokens/s"
        if record.error:
            return f"error: {record.error}"
        if prefix.view.ready:
            return "ready"
        progress = f"{self._cached_tokens(prefix)}/{record.tokens}"
        if prefill and not prefill.stopped:
            return f"prefilling {progress} when its turn comes"
        return (
            f"prefilling {progress} when the copy ends"
            if folder.held_back
            else f"partial {progress}"
        )

    def _cached_tokens(self, prefix: Prefix) -> int:
        """The tokens that a prefill would not have to compute."""
        if prefix.view.ready:
            return prefix.view.record.tokens
        labels = [blob.label for blob in prefix.view.blobs()]
        chunks = [label for label in labels if label.kind is Kind.CHUNK]
        if not prefix.view.model.checkpointed:
            return sum(label.end - label.start for label in chunks)
        reach = 0
        for label in chunks:
            reach = label.end if label.start == reach else reach
        return max((label.end for label in labels[len(chunks) :] if label.end <= reach), default=0)


def _receipts(directory: Node) -> dict[str, str]:
    files = directory.children
    answers = filter(is_answer, files)
    return {name: str(listed_receipt(files[name], files.get(ask_name(name)))) for name in answers}


def _progress(name: str, job: Job) -> dict[str, Any]:
    generated = job.usage.generated_tokens
    return {"name": name, "done": job.position, "total": len(job.chain), "generated": generated}


def _rounded(figures: dict[str, Any]) -> dict[str, Any]:
    return {name: round(n, 6) if isinstance(n, float) else n for name, n in figures.items()}


def _time(seconds: float) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds") if seconds else None
