"""Conversations made of real text: this repository's commits, replayed as an agent's work."""

import difflib
import random
import subprocess
from pathlib import Path
from typing import NamedTuple

from harness import turn

ROOT = Path(__file__).parents[2]
HISTORY = "005a1dc"  # the commits are taken from before this one, so that a seed keeps its meaning
# In public transcripts of a coding agent, the model wrote 39% and 48% of all new tokens,
# and over 80% of those in calls.
WRITTEN_SHARE = 0.35, 0.52
LENGTHS = 2500, 6000  # in tokens, after the system prompt
_CONTEXT_LINES = 3


class Replay(NamedTuple):
    messages: list  # the system prompt, then what is said and the reply to it, in turn
    new: int  # tokens after the system prompt
    written: int
    in_calls: int


def git(*arguments):
    return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True, text=True).stdout


def call(name, **arguments):
    """As Qwen's coding models write one."""
    pairs = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>"


def replays(tokenize, seed, count, history=HISTORY):
    def size(text):
        return len(tokenize(text))

    rng, commits = random.Random(seed), git("rev-list", "--no-merges", history).split()
    assert commits, "this needs the repository's history"
    reasons = [" ".join(git("log", "-1", "--format=%b", commit).split()) for commit in commits]
    found = []
    for commit in rng.sample(commits, len(commits)):
        one = _replay(commit, rng, iter(rng.sample(reasons, len(reasons))), size)
        if one.new > LENGTHS[0] and WRITTEN_SHARE[0] <= one.written / one.new <= WRITTEN_SHARE[1]:
            found.append(one)
        if len(found) == count:
            break
    return found


def _replay(commit, rng, prose, size):
    """Some of its files, with other commits' reasons as the prose between them."""
    changed = git("diff-tree", "-r", "--name-only", "--diff-filter=AM", "--no-commit-id", commit)
    paths = [path for path in changed.split() if path.endswith((".py", ".md"))]
    steps, length = [], 0  # each is a call and its result
    for path in rng.sample(paths, min(len(paths), 12)):
        old, new = (git("show", f"{at}:{path}") for at in (f"{commit}^", commit))
        more = [(call("write", path=path, text=new), "Done.")]
        if old:
            more = [(call("read", path=path), old)]
            more += ((call("edit", path=path, old=a, new=b), "Done.") for a, b in _edits(old, new))
        if (longer := length + sum(size(made + result) + 60 for made, result in more)) < LENGTHS[1]:
            steps, length = steps + more, longer
    messages = [turn("system", git("show", f"{HISTORY}:README.md"))]
    messages.append(turn("user", git("log", "-1", "--format=%s", commit).strip()))
    for made, result in steps:
        reply = f"{next(prose, '')}\n\n{made}".lstrip()
        messages += [turn("assistant", reply), turn("user", f"<result>\n{result}\n</result>")]
    messages.append(turn("assistant", next(prose, "Done.")))
    sizes = [size(message["content"]) for message in messages]
    return Replay(messages, sum(sizes[1:]), sum(sizes[2::2]), sum(size(made) for made, _ in steps))


def _edits(old, new):
    a, b = old.splitlines(), new.splitlines()
    for group in difflib.SequenceMatcher(None, a, b).get_grouped_opcodes(_CONTEXT_LINES):
        (_, i, _, k, _), (_, _, j, _, m) = group[0], group[-1]
        yield "\n".join(a[i:j]), "\n".join(b[k:m])
