"""The text of the files that the daemon writes."""

import json
import os
import time
from collections import Counter
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from kvfs.files.node import Node
from kvfs.models.model import Model
from kvfs.names import PIN, SOURCES, ask_name, is_answer
from kvfs.namespace.ask import Ask
from kvfs.namespace.asks import Asks
from kvfs.namespace.folder import Folder
from kvfs.namespace.folders import Folders
from kvfs.namespace.pairs import listed_inputs, listed_receipt
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.registry import Prefixes
from kvfs.processes import pid_namespace
from kvfs.runner.job import Job
from kvfs.store.holds import Grip
from kvfs.store.keys import Kind
from kvfs.store.store import Store


def as_json(value: Any, indent: int | None = 2) -> bytes:
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return f"{text}\n".encode(errors="backslashreplace")


class Reports:
    def __init__(
        self, store: Store, model: Model, prefixes: Prefixes, folders: Folders, asks: Asks
    ) -> None:
        self._store, self._model, self._prefixes = store, model, prefixes
        self._folders, self._asks = folders, asks

    def status(self, folder: Folder) -> bytes:
        state = self._state(folder, folder.prefix) if folder.prefix else "ready"
        if folder.source is None and folder.sourceless_asks:
            state = f"error: there is no source: name it {' or '.join(SOURCES)}"
        lines = [state]
        for name, problem in folder.problems.items():
            lines.append(
                problem if problem.startswith((f"{name} ", f"{name}:")) else f"{name}: {problem}"
            )
        lines += self._asks.status_lines(folder)
        return "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")

    def meta(self, prefix: Prefix) -> dict[str, Any]:
        record, blobs = prefix.record, prefix.blobs()
        return {
            "tokens": record.tokens,
            "cached_tokens": self._cached_tokens(prefix),
            "bytes": sum(blob.size for blob in blobs),
            "exclusive_bytes": sum(blob.size for blob in blobs if prefix.owns(blob)),
            "model": self._model.name,
            "created": _time(record.created),
            "modified": _time(prefix.source.mtime_ns / 1e9),
            "used": _time(prefix.claim.used),
            "last": record.last and _rounded(record.last),
            "inputs": listed_inputs(prefix.directory),
            "answers": _receipts(prefix.directory),
        }

    def model(self) -> dict[str, Any]:
        return self._model.description()

    def stats(self) -> dict[str, Any]:
        return {
            "pid": os.getpid(),
            "pid_namespace": pid_namespace(),
            "quota_bytes": self._store.quota,
            "used_bytes": self._store.used_bytes,
            "pending_asks": self._asks.count,
            **asdict(self._store.counts),
            **_rounded(self._model.counts()),
        }

    def overview(self) -> dict[str, Any]:
        """All that `kvfs status` draws, in one read that never waits."""
        ours, sizes = self._model.fingerprint, Counter[Any]()
        for blob in self._store.index:
            sizes[blob.fingerprint] += blob.size
        prefixes = [(self._folders[prefix.directory], prefix) for prefix in self._prefixes]
        asks: dict[str, Ask] = {}
        owners: dict[Job | None, str] = {}
        for folder, prefix in prefixes:
            path = prefix.directory.path or "."
            owners[folder.prefill.job if folder.prefill else None] = path
            asks |= {f"{path}/{ask_name(name)}": ask for name, ask in folder.asks.items()}
        owners |= {ask.answer.job: name for name, ask in asks.items()}
        jobs = (job for job in self._model.runner.jobs if not job.request.state_file)
        work = [_progress(owners.get(job, "HTTP request"), job) for job in jobs]
        return {
            "model": self.model(),
            "stats": self.stats(),
            "remote": self._model.has_remote,
            "pinned_bytes": self._store.size_of(self._store.ledger.gripped[Grip.PINNED]),
            "model_bytes": sizes.pop(ours, 0),
            "other_models": {ours.difference(other): size for other, size in sizes.items()},
            "prefixes": [self._summary(folder, prefix) for folder, prefix in prefixes],
            "work": work,
            "asks": list(asks),
        }

    def _summary(self, folder: Folder, prefix: Prefix) -> dict[str, Any]:
        blobs = prefix.blobs()
        return {
            "path": prefix.directory.path or ".",
            "state": self._state(folder, prefix) if prefix.measured else "not read yet",
            "pinned": PIN in prefix.directory.children,
            "tokens": prefix.record.tokens,
            "used": prefix.claim.used,
            "blobs": [(blob.key[:8].hex(), blob.label.kind, blob.size) for blob in blobs],
        }

    def _state(self, folder: Folder, prefix: Prefix) -> str:
        record, prefill = prefix.record, folder.prefill
        job = prefill and not prefill.stopped and prefill.job
        if prefill and job and job.usage.computed_tokens:
            rate = job.usage.computed_tokens / (time.monotonic() - prefill.started)
            return f"prefilling {job.position}/{record.tokens} at {rate:.0f} tokens/s"
        if record.error:
            return f"error: {record.error}"
        if prefix.ready:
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
        if prefix.ready:
            return prefix.record.tokens
        labels = [blob.label for blob in prefix.blobs()]
        chunks = [label for label in labels if label.kind is Kind.CHUNK]
        if not self._model.checkpointed:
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
