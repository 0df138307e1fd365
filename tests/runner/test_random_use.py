"""Random use of a small, fragmented context, with every logit compared to a cold run's.

This drives the runner, and the engine's worker too, in this process, since logits never leave that.
"""

import os
import random
from collections import defaultdict
from contextlib import closing
from unittest.mock import ANY, patch

import numpy as np
import pytest
import trio

from cold import TOLERANCE
from harness import model_path
from kvfs.engine.child import Child
from kvfs.engine.engine import Engine
from kvfs.engine.native.context import Context
from kvfs.engine.native.sampler import Sampler
from kvfs.engine.native.worker import Worker
from kvfs.engine.settings import Settings
from kvfs.models.prompts import Prompts
from kvfs.options import Options
from kvfs.runner.claim import Claim, Stake
from kvfs.runner.job import Request
from kvfs.runner.runner import open_runner
from kvfs.store.audit import audit
from kvfs.store.disk import Disk
from kvfs.store.store import Store
from kvfs.tokens import as_tokens
from tests.support import CHECKPOINTED, TINY

CONTEXT, LONGEST = 1536, 1200
SEEDS = range(int(os.environ.get("KVFS_TEST_SEEDS", 1)))


class WrongLogits(AssertionError):
    pass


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
        self.worker._context.close()


class World:
    def __init__(self, root, model, cold, seed):
        self.rng = random.Random(seed)
        self.root = root
        self.settings = Settings(str(model_path(model)), CONTEXT, parallel=3, threads=1)
        self.cold = cold
        self.memo = {}
        self.seen = defaultdict(list)  # each ask's logits, by its seed
        self.texts = {}
        self.held = {}
        self.asked = []
        self.discarded = 0

    async def one_mount(self, steps):
        with closing(Engine(self.settings, disk := Disk(self.root), self.memo)) as engine:
            self.store = store = Store(disk, 2**30)
            self.prompts = Prompts(engine, None)
            self.claims = {name: Claim(store, Stake(keys)) for name, keys in self.held.items()}
            store.sweep()
            async with open_runner(engine, store, None) as self.runner:
                actions = [self.write, self.edit, self.edit, self.fork, self.delete, self.evict]
                for _ in range(steps):
                    await (self.rng.choice(actions) if self.texts else self.write)()
                    await self.ask_at_once()
            self.held = {name: set(claim.keys) for name, claim in self.claims.items()}
            assert audit(store.disk, set(store.ledger.holders)).problems == []
            self.discarded += store.counts.corrupt_chunks

    def noise(self, most):
        return [self.rng.randrange(32, 127) for _ in range(self.rng.randint(1, most))]

    def pick(self):
        return self.rng.choice(sorted(self.texts))

    def changed(self, text):
        cut = self.rng.choice([len(text), self.rng.randint(0, len(text)), len(text) // 256 * 256])
        return (text[:cut] + self.noise(400))[:LONGEST]

    async def put(self, name, text):
        self.texts[name] = text
        claim = self.claims.setdefault(name, Claim(self.store))
        request = Request(self.prompts.exactly(as_tokens(text)).chain, claim)
        with self.store.hold(claim.keys):
            self.runner.stake_out(request)
            await self.runner.submit(request).wait()

    async def write(self):
        await self.put(self.rng.randrange(6), self.noise(LONGEST))

    async def edit(self):
        await self.put(name := self.pick(), self.changed(self.texts[name]))

    async def fork(self):
        original = self.texts[self.pick()]
        async with trio.open_nursery() as nursery:
            for name in self.rng.sample(range(6), 2):
                nursery.start_soon(self.put, name, self.changed(original))

    async def delete(self):
        del self.texts[name := self.pick()]
        self.claims.pop(name).release()

    async def evict(self):
        self.store.set_quota(int(self.store.used_bytes * self.rng.random()))
        self.store.set_quota(2**30)

    async def ask_at_once(self):
        async with trio.open_nursery() as nursery:
            for _ in range(self.rng.randint(1, 4) if self.texts else 0):
                nursery.start_soon(self.ask, self.texts[self.pick()] + self.noise(70))

    async def ask(self, prompt):
        tokens, seen = as_tokens(prompt), self.seen[number := len(self.seen)]
        request = self.prompts.completion(tokens, Options(max_tokens=5, seed=number))
        await self.runner.submit(request).wait()
        self.asked.append((prompt, request.generation.tokens, seen))

    def compare(self):
        for prompt, generated, seen in self.asked:
            assert len(seen) == 5
            expected = self.cold.logits(prompt)
            for token, logits in zip(generated, seen, strict=True):
                if (error := np.abs(logits - expected).max()) > TOLERANCE:
                    raise WrongLogits(f"off by {error} after {len(prompt)} tokens")
                expected = self.cold.decode([token])


def use(root, model, cold, seed, mounts=3):
    world = World(root, model, cold(model), seed)
    Engine(world.settings, Disk(root), world.memo).close()  # the probe may abort

    class Watched(Sampler):
        def __init__(self, model, options):
            super().__init__(model, options)
            self.seen = world.seen[options.seed]

        def sample(self, logits):
            self.seen.append(logits.copy())
            return super().sample(logits)

    with (
        patch("kvfs.engine.engine.Child", InThisProcess),
        patch("kvfs.engine.native.worker.Sampler", Watched),
    ):
        for _ in range(mounts):
            trio.run(world.one_mount, 12)
    assert len(world.asked) > 12
    world.compare()
    assert world.discarded == 0


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("model", TINY)
def test_logits_match_a_cold_run_at_every_step(tmp_path, cold, model, seed):
    use(tmp_path, model, cold, f"{model} {seed}")


@pytest.mark.parametrize("model", CHECKPOINTED)
def test_the_comparison_fails_when_checkpoints_are_skipped(tmp_path, cold, model, monkeypatch):
    monkeypatch.setattr(Context, "load_checkpoint", lambda *arguments: None)
    # Or the check of a restored sequence's length would notice, and have it recomputed.
    monkeypatch.setattr(Context, "length", lambda *arguments: ANY)
    with pytest.raises(WrongLogits):
        use(tmp_path, model, cold, model, mounts=1)
