import hashlib
import http.server
import os
import platform
import pty
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import gguf
import pytest

from harness import BIN, ENV, Mount, free_port, model_path
from kvfs.daemon.mounts import filesystem_at
from tests.support import CONTAINED, assert_refused, kvfs, needs_root, text


@pytest.fixture
def m(tmp_path):
    """A mount that the test starts with the command itself."""
    yield (m := Mount(tmp_path / "a b,c", "tiny-dense", "-t", 1))
    if filesystem_at(m.path):
        kvfs("unmount", m.path)


def test_mount_goes_to_the_background_and_unmount_waits_for_the_daemon(m):
    port = free_port()
    settings = {"KVFS_QUOTA": "5M", "KVFS_CTX_SIZE": "512", "KVFS_PORT": str(port)}
    done = kvfs(*m.arguments(), "--api-key", "hunter2", env=settings)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    m.write("a", text(300))
    pid = m.stat("pid")
    assert m.stat("quota_bytes") == 5 * 2**20
    assert '"context_size": 512' in (m / ".kvfs/model.json").read_text()
    assert m.sh(f"cat /proc/{pid}/comm") == "kvfs\n"
    assert "hunter2" not in m.sh(f"cat /proc/{pid}/cmdline")
    socket.create_connection(("127.0.0.1", port)).close()
    assert kvfs("unmount", m.path).returncode == 0
    assert (os.listdir(m.path), kvfs("check", "--cache-dir", m.cache).returncode) == ([], 0)
    assert_refused(kvfs("unmount", m.path), "is not mounted")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only there is jemalloc used")
def test_the_engine_runs_under_jemalloc_unless_the_user_sets_the_preload(m):
    def has_jemalloc():
        return "libjemalloc" in Path(f"/proc/{m.stat('engine_pid')}/maps").read_text()

    with m:
        assert has_jemalloc()
    for env, expected in ({}, True), ({"LD_PRELOAD": ""}, False):
        assert kvfs(*m.arguments(), env=env).returncode == 0
        assert has_jemalloc() is expected
        kvfs("unmount", m.path)


def test_a_failed_start_is_one_line_that_says_what_to_do(m, tmp_path):
    def refused(*options, cause):
        assert_refused(kvfs(*m.arguments(), *options), cause)
        assert filesystem_at(m.path) is None

    (broken := tmp_path / "broken.gguf").write_bytes(model_path("tiny-dense").read_bytes()[:99999])
    (template := tmp_path / "template").write_text("{% if %}")
    refused("-m", tmp_path / "absent.gguf", cause="give -m a GGUF file")
    refused("-m", __file__, cause="is not a GGUF file")
    refused("-m", broken, cause="download it again")
    refused("-m", "hf:nothing", cause="hf:OWNER/REPO/FILE")
    refused("--cache-dir", tmp_path, cause="holds other files")
    refused("--cache-dir", m / "cache", cause="inside the mount point")
    refused("--chat-template-file", template, cause="not valid Jinja")
    refused("--flash-attn", "off", "--cache-type-v", "q8_0", cause="cannot make a context")
    refused("--port", free_port(), "--host", "0.0.0.0", cause="give an --api-key")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused("--port", taken.getsockname()[1], cause="choose another --port")
    (m / "file").touch()
    refused(cause="is not empty")
    assert_refused(
        kvfs("mount", tmp_path / "absent", *m.arguments()[2:]), "make an empty directory"
    )
    assert "'lots' is not a size" in kvfs(*m.arguments(), "--quota", "lots").stderr


def test_a_busy_mount_point_a_locked_cache_and_a_quota_below_the_pins_are_refused(m, tmp_path):
    with m:
        m.write("a", text(600))
        m.sh("touch a/pin")
        assert_refused(kvfs(*m.arguments(), "--cache-dir", tmp_path / "other"), "is busy")
        second = Mount(tmp_path / "second", "tiny-dense", cache=m.cache)
        assert_refused(kvfs(*second.arguments()), f"in use by process {m.daemon.pid}, mounted on")
    assert_refused(kvfs(*m.arguments(), "--quota", "100K"), "is pinned")


@needs_root
def test_no_access_to_dev_fuse_is_refused(m):
    hidden = [
        "unshare",
        "-m",
        "sh",
        "-c",
        'mount -t tmpfs none /dev && touch /dev/null && "$@"',
        "-",
    ]
    assert_refused(kvfs(*m.arguments(), within=hidden), "no access to /dev/fuse")


@needs_root
def test_mount_and_umount_from_an_fstab_line(tmp_path):
    (tmp_path / "mnt").mkdir()
    (tmp_path / "sbin").mkdir()
    (tmp_path / "sbin/mount.kvfs").symlink_to(BIN / "mount.kvfs")
    options = f"noauto,x-systemd.automount,cache-dir={tmp_path}/cache,quota=7M,no-page-cache"
    (tmp_path / "fstab").write_text(f"{model_path('tiny-dense')} {tmp_path}/mnt kvfs {options} 0 0")
    script = """
        mount -t overlay overlay -o lowerdir=$PWD/sbin:/sbin /sbin
        trap 'kvfs unmount mnt' EXIT
        mount -T fstab $PWD/mnt; mkdir mnt/a; echo hello > mnt/a/prompt; umount mnt
        mount -T fstab $PWD/mnt; cat mnt/a/status mnt/.kvfs/quota
    """
    command = ["unshare", "-m", "bash", "-ec", script]
    done = subprocess.run(
        command, cwd=tmp_path, env=ENV, capture_output=True, text=True, timeout=60
    )
    assert (done.stdout, done.stderr, done.returncode) == (f"ready\n{7 * 2**20}\n", "", 0)


@needs_root
def test_other_users_are_kept_out_unless_allowed_and_then_modes_hold(mount):
    def nobody(m, script):
        return m.try_sh(f"setpriv --reuid 65534 --regid 65534 --clear-groups sh -c '{script}'")

    private, shared = mount(http=True), mount("tiny-dense", "--allow-other", http=True)
    for m, flags, status in (private, "", 403), (private, "--interface lo", 403), (shared, "", 200):
        request = f"curl -so /dev/null -w %{{http_code}} {flags} {m.url}/v1/models"
        assert (nobody(m, request).stdout, m.sh(request)) == (str(status), "200")
    for m in private, shared:
        m.write("open", "for all")
        m.write("closed", "a secret")
        m.sh("ls closed/chunks; chmod 600 closed/prompt; mkdir -m 777 common")
    assert "Permission denied" in nobody(private, "cat open/prompt").stderr
    assert nobody(shared, "cat open/prompt open/status").stdout == "for allready\n"
    for script in (
        *(f"cat closed/{name}" for name in ("prompt", "tokens", "meta.json", "state.bin")),
        *("cat closed/chunks/000000.kv", "cat .kvfs/prefixes.json"),
        *("echo x > open/prompt", "echo x > open/ask", "echo 0 > .kvfs/quota"),
    ):
        assert "Permission denied" in nobody(shared, script).stderr, script
    assert nobody(shared, "echo hi > common/prompt; stat -c %u common/status").stdout == "65534\n"


def split_model(directory):
    reader = gguf.GGUFReader(model_path("tiny-dense"))
    writer = gguf.GGUFWriter(directory / "m.gguf", "llama", split_max_tensors=20)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_split_model_comes_from_the_hub_with_a_progress_bar(m, tmp_path, cold):
    class Hub(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if "/resolve/v2/" in self.path and "/gated/" not in self.path:
                return super().send_head()
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo" if "/gated/" in self.path else "Other")
            return self.end_headers()

        def translate_path(self, path):
            return str(tmp_path / path.rpartition("/")[2])

        def end_headers(self):
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
            super().end_headers()

    split_model(tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        env = ENV | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        command = [BIN / "kvfs", *m.arguments(), "-m", "hf:owner/repo@v2/m-00001-of-00002.gguf"]
        assert_refused(kvfs(*m.arguments(), "-m", "hf:owner/gated/m.gguf", env=env), "HF_TOKEN")
        screen, terminal = pty.openpty()
        subprocess.run(["stty", "cols", "100", "rows", "30"], stdin=terminal, check=True)
        status = subprocess.run(command, env=env, stderr=terminal, timeout=90).returncode
        os.close(terminal)
        shown = b""
        with suppress(OSError), open(screen, "rb", buffering=0) as output:
            while piece := output.read(4096):
                shown += piece
        hub.shutdown()
    assert (status, b"100%" in shown) == (0, True), shown
    m.write("a", text(300))
    assert cold("tiny-dense").agrees(text(300) + "Q:", m.ask("a", "Q:", max_tokens=32))


def test_the_shell_completes_commands_and_options():
    def complete(*words):
        line = {"COMP_WORDS": " ".join(["kvfs", *words]), "COMP_CWORD": str(len(words))}
        return kvfs(env={"_KVFS_COMPLETE": "bash_complete"} | line).stdout.split()

    assert complete("un") == ["plain,unmount"]
    assert complete("mount", "--q") == ["plain,--quota"]
    assert complete("status", "/mn") == ["dir,/mn"]


def test_unmount_waits_for_asks_and_names_those_that_it_gives_up(mount):
    m = mount()
    m.write("a", text(300))
    (m / "a/options.json").write_text('{"max_tokens": 400}')
    m.sh("for n in {1..6}; do echo $n > a/$n.ask; done")
    assert kvfs("unmount", m.path).returncode == 0
    m.restart()
    assert m.cold.agrees(text(300) + "6\n", (m / "a/6.answer").read_text(), 400)
    assert [len((m / f"a/{n}.answer").read_text()) for n in range(1, 7)] == [400] * 6
    m.sh("""cd a; echo '{"max_tokens": 30000}' > options.json; echo Q > 1.ask""")
    done = kvfs("unmount", m.path, "--timeout", 0.2)
    assert (done.returncode, done.stderr.splitlines()[0]) == (1, "a/1.ask was not answered")
    assert "1.ask: kvfs stopped before it was answered" in m.restart().status("a")


def test_the_fstab_helper_takes_generic_options_and_honours_ro(m):
    def helper(options):
        command = [BIN / "mount.kvfs", model_path(m.model), m.path, "-o", options]
        env = ENV | {"KVFS_CACHE_DIR": str(m.cache)}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)

    assert_refused(helper("rw,colour=red"), "kvfs has no option colour")
    assert helper("ro,lazytime,nodiratime,sync").returncode == 0
    assert "Read-only file system" in m.try_sh("mkdir a").stderr


@needs_root
def test_unmount_from_another_pid_namespace_signals_nobody(mount):
    m = mount()
    m.write("a", text(300))
    script = f"""echo {m.daemon.pid - 1} > /proc/sys/kernel/ns_last_pid; sleep 60 &
        test $! = {m.daemon.pid} && kvfs unmount {m.path} &&
        sleep 0.2 && kill -0 $! && echo spared"""
    command = [*CONTAINED[:-1], "bash", "-c", script]
    assert subprocess.run(command, env=ENV, capture_output=True, timeout=60).stdout == b"spared\n"
    assert m.daemon.wait(30) == 0
    assert m.restart().status("a") == "ready"
