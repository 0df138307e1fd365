"""Has each agent read a file, edit it and finish, and counts the tokens that are computed."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from agents.clients import CLIENTS
from agents.puppet import Puppet
from harness import Mount
from tests.support import pinned, text

TEMPLATES = "Qwen3.5-4B", "openai-gpt-oss-120b", "google-gemma-4-31B-it", "GLM-4.7-Flash"
CONTEXT = 200_000
MOST_SHARE, MOST_FRAMING = 0.03, 200


class Session:
    def __init__(self, root, client, puppet):
        self.client, self.puppet, self.project = client, puppet, root / "project"
        subprocess.run(["git", "init", "-q", self.project], check=True)
        self.env = {"HOME": str(root / "home"), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
        (root / "home").mkdir()
        self.env |= client.set_up(root / "home", puppet.url, CONTEXT)

    def run(self, words, *script, again=False):
        """Returns the requests that the script answered."""
        self.puppet.script, self.puppet.turns = [*filter(None, script), "All done."], []
        client = self.client
        command = f"{client.command} {client.again * again} {getattr(client, 'before_words', '')}"
        where = {"cwd": self.project, "env": self.env, "stdin": subprocess.DEVNULL}
        done = subprocess.run([*command.split(), words], capture_output=True, timeout=900, **where)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()[-2000:]
        return [turn for turn in self.puppet.turns if turn.scripted and turn.status == 200]


@contextmanager
def session(client, template, context=CONTEXT):
    options = "--chat-template-file", pinned.FILES[template], "-c", context
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root,
        Mount(Path(root), "tiny-recurrent", *options, http=True) as mount,
        Puppet(mount, template) as puppet,
    ):
        yield Session(Path(root), client, puppet)
        puppet.shutdown()
        assert mount.log == "", mount.log


def work(client, template):
    with session(client, template) as s:
        mount = s.puppet.mount
        (notes := s.project / "notes.txt").write_text("The door is green.\n")
        script = client.read(notes), client.edit(notes, "green", "blue")
        turns = s.run("Paint the door blue", *script)
        assert notes.read_text() == "The door is blue.\n"
        files = mount.path.glob("auto/paint-the-door-blue-*/messages.json")
        chat = max((json.loads(file.read_text())["messages"] for file in files), key=len)
        results = [len(m["content"].encode()) for m in chat if m["role"] == "tool"]
        framing = [turn.computed - size for turn, size in zip(turns[1:], results, strict=True)]
        (new,) = s.run("Tell me what this project is for")
        mount.restart()
        (resumed,) = s.run("And who is it for?", again=True)
        names = sorted(name[:-5] for name in os.listdir(mount / "auto"))
    shares = [turn.computed / turn.prompt for turn in (new, resumed)]
    print(
        f"prompt {turns[0].prompt}, steps' tokens beside their results {framing}, "
        f"while idle before them {[turn.idle for turn in turns[:-1]]}, "
        f"new conversation {new.computed} ({shares[0]:.1%}), "
        f"after a restart {resumed.computed} ({shares[1]:.1%}), /auto {names}"
    )
    if not results:  # aider ends each message with its rules, and rewrites its history
        return True
    return max(shares) < MOST_SHARE and max(framing) < MOST_FRAMING


def overflow(client, template):
    """The context is smaller than the agent is told, so it learns of the end from an error."""
    with session(client, template, 100_000) as s:
        files = [s.project / f"part{number}.txt" for number in range(4)]
        for number, file in enumerate(files):
            file.write_text("\n".join(text(99, 200 * number + line) for line in range(130)))
        s.run("Read all the parts", *map(client.read, files))
        statuses = [turn.status for turn in s.puppet.turns]
        print(f"an overflow: {statuses}")
        return 400 in statuses and not s.puppet.script


def main():
    parser = argparse.ArgumentParser("scripts/try-agents", description=__doc__)
    parser.add_argument("clients", nargs="*", help=f"of {', '.join(CLIENTS)}")
    parser.add_argument("--template", action="append", choices=TEMPLATES)
    given, missed = parser.parse_args(), 0
    names = given.clients or [name for name in CLIENTS if shutil.which(name)]
    for name in names:
        for template in given.template or TEMPLATES:
            for trial in [work, overflow] if name == "claude" else [work]:
                print(f"{name} on {template}: ", end="", flush=True)
                missed += not trial(CLIENTS[name], template)
    sys.exit(f"{missed} missed their targets" if missed else 0 if names else "no agent was found")


main()
