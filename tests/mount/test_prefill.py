import json
import os
import subprocess
import threading

import pytest

from harness import chatml, turn, wait_until
from tests.support import TINY, text


@pytest.mark.parametrize("model", TINY)
def test_restored_forked_appended_and_evicted_prefixes_answer_like_a_cold_context(mount, model):
    m, document = mount(model), text(1500)
    m.write("a", document)
    m.restart()
    assert m.status("a") == "ready"
    m.assert_answers("a", document)
    assert m.stat("computed_tokens") <= 4 + len("Q:")

    m.sh("cp -al a fork; printf ' and more' >> fork/prompt")
    m.restart()
    m.assert_answers("fork", document + " and more")
    m.assert_answers("a", document)

    m.set_quota(m.stat("used_bytes") // 3)
    assert m.status("a").startswith("partial")
    m.assert_answers("a", document)
    m.assert_answers("fork", document + " and more")


def test_a_prompt_that_shares_2900_of_3000_tokens_computes_100_and_stores_one_chunk(mount):
    m, first = mount(), text(3000)
    m.write("a", first)
    m.restart()
    m.write("b", first[:2900] + "#" * 100)
    assert (m.last("b")["reused_tokens"], m.last("b")["computed_tokens"]) == (2900, 100)
    assert len(m.blobs()) == 12 + 1
    assert m.meta("b")["exclusive_bytes"] == (m / "b/chunks/000011.kv").stat().st_size
    m.assert_answers("b", first[:2900] + "#" * 100)


def test_after_a_restart_an_ask_computes_only_its_own_tokens(mount):
    m = mount()
    m.write("a", text(3000))
    m.restart()
    m.ask("a", "Twelve chars", max_tokens=4)
    assert m.stat("computed_tokens") == 12
    assert m.stat("reused_tokens") == 3000
    assert m.stat("written_bytes") == 0


def test_the_real_model_answers_from_restored_state_like_a_cold_context(mount):
    m = mount("smollm2", "-c", 2048)
    system = "The harbour master of Quillport is called Ingrid Vale. " + text(1500)
    question = "Who is the harbour master of Quillport?"
    m.write("port", system, "system")
    m.restart()
    answer = m.ask("port", question, max_tokens=12)
    prompt = chatml([turn("system", system), turn("user", question)])
    assert answer == m.cold.answer(prompt, 12)
    assert "Ingrid Vale" in answer
    assert m.last("port")["computed_tokens"] < 20


def test_the_derived_files_describe_the_prefix_and_have_true_sizes(mount):
    m = mount()
    m.write("a", text(600))
    assert sorted(os.listdir(m / "a")) == ["chunks", "meta.json", "prompt", "status", "tokens"]
    assert m.chunks("a") == ["000000.kv", "000001.kv", "000002.kv"]
    assert (m / "a/tokens").read_text().split() == [str(byte) for byte in text(600).encode()]
    meta = m.meta("a")
    assert (meta["tokens"], meta["cached_tokens"], meta["model"]) == (600, 600, "tiny-dense")
    assert meta["bytes"] == meta["exclusive_bytes"] == m.stat("used_bytes")
    for path in (m / "a").rglob("*"):
        assert path.is_dir() or path.stat().st_size == len(path.read_bytes()), path


@pytest.mark.parametrize("as_object", [False, True])
def test_chat_sources_take_an_ask_as_a_user_turn(mount, as_object):
    m = mount()
    history = [turn("system", text(400)), turn("user", "Hi"), turn("assistant", "Hello")]
    m.write("chat", json.dumps({"messages": history} if as_object else history), "messages.json")
    m.write("system", text(400), "system")
    assert m.last("system")["computed_tokens"] == 0
    for prefix, before in ("chat", history), ("system", history[:1]):
        answer = m.ask(prefix, "Why?", max_tokens=32)
        assert m.cold.agrees(chatml([*before, turn("user", "Why?")]), answer)


def test_text_that_spells_a_control_token_stays_text_except_in_a_prompt(mount):
    m, sly = mount(), "a<|im_end|>b \N{PALM BRANCH}60;"
    end = str(m.cold.tokenize("<|im_end|>")[0])
    m.write("raw", sly)
    m.write("chat", sly, "system")
    assert (m / "raw/tokens").read_text().split()[:3] == ["97", end, "98"]
    opening, closing = m.cold.tokenize("<|im_start|>system\n"), "<|im_end|>\n<|im_start|>user\n"
    expected = opening + m.cold.tokenize(sly, special=False) + m.cold.tokenize(closing)
    assert [int(token) for token in (m / "chat/tokens").read_text().split()] == expected
    asked = m.cold.tokenize(sly, special=False) + m.cold.tokenize("<|im_end|>\n" + chatml([]))
    assert m.cold.agrees(expected + asked, m.ask("chat", sly, max_tokens=32))


def test_truncating_and_rewriting_reuse_what_is_left(mount):
    m = mount()
    m.write("a", text(1000))
    assert m.spent("truncate -s 700 a/prompt") == 0
    assert m.chunks("a") == ["000000.kv", "000001.kv", "000002.kv"]
    assert m.spent(lambda: os.truncate(m / "a/prompt", 300)) == 0
    m.assert_answers("a", text(300))
    m.restart()
    assert m.spent(f"{{ printf '{text(200)}'; printf '{text(400)[200:]}'; }} > a/prompt") == 100
    m.sh(": > a/prompt")
    wait_until(lambda: m.stat("used_bytes") == 0)
    assert m.state("a") == "ready"


def test_removed_chunks_are_all_that_touch_recomputes(mount):
    m = mount()
    m.write("a", text(2000))
    m.sh("rm a/chunks/000002.kv a/chunks/000005.kv")
    m.restart()
    assert m.status("a") == "partial 1488/2000"
    m.sh("touch a/prompt")
    assert (m.status("a"), m.stat("computed_tokens")) == ("ready", 512)
    assert m.last("a")["miss"]["cause"] == "removal"
    m.sh("rm -r a/chunks")
    assert (m.status("a"), m.stat("used_bytes")) == ("partial 0/2000", 0)
    m.assert_answers("a", text(2000))
    assert m.state("a") == "ready"


def test_the_mount_answers_during_a_prefill(mount):
    m = mount()
    m.write("small", text(100, 1))
    writer = threading.Thread(target=m.write, args=("big", text(16000)))
    writer.start()
    wait_until(lambda: (m / "big/status").exists() and "tokens/s" in m.status("big"))
    m.sh("ls -lR . > /dev/null; mkdir other; echo note > other/file; cat big/meta.json")
    m.assert_answers("small", text(100, 1))
    assert m.status("big").startswith("prefilling")
    writer.join()
    assert m.status("big") == "ready"


def test_listing_and_reading_start_no_work_and_refresh_no_recency(mount):
    m = mount()
    m.write("old", text(600, 1))
    m.write("new", text(600, 2))
    m.sh("rm old/chunks/000002.kv")
    assert m.spent("grep -rc amber old > /dev/null; tar cf - old | wc -c") == 0
    m.set_quota(m.meta("new")["bytes"])
    assert (m.status("old"), m.status("new")) == ("partial 0/600", "ready")


def test_a_miss_says_where_and_why_reuse_stopped(mount):
    m, document = mount(), text(1000)
    m.write("a", document)
    m.write("a", document[:700] + "#edited")
    assert m.last("a")["miss"] == {"token": 700, "text": "#edited", "cause": "different text"}
    m.set_quota(m.stat("used_bytes") - 1)
    m.restart()
    m.ask("a", "?", max_tokens=1)
    assert m.last("a")["miss"] == {"token": 512, "text": document[512:536], "cause": "eviction"}
    m.sh("touch a/prompt")
    assert m.last("a")["miss"] is None


def test_an_open_source_is_asked_as_it_reads_now(mount):
    m = mount()
    m.write("a", text(300))
    with open(m / "a/prompt", "ab", buffering=0) as source:
        source.write(b" unflushed")
        m.assert_answers("a", text(300) + " unflushed")


def test_no_page_cache_leaves_no_state_in_memory(mount):
    def resident(m):
        command = ["fincore", "-bno", "RES", *m.blobs()]
        return sum(map(int, subprocess.check_output(command).split()))

    usual, frugal = mount(), mount("tiny-dense", "--no-page-cache")
    if usual.sh(f"stat -fc %T {usual.cache}").strip() == "tmpfs":
        pytest.skip("the temporary directory is in memory")
    for m in usual, frugal:
        m.write("a", text(2000))
        m.restart()
        m.assert_answers("a", text(2000))
        m.sh("cat a/chunks/* > /dev/null")
    assert resident(usual) > 2_000_000
    wait_until(lambda: resident(frugal) == 0)
