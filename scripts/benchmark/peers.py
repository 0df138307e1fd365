"""The servers that are compared. Each can be started, restarted and sent a chat turn."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import httpx

from benchmark.common import bytes_written
from harness import BUILD, ENV, free_port, model_path, wait_until

REPLY_TOKENS = 16


class Server:
    process = None
    written = 0

    def __init__(self, bench, model, context):
        self.bench, self.model, self.context = bench, model, context
        self.directory = bench.directory()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command, environment = self.command(port)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(map(str, command), env=ENV | environment, **quiet)

        def ready():
            assert self.process.poll() is None, command
            with suppress(httpx.TransportError):
                return self.bench.http.get(f"{self.url}/v1/models").is_success

        wait_until(ready, 120, 0.05)

    def stop(self):
        if self.process:
            self.process.terminate()
            self.written += written_at_exit(self.process)
            self.process = None

    def chat(self, conversation, messages, max_tokens=REPLY_TOKENS):
        url = f"{self.url}/v1/chat/completions"
        return self.bench.stream(url, messages=messages, max_tokens=max_tokens)


def written_at_exit(process):
    """Wait for a process, reading its counters after it has ended and before it is reaped."""
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    written = bytes_written(process.pid)
    process.wait()
    return written


class Kvfs(Server):
    def start(self):
        if not hasattr(self, "mount"):
            self.mount = self.bench.mount(self.model, "-c", self.context, http=True)
            self.computed = self.afterwards = 0
        self.url, self.process = self.mount.start().url, self.mount.daemon

    def stop(self):
        if self.process:
            self.computed += self.mount.stat("computed_tokens")
        super().stop()

    def chat(self, *turn, **options):
        """What kvfs does after a reply must end before the next peer is timed, and is counted."""
        result, started = super().chat(*turn, **options), time.perf_counter()
        self.mount.settle()
        self.afterwards += time.perf_counter() - started
        return result


class LlamaServer(Server):
    """With its default caching: idle slots, and a prompt cache in memory."""

    def flags(self):
        return []

    def source(self):
        return ["-m", model_path(self.model)]

    def command(self, port):
        command = [BUILD / "llama-server/bin/llama-server", *self.source()]
        command += ["--port", port, "-c", self.context, "-t", self.bench.threads, "-fa", "on"]
        return command + self.flags(), {}


class Tuned(LlamaServer):
    """With settings chosen for the work, and the allocator that kvfs has."""

    def __init__(self, bench, model, context, settings):
        super().__init__(bench, model, context)
        self.settings = settings

    def command(self, port):
        return [*super().command(port)[0], *self.settings], self.bench.allocator


class Slots(LlamaServer):
    """llama-server with a script that restores a slot before each turn and saves it after."""

    def flags(self):
        return ["-np", 1, "--cache-ram", 0, "--slot-save-path", f"{self.directory}/"]

    def slot(self, action, name):
        url = f"{self.url}/slots/0?action={action}"
        return self.bench.http.post(url, json={"filename": str(name)}).raise_for_status().json()

    def chat(self, conversation, messages, **options):
        started = time.perf_counter()
        saved = [path.name for path in self.directory.iterdir()]
        if saved:  # a new conversation borrows another's file, for the opening that they share
            self.slot("restore", conversation if str(conversation) in saved else saved[0])
        restoring = time.perf_counter() - started
        first, *rest = super().chat(conversation, messages, **options)
        self.slot("save", conversation)
        return restoring + first, *rest


class ExampleServer(Server):
    """llama-cpp-python's examples/server, with its disk cache and cells for every conversation."""

    def command(self, port):
        threads = self.bench.threads
        model = {"path": str(model_path(self.model)), "threads": threads, "threads_batch": threads}
        model |= {"n_ctx": 4 * self.context, "max_seq_len": self.context, "n_seq_max": 16}
        model |= {"n_batch": 512, "n_ubatch": 512, "flash_attn": True, "store_logits": False}
        cache = {"path": str(self.directory / "cache"), "max_bytes": 20 * 2**30, "min_tokens": 128}
        config = self.directory / "config.json"
        config.write_text(
            json.dumps({"server": {"port": port}, "model": model, "disk_cache": cache})
        )
        environment = {
            "PYTHONPATH": str(BUILD / "example-server"),
            "MTMD_CPP_LIB": str(BUILD / "llama-server/bin"),
        }
        return [
            sys.executable,
            BUILD / "source/examples/server/server.py",
            "-C",
            config,
        ], environment
