"""The text of the files that the daemon writes."""

import json
import os
import time
from collections import Counter
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from kvfs.engine.settings import Mode
from kvfs.files.tree import Node
from kvfs.prefixes.answers import Ask
from kvfs.prefixes.asks import Asks
from kvfs.prefixes.folder import Folder
from kvfs.prefixes.names import PIN, SOURCES, ask_name, is_answer
from kvfs.prefixes.pairs import listed_inputs, listed_receipt
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.services import Services
from kvfs.processes import pid_namespace
from kvfs.runner.job import Job
from kvfs.store.holds import Grip
from kvfs.store.keys import CHUNK_TOKENS, Kind
from kvfs.store.remote import RemoteCounts


def as_json(value: Any, indent: int | None = 2) -> bytes:
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return f"{text}\n".encode(errors="backslashreplace")


class Reports:
    def __init__(self, services: Services, asks: Asks) -> None:
        self._asks = asks
        self._services = services
        self._store = services.store
        self._engine = services.runner.engine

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
            "model": self._engine.model.name,
            "created": _time(record.created),
            "modified": _time(prefix.source.mtime_ns / 1e9),
            "used": _time(record.claim.hold.used),
            "last": record.last and _rounded(record.last),
            "inputs": listed_inputs(prefix.directory),
            "answers": _receipts(prefix.directory),
        }

    def model(self) -> dict[str, Any]:
        model, layout = self._engine.model, self._engine.layout
        template = self._services.prompts.template
        return {
            "name": model.name,
            "architecture": model.architecture,
            "mode": layout.mode,
            "context_size": model.context_size,
            "chunk_tokens": CHUNK_TOKENS,
            "chunk_bytes": layout.chunk_size(CHUNK_TOKENS),
            "checkpoint_bytes": layout.checkpointed * layout.checkpoint_size(model.context_size),
            "parallel": 1 if layout.mode is Mode.WHOLE else self._engine.settings.parallel,
            "tool_calls": template.family.name if template and template.family else None,
            "fingerprint": self._store.fingerprint.key.hex(),
            "settings": self._store.fingerprint.settings,
        }

    def stats(self) -> dict[str, Any]:
        store, runner, remote = self._store, self._services.runner, self._services.remote
        return {
            "pid": os.getpid(),
            "pid_namespace": pid_namespace(),
            "engine_pid": self._engine.pid,
            "engine_starts": self._engine.starts,
            "quota_bytes": store.quota,
            "used_bytes": store.used_bytes,
            **_rounded(asdict(runner.counts)),
            **asdict(store.counts),
            "pending_asks": self._asks.count,
            "running_jobs": len(runner.scheduler.running),
            "waiting_jobs": len(runner.jobs) - len(runner.scheduler.running),
            **asdict(remote.counts if remote else RemoteCounts()),
            "remote_pending_uploads": remote.pending_uploads if remote else 0,
        }

    def overview(self, folders: list[Folder], requests: list[Job]) -> dict[str, Any]:
        """All that `kvfs status` draws, in one read that never waits."""
        ours, sizes = self._store.fingerprint, Counter[Any]()
        for blob in self._store.index:
            sizes[blob.fingerprint] += blob.size
        prefixes = [(folder, prefix) for folder in folders if (prefix := folder.live_prefix)]
        work = [_progress("HTTP request", job) for job in requests]
        asks: dict[str, Ask] = {}
        for folder, prefix in prefixes:
            path = prefix.directory.path or "."
            if prefix.prefill and prefix.prefill.job:
                work.append(_progress(path, prefix.prefill.job))
            asks |= {f"{path}/{ask_name(name)}": ask for name, ask in folder.asks.items()}
        work += [_progress(name, ask.answer.job) for name, ask in asks.items() if ask.answer.job]
        return {
            "model": self.model(),
            "stats": self.stats(),
            "remote": self._services.remote is not None,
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
            "used": prefix.record.claim.hold.used,
            "blobs": [(blob.key[:8].hex(), blob.label.kind, blob.size) for blob in blobs],
        }

    def _state(self, folder: Folder, prefix: Prefix) -> str:
        record, prefill = prefix.record, prefix.prefill
        job = prefill and not prefill.stopped and prefill.job
        if prefill and job and job.report.computed_tokens:
            rate = job.report.computed_tokens / (time.monotonic() - prefill.started)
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
        if not self._engine.layout.checkpointed:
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
    generated = job.report.generated_tokens
    return {"name": name, "done": job.position, "total": len(job.chain), "generated": generated}


def _rounded(figures: dict[str, Any]) -> dict[str, Any]:
    return {name: round(n, 6) if isinstance(n, float) else n for name, n in figures.items()}


def _time(seconds: float) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds") if seconds else None
