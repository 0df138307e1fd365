import random
import shutil

from harness import wait_until
from tests.support import SEEDS, text
from tests.support.traces import traces


def test_an_ask_shows_in_no_report_and_goes_with_its_file(mount):
    m = mount()
    m.write("a", text(300))
    (m / "a/options.json").write_text('{"max_tokens": 4}')
    m.sh("umask 077; echo hunter2 > a/ask; cat a/answer")
    assert "hunter2" not in m.sh("cat a/meta.json a/status a/tokens")
    assert (m / "a/meta.json").stat().st_mode & 0o777 == 0o600  # it has the ask's seal
    assert traces(m, b"hunter2")
    m.sh("rm a/ask a/answer")
    wait_until(lambda: not traces(m, b"hunter2"), 5, 0.1)


def test_the_cause_of_a_failed_ask_goes_with_the_file_that_it_quotes(mount):
    m = mount()
    m.write("a", text(300))
    m.try_sh("""cd a; echo '{"hunter2": 1}' > options.json; echo Q > ask; cat answer""")
    assert "ask: options.json: hunter2" in m.status("a")
    m.sh("rm a/options.json; sync .")
    assert not traces(m, b"hunter2")
    assert m.status("a").splitlines()[1:] == [
        "ask: its text, source or options could not be used: write it again"
    ]


def test_hundreds_of_prefixes_leave_none_of_their_removed_text(mount):
    m, rng = mount("tiny-dense", "-c", 512), random.Random(0)
    m.sh("""echo '{"max_tokens": 1}' > options.json""")
    words, live = (f"<word {number}>" for number in range(10**6)), {}

    def write(directory, name):
        live[directory][name] = word = next(words)
        (m / directory / name).write_text(word * rng.randint(1, 12))

    for _ in range(300 * len(SEEDS)):
        (m / (directory := next(words))).mkdir()
        live[directory] = {"": directory}
        write(directory, "prompt")
        for action in rng.choices(["ask", "rewrite", "remove"], k=2) if len(live) > 9 else ():
            other = rng.choice(sorted(live))
            if action == "remove":
                shutil.rmtree(m / other)
                del live[other]
            elif action == "rewrite":
                write(other, "prompt")
            else:
                if "ask" not in live[other]:
                    (m / other / "options.json").symlink_to("../options.json")
                write(other, "ask")
                (m / other / "answer").read_text()
    kept = {word.encode() for files in live.values() for word in files.values()}
    wait_until(lambda: traces(m, rb"<word \d+>") == kept, 10, 0.5)
