import json

import pytest

from harness import chatml, turn
from tests.support import CHECKPOINTED, text

MODELS = [*CHECKPOINTED, "tiny-mla"]


@pytest.fixture(params=[False, True], ids=["resident", "restarted"])
def between(request):
    """What happens to the daemon between the steps of a test."""
    return lambda m: m.restart() if request.param else m


@pytest.mark.parametrize("model", [*MODELS, "tiny-indexed"])
def test_appending_and_asking_again_recompute_at_most_8_old_tokens(mount, model, between):
    m, document = mount(model), text(1500)
    m.write("a", document)
    assert between(m).spent("printf ' one more line' >> a/prompt") <= 14 + 8
    for _ in range(2):
        between(m).assert_answers("a", document + " one more line")
        assert m.last("a")["computed_tokens"] <= len("Q:") + 8


@pytest.mark.parametrize("model", MODELS)
def test_a_changed_last_user_message_recomputes_nothing_before_it(mount, model, between):
    m = mount(model)
    history = [turn("system", text(700)), turn("user", text(300, 1)), turn("assistant", "Yes")]
    m.write("a", json.dumps([*history, turn("user", text(900, 2))]), "messages.json")
    changed = [*history, turn("user", text(900, 3))]
    between(m).write("a", json.dumps(changed), "messages.json")
    assert m.last("a")["reused_tokens"] >= len(m.cold.tokenize(chatml(history, False)))
    answer = m.ask("a", "Why?", max_tokens=32)
    assert m.cold.agrees(chatml([*changed, turn("user", "Why?")]), answer)


@pytest.mark.parametrize("model", MODELS)
def test_an_edit_replays_a_bounded_stretch_and_a_second_at_that_place_almost_none(
    mount, model, between
):
    m, document = mount(model), text(3000)
    m.write("a", document)
    for distance in 100, 800:
        start = document[:-distance]
        between(m).write(f"first{distance}", start + "#1")
        assert len(start) - m.last(f"first{distance}")["reused_tokens"] <= distance + 256
        cause = "different text" if model == "tiny-mla" else "missing checkpoint"
        assert m.last(f"first{distance}")["miss"]["cause"] == cause
        between(m).write(f"second{distance}", start + "%2")
        assert len(start) - m.last(f"second{distance}")["reused_tokens"] <= 8
        m.assert_answers(f"second{distance}", start + "%2")


@pytest.mark.parametrize("model", CHECKPOINTED)
def test_checkpoints_are_listed_shared_and_needed(mount, model):
    m = mount(model)
    m.write("a", text(1000))
    m.write("b", text(1100))
    assert m.chunks("a", ".ckpt") == ["00000228.ckpt", "00000740.ckpt", "00000996.ckpt"]
    assert (m / "a/chunks/00000740.ckpt").samefile(m / "b/chunks/00000740.ckpt")
    assert m.meta("a")["bytes"] + m.meta("b")["exclusive_bytes"] == m.stat("used_bytes")
    m.sh("rm b/chunks/00001096.ckpt")
    assert m.status("b").startswith("partial")
    assert 0 < m.spent("touch b/prompt") <= 256 + 104
    assert m.status("b") == "ready"


def test_model_json_names_the_mode(mount):
    modes = {
        "tiny-dense": "chunks",
        "tiny-swa": "chunks+checkpoints",
        "tiny-indexed": "whole-sequence",
    }
    for model, mode in modes.items():
        assert json.loads((mount(model) / ".kvfs/model.json").read_text())["mode"] == mode
