import json
import os
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness import chatml, turn, wait_until
from kvfs.store.blob import parse_head
from kvfs.store.keys import Kind
from tests.support import CHECKPOINTED, DENSE_AND_HYBRID, cached, said, templates, text

both_kinds = pytest.mark.parametrize("model", DENSE_AND_HYBRID)
SYSTEM = turn("system", text(1200))


def converse(m, messages, *questions):
    for question in questions:
        messages = [*messages, turn("user", question)]
        messages.append(turn("assistant", said(m.chat(messages))))
    return messages


def conversations(m):
    return {
        path.name: json.loads((path / "messages.json").read_text())["messages"]
        for path in (m / "auto").iterdir()
    }


@both_kinds
def test_after_a_restart_a_new_conversation_reuses_the_system_prompt_and_the_opening(serve, model):
    m, opening = serve(model), text(2000, 1)
    converse(m, [SYSTEM], opening + "\nFirst task", "Go on")
    m.restart()
    messages = [SYSTEM, turn("user", opening + "\nSecond task")]
    response = m.chat(messages)
    assert cached(response) >= 1200 + 2000 - (256 if model == "tiny-hybrid" else 0)
    assert m.cold.agrees(chatml(messages), said(response))


@pytest.mark.parametrize("model", ["tiny-mla", *CHECKPOINTED])
@pytest.mark.parametrize("restart", [False, True])
def test_a_turn_pays_only_for_its_message_and_writes_at_most_2_checkpoints(serve, model, restart):
    m = serve(model)
    history = converse(m, [SYSTEM], "First", text(600, 2))
    m.settle()
    known = len(m.cold.tokenize(chatml(history, generation_prompt=False)))
    written = []
    for question, least in (text(200, 3), known), (text(200, 3), known + 210), ("Other", known):
        before = set((m.restart() if restart else m).blobs())
        messages = [*history, turn("user", question)]
        response = m.chat(messages)
        assert cached(response) >= least
        assert m.cold.agrees(chatml(messages), said(response))
        m.settle()
        new = set(m.blobs()) - before
        kinds = [parse_head(path.read_bytes()).label.kind for path in new]
        written.append(kinds.count(Kind.CHECKPOINT))
    first, repeated, other = written
    assert repeated == 0
    assert {first, other} <= ({1, 2} if model in CHECKPOINTED else {0})


def test_a_turn_that_is_slow_enough_to_be_shown_early_is_computed_once(serve):
    m = serve()
    history = converse(m, [turn("system", text(1050))], "First")
    messages = [*history, turn("user", "Second")]
    m.settle()
    before = m.stat("computed_tokens")
    with m.chat(messages, max_tokens=30_000, stream=True):
        wait_until(lambda: list(conversations(m).values()) == [messages])
        later = m.stat("generated_tokens") + 1500  # the old text is let go within a tick
        wait_until(lambda: m.stat("generated_tokens") > later)
    wait_until(lambda: not m.stat("running_jobs"))
    m.settle()
    assert m.stat("computed_tokens") - before <= len(m.cold.tokenize(chatml(messages[-1:])))


def test_nothing_of_a_deleted_conversation_is_reused_after_a_cancelled_turn(serve):
    m = serve()
    messages = [*converse(m, [], text(100)), turn("user", "Second")]
    with m.chat(messages, max_tokens=30_000, stream=True) as stream:
        next(stream), next(stream)
    m.settle()
    m.sh("rm -r auto/*")
    wait_until(lambda: m.stat("used_bytes") == 0)
    assert cached(m.chat(messages)) == 0


@both_kinds
def test_eight_interleaved_conversations_get_the_answers_that_they_get_alone(serve, model):
    def talk(m, number):
        return converse(m, [SYSTEM], text(300, number), f"And {number}?", "More")

    together, apart = serve(model), serve(model)
    with ThreadPoolExecutor(8) as pool:
        histories = list(pool.map(lambda number: talk(together, number), range(8)))
    assert sorted(conversations(together).values(), key=str) == sorted(histories, key=str)
    for number, history in enumerate(histories):
        alone = talk(apart, number)
        # Cell order moves logits by about 0.001, so the two may part only at a tie.
        end = next((i for i in (2, 4, 6) if history[i] != alone[i]), 6)
        for messages in history, alone:
            assert together.cold.agrees(chatml(messages[:end]), messages[end]["content"])


@both_kinds
def test_requests_that_arrive_together_compute_their_opening_once(serve, model):
    m, opening = serve(model), turn("system", text(5000))
    requests = [[opening, turn("user", text(50, number))] for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(m.chat, requests))
    assert m.stat("computed_tokens") < 5000 + 8 * 100
    for messages, response in zip(requests, responses, strict=True):
        assert m.cold.agrees(chatml(messages), said(response))


@both_kinds
def test_a_short_request_is_answered_during_a_long_prefill_within_two_steps(serve, model):
    m = serve(model)
    history = converse(m, [SYSTEM], "First")
    (name,) = conversations(m)
    client = m.client()
    with ThreadPoolExecutor(1) as pool:
        before = m.stat("computed_tokens")
        long = pool.submit(m.chat, [turn("user", text(7000, 5))])
        wait_until(lambda: m.stat("computed_tokens") > before + 100, every=0.001)
        messages = [*history, turn("user", "Next")]
        client.chat.completions.create(model="m", messages=messages, max_tokens=8, temperature=0)
        assert m.stat("computed_tokens") < before + 7000
        long.result()
    assert m.last(f"auto/{name}")["waited_steps"] <= 2


@both_kinds
def test_files_warm_http_and_http_warms_files(serve, model):
    m = serve(model)
    m.write("warm", SYSTEM["content"], "system")
    history = converse(m, [SYSTEM], "First")
    assert m.stat("reused_tokens") >= 1200
    assert m.spent(lambda: m.write("same", json.dumps(history), "messages.json")) <= 10
    assert m.last("same")["computed_tokens"] == 0
    asked = [SYSTEM, turn("user", text(500, 9))]
    m.write("asked", json.dumps(asked), "messages.json")
    assert cached(m.chat(asked)) >= 1700


def test_a_conversation_has_one_readable_directory_and_a_regenerated_turn_branches(serve):
    m = serve()
    history = converse(m, [SYSTEM], "Fix the login bug!", "Now test it")
    ((name, stored),) = conversations(m).items()
    assert name.startswith("fix-the-login-bug-") and stored == history
    assert m.sh("grep -rl 'Fix the login' auto") == f"auto/{name}/messages.json\n"
    other = turn("assistant", said(m.chat(history[:-1], temperature=2, seed=1)))
    branches = [converse(m, branch, "Thanks") for branch in (history, [*history[:-1], other])]
    assert sorted(conversations(m).values(), key=str) == sorted(branches, key=str)
    m.restart()
    grown = converse(m, branches[0], "Bye")
    assert conversations(m)[name] == grown
    m.sh(f"mv auto/{name} kept; rm -r auto")
    assert m.cold.agrees(chatml([*grown, turn("user", "?")]), m.ask("kept", "?", max_tokens=32))
    m.sh("rm -r kept")
    assert m.stat("used_bytes") == 0


def test_a_conversation_is_followed_when_its_client_changes_the_replies(serve):
    m, messages = serve(), [SYSTEM]
    for question in "One", "Two", "Three":
        m.chat(messages := [*messages, turn("user", question)])
        messages = [*messages, turn("assistant", "Noted.")]
    assert len(conversations(m)) == 1


def test_a_conversation_is_followed_wherever_in_auto_it_is_moved_and_nowhere_else(serve):
    m = serve()
    history = converse(m, [SYSTEM], "First")
    m.sh("mv auto/* kept")
    assert converse(m, [SYSTEM], "First") == history
    longer = converse(m, history, "Second")
    assert json.loads((m / "kept/messages.json").read_text())["messages"] == history
    m.sh("rm -r auto/*; mv kept auto/back")
    assert converse(m, history, "Second") == longer
    assert conversations(m) == {"back": longer}


@pytest.mark.parametrize("others", [0, 25], ids=["fewer threads than bytes", "more"])
def test_a_completion_that_goes_on_from_another_takes_over_its_directory(serve, others):
    m = serve()

    def complete(prompt):
        request = {"prompt": prompt, "max_tokens": 4, "temperature": 0}
        reply = httpx.post(f"{m.url}/v1/completions", json=request, verify=False)
        return prompt + reply.json()["choices"][0]["text"]

    expected = [complete(f"Other {number:02}") for number in range(others)]
    expected.append(complete(complete("Once") + " upon"))
    assert sorted(path.read_text() for path in (m / "auto").glob("*/prompt")) == sorted(expected)


def test_eviction_removes_conversations_but_not_pinned_ones_or_a_users_files(serve):
    m = serve()
    for title in "pinned", "noted", "plain":
        converse(m, [SYSTEM], f"{title} {text(400)}")
    m.settle()
    m.sh("cd auto; touch $(echo pinned*)/pin $(echo noted*)/notes")
    (pinned,) = (m / "auto").glob("pinned*")
    m.set_quota(m.meta(pinned)["bytes"])
    wait_until(lambda: len(os.listdir(m / "auto")) == 2)
    assert (m.status(pinned), list((m / "auto").glob("plain*"))) == ("ready", [])
    messages = [turn("user", text(900, 4))]
    assert m.cold.agrees(chatml(messages), said(m.chat(messages)))  # served with no room at all
    wait_until(lambda: len(os.listdir(m / "auto")) == 2)


def test_a_reader_of_a_conversation_sees_one_turn_whole_and_its_mode_is_kept(serve):
    m = serve()
    history = converse(m, [SYSTEM], "First")
    (path,) = (m / "auto").glob("*/messages.json")
    path.chmod(0o600)
    with open(path, "rb", buffering=0) as file:
        start = file.read(100)
        longer = converse(m, history, "Second")
        assert json.loads(start + file.read())["messages"] == history
    assert json.loads(path.read_text())["messages"] == longer
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_conversation_that_is_being_edited_is_left_to_its_editor(serve):
    m = serve()
    history = converse(m, [SYSTEM], "First")
    m.settle()
    (directory,) = (m / "auto").iterdir()
    with open(directory / "messages.json", "r+") as source:
        source.truncate()
        m.set_quota(0)
        m.set_quota("1G")
        converse(m, history, "Second")
        json.dump([turn("user", "Mine")], source)
    assert json.loads((directory / "messages.json").read_text()) == [turn("user", "Mine")]


def test_token_ids_do_not_outlive_the_text_that_they_stood_for(serve):
    m = serve()
    httpx.post(f"{m.url}/v1/completions", json={"prompt": [65] * 50, "max_tokens": 1})
    (directory,) = (m / "auto").iterdir()
    m.model = "tiny-mla"
    m.restart().sh(f"printf more >> {directory}/prompt")
    m.model = "tiny-dense"
    assert m.restart().meta(directory)["tokens"] == (directory / "prompt").stat().st_size


@both_kinds
def test_a_turn_that_the_template_rewrites_is_prefilled_while_idle(serve, tmp_path, model):
    m = serve(model, *templates.option(tmp_path, templates.REWRITING))
    first = [SYSTEM, turn("user", "First")]
    reply = turn("assistant", said(m.chat(first, max_tokens=300)))
    m.restart()
    response = m.chat([*first, reply, turn("user", "Next")])
    assert response.usage.prompt_tokens - cached(response) == len("Next") + len("__\nassistant\n")


def test_a_templates_clock_is_frozen(serve, tmp_path):
    m = serve("tiny-dense", *templates.option(tmp_path, templates.CLOCK))
    m.write("warm", SYSTEM["content"], "system")
    m.restart()
    assert cached(m.chat([SYSTEM, turn("user", "Hi")])) > 1200


def test_a_template_that_refuses_messages_says_why(serve, tmp_path):
    m = serve("tiny-hybrid", *templates.option(tmp_path, templates.ALTERNATING))
    with pytest.raises(OSError):
        m.write("a", json.dumps([turn("user", "Forbidden")]), "messages.json")
    assert "That word" in m.status("a")
    asked = [turn("user", text(500))]
    m.write("b", json.dumps(asked), "messages.json")
    assert cached(m.chat(asked)) >= 500


def test_a_conversation_that_stores_no_chunk_of_its_own_leaves_no_directory(serve):
    m = serve("tiny-dense", "--parallel", 1)
    m.write("pinned", SYSTEM["content"], "system")
    m.sh("touch pinned/pin")
    m.set_quota(m.stat("used_bytes"))
    for number in range(5):
        m.chat([SYSTEM, turn("user", f"Task {number}")])
    wait_until(lambda: os.listdir(m / "auto") == [])
    m.set_quota("1G")
    m.sh(
        """cd pinned; echo '{"max_tokens": 30000}' > options.json; echo Q > ask; head -c1 answer"""
    )
    request = {"messages": [SYSTEM, turn("user", "Impatient")], "stream": True}
    with httpx.stream("POST", f"{m.url}/v1/chat/completions", json=request):
        wait_until(lambda: os.listdir(m / "auto"))
    wait_until(lambda: os.listdir(m / "auto") == [])


def test_a_request_does_not_share_the_engine_with_the_prefill_of_a_finished_turn(serve, tmp_path):
    rewrites_all = "{{ messages | length }}" + templates.HERMES
    m = serve("tiny-dense", *templates.option(tmp_path, rewrites_all))
    m.chat([turn("user", text(8000, 1))], max_tokens=1)
    wait_until(lambda: m.stat("running_jobs"), every=0.001)
    before = m.stat("computed_tokens")
    m.chat([turn("user", text(4000))], max_tokens=1)
    assert m.stat("computed_tokens") - before < 4000 + 2500
