"""Random use of a small, fragmented context, with every logit compared to a cold run's.

This drives the runner, and the engine's worker too, in this process, since logits never leave that.
"""

import math
import random
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from unittest.mock import ANY, patch

import numpy as np
import pytest
import trio
from llama_cpp import llama_supports_gpu_offload

from cold import TOLERANCE
from harness import model_path
from kvfs.daemon.wiring import wire_models
from kvfs.engine.engine import Engine
from kvfs.engine.native.context import Context
from kvfs.engine.native.generating import Writer
from kvfs.engine.native.products import attend
from kvfs.engine.native.sampler import Sampler
from kvfs.engine.native.worker import Worker
from kvfs.engine.profile import Profile
from kvfs.engine.settings import Settings
from kvfs.models.preset import Preset
from kvfs.options import Options
from kvfs.runner.claim import Claim, Stake
from kvfs.runner.job import Request
from kvfs.runner.rota import Rota
from kvfs.store.audit import audit
from kvfs.store.disk import Disk
from kvfs.store.store import Store
from kvfs.tokens import as_tokens
from tests.support import CHECKPOINTED, SEEDS, TINY
from tests.support.engines import CHEAP_BATCHES, InThisProcess, started

CONTEXT, LONGEST = 1536, 1200


class WrongLogits(AssertionError):
    pass


class World:
    """Each model stores each text, and each ask goes to one at random. One is loaded at a time."""

    def __init__(self, root, names, cold, seed):
        self.rng = random.Random(seed)
        self.root = root
        self.names = names
        self.cold = cold
        self.memo = {}
        self.seen = defaultdict(list)  # each ask's logits, by its seed
        self.texts = {}
        self.held = {}
        self.asked = []
        self.discarded = self.starts = self.restored = 0
        self.drafted = self.accepted = self.products = 0

    async def one_mount(self, steps):
        disk, parts = Disk(self.root), []
        self.store = store = Store(disk, 2**30)
        self.claims = {name: Claim(store, Stake(keys)) for name, keys in self.held.items()}
        store.sweep()
        with ExitStack() as profiles:
            for name in self.names:
                settings = Settings(str(model_path(name)), CONTEXT, parallel=3, threads=1)
                profile = profiles.enter_context(closing(Profile(name, settings, self.memo)))
                profile.dismiss_helpers = lambda: None  # or each swap would start a tokenizer
                parts.append((Preset(name, settings), profile, Engine(profile, disk)))
            async with trio.open_nursery() as nursery:
                models = wire_models(parts, store, None, Rota(nursery, 1, math.inf), {}, nursery)
                self.models = list(models)
                actions = [self.write, self.edit, self.edit, self.fork, self.delete, self.evict]
                for _ in range(steps):
                    await (self.rng.choice(actions) if self.texts else self.write)()
                    await self.ask_at_once()
                nursery.cancel_scope.cancel()
        self.held = {name: set(claim.keys) for name, claim in self.claims.items()}
        assert audit(store.disk, set(store.ledger.holders)).problems == []
        self.discarded += store.counts.corrupt_chunks
        self.starts += models.counts()["engine_starts"]
        self.restored += models.counts()["restored_tokens"]
        self.drafted += models.counts()["drafted_tokens"]
        self.accepted += models.counts()["accepted_tokens"]

    def noise(self, most):
        return [self.rng.randrange(32, 127) for _ in range(self.rng.randint(1, most))]

    def pick(self):
        return self.rng.choice(sorted(self.texts))

    def changed(self, text):
        cut = self.rng.choice([len(text), self.rng.randint(0, len(text)), len(text) // 256 * 256])
        return (text[:cut] + self.noise(400))[:LONGEST]

    async def put(self, name, text):
        self.texts[name] = text
        for model in self.models:
            claim = self.claims.setdefault((name, model.name), Claim(self.store))
            request = Request((await model.prompts()).exactly(as_tokens(text)).chain, claim)
            with self.store.hold(claim.keys):
                model.runner.stake_out(request)
                await model.runner.submit(request).wait()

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
        for model in self.names:
            self.claims.pop((name, model)).release()

    async def evict(self):
        self.store.set_quota(int(self.store.used_bytes * self.rng.random()))
        self.store.set_quota(2**30)

    async def ask_at_once(self):
        async with trio.open_nursery() as nursery:
            for _ in range(self.rng.randint(1, 4) if self.texts else 0):
                # Half go on from a reply, whose sequence may just have taken a draft back.
                replies = [prompt + reply for _, prompt, reply, _ in self.asked[-3:]]
                start = self.rng.choice([self.texts[self.pick()], self.rng.choice(replies or [[]])])
                nursery.start_soon(self.ask, start[:LONGEST] + self.noise(70))

    async def ask(self, prompt):
        """A grammar has the model copy from its prompt, with a slip, so that drafts fail too."""
        seen, start = self.seen[number := len(self.seen)], self.rng.randrange(len(prompt))
        reply = prompt[start : start + self.rng.randint(1, 14)] + self.noise(1)
        reply += prompt[start:][len(reply) :][:6]
        stop = [chr(self.rng.choice(reply))] if number % 4 == 0 else []
        grammar = "root ::= " + " ".join(f"<[{token}]>" for token in reply)
        options = Options(max_tokens=len(reply), seed=number, grammar=grammar, stop=stop)
        model = self.rng.choice(self.models)
        request = (await model.prompts()).completion(as_tokens(prompt), options)
        await model.runner.submit(request).wait()
        generated = request.generation.tokens
        assert generated == reply[: reply.index(ord(stop[0])) + 1 if stop else None]
        self.asked.append((self.cold(model.name), prompt, generated, seen))

    def compare(self):
        for cold, prompt, generated, seen in self.asked:
            assert len(seen) >= len(generated)
            expected = cold.logits(prompt)
            for token, logits in zip(generated, seen, strict=False):
                if (error := np.abs(logits - expected).max()) > TOLERANCE:
                    raise WrongLogits(f"off by {error} after {len(prompt)} tokens")
                expected = cold.decode([token])


def use(root, names, cold, seed, mounts=2):
    world = World(root, names, cold, seed)
    for name in names:  # the probe may abort
        with started(name, root, world.memo, ctx_size=CONTEXT):
            pass

    class Watched(Sampler):
        def __init__(self, model, options):
            super().__init__(model, options)
            self.seen = world.seen[options.seed]

        def sample(self, logits):
            self.seen.append(logits.copy())
            return super().sample(logits)

    def counted(node, threads):
        world.products += 1
        attend(node, threads)

    def adopt(worker, costs):
        """Drafts are cheap, and a tile is cheaper than 20 tokens, so that both are used often."""
        fixed, sizes = [*CHEAP_BATCHES.fixed[:-1], 1.5], CHEAP_BATCHES.sizes
        sizes = [size for size in sizes if size <= worker._context.most_back + 1]
        costs = replace(CHEAP_BATCHES, sizes=sizes, fixed=fixed, fewest_for_products=1)
        worker._context.adopt(costs)
        return costs

    with (
        patch("kvfs.engine.engine.Child", InThisProcess),
        patch("kvfs.engine.native.generating.Sampler", Watched),
        patch.object(Worker, "adopt", adopt),
        patch("kvfs.engine.native.products._LEAST_WORK", 256),
        patch("kvfs.engine.native.attention.attend", counted),
    ):
        try:
            for _ in range(mounts):
                trio.run(world.one_mount, 10)
        finally:  # wrong state can also make llama.cpp fail later on
            world.compare()
    assert len(world.asked) > 10
    assert world.discarded == 0
    return world


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("model", TINY)
def test_logits_match_a_cold_run_at_every_step(tmp_path, cold, model, seed):
    world = use(tmp_path, [model], cold, f"{model} {seed}")
    if model in ("tiny-recurrent", "tiny-indexed"):
        assert world.drafted == 0
    else:
        assert world.drafted - 50 > world.accepted > 50
    if model in ("tiny-dense", "tiny-hybrid") and not llama_supports_gpu_offload():
        assert world.products > 100


@pytest.mark.parametrize("seed", SEEDS)
def test_logits_match_with_three_kinds_of_model_swapping(tmp_path, cold, seed):
    world = use(tmp_path, ["tiny-dense", "tiny-hybrid", "tiny-indexed"], cold, seed)
    assert world.starts > 20
    assert world.restored > 5 * LONGEST


@pytest.mark.parametrize("model", CHECKPOINTED)
def test_the_comparison_fails_when_checkpoints_are_skipped(tmp_path, cold, model, monkeypatch):
    monkeypatch.setattr(Context, "load_checkpoint", lambda *arguments: None)
    # Or the check of a restored sequence's length would notice, and have it recomputed.
    monkeypatch.setattr(Context, "length", lambda *arguments: ANY)
    with pytest.raises(WrongLogits):
        use(tmp_path, [model], cold, model, mounts=1)


@pytest.mark.parametrize("model", ["tiny-dense", "tiny-swa", "tiny-hybrid"])
def test_the_comparison_fails_when_a_rejected_token_is_left(tmp_path, cold, model, monkeypatch):
    """The answer goes on after it, since llama.cpp would notice two tokens in one place."""
    draw = Writer.draw

    def leave_one(writer, rows, draft=()):
        context, take_back = writer._context, writer._context.take_back

        def all_but_one(sequence, length):
            writer.depth += 1
            if context.length(sequence) > length + 1:
                take_back(sequence, length + 1)

        with patch.object(context, "take_back", all_but_one):
            draw(writer, rows, draft)

    monkeypatch.setattr(Writer, "draw", leave_one)
    with pytest.raises(WrongLogits):
        use(tmp_path, [model], cold, model, mounts=1)
