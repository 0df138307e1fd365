"""Records what real tools do to a directory, for the tests of the copy's state machine.

Usage: python scripts/record_traces.py > tests/fixtures/traces.json
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import Mount

DAEMON = """
import json, os
from kvfs.cli import main
from kvfs.namespace.folders import Folders

def hear(self, folder, act, name, process, hear=Folders.hear):
    if folder.directory.path == "new":
        with open(os.environ["TRACE"], "a") as trace:
            print(json.dumps([act, name, *process]), file=trace)
    hear(self, folder, act, name, process)

Folders.hear = hear
main()
"""
PYTHON = "python -c 'import os, shutil, sys; out = sys.argv[1]; {}' $OUT"
COPIES = {
    "cp -r inside": "cp -r old new",
    "cp -al": "cp -al old new",
    "cp -a": "cp -a $OUT new",
    "mv": "cp -a $OUT $OUT.moved; mv $OUT.moved new",
    "tar": "mkdir new; tar -cC $OUT --sort=name . | tar -xC new",
    "rsync": "rsync -a $OUT/ new",
    "rsync --inplace": "rsync -a --inplace $OUT/ new",
    "rclone": "rclone -q --config '' copy $OUT new",
    "copytree with links": PYTHON.format('shutil.copytree("old", "new", copy_function=os.link)'),
}
SCRIPTS = {
    "cp": "mkdir new; cp $OUT/prompt $OUT/options.json $OUT/ask new; cat new/answer",
    "cp -p": "mkdir new; cp -p $OUT/prompt new; cat new/meta.json",
    "echo": "mkdir new; echo Text > new/prompt; echo More >> new/prompt; touch new/pin",
    "sed -i": "mkdir new; echo Text > new/prompt; sed -i s/T/t/ new/prompt",
    "python": PYTHON.format(
        'os.mkdir("new"); print("Text", file=open("new/prompt", "w")); open("new/ask", "x")'
    ),
}


def record(m, trace, script):
    m.sh(script)
    calls = [json.loads(line) for line in trace.read_text().splitlines()]
    m.sh("rm -r new")
    trace.unlink()
    pids = [*dict.fromkeys(call[2] for call in calls)]
    return [f"{act}|{name}|{pids.index(pid) + 1}|{program}" for act, name, pid, program in calls]


def main():
    with TemporaryDirectory() as root:
        trace, command = Path(root, "trace"), [sys.executable, "-c", DAEMON]
        env = {"TRACE": str(trace), "OUT": f"{root}/export"}
        with Mount(Path(root), "tiny-dense", command=command, env=env) as m:
            m.write("old", "Some text. " * 30)
            m.ask("old", "Q:", max_tokens=4)
            m.sh("cp -a old $OUT")
            traces = {
                kind: {name: record(m, trace, script) for name, script in group.items()}
                for kind, group in (("copies", COPIES), ("scripts", SCRIPTS))
            }
    print(json.dumps(traces, indent=1))


if __name__ == "__main__":
    main()
