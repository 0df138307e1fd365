"""One suite for a shared directory and for a real S3 server."""

import http.server
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple
from uuid import uuid4

import httpx
import pytest

from harness import open_bucket, s3_server, turn, wait_until, weed_path
from tests.support import DENSE_AND_HYBRID, assert_refused, kvfs, snapshot, text

DOCUMENT = text(1500)


class Place(NamedTuple):
    url: str
    env: dict

    @property
    def bucket(self):
        return open_bucket(*self)

    def objects(self):
        return sorted(item["path"] for item in self.bucket.list().collect())


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if not weed_path():
        pytest.skip("SeaweedFS (weed) is not installed, so S3 is not tested")
    with s3_server(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture(params=["file", "s3"])
def place(request, tmp_path):
    if request.param == "s3":
        return Place(f"s3://kvfs/{uuid4()}", request.getfixturevalue("s3"))
    (tmp_path / "shared").mkdir()
    return Place(f"file://{tmp_path}/shared", {})


@pytest.fixture
def join(mount, place):
    def start(model="tiny-dense", *options, **settings):
        return mount(model, "--remote", place.url, *options, env=place.env, **settings)

    return start


def drain(m):
    m.settle()
    wait_until(lambda: m.stat("remote_pending_uploads") == 0)


def chat(m, system):
    request = {"messages": [turn("system", system), turn("user", "Hi")], "max_tokens": 4}
    usage = httpx.post(f"{m.url}/v1/chat/completions", json=request).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("model", [*DENSE_AND_HYBRID, "tiny-indexed"])
def test_a_second_daemon_computes_at_most_8_tokens_and_gives_the_same_answer(join, model):
    first, second = join(model), join(model, http=True)
    first.write("a", DOCUMENT)
    first.write("b", text(700, 1), "system")
    answer = first.ask("a", "Q:", max_tokens=32)
    assert kvfs("unmount", first.path).returncode == 0  # which waits for the uploads
    second.write("a", DOCUMENT)
    assert second.stat("computed_tokens") <= 8
    assert second.ask("a", "Q:", max_tokens=32) == answer
    assert second.cold.agrees(DOCUMENT + "Q:", answer)
    assert chat(second, text(700, 1)) >= 700
    drain(second)
    stats = second.stats()
    assert stats["remote_hits"] >= 9 and stats["remote_fetched_bytes"] > 500_000
    assert (stats["remote_errors"], stats["remote_uploaded_bytes"]) == (0, 0)
    assert f"{stats['remote_hits']} hits, 0 errors" in kvfs("status", second.path).stdout
    assert (
        f"kvfs_remote_hits_total {stats['remote_hits']}" in httpx.get(f"{second.url}/metrics").text
    )


def test_an_edited_text_fetches_the_longest_run_and_the_best_checkpoint(join):
    first, second = join("tiny-hybrid"), join("tiny-hybrid")
    first.write("a", DOCUMENT)
    drain(first)
    second.write("a", DOCUMENT[:1400] + "#")
    assert second.last("a")["reused_tokens"] == 1240
    assert second.stat("remote_hits") == 5 + 1
    second.assert_answers("a", DOCUMENT[:1400] + "#")


def test_blobs_go_up_once_and_rm_is_local(join, place):
    m = join()
    m.write("a", DOCUMENT)
    drain(m)
    assert m.stat("remote_uploaded_bytes") == m.stat("used_bytes")
    m.restart().sh("cp -al a b; touch a/prompt")
    drain(m)
    m.sh("rm -r a b")
    assert (m.stat("remote_uploaded_bytes"), len(place.objects())) == (0, 6)


def test_conversations_stay_local_unless_opted_in_and_read_only_uploads_nothing(join, place):
    private, consumer = join(http=True), join("tiny-dense", "--remote-read-only")
    chat(private, DOCUMENT)
    consumer.write("a", text(300, 1))
    for m in private, consumer:
        drain(m)
    assert place.objects() == []
    private.sh("mv auto/* kept")
    drain(private)
    assert len(shared := place.objects()) == 7
    assert consumer.spent(lambda: consumer.write("b", DOCUMENT, "system")) < 256
    chat(generous := join("tiny-dense", "--remote-auto", http=True), text(300, 2))
    drain(generous)
    assert len(place.objects()) == len(shared) + 2


def test_a_corrupt_object_costs_its_own_chunk_and_is_replaced(join, place):
    first, second, third = join(), join(), join()
    first.write("a", DOCUMENT)
    drain(first)
    path = next(path for path in place.objects() if "/512." in path)
    place.bucket.put(path, bytes(place.bucket.get(path).bytes())[:-4] + b"oops")
    second.write("a", DOCUMENT)
    assert (second.stat("computed_tokens"), second.stat("remote_errors")) == (256, 1)
    second.assert_answers("a", DOCUMENT)
    drain(second)
    assert third.spent(lambda: third.write("a", DOCUMENT)) == 0


def test_fetched_blobs_keep_to_the_local_quota(join):
    first, small = join(), join("tiny-dense", "--quota", "600K", http=True)
    first.write("a", DOCUMENT, "system")
    drain(first)
    chat(small, DOCUMENT)
    assert 0 < small.stat("used_bytes") <= 600 * 1024


def assert_unharmed(m):
    started = time.monotonic()
    m.write("a", DOCUMENT)
    m.write("b", text(300, 1))
    assert time.monotonic() - started < 30  # the library's own timeouts are minutes
    m.assert_answers("a", DOCUMENT)
    wait_until(lambda: m.stat("remote_errors"))
    m.expected_log = "the remote failed"
    assert "not uploaded" in kvfs("unmount", m.path, "--timeout", 0.2).stderr


@pytest.mark.parametrize("listening", [True, False], ids=["silent", "absent"])
def test_a_silent_or_absent_server_costs_a_bounded_wait(mount, listening):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen()
        env = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key", "AWS_ALLOW_HTTP": "true"}
        env["AWS_ENDPOINT"] = f"http://127.0.0.1:{server.getsockname()[1]}"
        assert_unharmed(mount("tiny-dense", "--remote", "s3://kvfs", env=env))


def test_an_absent_directory_costs_nothing_but_sharing(mount, tmp_path):
    assert_unharmed(mount("tiny-dense", "--remote", f"file://{tmp_path}/not-mounted"))


def test_refused_credentials_appear_in_no_log_or_file(mount, s3):
    env = s3 | {"AWS_ACCESS_KEY_ID": "wrong-id-4711", "AWS_SECRET_ACCESS_KEY": "wrong-key-4711"}
    m = mount("tiny-dense", "--remote", "s3://kvfs", env=env)
    reports = json.dumps(m.stats()) + (m / ".kvfs/prefixes.json").read_text()
    assert_unharmed(m)
    assert "-4711" not in m.log + reports
    assert not any(b"-4711" in data for data in snapshot(m.cache).values())


def test_a_bad_url_is_refused_without_being_repeated(mount):
    m = mount(started=False)
    assert_refused(kvfs(*m.arguments(), "--remote", "shared/kv"), "not a store's URL")
    assert_refused(done := kvfs(*m.arguments(), "--remote", "s3://me:hunter2@kv"), "credentials")
    assert "hunter2" not in done.stderr


def test_a_blob_in_a_directory_is_as_private_as_its_source(mount, tmp_path):
    def modes():
        drain(m)
        return sorted(path.stat().st_mode & 0o777 for path in snapshot(shared))

    (shared := tmp_path / "shared").mkdir()
    m = mount("tiny-dense", "--remote", f"file://{shared}")
    m.sh(f"mkdir a; (umask 077; printf '{text(300)}' > a/prompt)")
    m.sh(f"mkdir -m 750 b; printf '{text(100, 1)}' > b/prompt")
    assert modes() == [0o600, 0o600, 0o640]
    m.write("open", text(260))
    assert modes() == [0o600, 0o640, 0o644, 0o644]


@pytest.mark.parametrize("model", DENSE_AND_HYBRID)
def test_a_blob_is_found_among_more_openings_than_one_page_lists(mount, tmp_path, model):
    (shared := tmp_path / "shared").mkdir()
    first, second = (mount(model, "--remote", f"file://{shared}") for _ in range(2))
    for number in range(4):
        first.write(str(number), text(100 + 200 * number, number))
    drain(first)
    (fingerprint,) = shared.iterdir()
    for number in range(17_000):
        (fingerprint / fingerprint.name / f"256.{number:040x}.kv").touch()
    for number in range(4):
        second.write(str(number), text(100 + 200 * number, number))
    assert second.stat("computed_tokens") <= 4 * 4


@contextmanager
def mock_s3(handler):
    """Yields the environment that points a daemon at it."""
    quiet = type("Quiet", (handler,), {"log_message": lambda *arguments: None})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), quiet) as server:
        threading.Thread(target=server.serve_forever).start()
        env = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key", "AWS_ALLOW_HTTP": "true"}
        yield env | {"AWS_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


def test_a_writer_that_may_not_list_still_uploads(mount):
    uploaded = []

    class WriteOnly(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403)

        do_HEAD = do_GET

        def do_PUT(self):
            uploaded.append(len(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.send_header("ETag", "1")
            self.end_headers()

    with mock_s3(WriteOnly) as env:
        m = mount("tiny-dense", "--remote", "s3://kvfs", env=env)
        m.expected_log = "the remote failed while fetching"
        m.write("a", DOCUMENT)
        drain(m)
    assert sum(uploaded) == m.stat("used_bytes")


def test_a_stalled_remote_takes_none_of_the_threads_that_files_need(mount):
    with socket.create_server(("127.0.0.1", 0), backlog=128) as silent:
        env = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key", "AWS_ALLOW_HTTP": "true"}
        env["AWS_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        m = mount("tiny-dense", "--remote", "s3://kvfs", "--remote-read-only", env=env, http=True)
        m.expected_log = "the remote failed"
        requests = [{"prompt": text(40, number), "max_tokens": 1} for number in range(45)]
        with httpx.Client(timeout=25) as client, ThreadPoolExecutor(45) as pool:
            replies = pool.map(
                lambda body: client.post(f"{m.url}/v1/completions", json=body), requests
            )
            assert {reply.status_code for reply in replies} == {200}
        m.sh("mkdir unrelated", timeout=20)  # it would wait for the library's timeout


def test_a_rewrite_does_not_wait_for_the_old_texts_fetch(mount):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key", "AWS_ALLOW_HTTP": "true"}
        env["AWS_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        m = mount("tiny-dense", "--remote", "s3://kvfs", "--remote-read-only", env=env)
        m.write("a", DOCUMENT, "draft")
        m.sh("mv a/draft a/prompt")
        with silent.accept()[0]:
            m.write("a", "Hi")
            assert (m.status("a"), m.stat("remote_errors")) == ("ready", 0)
