import errno
import json
import os

import httpx
import pytest

from harness import chatml, turn, wait_until
from tests.support import (
    DENSE_AND_HYBRID,
    fails_with,
    pinned,
    templates,
    text,
    with_and_without_pids,
)
from tests.support.dialects import call, exactly

SYSTEM = turn("system", text(700))
SHORT = '{"max_tokens": 8}'


def chat(mount, *options, **settings):
    m = mount(*options, **settings)
    m.write("a", SYSTEM["content"], "system")
    m.write("a", SHORT, "options.json")
    return m


def messages(m, prefix="a"):
    return json.loads((m / prefix / "messages.json").read_text())


def say(m, words, prefix="a"):
    return m.sh(f"printf '{words}' > {prefix}/say; cat {prefix}/answer")


@pytest.mark.parametrize("model", DENSE_AND_HYBRID)
def test_50_turns_with_a_restart_and_a_branch_compute_only_their_own_tokens(mount, model):
    m, history, prefix = chat(mount, model), [], "a"
    for number in range(50):
        if number == 17:
            m.restart()
        if number == 33:
            assert m.spent("cp -al a b") == 0
            prefix = "b"
        before = m.stat("computed_tokens")
        history.append(turn("user", f"Turn {number}"))
        history.append(turn("assistant", say(m, f"Turn {number}", prefix)))
        m.settle()
        assert m.stat("computed_tokens") - before <= len(
            m.cold.tokenize(chatml(history[-2:], False))
        )
        if number % 8 == 1:
            assert m.cold.agrees(chatml([SYSTEM, *history[:-1]]), history[-1]["content"], 8)
    assert (messages(m, "b"), messages(m, "a")) == (history, history[:66])
    assert m.status("b") == "ready\nsay: its answer was cut short by max_tokens"
    assert not (m / "b/say").exists()

    m.write("b", json.dumps(history[:2]), "messages.json")
    assert m.cold.agrees(chatml([SYSTEM, *history[:2], turn("user", "No")]), say(m, "No", "b"), 8)
    assert m.spent("echo > b/messages.json") <= 8
    say(m, "Again", "b")
    assert len(messages(m, "b")) == 2
    m.settle()
    assert m.spent("rm b/messages.json") <= 8
    assert m.state("b") == "ready"
    assert m.cold.agrees(chatml([SYSTEM, turn("user", "New")]), say(m, "New", "b"), 8)


def test_a_say_goes_on_from_a_prompt_and_keeps_all_else_in_a_users_messages(mount):
    m = mount()
    m.write("p", "Once")
    m.write("p", SHORT, "options.json")
    answer = say(m, " upon", "p")
    assert (m / "p/prompt").read_text() == f"Once upon{answer}"
    own = {"model": "mine", "messages": [turn("user", "né 世") | {"note": 1}]}
    m.write("c", json.dumps(own), "messages.json")
    m.sh("cp p/options.json c; chmod 640 c/messages.json")
    own["messages"].append(turn("assistant", say(m, " \n", "c")))
    assert messages(m, "c") == own and "né 世" in (m / "c/messages.json").read_text()
    assert (m / "c/messages.json").stat().st_mode & 0o777 == 0o640
    assert m.try_sh(": > c/say; cat c/answer").returncode == 1
    assert "say: it is empty" in m.status("c") and messages(m, "c") == own


def test_says_run_in_turn_and_a_running_ask_keeps_its_source(mount):
    m = chat(mount)
    m.write("a", '{"max_tokens": 1500}', "long.options.json")
    m.sh("cd a; printf Q > long.ask; for n in 1 2 3; do printf $n > $n.say; done; cat [123].answer")
    history = messages(m)
    assert [one["content"] for one in history[::2]] == ["1", "2", "3"]
    assert m.cold.agrees(chatml([SYSTEM, *history[:-1]]), history[-1]["content"], 8)
    assert m.cold.agrees(chatml([SYSTEM, turn("user", "Q")]), m.sh("cat a/long.answer"), 1500)


def test_a_tool_loop_needs_only_files(mount, tmp_path):
    m = mount("tiny-hybrid", *templates.option(tmp_path, templates.REASONED))
    tools = [pinned.tool("now", {"properties": {}}), pinned.tool("other", {"properties": {}})]
    m.write("a", json.dumps({"messages": [turn("user", "When?")], "tools": tools}), "messages.json")
    options = {"tool_choice": {"function": {"name": "now"}}, "format": "json"}
    options["chat_template_kwargs"] = {"enable_thinking": False}
    m.write("a", json.dumps(options), "options.json")
    answer = json.loads(m.sh(": > a/say; cat a/answer"))
    made = (whole := messages(m))["messages"][-1]["tool_calls"]
    assert (answer["tool_calls"], answer["finish_reason"]) == (made, "tool_calls")
    assert made[0]["function"] == {"name": "now", "arguments": "{}"}
    whole["messages"].append(turn("tool", "Noon") | {"tool_call_id": made[0]["id"]})
    m.write("a", json.dumps(whole), "messages.json")
    m.write("a", json.dumps({"grammar": exactly("<think>So.</think>At noon.")}), "options.json")
    m.sh("touch a/say")
    assert len(messages(m)["messages"]) == 3
    assert m.sh("echo > a/say; cat a/answer") == "At noon."
    assert messages(m)["messages"][3] == turn("assistant", "At noon.") | {
        "reasoning_content": "So."
    }
    assert m.ask("a", "Again", grammar=exactly(call("now"))) == call("now")
    cut = {"grammar": exactly(call("now", a="b" * 50)), "max_tokens": 70}
    m.write("a", json.dumps(cut), "options.json")
    assert m.try_sh("echo Again > a/say; cat a/answer").returncode == 1
    assert len(messages(m)["messages"]) == 4


def test_a_turn_that_cannot_be_kept_whole_changes_nothing_and_keeps_its_say(mount):
    m = chat(mount, "tiny-dense", "-c", 4096)
    say(m, "First")
    history = messages(m)

    def fails(cause, script, limit=8):
        m.write("a", json.dumps({"max_tokens": limit}), "options.json")
        assert m.try_sh(f"cd a; {script}; cat answer").returncode == 1
        assert cause in m.status("a") and (m / "a/say").stat().st_size and messages(m) == history

    fails("prompt is too long", f"echo {text(4000)} > say")
    fails("does not fit the context", f"echo {text(3300)} > say", 200)
    fails("source changed", "echo Q > say; echo ' ' >> messages.json", 3000)
    fails("open for writing", "exec 3>> messages.json; echo Q > say")
    m.settle()
    m.set_quota(m.stat("used_bytes"))
    fails("quota", f"echo {text(900)} > say")
    m.set_quota("1G")
    assert m.restart().spent("ls a", "generated_tokens") == 0
    m.write("a", '{"max_tokens": 3000}', "options.json")
    (m / "a/say").write_text("Q")
    with fails_with(errno.EBUSY):
        (m / "a/say").write_text("Another")
    m.restart().settle()
    assert messages(m) == history and "say: kvfs stopped" in m.status("a")


@with_and_without_pids
def test_a_copy_brings_a_conversation_ready_and_repeats_no_turn(mount, tmp_path, command):
    m = chat(mount, "tiny-hybrid", command=command)
    say(m, "First")
    m.try_sh("exec 3>> a/system; echo Failed > a/x.say; cat a/x.answer")
    m.settle()
    m.sh(f"cp -r a {tmp_path}/out")
    copiers = "tar -C {0} -c . | (mkdir {1} && tar -C {1} -x)", "rsync -a {0}/ {1}", "cp -a {0} {1}"
    for number, copier in enumerate(copiers[: 2 if command else 3]):
        before = m.stat("generated_tokens")
        m.sh(copier.format(tmp_path / "out", copy := f"c{number}"))
        wait_until(lambda copy=copy: "repeats no turn" in m.status(copy))
        m.settle()
        assert (m.state(copy), messages(m, copy)) == ("ready", messages(m))
        assert m.stat("generated_tokens") == before
        assert command or m.last(copy)["computed_tokens"] == 0
        say(m, "Second", copy)
        assert len(messages(m, copy)) == 4


def test_a_say_carries_on_a_conversation_in_auto_and_http_then_leaves_it_alone(mount):
    m, history = mount(http=True), [SYSTEM, turn("user", "Hi")]

    def request():
        body = {"messages": history, "max_tokens": 8, "temperature": 0}
        reply = httpx.post(f"{m.url}/v1/chat/completions", json=body, verify=False)
        history.append(turn("assistant", reply.json()["choices"][0]["message"]["content"]))

    request()
    m.settle()
    (prefix,) = (m / "auto").iterdir()
    m.write(prefix, SHORT, "options.json")
    assert m.spent(lambda: say(m, "Mine", prefix)) < 40
    history.append(turn("user", "The agent's"))
    request()
    assert messages(m, prefix)["messages"][3] == turn("user", "Mine")
    assert len(os.listdir(m / "auto")) == 2
