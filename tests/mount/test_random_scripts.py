"""Scripts of every style copy, rewrite and ask at random, and never wait for kvfs to settle.

Each answer that they read must be the cold one to its ask, and each byte that they wrote must stay.
"""

import os
import random
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import pytest

from tests.support import SEEDS, files_in, read_answer, text, untar, with_and_without_pids

SCRIPTS, STEPS, ANSWER_TOKENS = 8, 24, 12
OPTIONS = f'{{"max_tokens": {ANSWER_TOKENS}}}'
QUESTIONS = "Who?", "Where?", "And why?"  # few, so that an earlier answer is often at hand
STALLS = 0, 0, 0.05, 0.5, 2.3, 3.5
REFUSALS = OSError, subprocess.CalledProcessError


def sh(script, *arguments):
    command = ["bash", "-eo", "pipefail", "-c", script, "-", *arguments]
    subprocess.run(command, check=True, capture_output=True, timeout=90)


# Ways to write a file


def plainly(path, content):
    path.write_text(content)


def exclusively(path, content):
    path.unlink(missing_ok=True)
    with open(path, "x") as file:
        file.write(content)


def by_rename(path, content):
    exclusively(draft := path.with_name(".draft"), content)
    draft.replace(path)


def by_rename_before_the_flush(path, content):
    with open(draft := path.with_name(".draft"), "w") as file:
        file.write(content)
        draft.replace(path)


def in_a_thread(path, content):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(exclusively, path, content).result()


def around_a_subprocess(path, content):
    with open(path, "w") as file:
        file.write(content[:3])
        file.flush()
        subprocess.run(["true"], check=True)
        file.write(content[3:])


def by_shell(script, path, content):
    sh(script, path, content)


WAYS_TO_WRITE = [
    *(
        plainly,
        exclusively,
        by_rename,
        by_rename_before_the_flush,
        in_a_thread,
        around_a_subprocess,
    ),
    partial(by_shell, 'printf %s "$2" > "$1"'),
    partial(by_shell, '{ printf %s "${2:0:3}" | cat; printf %s "${2:3}" | cat; } > "$1"'),
    partial(by_shell, 'printf %s "$2" | install -m 644 /dev/stdin "$1"'),
]


# Ways to copy a prefix. Those that take `files` go in that order.


def file_by_file(files, origin, target):
    for file in files:
        (copy := target / file.relative_to(origin)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)


WAYS_TO_FORK = [
    partial(sh, 'cp -r "$1" "$2"'),
    partial(sh, 'cp -al "$1" "$2"'),
    partial(sh, 'mkdir "$2"; tar -cC "$1" . | tar -xC "$2"'),
    partial(sh, 'rsync -a "$1/" "$2"'),
    shutil.copytree,
    partial(shutil.copytree, copy_function=os.link),
    partial(shutil.copytree, ignore=shutil.ignore_patterns("*ask")),
]


@dataclass
class Prefix:
    """What a script knows that a directory holds."""

    source: str
    own: set = field(default_factory=set)  # the contents of its files, under whatever name


class Script:
    def __init__(self, seed, home, outside):
        self.rng, self.home, self.outside = random.Random(seed), home, outside
        self.prefixes, self.answers, self.errors, self.count = {}, [], [], 0
        home.mkdir()

    def run(self):
        self.create()
        steps = [self.create, self.rewrite, self.rewrite_slowly, self.write_own, self.write_own]
        for _ in range(STEPS):
            directory = self.rng.choice([*steps, self.fork, self.fork, self.travel, self.travel])()
            for _ in range(self.rng.randint(0, 2) if directory else 0):
                self.ask(directory)

    def name(self):
        self.count += 1
        return f"{self.home.name}-{self.count}"

    def pick(self):
        return self.rng.choice(sorted(self.prefixes))

    def new_source(self):
        return text(self.rng.choice([40, 300, 600]), self.rng.randrange(4))

    def write(self, path, content):
        way = self.rng.choice(WAYS_TO_WRITE)
        print(path.parent.name, path.name, repr(content[:12]), way)  # shown if the test fails
        way(path, content)

    def insist(self, path, content):
        try:
            self.write(path, content)
        except REFUSALS as error:
            self.errors.append(f"{path.parent.name}: {error}")
            plainly(path, content)

    def create(self):
        (directory := self.home / self.name()).mkdir()
        self.prefixes[directory] = prefix = Prefix(self.new_source())
        self.insist(directory / "options.json", OPTIONS)
        self.insist(directory / "prompt", prefix.source)
        self.ask(directory)
        return directory

    def rewrite(self):
        prefix = self.prefixes[directory := self.pick()]
        prefix.source = self.new_source()
        self.insist(directory / "prompt", prefix.source)
        return directory

    def rewrite_slowly(self):
        prefix = self.prefixes[directory := self.pick()]
        prefix.source, stall = self.new_source(), self.rng.choice(STALLS)
        script = '{ printf %s "${2:0:9}"; echo >&2; sleep $3; printf %s "${2:9}"; } > "$1"'
        command = ["bash", "-c", script, "-", directory / "prompt", prefix.source, str(stall)]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as writer:
            writer.stderr.readline()
            self.ask(directory)

    def write_own(self):
        directory, content = self.pick(), f"{self.rng.randrange(10**9)}\n"
        name = self.rng.choice(["status", "meta.json", "tokens", "answer", self.name()])
        if name == "answer":
            name = f"{self.name()}.answer"
        with suppress(*REFUSALS):
            self.write(directory / name, content)
            self.prefixes[directory].own.add(content)
        if name.endswith("answer"):
            self.ask(directory, name.removesuffix("answer"))
        return directory

    def fork(self):
        return self.copy(origin := self.pick(), partial(self.rng.choice(WAYS_TO_FORK), origin))

    def travel(self):
        """Out of the mount, and back in any order."""
        origin, export = self.pick(), self.outside / self.name()
        sh('cp -a "$1" "$2"', origin, export)
        self.rng.shuffle(files := files_in(export))
        stall = self.rng.choice(files)
        ways = [
            partial(untar, files, export, stall_before=stall, seconds=self.rng.choice(STALLS)),
            partial(file_by_file, files, export),
            partial(shutil.copytree, export),
            partial(sh, 'mv "$1" "$2"', export),
            partial(sh, 'rsync -a --inplace "$1/" "$2"', export),
        ]
        return self.copy(origin, self.rng.choice(ways))

    def copy(self, origin, way):
        print((target := self.home / self.name()).name, "from", origin.name, way)
        try:
            way(target)
        except REFUSALS as error:
            self.errors.append(f"{target.name}: {error} {getattr(error, 'stderr', '')}")
            return None
        self.prefixes[target] = Prefix(self.prefixes[origin].source, {*self.prefixes[origin].own})
        return target

    def ask(self, directory, name=None):
        name = self.rng.choice(["", "", "b."]) if name is None else name
        question = self.rng.choice(QUESTIONS)
        try:
            self.write(directory / f"{name}ask", question)
            answer = read_answer(directory / f"{name}answer")
        except REFUSALS as error:
            self.errors.append(f"{directory.name}: {error}")
        else:
            self.answers.append(
                (directory.name, self.prefixes[directory].source + question, answer)
            )

    def losses(self):
        for directory, prefix in self.prefixes.items():
            found = {file.read_text() for file in directory.iterdir() if file.is_file()}
            for content in {prefix.source, OPTIONS, *prefix.own} - found:
                yield directory.name, content


@with_and_without_pids
@pytest.mark.parametrize("seed", SEEDS)
def test_no_script_reads_a_wrong_answer_or_loses_a_byte(mount, tmp_path, command, seed):
    m = mount(command=command)
    scripts = [Script(f"{seed} {n}", m / f"s{n}", tmp_path) for n in range(SCRIPTS)]
    with ThreadPoolExecutor(SCRIPTS) as pool:
        for running in [pool.submit(script.run) for script in scripts]:
            running.result()
    time.sleep(2)  # whatever was put off must do no harm either
    answers = [answer for script in scripts for answer in script.answers]
    right = {(prompt, answer) for _, prompt, answer in answers}
    right = {pair for pair in right if m.cold.agrees(*pair, ANSWER_TOKENS)}
    wrong = [(name, answer) for name, prompt, answer in answers if (prompt, answer) not in right]
    lost = [loss for script in scripts for loss in script.losses()]
    assert (wrong, lost) == ([], []), f"{len(wrong)} of {len(answers)} wrong, {len(lost)} lost"
    # An error is allowed, but is no way to pass. Where pids are known there is no cause for one.
    errors = [error for script in scripts for error in script.errors]
    assert len(errors) <= (len(answers) // 10 if command else 0), errors
    assert len(answers) > 150
