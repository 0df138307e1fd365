"""Several models behind one mount."""

import errno
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness import chatml, disk_bytes, model_path, process_memory, turn, wait_until
from kvfs.engine.child import Died
from kvfs.http.failures import Failure
from tests.support import ANSWER_TOKENS, UNFORKED, fails_with, kvfs, text, with_and_without_pids
from tests.support.traces import traces

DOCUMENT = text(1500)
DENSE, HYBRID, WHOLE = NAMES = "tiny-dense", "tiny-hybrid", "tiny-indexed"


@pytest.fixture
def several(mount, tmp_path, cold):
    (directory := tmp_path / "models").mkdir()
    for name in NAMES:
        (directory / f"{name}.gguf").symlink_to(model_path(name))

    def start(*options, **settings):
        m = mount(DENSE, "--models-dir", directory, *options, **settings)

        def choose(prefix, model, file="options.json"):
            (m / prefix).mkdir(exist_ok=True)
            (m / prefix / file).write_text(
                json.dumps({"model": model, "max_tokens": ANSWER_TOKENS})
            )

        def answers_as(model, prefix, source, name=""):
            return cold(model).agrees(source + "Q:", m.ask(prefix, "Q:", name), ANSWER_TOKENS)

        m.choose, m.answers_as, m.directory = choose, answers_as, directory
        m.models = lambda: json.loads((m / ".kvfs/models.json").read_bytes())
        m.loaded = lambda: [name for name, model in m.models().items() if model["loaded"]]
        m.ctl = (m / ".kvfs/ctl").write_text
        return m

    return start


def test_each_model_answers_from_its_own_state_through_swaps_and_a_restart(several):
    m = several()
    m.write("a", DOCUMENT)
    for name in NAMES:
        m.choose("a", name)
        assert m.state("a") == ("ready" if name == DENSE else "partial 0/1500")
        assert m.answers_as(name, "a", DOCUMENT)
        assert (m.state("a"), m.meta("a")["model"], m.loaded()) == ("ready", name, [name])
        assert m.meta("a")["bytes"] == m.models()[name]["bytes"]
    assert sum(model["bytes"] for model in m.models().values()) == disk_bytes(m.cache)
    m.restart()
    for name in NAMES:
        m.choose("a", name, f"{name}.options.json")
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda name: m.answers_as(name, "a", DOCUMENT, f"{name}."), NAMES))
    assert m.stat("computed_tokens") < 3 * 8


def test_an_asks_own_options_replace_only_their_keys(several, cold):
    m = several()
    m.write("a", DOCUMENT)
    (m / "a/options.json").write_text('{"max_tokens": 5, "grammar": "root ::= \\"x\\"+"}')
    (m / "a/own.options.json").write_text(json.dumps({"model": HYBRID, "grammar": None}))
    assert cold(HYBRID).agrees(DOCUMENT + "Q:", m.ask("a", "Q:", "own."), 5)
    assert set(m.ask("a", "Q:", "other.")) == {"x"}
    (m / "a/own.options.json").write_text("{}")
    assert "own.ask: its answer is from an earlier text, source or options" in m.status("a")
    assert "other.ask: its answer is from" not in m.status("a")
    with fails_with(errno.EINVAL):
        (m / "a/own.options.json").write_text('{"colour": 1}')


@with_and_without_pids
def test_an_unknown_model_fails_asks_and_no_copy(several, tmp_path, command):
    m = several(command=command)
    m.choose("a", "large")
    m.write("a", DOCUMENT)
    with pytest.raises(OSError):
        m.ask("a", "Q:")
    cause = f"options.json: there is no model 'large': choose from {', '.join(NAMES)}"
    assert m.status("a").splitlines() == ["partial 0/1500", cause, f"ask: {cause}"]
    assert m.stat("computed_tokens") == 0
    m.sh(f"rm a/ask; cp -r a {tmp_path}/a; mkdir b; cp {tmp_path}/a/{{options.json,prompt}} b")
    m.sh(f"tar cC {tmp_path}/a . | (mkdir c; tar xC c)")
    m.settle()
    assert cause in m.status("b") and cause in m.status("c")


def test_an_edit_keeps_each_models_earlier_chunks_and_none_of_the_removed_text(several):
    m, edited = several(), DOCUMENT[:1100] + DOCUMENT[1100:].upper()
    for name in WHOLE, HYBRID, DENSE:
        m.choose("a", name)
        m.write("a", DOCUMENT[:1100] + "hunter2" + DOCUMENT[1100:])
    m.restart()
    m.write("a", edited)
    m.sh("sync .")
    assert not traces(m, b"hunter2")
    assert m.stat("engine_starts") == 1
    m.choose("a", HYBRID)
    assert len(m.chunks("a", ".kv")) == 4
    assert m.spent(lambda: m.answers_as(HYBRID, "a", edited) or pytest.fail()) < 800


def test_asleep_it_is_small_and_nothing_but_computing_wakes_it(several, tmp_path):
    m = several("--sleep-idle-seconds", 1, http=True, command=UNFORKED)
    for name in DENSE, HYBRID:
        m.choose(name, name)
        m.write(name, DOCUMENT)
    wait_until(lambda: not m.children())
    assert process_memory(m.daemon.pid, "VmRSS") < 150e6
    starts = m.stat("engine_starts")
    m.sh(f"ls -lR; grep -rc x .; tar cf {tmp_path}/all.tar .; cp -al {HYBRID} fork")
    m.sh(f"cp -r {HYBRID} copy; touch copy/prompt; kvfs status .")
    assert httpx.get(f"{m.url}/v1/models").is_success
    m.settle()
    assert (m.stat("engine_starts"), m.state("fork"), m.state("copy")) == (starts, "ready", "ready")
    wait_until(lambda: not m.children())
    assert m.answers_as(HYBRID, "fork", DOCUMENT)
    assert m.last("fork")["computed_tokens"] < 8


def test_an_import_adopts_the_state_of_a_model_that_was_never_loaded(several, tmp_path):
    source = several()
    source.choose("a", HYBRID)
    source.write("a", DOCUMENT)
    source.sh(f"tar cf {tmp_path}/a.tar a; rm a/options.json; echo use {HYBRID} > .kvfs/ctl")
    source.sh(f"mv a b; tar cf {tmp_path}/b.tar b")
    m = several(started=False)
    (m.cache / "models.json").unlink(missing_ok=True)
    m.start().ctl("sleep")
    m.sh(f"tar xf {tmp_path}/a.tar")
    m.settle()
    assert (m.status("a"), m.loaded()) == ("ready", [])
    assert m.restart().status("a") == "ready"
    m.sh(f"rm -r a; sync .; tar xf {tmp_path}/b.tar")
    m.settle()
    m.choose("b", HYBRID)
    assert m.status("b") == "ready"
    assert m.answers_as(HYBRID, "b", DOCUMENT)
    assert m.last("b")["computed_tokens"] < 8


def test_ctl(several):
    m = several()
    m.write("a", DOCUMENT)
    m.sh("touch a/pin")
    m.ctl(f"use {HYBRID}\n")
    assert (m.status("a"), m.loaded()) == ("partial 0/1500", [DENSE])
    assert json.loads((m / ".kvfs/model.json").read_bytes())["name"] == HYBRID
    m.sh("touch a/prompt")
    with fails_with(errno.EBUSY):  # the pin holds both
        m.set_quota(m.stat("used_bytes") - 1)
    m.sh("echo sleep > .kvfs/ctl")
    assert m.children() == {}
    m.ctl(f"drop {HYBRID}")
    assert m.status("a") == "partial 0/1500"
    assert m.models()[DENSE]["bytes"] == disk_bytes(m.cache) > 0
    for words, cause in ("nap", "use MODEL, sleep, "), ("use x", HYBRID), ("drop x", HYBRID):
        assert "Invalid argument" in m.try_sh(f"echo {words} > .kvfs/ctl").stderr
        assert cause in m.status(".kvfs")
    assert (m / ".kvfs/ctl").stat().st_mode & 0o777 == 0o600
    m.choose("a", DENSE)
    with (m / "a/chunks/000000.kv").open("rb") as chunk:
        m.ctl("clear")
        assert len(chunk.read()) == disk_bytes(m.cache)
    wait_until(lambda: not disk_bytes(m.cache))
    assert m.answers_as(DENSE, "a", DOCUMENT)
    assert m.last("a")["computed_tokens"] >= len(DOCUMENT)
    m.sh("cd /; echo stop > $0/.kvfs/ctl")
    assert m.daemon.wait(30) == 0


def test_a_pin_outlasts_a_touch_of_the_models_file(several):
    m = several(started=False)
    shutil.copy(model_path("tiny-swa"), file := m.directory / "swa.gguf")
    m.start().choose("a", "swa")
    m.write("a", DOCUMENT)
    m.sh("touch a/pin")
    file.touch()
    with fails_with(errno.EBUSY):
        m.restart().set_quota(0)
    assert all(model["configured"] for model in m.models().values())


def test_sync_erases_though_the_edits_prefill_waits_for_another_model(several):
    m = several()
    m.write("a", DOCUMENT + "\nhunter2\n")
    m.choose("busy", HYBRID)
    m.write("busy", "Hi")
    (m / "busy/options.json").write_text(json.dumps({"model": HYBRID, "max_tokens": 30000}))
    m.sh("echo Q > busy/ask; head -c 1 busy/answer; sleep 0.1")
    m.sh("sed -i s/hunter2/nothing/ a/prompt; sync .")
    assert m.state("a").endswith("when its turn comes")
    assert not traces(m, b"hunter2")
    m.sh("rm busy/answer")
    m.assert_answers("a", DOCUMENT + "\nnothing\n")


def test_an_engine_that_dies_is_named_as_the_cause_over_http():
    failure = Failure.of(Died(-signal.SIGKILL, b""))
    assert (failure.status, failure.message) == (500, "llama.cpp died (Killed)")


def test_state_that_a_model_left_behind_is_named_and_can_be_dropped(several):
    m = several()
    m.choose("a", HYBRID)
    m.write("a", DOCUMENT)
    m.write("b", DOCUMENT)
    m.options = ["--cache-type-k", "f32"]
    shown = json.loads(kvfs("status", "--json", m.restart().path).stdout)
    left = {name: model for name, model in shown["models"].items() if not model["configured"]}
    assert sum(model["bytes"] for model in left.values()) == disk_bytes(m.cache)
    (other,) = left.keys() - {HYBRID}
    assert other.startswith(f"{DENSE}-")
    assert left[other]["notice"] == "cache_type_k is f16 there and f32 here"
    m.ctl(f"drop {HYBRID}\ndrop {other}\n")
    assert (list(m.models()), disk_bytes(m.cache)) == ([DENSE], 0)


def test_a_model_that_cannot_be_loaded_fails_its_own_requests(several, tmp_path):
    (tmp_path / "m.ini").write_text(f"[{HYBRID}]\nfa = off\nctv = q8_0\n[gone]\nmodel = gone.gguf")
    m = several("--models-preset", tmp_path / "m.ini", http=True, started=False)
    (m.directory / "cut.gguf").write_bytes(model_path(DENSE).read_bytes()[:100_000])
    m.start().write("fine", DOCUMENT)
    causes = {"cut": "not within the file", HYBRID: "cannot make a context", "gone": "No such file"}
    for name, cause in causes.items():
        m.choose(name, name)
        with fails_with(errno.EIO):
            m.write(name, DOCUMENT)
        response = httpx.post(f"{m.url}/v1/completions", json={"model": name, "prompt": "Hi"})
        assert response.status_code == 500
        for said in response.text, m.status(name), m.models()[name]["error"]:
            assert cause in said
    m.sh("ls -lR; grep -rc x .")
    m.assert_answers("fine", DOCUMENT)
    shutil.copy(model_path("tiny-mla"), m.directory / "cut.gguf")
    assert m.answers_as("tiny-mla", "cut", DOCUMENT)


def test_http_takes_each_models_own_context_template_and_defaults(several, tmp_path, cold):
    (tmp_path / "t.jinja").write_text(
        "{{ word }}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    (tmp_path / "m.ini").write_text(
        f"[*]\ntemp = 0\nn-predict = {ANSWER_TOKENS}\n"
        f"[short]\nmodel = {model_path(DENSE)}\nc = 1024\n"
        'chat-template-file = t.jinja\nchat-template-kwargs = {"word": "So: "}'
    )
    m = several("--models-preset", tmp_path / "m.ini", "--models-max", 2, http=True)
    listed = httpx.get(f"{m.url}/v1/models", timeout=30).json()["data"]
    sizes = dict.fromkeys(NAMES, 32768) | {"short": 1024}
    assert {model["id"]: model["context_length"] for model in listed} == sizes

    def said(model, messages):
        body = {"model": model, "messages": messages}
        reply = httpx.post(f"{m.url}/v1/chat/completions", json=body, timeout=30).json()
        return reply["choices"][0]["message"]["content"]

    history = [turn("user", text(600))]
    for name, real in ("gpt", DENSE), (HYBRID, HYBRID), ("gpt", DENSE):
        reply = said(name, history)
        assert cold(real).agrees(chatml(history), reply, ANSWER_TOKENS)
        history += [turn("assistant", reply), turn("user", "More.")]
        m.settle()
        (conversation,) = (m / "auto").iterdir()
        assert json.loads((conversation / "options.json").read_bytes()) == {"model": real}
        assert m.status(conversation) == "ready"
    assert m.last(conversation)["reused_tokens"] >= 512
    assert cold(DENSE).agrees("So: Hi", said("short", [turn("user", "Hi")]), ANSWER_TOKENS)
    assert m.loaded() == [DENSE, "short"]
    m.write("a", DOCUMENT)
    m.choose("a", "short", "x.options.json")
    with pytest.raises(OSError):
        m.ask("a", "Q:", "x.")
    assert m.state("a") == "ready"
    m.set_quota(0)
    wait_until(lambda: not list((m / "auto").iterdir()))


def test_one_remote_serves_all_models(several, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    for most in 2 * len(DOCUMENT), 0:
        m = several("--remote", f"file://{shared}")
        for name in DENSE, HYBRID:
            m.choose(name, name)
            m.write(name, DOCUMENT)
        wait_until(lambda m=m: not m.stat("remote_pending_uploads"))
        assert m.stat("computed_tokens") == most
    assert m.answers_as(HYBRID, HYBRID, DOCUMENT)


def test_placement_reaches_llama_cpp_and_changes_no_state(mount):
    m = mount("tiny-mla")
    m.write("a", DOCUMENT)

    def maps_weights():
        with open(f"/proc/{m.stat('engine_pid')}/maps") as maps:
            return "tiny-mla.gguf" in maps.read()

    assert maps_weights()
    m.options += ["--load-mode", "none", "-ncmoe", "1", "-ot", "attn=CPU", "-ts", "3,1"]
    m.restart().assert_answers("a", DOCUMENT)
    assert (maps_weights(), m.stat("computed_tokens") < 8) == (False, True)
    m.stop()
    assert "no buffer GPU9: choose from CPU" in kvfs(*m.arguments(), "-ot", "attn=GPU9").stderr
