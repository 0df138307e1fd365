"""No input, model or death of llama.cpp ends the mount."""

import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import gguf
import httpx
import numpy as np
import pytest
from workload import Client

from harness import model_path, wait_until
from kvfs.processes import has_ended
from tests.support import DENSE_AND_HYBRID, KILLS, flip_byte, snapshot, text

DOCUMENT = text(900)
RESTARTED = "the engine is started again"


def variant(path, fields, tensors=()):
    """tiny-dense with other metadata, and more tensors."""
    reader, writer = gguf.GGUFReader(model_path("tiny-dense")), gguf.GGUFWriter(path, "llama")
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name not in ("general.architecture", *fields):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for name, value in fields.items():
        {str: writer.add_string, int: writer.add_uint32, float: writer.add_float32}[type(value)](
            name, value
        )
    for name, data in (*((tensor.name, tensor.data) for tensor in reader.tensors), *tensors):
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("model", DENSE_AND_HYBRID)
def test_kills_of_the_engine_under_mixed_load(mount, model):
    m, rng = mount(model, "-c", 4096, http=True), random.Random(model)
    m.expected_log = RESTARTED
    clients, killing, failures = [Client(f"c{n}", f"{model} {n}", 400) for n in range(3)], True, []

    def answers():
        return sum(len(client.answers) for client in clients)

    def work(client):
        while killing:
            try:
                client.step(m.path, m.url)
            except httpx.HTTPStatusError as error:
                failures.append(error.response.json()["error"]["message"])
            except OSError:
                client.verify(m.path)
                prefixes = (name for name in client.sources if (m / name / "status").exists())
                failures.append("\n".join(map(m.status, prefixes)))

    with ThreadPoolExecutor(len(clients)) as pool, open(m / "notes", "w+") as notes:
        workers, killed = [pool.submit(work, client) for client in clients], None
        try:
            for number in range(KILLS):
                wait_until(lambda: m.stat("engine_pid") not in (None, killed))
                steps, answered = m.stat("engine_steps"), answers()
                if number % 4 == 1:  # so that there are some to check, however slow the machine
                    wait_until(lambda: answers() > answered)  # noqa: B023
                if number % 10:  # the others die while they start
                    wait_until(lambda: m.stat("engine_steps") > steps)  # noqa: B023
                    time.sleep(rng.uniform(0, 0.06))
                os.kill(killed := m.stat("engine_pid"), signal.SIGKILL)
                print(number, file=notes, flush=True)
                os.fsync(notes.fileno())
        finally:
            killing = False
    for worker in workers:
        worker.result()
    assert (m / "notes").read_text().split() == list(map(str, range(KILLS)))
    assert all("llama.cpp died (Killed)" in failure for failure in failures), failures
    for client in clients:
        client.verify(m.path)
    assert sum(client.check_answers(m.cold) for client in clients) > KILLS // 5
    assert m.stat("corrupt_chunks") == 0


def test_a_running_answer_resumes_and_an_idle_engine_is_replaced(mount):
    m = mount("tiny-hybrid")
    m.expected_log = RESTARTED
    m.write("a", DOCUMENT)
    (m / "a/options.json").write_text('{"max_tokens": 1200}')
    (m / "a/ask").write_text("Q:")
    with open(m / "a/answer", "rb", buffering=0) as answer:
        start = answer.read(1)
        os.kill(m.stat("engine_pid"), signal.SIGKILL)
        assert m.cold.agrees(DOCUMENT + "Q:", (start + answer.readall()).decode(), 1200)
    assert (m.stat("engine_starts"), m.stat("restored_tokens") >= 896) == (2, True)
    for pid in m.children().values():
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: m.stat("engine_starts") == 3)
    m.assert_answers("a", DOCUMENT, "New:")


def test_a_seeded_answer_resumes_with_the_same_draws(mount):
    m = mount("tiny-dense")
    m.expected_log = RESTARTED
    m.write("a", DOCUMENT)
    # So hot that the logits' noise decides nothing. The grammar makes some tokens draw twice.
    options = {"seed": 3, "temperature": 100, "grammar": "root ::= [ab]{1500}", "max_tokens": 1600}
    undisturbed = m.ask("a", "Q:", **options)
    (m / "a/ask").write_text("Q:")
    with open(m / "a/answer", "rb", buffering=0) as answer:
        start = answer.read(1)
        os.kill(m.stat("engine_pid"), signal.SIGKILL)
        assert (start + answer.readall()).decode() == undisturbed
    assert set(undisturbed) == set("ab")


def test_no_child_outlives_the_daemon(mount):
    m = mount()
    m.write("a", "text")
    m.ask("a", "Q:", grammar='root ::= "a"')
    children = m.children()
    assert children.keys() == {"engine", "tokenizer", "grammars"}
    os.kill(children["engine"], signal.SIGSTOP)  # so that it cannot notice by itself
    m.stop(signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, children.values())), 5)
    m.start()


@pytest.mark.parametrize("pre_tokenizer", ["gpt-4o", "tekken", "deepseek-v3", "minimax-m2"])
def test_a_long_run_of_one_character_is_tokenized(mount, tmp_path, pre_tokenizer):
    m = mount(variant(tmp_path / "m.gguf", {"tokenizer.ggml.pre": pre_tokenizer}), "-c", 8192)
    for character in "a =":
        with pytest.raises(OSError):
            m.write("a", character * 30_000)
        assert "too long: 30000 tokens" in m.status("a")


LEFT_RECURSIVE = 'e ::= s e "+" n | n\ns ::= "-"?\nn ::= [0-9]+'
AMBIGUOUS = """root ::= e
e ::= t "+" e | t "-" e | t "<" e | t ">" e | t
t ::= f "*" t | f "/" t | f "%" t | f
f ::= "(" e ")" | [0-9]"""


def test_a_grammar_that_runs_away_fails_alone(mount):
    m = mount()
    m.expected_log = RESTARTED
    for name in "a", "b":
        m.write(name, DOCUMENT)
    for options in (
        {"grammar": f"root ::= e\n{LEFT_RECURSIVE}"},
        {"grammar": f'root ::= "=" e\n{LEFT_RECURSIVE}'},
        {"grammar": AMBIGUOUS, "logit_bias": {ord("("): 100}},
    ):
        m.sh("""echo '{"max_tokens": 600}' > b/options.json; printf Q: > b/ask""")
        with pytest.raises(OSError):
            m.ask("a", "Q:", **options)
        assert "grammar" in m.status("a")
        assert m.cold.agrees(DOCUMENT + "Q:", (m / "b/answer").read_text(), 600)
    assert m.ask("a", "Q:", grammar="root ::= <[72]> <[105]>") == "Hi"
    assert m.stat("corrupt_chunks") == 0


@pytest.mark.parametrize("change", ["overwritten", "truncated"])
def test_weights_that_change_store_and_upload_nothing_more(mount, tmp_path, cold, change):
    shutil.copy(model_path("tiny-dense"), model := tmp_path / "model.gguf")
    (shared := tmp_path / "shared").mkdir()
    m = mount(model, "--remote", f"file://{shared}")
    m.cold, m.expected_log = cold("tiny-dense"), RESTARTED
    model.touch()
    m.write("a", DOCUMENT)
    wait_until(lambda: not m.stat("remote_pending_uploads"))
    stored = m.blobs(), snapshot(shared)
    flip_byte(model, -2000) if change == "overwritten" else os.truncate(model, 4096)
    for attempt in (lambda: m.write("b", text(900, 1))), (lambda: m.ask("a", "Q:")):
        with pytest.raises(OSError):
            attempt()
    assert "has changed since it was mounted" in m.status("a")
    assert (m.blobs(), snapshot(shared)) == stored
    shutil.copy(model_path("tiny-dense"), model)
    m.assert_answers("b", text(900, 1))


def test_weights_that_were_overwritten_and_then_replaced_are_loaded_again(mount, tmp_path, cold):
    shutil.copy(model_path("tiny-dense"), model := tmp_path / "model.gguf")
    m = mount(model)
    m.cold, m.expected_log = cold("tiny-dense"), RESTARTED
    with model.open("r+b") as mapped:
        mapped.seek(model.stat().st_size // 2)
        mapped.write(bytes(model.stat().st_size // 4))
    model.unlink()
    shutil.copy(model_path("tiny-dense"), model)
    m.write("a", DOCUMENT)
    m.assert_answers("a", DOCUMENT)


def test_the_context_size_changes_the_state_only_where_it_changes_the_rope(mount, tmp_path):
    def factors(value):
        return np.full(
            gguf.GGUFReader(model_path("tiny-dense"))
            .fields["llama.rope.dimension_count"]
            .contents()
            // 2,
            value,
            np.float32,
        )

    long_rope = variant(
        tmp_path / "long.gguf",
        {"llama.context_length": 1024, "llama.rope.scaling.type": "longrope"},
        [("rope_factors_long.weight", factors(4)), ("rope_factors_short.weight", factors(1))],
    )
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 1024}
    yarn = variant(
        tmp_path / "yarn.gguf", {f"llama.rope.scaling.{k}": v for k, v in scaling.items()}
    )
    for model, state in (long_rope, "partial 0/900"), (yarn, "ready"):
        m = mount(model, "-c", 1024)
        m.write("a", DOCUMENT)
        m.options[-1] = "2048"
        assert m.restart().status("a") == state


def test_a_blob_is_not_blamed_for_a_lack_of_descriptors(mount):
    m = mount()
    m.write("a", DOCUMENT)
    engine = m.restart().stat("engine_pid")
    m.sh(f"prlimit --pid {engine} --nofile=3:")
    with pytest.raises(OSError):
        m.ask("a", "Q:", max_tokens=4)
    assert m.status("a") == "ready\nask: Too many open files"
    m.sh(f"prlimit --pid {engine} --nofile=1024:")
    m.assert_answers("a", DOCUMENT)
    assert (m.stat("corrupt_chunks"), m.stat("computed_tokens")) == (0, 2)


def test_llama_cpps_complaints_show_in_the_foreground(mount):
    m = mount("tiny-dense", "-c", 2**17 + 2**16)
    assert "llama.cpp: " in m.output
