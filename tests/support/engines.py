"""A real engine, without a daemon."""

import os
from contextlib import closing, contextmanager

import trio

from harness import model_path
from kvfs.engine.child import Child
from kvfs.engine.costs import SIZES, Costs
from kvfs.engine.engine import Engine
from kvfs.engine.native.library import llama
from kvfs.engine.native.worker import Worker
from kvfs.engine.profile import Profile
from kvfs.engine.settings import Settings
from kvfs.store.disk import Disk

# As on a GPU, where each token of a batch adds 3%.
CHEAP_BATCHES = Costs([*SIZES], [1 + 0.03 * (size - 1) for size in SIZES], [0] * len(SIZES), 0)


class InThisProcess(Child):
    """Stands in for the engine's child."""

    is_alive, pid = True, None

    def __init__(self, *arguments, **options):
        self.note = os.memfd_create("note")
        self.lifeline, self.held = os.pipe()
        self.worker = Worker(self.note)

    def line(self, number=0):
        return self.worker

    def nudge(self):
        pass

    def close(self):
        for fd in self.note, self.lifeline, self.held:
            os.close(fd)
        if hasattr(self.worker, "_context"):
            self.worker._context.close()
        llama.llama_model_free(self.worker._model.handle)


@contextmanager
def started(name, root, memo=None, **settings):
    settings = Settings(str(model_path(name)), **{"ctx_size": 512, "threads": 1} | settings)
    with closing(Profile(name, settings, {} if memo is None else memo)) as profile:
        profile.identify()
        engine = Engine(profile, Disk(root))
        try:
            trio.run(engine.start)
            yield engine
        finally:
            trio.run(engine.stop)
