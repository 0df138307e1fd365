"""The checkpoint bounds at full size. Attention makes these slow, so by default they run on the
recurrent model alone; KVFS_TEST_ALL_SIZES=1 runs them on every kind."""

import os

import pytest
from openai import OpenAI

from harness import turn
from tests.support import CHECKPOINTED, text

EVERY_KIND = [*CHECKPOINTED, "tiny-mla"]
pytestmark = [
    pytest.mark.parametrize(
        "model", EVERY_KIND if os.environ.get("KVFS_TEST_ALL_SIZES") else ["tiny-recurrent"]
    ),
    pytest.mark.timeout(900),
]


def test_37000_tokens_keep_at_most_16_checkpoints_and_write_none_in_vain(mount, model):
    m = mount(model, "-c", 40000)
    m.write("a", text(37000))
    assert len(m.chunks("a", ".ckpt")) <= 16
    assert m.stat("written_bytes") == m.stat("used_bytes")
    m.restart()
    for length in range(37150, 39000, 150):
        before = set(m.chunks("a", ".ckpt"))
        m.write("a", text(length))
        assert m.last("a")["computed_tokens"] <= 150 + 8
        assert len(set(m.chunks("a", ".ckpt")) - before) <= 2
        assert len(m.chunks("a", ".ckpt")) <= 16


def test_a_conversations_opening_stays_cheap_to_reuse_as_it_grows(mount, model):
    m = mount(model, "-c", 65536, http=True)
    system, opening = turn("system", text(3000)), text(11950, 1)

    def chat(messages):
        with OpenAI(base_url=f"{m.url}/v1", api_key="none") as client:
            return client.chat.completions.create(
                model="m", messages=messages, max_tokens=8, temperature=0
            )

    messages = [system, turn("user", opening + "\nFirst task")]
    while (reply := chat(messages)).usage.prompt_tokens < 60000:
        messages += [turn("assistant", reply.choices[0].message.content)]
        messages += [turn("user", text(1500, len(messages)))]
    m.restart()
    usage = chat([system, turn("user", opening + "\nAnother task")]).usage
    assert usage.prompt_tokens_details.cached_tokens >= 3000 + 11950 + 16 - 512
