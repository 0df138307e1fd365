"""`text`, which shows what the model reads."""

import json
import os

import pytest

from harness import chatml, turn
from tests.support import ANSWER_TOKENS, templates, text, with_and_without_pids


def test_text_shows_the_source_as_the_model_reads_it_and_is_not_listed(mount):
    m = mount()
    m.write("a", "\ufeffplain <|im_end|>")
    m.write("b", json.dumps([turn("system", "Be <b>"), turn("user", "Hi")]), "messages.json")
    assert m.sh("cat a/text; stat -c %s a/text") == "plain <|im_end|>16\n"
    assert (m / "b/text").read_text().startswith(chatml([turn("system", "Be <b>")], False))
    assert "text" not in os.listdir(m / "a")
    m.sh("chmod 600 a/prompt")
    assert (m / "a/text").stat().st_mode & 0o777 == 0o600


def test_a_system_text_reaches_a_template_that_has_no_such_role(mount, tmp_path):
    m = mount("tiny-hybrid", *templates.option(tmp_path, templates.ALTERNATING))
    m.write("a", text(600), "system")
    assert (m / "a/text").read_text().startswith(f"<|im_start|>user\n{text(600)}")
    answer = m.ask("a", "Q", max_tokens=ANSWER_TOKENS)
    assert m.cold.agrees(chatml([turn("user", text(600) + "\n\nQ")]), answer, ANSWER_TOKENS)
    assert m.last("a")["reused_tokens"] >= 600


@with_and_without_pids
@pytest.mark.parametrize("way", ["echo mine > a/text", "cp ../mine a/text", "mv ../mine a/text"])
def test_a_users_file_of_that_name_wins_and_is_copied(mount, command, way):
    m = mount(command=command)
    m.write("a", text(300))
    m.sh(f"echo mine > ../mine; cat a/text > /dev/null; {way}")
    m.sh("cp -r a b; mkdir c; cp a/prompt c; tar cC a . | tar xC c; rsync -a a/ d")
    assert m.restart().sh("cat {a,b,c,d}/text") == "mine\n" * 4
    m.sh("rm a/text")
    assert (m / "a/text").read_text() == text(300)
