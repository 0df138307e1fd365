import os
import shutil
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import pytest

from harness import chatml, model_path, turn
from kvfs.store.blob import pack_head, parse_head
from tests.support import (
    DENSE_AND_HYBRID,
    UNFORKED,
    assert_refused,
    blob_file,
    flip_byte,
    kvfs,
    snapshot,
    text,
)

DOCUMENT = text(900)
DAMAGE = {
    "payload": lambda path, other: flip_byte(path, -100),
    "header": lambda path, other: flip_byte(path, 400),
    "length": lambda path, other: flip_byte(path, 17),
    "emptied": lambda path, other: path.write_bytes(b""),
    "cut short": lambda path, other: os.truncate(path, 2000),
    "swapped": lambda path, other: shutil.copy(other, path),
    "deleted": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("model", DENSE_AND_HYBRID)
@pytest.mark.parametrize("mounted", [True, False])
def test_damage_is_a_counted_miss_that_heals_on_next_use(mount, model, mounted):
    m = mount(model)
    m.write("a", DOCUMENT)
    for number, (kind, damage) in enumerate(DAMAGE.items()):
        name = m.chunks("a", ".ckpt")[-1] if number % 2 and "hybrid" in model else "000001.kv"
        files = blob_file(m, "a", name), blob_file(m, "a", "000002.kv")
        m.restart() if mounted else m.stop()
        damage(*files)
        if not mounted:
            m.start()
        m.assert_answers("a", DOCUMENT)
        assert m.state("a") == "ready", kind
        if mounted or kind != "deleted":
            assert (m.stat("corrupt_chunks"), m.last("a")["miss"]["cause"]) == (1, "damage"), kind


def rewrite_payload(path, change):
    """Damage that a checksum cannot see."""
    data = path.read_bytes()
    head = parse_head(data)
    payload = change(data[head.payload_offset :])
    path.write_bytes(pack_head(head.fingerprint, head.label, payload) + payload)


@pytest.mark.parametrize(
    ("change", "log"),
    [
        (lambda payload: payload[:5000], ""),
        (lambda payload: payload[:-30_000] + b"\xff" * 20_000 + payload[-10_000:], "not a number"),
    ],
    ids=["refused by llama.cpp", "NaN"],
)
@pytest.mark.parametrize("model", DENSE_AND_HYBRID)
def test_a_blob_with_a_right_checksum_and_wrong_state_is_replaced(mount, model, change, log):
    m = mount(model)
    m.expected_log = log
    m.write("a", DOCUMENT)
    rewrite_payload(blob_file(m, "a", "000001.kv"), change)
    m.restart()
    m.assert_answers("a", DOCUMENT)
    assert m.stat("corrupt_chunks") == 1
    assert m.state("a") == "ready"


def test_a_blob_that_aborts_llama_cpp_is_not_tried_again(mount):
    m = mount("tiny-recurrent")
    m.expected_log = "GGML_ASSERT"
    m.write("a", DOCUMENT)
    two_cells = struct.pack("<5i", 2, 5, 0, 9, 0)  # a recurrent sequence has exactly one
    rewrite_payload(blob_file(m, "a", "00000896.ckpt"), lambda old: old[:8] + two_cells + old[20:])
    m.restart().assert_answers("a", DOCUMENT)
    assert m.stat("engine_starts") == 2
    assert (m.stat("corrupt_chunks"), m.state("a")) == (1, "ready")


def test_check_audits_a_cache_and_changes_nothing(mount):
    m = mount()
    m.write("a", DOCUMENT)
    path = blob_file(m, "a", "000001.kv")
    assert_refused(kvfs("check", "--cache-dir", m.cache), "is in use by process")
    m.stop()
    clean = kvfs("check", "--cache-dir", m.cache)
    assert (clean.returncode, clean.stdout[:13]) == (0, "4 whole blobs")
    flip_byte(path, -1)
    before = snapshot(m.cache / "blobs")
    damaged = kvfs("check", "--cache-dir", m.cache)
    assert damaged.returncode == 1
    assert f"blobs/{path.name}: damaged: its checksum does not match" in damaged.stdout
    assert snapshot(m.cache / "blobs") == before


def set_version(path, version):
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA user_version = {version}")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda db: db.write_bytes(b""), "is damaged"),
        (lambda db: db.write_bytes(b"rubbish" * 1000), "is damaged"),
        (lambda db: os.truncate(db, 8192), "is damaged"),
        (lambda db: flip_byte(db, db.read_bytes().index(DOCUMENT.encode()) + 99), "checksum"),
        (lambda db: db.unlink(), "has lost its kvfs.db"),
        (lambda db: set_version(db, 2), "written by a newer kvfs"),
    ],
)
def test_a_damaged_or_newer_database_stops_the_mount_and_nothing_is_touched(mount, damage, cause):
    m = mount()
    m.write("a", DOCUMENT)
    m.stop()
    damage(m.cache / "kvfs.db")
    before = snapshot(m.cache)
    assert_refused(kvfs(*m.arguments()), cause)
    assert snapshot(m.cache) == before


def test_changed_weights_settings_or_library_never_hit_old_state(mount, tmp_path):
    shutil.copy(model_path("tiny-dense"), model := tmp_path / "model.gguf")
    m = mount(model, command=UNFORKED)
    m.write("a", DOCUMENT)
    usual = m.options
    (installed := tmp_path / "llama_cpp_python-9.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: llama-cpp-python\nVersion: 9\n")
    for options, env in [
        (["--cache-type-v", "q8_0"], {}),
        (["--flash-attn", "off"], {}),
        ([], {"PYTHONPATH": str(tmp_path)}),
    ]:
        m.options, m.env = usual + options, m.env | env
        assert m.restart().spent("touch a/prompt") == len(DOCUMENT)
    m.env["PYTHONPATH"], m.options = "", [*usual, "-c", "4096", "--parallel", "2"]
    assert m.restart().status("a") == "ready"
    m.stop()
    times = model.stat()
    flip_byte(model, -2000)
    os.utime(model, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert m.start().status("a") == "partial 0/900"


def test_a_cache_directory_of_format_1_opens_whole(mount, tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures/format-1"
    m = mount("tiny-hybrid-conv", cache=shutil.copytree(fixture, tmp_path / "old"))
    assert (m / "notes/a/prompt").read_text() == text(60)
    assert (m / "notes/a/answer").stat().st_size == 32
    assert (m / "notes/a/pin").exists()
    assert (m / "notes/link").read_text() == "Grüße\n"
    assert (m / "notes/privé").stat().st_mode & 0o777 == 0o600
    assert m.stat("used_bytes") == sum(map(len, snapshot(fixture / "blobs").values()))
    made_by = parse_head(next((fixture / "blobs").iterdir()).read_bytes()).fingerprint
    usable = made_by.key.hex() in (m / ".kvfs/model.json").read_text()
    assert m.status("notes/a") == ("ready" if usable else "partial 0/60")
    m.assert_answers("notes/a", text(60))
    (conversation,) = (m / "auto").iterdir()
    history = [turn("user", "Hello"), turn("assistant", "Hi"), turn("user", "?")]
    assert m.cold.agrees(chatml(history), m.ask(conversation, "?", max_tokens=32))


def test_an_export_and_a_remote_of_format_1_need_nothing_computed(mount, tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures"
    export, remote = fixtures / "format-1-export", fixtures / "format-1-remote"
    importing = mount("tiny-hybrid-conv")
    fetching = mount("tiny-hybrid-conv", "--remote", f"file://{remote}", "--remote-read-only")
    importing.sh(f"cp -r {export} a")
    fetching.write("a", text(20, 1))
    (made_by,) = os.listdir(remote)
    usable = made_by in (importing / ".kvfs/model.json").read_text()
    for m in importing, fetching:
        m.settle()
        assert (m.stat("computed_tokens"), m.stat("generated_tokens")) == (0 if usable else 20, 0)
    assert sorted(os.listdir(importing / "a")) == sorted(os.listdir(export))
    assert (importing / "a/answer").read_bytes() == (export / "answer").read_bytes()
    fetching.assert_answers("a", text(20, 1))
