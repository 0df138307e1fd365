"""Whoever writes an ask and reads its answer gets all of the reply to that text, or an error."""

import errno
import os
import shutil
from contextlib import suppress

import pytest

from harness import wait_until
from tests.support import (
    CUT,
    fails_with,
    files_in,
    read_answer,
    templates,
    text,
    untar,
    with_and_without_pids,
)

DOCUMENT = text(600)


def answered(m, tmp_path):
    """A prefix `a` with an answer, and its export."""
    m.write("a", DOCUMENT)
    m.ask("a", "Old:", max_tokens=32)
    m.sh(f"cp -a a {tmp_path}/export")
    return tmp_path / "export"


@with_and_without_pids
def test_a_new_ask_after_a_copy_gets_a_new_answer(mount, tmp_path, command):
    export = answered(m := mount(command=command), tmp_path)
    shutil.copytree(export, m / "tree")
    (m / "tree/ask").write_text("New:")
    (m / "each/chunks").mkdir(parents=True)
    for file in files_in(export):
        shutil.copy(file, m / "each" / file.relative_to(export))
    (m / "each/ask").write_text("New:")
    shutil.copytree(m / "a", m / "linked", copy_function=os.link)
    (m / "linked/next").write_text("New:")
    (m / "linked/next").rename(m / "linked/ask")
    m.sh("cd a; echo wait > answer; printf New: > ask")
    for name in "tree", "each", "linked", "a":
        assert m.cold.agrees(DOCUMENT + "New:", (m / name / "answer").read_text()), name
    assert [path.read_text() for path in m.path.glob("*/*.orig")] == ["wait\n"]


@with_and_without_pids
def test_scripts_that_look_like_copiers_are_answered(mount, tmp_path, command):
    m = mount("tiny-dense", "-c", 1024, command=command)
    files = {"options.json": '{"max_tokens": 32}', "prompt": DOCUMENT, "ask": "Q:"}
    for directory, changed in ("exclusive", {}), ("long", {"prompt": text(2000)}):
        (m / directory).mkdir()
        for name, content in (files | changed).items():
            (tmp_path / name).write_text(files[name])
            with suppress(OSError), open(m / directory / name, "x") as file:
                file.write(content)
    m.sh(f"install -D -t installed {tmp_path}/{{ask,options.json,prompt}}; cat installed/answer")
    m.sh(f"mkdir copied; for f in options.json prompt ask; do cp {tmp_path}/$f copied; done")
    m.sh(f"""python -c 'if 1:
        import os, shutil
        os.mkdir("worker")
        if os.fork() == 0:
            for name in "options.json", "prompt", "ask":
                os.rename(shutil.copy("{tmp_path}/" + name, "worker/.new"), "worker/" + name)
        else:
            os.wait()'""")
    for name in "installed", "copied", "worker", "exclusive":
        assert m.cold.agrees(DOCUMENT + "Q:", read_answer(m / name / "answer")), name
    wait_until(lambda: (m / "long/status").exists() and "ask: prompt is too" in m.status("long"))
    assert m.state("long").startswith("error: prompt is too long: 2000 tokens")


def test_an_ask_waits_for_a_slow_source(mount):
    m = mount()
    script = f"""mkdir a; cd a; echo '{{"max_tokens": 32}}' > options.json
        (sleep 1; printf '{DOCUMENT}') > prompt &
        until test -e prompt; do :; done; printf Q: > ask; tail -n 1 status; cat answer"""
    line, answer = m.sh(script).split("\n")
    assert line == "ask: waiting for prompt to be closed by its writer"
    assert m.cold.agrees(DOCUMENT + "Q:", answer)


def test_a_kept_answer_outlasts_stalls_moves_and_touches(mount, tmp_path):
    export = answered(m := mount(), tmp_path)
    files = sorted(files_in(export), key=lambda path: path.name == "ask")
    untar(files, export, m / "stalled", export / "ask", 2.5)
    m.sh(f"touch -d yesterday {export}/ask; rsync -a {export}/ a; rsync -a {export}/ stalled")
    m.sh(f"touch {export}/ask; rsync -a --inplace {export}/ a")
    m.sh("cd a; mv answer 1.answer; mv ask 1.ask; touch 1.ask")
    m.settle()
    assert m.stat("generated_tokens") == 32
    assert (m / "stalled/answer").read_text() == (m / "a/1.answer").read_text() != ""
    assert not list(m.path.glob("*/*.orig"))


NODE = "node -e \"const fs = require('fs'); {}\""
SPLICE = """python -c 'if 1:
    import os, sys
    with open("answer", "rb") as file:
        while os.splice(file.fileno(), 1, 4096): pass' | cat"""
# Each reader, and whether kvfs can make it wait for all of the answer. The others must fail.
READERS = {
    "head -c 9 answer > /dev/null; "
    + NODE.format("fs.writeSync(1, fs.readFileSync('answer'))"): True,
    "tar -c answer | tar -xO": True,
    "rsync answer $OUT; cat $OUT": True,
    NODE.format("fs.copyFileSync('answer', process.env.OUT)") + " && cat $OUT": False,
    SPLICE: False,
}


@with_and_without_pids
def test_every_reader_of_a_running_answer_gets_all_of_it_or_an_error(mount, tmp_path, command):
    m = mount(command=command, env={"OUT": str(tmp_path / "out")})
    m.write("a", text(100))
    m.sh("""echo '{"max_tokens": 1500}' > a/options.json""")
    for reader, waits in READERS.items():
        if command and reader.startswith("rsync"):
            continue  # it heeds neither the close nor the time, and here it has no name
        done = m.try_sh(f"set -o pipefail; cd a; echo Q > ask; {reader}")
        whole = (m / "a/answer").read_text()
        assert done.stdout == whole if done.returncode == 0 else command or not waits, reader


def test_an_answer_that_is_of_no_use_cut_short_fails_and_any_other_says_so(mount, tmp_path):
    m = mount("tiny-dense", *templates.option(tmp_path, templates.THINKING))
    m.write("a", "Be brief", "system")
    schema = {
        "type": "object",
        "properties": {"a long key": {"type": "null"}},
        "required": ["a long key"],
    }
    for options, cause in [
        ({"json_schema": schema}, "before it was whole by its json_schema"),
        (
            {"grammar": 'root ::= "a reply that is far too long"'},
            "before it was whole by its grammar",
        ),
        ({}, "inside its reasoning"),
    ]:
        with pytest.raises(OSError):
            m.ask("a", "Q", max_tokens=22, **options)
        assert f"reached max_tokens {cause}" in m.status("a")
        assert not (m / "a/answer").exists()
    assert m.ask("a", "Q", max_tokens=3, grammar='root ::= "yes"') == "yes"
    assert m.ask("a", "Q", max_tokens=4, grammar='root ::= "yes"') == "yes"
    assert m.status("a") == "ready"
    assert len(m.ask("a", "Q", max_tokens=8, chat_template_kwargs={"think": False})) == 8
    assert m.restart().status("a") == f"ready\n{CUT}"


@pytest.mark.parametrize("near_miss", ["prompt.txt", "Prompt", "system.md"])
def test_an_ask_beside_a_misnamed_source_says_so(mount, near_miss):
    m = mount()
    m.sh(f"mkdir a; echo Text > a/{near_miss}; echo Q > a/ask")
    assert m.state("a") == "error: there is no source: name it prompt or system or messages.json"
    m.sh("echo mine > a/status; rm a/ask; test $(cat a/status) = mine; rm -r a")


def test_options_can_be_shared_by_a_link(mount):
    m = mount()
    m.write("set/a", DOCUMENT)
    m.sh("""cd set; echo '{"max_tokens": 5}' > shared.json; ln -s ../shared.json a/options.json""")
    assert m.cold.agrees(DOCUMENT + "Q:", m.ask("set/a", "Q:"), 5)
    for target in "/etc/hostname", "../../../outside.json", "options.json", "nothing":
        m.sh(f"ln -sfn {target} set/a/options.json")
        with pytest.raises(OSError):
            m.ask("set/a", "Q:")
        assert "ask: options.json must be a file, or a relative link" in m.status("set/a")
    with fails_with(errno.EPERM):
        (m / "set/a/b.ask").symlink_to("ask")
