import shutil
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from cold import Cold
from harness import Mount, disk_bytes, model_path
from kvfs.daemon.check import check
from tests.forked import Forked
from tests.support import ANSWER_TOKENS

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


class Oracle(Cold):
    """Many tests check the same answer to the same text, which is then computed only once."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._agrees = cache(super().agrees)

    def agrees(self, prompt, *rest, **options):
        return self._agrees(prompt if isinstance(prompt, str) else tuple(prompt), *rest, **options)


@pytest.fixture(scope="session")
def cold():
    """The oracle for a model, by name."""
    return cache(
        lambda name: Oracle(model_path(name), context=8192 if name == "smollm2" else 65536)
    )


@pytest.fixture(scope="session")
def model_memo(tmp_path_factory):
    """The probe's verdicts, carried from test to test so that each model is probed once."""
    return tmp_path_factory.mktemp("memo") / "models.json"


class CheckedMount(Mount):
    expected_log = ""

    def spawn(self, command, log):
        """A command of one word is a Python script, as kvfs itself is."""
        if len(self.command) == 1:
            return Forked(command, self.env, log)
        return super().spawn(command, log)

    def assert_answers(self, prefix, prompt, question="Q:", name=""):
        """Ask, and compare with a cold context that reads `prompt` and the question."""
        answer = self.ask(prefix, question, name, max_tokens=ANSWER_TOKENS)
        assert self.cold.agrees(prompt + question, answer, ANSWER_TOKENS)

    def spent(self, action, counter="computed_tokens"):
        """How much a counter grows by an action or a shell script, and all that follows from it."""
        before = self.stat(counter)
        self.sh(action) if isinstance(action, str) else action()
        self.settle()
        return self.stat(counter) - before


@pytest.fixture
def mount(tmp_path, cold, model_memo):
    """Starts daemons. Each must stop cleanly, log nothing and leave a cache that passes audit."""
    mounts = []

    def start(model="tiny-dense", *options, started=True, **settings):
        root = tmp_path / f"m{len(mounts)}"
        mounts.append(new := CheckedMount(root, model, "-t", 1, *options, **settings))
        new.cold = cold(model) if isinstance(model, str) else None
        if model_memo.exists() and not new.cache.exists():
            new.cache.mkdir()
            shutil.copy(model_memo, new.cache)
        return new.start() if started else new

    yield start
    running = [mount for mount in mounts if mount.daemon]
    statuses = [mount.stop() for mount in running]
    for mount, status in zip(running, statuses, strict=True):
        assert status == 0, mount.log
        assert mount.expected_log in mount.log
        assert mount.expected_log or mount.log == ""
        audit = check(mount.cache)
        assert audit.problems == []
        assert audit.size == disk_bytes(mount.cache)
        shutil.copy(mount.cache / "models.json", model_memo)
