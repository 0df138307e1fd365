"""The mount against a simple model: a dict of texts."""

import os
import shutil

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from harness import disk_bytes, wait_until
from tests.support import DENSE_AND_HYBRID, SEEDS, text

QUOTA = 3 * 2**20
names = st.sampled_from("abcd")
texts = st.builds(text, st.sampled_from([0, 1, 5, 255, 256, 257, 512, 700]), st.integers(0, 1))
existing = precondition(lambda self: self.texts)


class Machine(RuleBasedStateMachine):
    def __init__(self, m):
        super().__init__()
        self.m, self.texts = m, {}

    def pick(self, number):
        return sorted(self.texts)[number % len(self.texts)]

    @rule(name=names, content=texts)
    def write(self, name, content):
        self.m.write(name, content)
        self.texts[name] = content
        assert self.m.meta(name)["cached_tokens"] == len(content)

    @existing
    @rule(number=st.integers(0, 3), size=st.integers(1, 300))
    def append(self, number, size):
        if len(self.texts[name := self.pick(number)]) < 1000:
            self.m.sh(f"printf %s '{text(size, 3)}' >> {name}/prompt")
            self.texts[name] += text(size, 3)

    @existing
    @rule(number=st.integers(0, 3), fraction=st.floats(0, 1))
    def truncate(self, number, fraction):
        length = int(fraction * len(self.texts[name := self.pick(number)]))
        os.truncate(self.m / name / "prompt", length)
        self.texts[name] = self.texts[name][:length]

    @existing
    @rule(number=st.integers(0, 3), to=names, tool=st.sampled_from(["cp -r", "cp -al", "mv"]))
    def copy_or_move(self, number, to, tool):
        if to not in self.texts:
            self.m.settle()
            self.m.sh(f"{tool} {(name := self.pick(number))} {to}")
            self.texts[to] = self.texts.pop(name) if tool == "mv" else self.texts[name]

    @existing
    @rule(number=st.integers(0, 3))
    def delete(self, number):
        shutil.rmtree(self.m / (name := self.pick(number)))
        del self.texts[name]

    @existing
    @rule(number=st.integers(0, 3), which=st.integers(0, 9))
    def prune(self, number, which):
        if chunks := self.m.chunks(name := self.pick(number)):
            (self.m / name / "chunks" / (gone := chunks[which % len(chunks)])).unlink()
            assert gone not in self.m.chunks(name)

    @rule(quota=st.integers(0, QUOTA))
    def evict(self, quota):
        self.m.settle()
        self.m.set_quota(quota)
        assert disk_bytes(self.m.cache) <= quota
        self.m.set_quota(QUOTA)

    @existing
    @rule(number=st.integers(0, 3))
    def ask(self, number):
        self.m.assert_answers(name := self.pick(number), self.texts[name])
        assert self.m.state(name) == "ready"

    @existing
    @rule()
    def restart(self):
        self.m.restart()

    @invariant()
    def files_match(self):
        assert set(os.listdir(self.m.path)) == {".kvfs", *self.texts}
        for name, content in self.texts.items():
            assert (self.m / name / "prompt").read_text() == content
            assert (self.m / name / "tokens").read_text().split() == [str(ord(c)) for c in content]
        assert disk_bytes(self.m.cache) <= QUOTA

    def teardown(self):
        self.m.sh("rm -rf ./*")
        wait_until(lambda: self.m.stat("used_bytes") == 0)


@pytest.mark.parametrize("model", DENSE_AND_HYBRID)
def test_the_mount_behaves_like_a_dict_of_texts(mount, model):
    m = mount(model, "--quota", QUOTA, "-c", 2048)
    examples = len(SEEDS) * 8
    run_state_machine_as_test(
        lambda: Machine(m), settings=settings(max_examples=examples, stateful_step_count=30)
    )
