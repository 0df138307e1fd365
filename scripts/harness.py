"""Drives a real kvfs mount from outside. The tests, the benchmark and the soak all use it."""

import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import obstore
import platformdirs

import make_models

BUILD = Path(os.environ.get("KVFS_BUILD_DIR") or platformdirs.user_cache_dir("kvfs-build"))
PINNED_MODELS = BUILD / "source/vendor/llama.cpp/models"  # templates and vocabularies
BIN = Path(sys.executable).parent
# Without its bytecode, each of a thousand starts would compile kvfs again.
_LEFT_OUT = "KVFS_", "LD_PRELOAD", "PYTHONDONTWRITEBYTECODE"
ENV = {name: value for name, value in os.environ.items() if not name.startswith(_LEFT_OUT)}
ENV["PATH"] = f"{BIN}:{ENV['PATH']}"


def model_path(name):
    return make_models.make(name, BUILD / "models")


def chatml(messages, generation_prompt=True):
    """The test models' chat format, written out so that kvfs is not its own oracle."""
    turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    return turns + "<|im_start|>assistant\n" * generation_prompt


def turn(role, content):
    return {"role": role, "content": content}


def free_port():
    """Below those that the kernel gives to clients, so none takes it while a server restarts."""
    first_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    while True:
        port = 1024 + secrets.randbelow(first_ephemeral - 1024)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition, seconds=30, every=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"not within {seconds} s")
        time.sleep(every)
    return result


def disk_bytes(cache):
    """The state on disk, temporary files included. A file that moves is counted once."""
    while True:
        with suppress(FileNotFoundError):
            files = [file for name in ("blobs", "tmp") for file in os.scandir(cache / name)]
            files = [file for file in files if file.name != "CACHEDIR.TAG"]
            sizes = [os.stat(file).st_size for file in files]
            # Only files that all still exist were on the disk together.
            if all(os.stat(file).st_ino == file.inode() for file in files):
                return sum(sizes)


def weed_path():
    """SeaweedFS, if it is installed."""
    return shutil.which("weed", path=f"{BUILD}/seaweedfs/bin:{ENV['PATH']}")


@contextmanager
def s3_server(root):
    """A real S3 server on loopback with a bucket named kvfs. Yields its clients' environment."""
    credentials = {"AWS_ACCESS_KEY_ID": "kvfs", "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16)}
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    command = [weed_path(), "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={root}"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=64"]
    command += ["-s3.port.iceberg=0", "-volume.minFreeSpace=0"]
    for name, port in ports.items():
        command += [f"-{name}.port={port}", f"-{name}.port.grpc={free_port()}"]
    endpoint = {"AWS_ENDPOINT": f"http://127.0.0.1:{ports['s3']}", "AWS_ALLOW_HTTP": "true"}
    environment = credentials | endpoint | {"AWS_REGION": "us-east-1"}

    def writable():
        with suppress(Exception):
            httpx.post(f"http://127.0.0.1:{ports['filer']}/buckets/kvfs/")
            return open_bucket("s3://kvfs", environment).put("ready", b"yes")

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=ENV | credentials, cwd=root, **quiet) as server:
        try:
            wait_until(writable, 90, 0.3)
            yield environment
        finally:
            server.kill()


def open_bucket(url, environment):
    if url.startswith("file:"):
        return obstore.store.from_url(url)
    config = {name.lower(): value for name, value in environment.items() if "HTTP" not in name}
    options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
    return obstore.store.from_url(url, config=config, **options)


class Mount:
    """A mount point and a cache directory under `root`, and the daemon when there is one."""

    def __init__(self, root, model, *options, http=False, cache=None, env=None, command=None):
        self.path = root / "mnt"
        self.cache = cache or root / "cache"
        self.model = model
        self.options = [str(option) for option in options]
        self.http = http
        self.env = ENV | (env or {})
        self.command = command or [BIN / "kvfs"]
        self.daemon = None
        self._log = root / "daemon.log"
        self.path.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    def __truediv__(self, name):
        return self.path / name

    @property
    def log(self):
        """What kvfs itself has logged."""
        return re.sub(r"(?m)^llama\.cpp: .*\n", "", self.output).replace(self._greeting, "")

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def _greeting(self):
        return f"kvfs is mounted on {self.path}\n"

    def arguments(self):
        model = self.model if isinstance(self.model, Path) else model_path(self.model)
        return ["mount", self.path, "-m", model, "--cache-dir", self.cache, *self.options]

    def spawn(self, command, log):
        with log.open("ab") as errors:
            return subprocess.Popen(command, env=self.env, stderr=errors)

    def start(self):
        command = [*self.command, *self.arguments(), "--foreground"]
        if self.http:
            self.port = free_port()
            self.url = f"http://127.0.0.1:{self.port}"
            command += ["--port", str(self.port)]
        self._log.touch()
        start = self._log.stat().st_size
        self.daemon = self.spawn(command, self._log)

        def ready():
            said = self._log.read_bytes()[start:].decode(errors="replace")
            if self.daemon.poll() is not None:
                self.daemon = None
                raise RuntimeError(f"the daemon did not start: {said}")
            return self._greeting in said

        wait_until(ready, 120, 0.005)
        return self

    def stop(self, how=signal.SIGTERM):
        """Returns the daemon's exit status."""
        if self.daemon is None:
            return None
        daemon, self.daemon = self.daemon, None
        daemon.send_signal(how)
        try:
            return daemon.wait(60)
        finally:
            daemon.kill()

    def restart(self):
        assert self.stop() == 0, self.log
        return self.start()

    def sh(self, script, timeout=120):
        """Run a shell script in the mount. It must succeed and print no error."""
        done = self.try_sh(f"set -eo pipefail; {script}", timeout)
        assert (done.returncode, done.stderr) == (0, ""), f"{script}: {done.stderr}"
        return done.stdout

    def try_sh(self, script, timeout=120):
        command = ["bash", "-c", f'cd "$0"; {script}', self.path]
        return subprocess.run(
            command, env=self.env, capture_output=True, text=True, timeout=timeout
        )

    def write(self, prefix, text, source="prompt"):
        (self / prefix).mkdir(parents=True, exist_ok=True)
        (self / prefix / source).write_bytes(text.encode())

    def ask(self, prefix, question, name="", **options):
        if options:
            (self / prefix / "options.json").write_text(json.dumps(options))
        (self / prefix / f"{name}ask").write_bytes(question.encode())
        return (self / prefix / f"{name}answer").read_bytes().decode()

    def status(self, prefix):
        return (self / prefix / "status").read_text().rstrip("\n")

    def state(self, prefix):
        return self.status(prefix).partition("\n")[0]

    def meta(self, prefix):
        return json.loads((self / prefix / "meta.json").read_bytes())

    def last(self, prefix):
        return self.meta(prefix)["last"]

    def chunks(self, prefix, kind=""):
        return sorted(name for name in os.listdir(self / prefix / "chunks") if name.endswith(kind))

    def blobs(self):
        return sorted((self.cache / "blobs").glob("[0-9a-f]*"))

    def stats(self):
        return json.loads((self / ".kvfs/stats.json").read_bytes())

    def stat(self, name):
        return self.stats()[name]

    def set_quota(self, quota):
        (self / ".kvfs/quota").write_text(str(quota))

    def settle(self):
        """Wait for the work that follows a request or a copy."""
        for directory, below, files in os.walk(self.path):
            below[:] = [name for name in below if name != "chunks"]
            if "meta.json" in files:
                with suppress(FileNotFoundError):
                    Path(directory, "meta.json").read_bytes()
        work = "pending_asks", "running_jobs", "waiting_jobs"
        wait_until(lambda: not any(map(self.stats().get, work)))

    def memory(self, field="VmHWM"):
        """Of the daemon and its children together."""
        return sum(
            process_memory(pid, field) for pid in (self.daemon.pid, *self.children().values())
        )

    def children(self):
        """The daemon's own, by role."""
        listed = Path(f"/proc/{self.daemon.pid}/task").glob("*/children")
        pids = []
        for file in listed:
            with suppress(FileNotFoundError, ProcessLookupError):  # a thread has ended
                pids += map(int, file.read_text().split())
        names = {Path(f"/proc/{pid}/comm").read_text().strip(): pid for pid in pids}
        return {name[5:]: pid for name, pid in names.items() if name.startswith("kvfs-")}


def process_memory(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))
