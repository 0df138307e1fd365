"""Agent traffic: interleaved conversations with a shared opening, edits and restarts."""

import random
from collections import Counter
from contextlib import ExitStack, closing
from statistics import median

from benchmark.common import MIB, Row, prose, timed
from benchmark.peers import ExampleServer, Kvfs, LlamaServer, Slots
from harness import chatml, turn
from kvfs.tokens import as_tokens, shared_length

CONVERSATIONS = 6
EDIT_CHANCE = 0.1


class Seen:
    """Every conversation's tokens so far."""

    def __init__(self, cold):
        self.cold, self.tokens = cold, {}

    def add(self, conversation, messages, reply):
        """Returns the conversation that knew most of the prompt, how much, and the prompt."""
        prompt = self.cold.tokenize(chatml(messages))
        shares = {
            name: shared_length(as_tokens(prompt), seen) for name, seen in self.tokens.items()
        }
        donor = max(shares, key=shares.get, default=None)
        # A reply's last token is never fed back.
        self.tokens[conversation] = as_tokens(prompt + self.cold.tokenize(reply)[:-1])
        return donor, min(shares.get(donor, 0), len(prompt) - 1), prompt


class Floor:
    """Decodes only the tokens never seen before. Getting the rest into the context is free."""

    def __init__(self, cold, directory):
        self.cold, self.directory = cold, directory

    def chat(self, conversation, donor, known, prompt, whole):
        cold = self.cold
        cold.reset()
        if known:
            cold.load_file(self.directory / str(donor))
            cold.truncate(known)
        seconds = timed(cold.decode, prompt[known:])
        if generated := whole[len(prompt) :]:
            cold.decode(generated)
        cold.save_file(self.directory / str(conversation), whole)
        return seconds


def replay(cold, servers, seed, turns, context, floor=None):
    """Send each request to every server in turn. The first one's replies make the history."""
    rng = random.Random(seed)
    opening = turn("system", prose(cold, rng.randint(1000, 3000), rng.random()))
    histories = [[opening] for _ in range(CONVERSATIONS)]
    order = [c for _ in range(turns) for c in rng.sample(range(CONVERSATIONS), CONVERSATIONS)]
    restarts = rng.sample(range(CONVERSATIONS, len(order)), 2)
    totals, seen = Counter(), Seen(cold)
    for step, conversation in enumerate(order):
        for server in servers * (step in restarts):
            server.stop()
            server.start()
        history = histories[conversation]
        size = rng.randint(30, 300) if len(history) > 1 else rng.randint(500, 3000)
        if len(history) > 3 and rng.random() < EDIT_CHANCE:
            del history[-2:]
        history.append(turn("user", prose(cold, size, rng.random())))
        assert len(cold.tokenize(chatml(history))) + 16 < context, "draw another seed"
        results = [server.chat(conversation, history) for server in servers]
        for server, (seconds, _, last) in zip(servers, results, strict=True):
            totals[type(server)] += seconds
            totals[type(server), "tokens"] += last.get("timings", {}).get("prompt_n", 0)
        reply = results[0][1]
        donor, known, prompt = seen.add(conversation, history, reply)
        totals[Floor, "tokens"] += len(prompt) - known
        if floor:
            whole = seen.tokens[conversation].tolist()
            totals[Floor] += floor.chat(conversation, donor, known, prompt, whole)
        history.append(turn("assistant", reply))
    for server in servers:
        server.stop()
        totals[type(server), "written"] = server.written / MIB
    totals["afterwards"], totals[Kvfs, "tokens"] = servers[0].afterwards, servers[0].computed
    return totals


def traffic(bench, model, kinds, turns, context, with_floor=False):
    """Returns a function that gives two totals from the seed with the median ratio."""
    runs = []
    for seed in bench.seeds:
        with ExitStack() as stack:
            cold = stack.enter_context(closing(bench.cold(model, context)))
            servers = [stack.enter_context(kind(bench, model, context)) for kind in kinds]
            floor = Floor(cold, bench.directory()) if with_floor else None
            runs.append(totals := replay(cold, servers, seed, turns, context, floor))
        totals["all work"] = totals[Kvfs] + totals["afterwards"]
        totals["best"] = min(totals[LlamaServer], totals[ExampleServer])
        times = (
            f"{kind.__name__} {totals[kind]:.1f} s" for kind in (*kinds, Floor) if totals[kind]
        )
        print(f"  seed {seed}:", ", ".join(times), flush=True)

    def pair(ours, theirs):
        ranked = sorted(runs, key=lambda totals: totals[ours] / totals[theirs])
        middle = ranked[(len(runs) - 1) // 2 : len(runs) // 2 + 1]
        return [median(totals[key] for totals in middle) for key in (ours, theirs)]

    return pair


def agent(bench):
    pair = traffic(bench, "smollm2", [Kvfs, LlamaServer, ExampleServer, Slots], 8, 8192, True)
    name = "Agent traffic, summed time to first token"
    yield Row(name, *pair(Kvfs, "best"), "s", "best self-caching peer", "lead", 3)
    yield Row(name, *pair(Kvfs, LlamaServer), "s", "llama-server", "lead", None)
    yield Row(name, *pair(Kvfs, ExampleServer), "s", "examples/server", "lead", None)
    yield Row(name, *pair(Kvfs, Slots), "s", "scripted slots", "lead", None)
    yield Row(name, *pair(Kvfs, Floor), "s", "floor", "within", 1.08)
    yield Row(
        "The same, with work after replies", *pair("all work", Floor), "s", "floor", "within", None
    )
    tokens = pair((Kvfs, "tokens"), (Floor, "tokens"))
    yield Row("Agent traffic, computed", *tokens, "tokens", "never seen before", "within", None)
    written = pair((Kvfs, "written"), (Slots, "written"))
    yield Row("Agent traffic, bytes written", *written, "MiB", "scripted slots", "lead", 7)


def agent_long(bench):
    """SmolLM2's context cannot hold these, and the ratio does not depend on the model."""
    turns = 30 if bench.scale == 1 else 8 * bench.scale
    pair = traffic(bench, "tiny-dense", [Kvfs, Slots], turns, 32768)
    written = pair((Kvfs, "written"), (Slots, "written"))
    yield Row(f"Bytes written over {turns} turns", *written, "MiB", "scripted slots", "lead", 10)


def agent_hybrid(bench):
    pair = traffic(bench, "tiny-hybrid", [Kvfs, LlamaServer], 8 * bench.scale, 32768)
    name, ours = "Agent traffic on tiny-hybrid, computed", (Kvfs, "tokens")
    yield Row(name, *pair(ours, (LlamaServer, "tokens")), "tokens", "llama-server", "lead", 3)
    yield Row(name, *pair(ours, (Floor, "tokens")), "tokens", "never seen before", "within", None)
