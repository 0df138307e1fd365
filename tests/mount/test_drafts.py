import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support import text
from tests.support.dialects import exactly

PROMPT = text(2500)
COPY = {"grammar": exactly(PROMPT[700:1000]), "max_tokens": 301}


def costs(m):
    return {
        k: v
        for k, v in json.loads((m.cache / "models.json").read_text()).items()
        if k.startswith("costs")
    }


def with_cheap_batches(m):
    """What is measured on a tiny model and a busy machine may leave no draft worth its cost."""
    m.stop()
    memo = json.loads((file := m.cache / "models.json").read_text())
    for key, measured in costs(m).items():
        fixed = [1 + 0.03 * size for size in measured["sizes"]]
        memo[key] = measured | {"fixed": fixed, "deep": [0] * len(fixed), "row": 0}
    file.write_text(json.dumps(memo))
    return m.start()


@pytest.mark.parametrize("model", ["tiny-dense", "tiny-swa", "tiny-hybrid"])
def test_drafts_are_on_by_default_counted_and_leave_the_answer_the_models_own(mount, model):
    m = mount(model, http=True)
    assert any(one["fixed"][-1] > one["fixed"][0] > 0 for one in costs(m).values())
    stored = costs(with_cheap_batches(m))
    m.write("a", PROMPT)
    assert m.spent(lambda: m.ask("a", "?", **COPY), "engine_steps") < 100
    assert (m / "a/answer").read_text() == PROMPT[700:1000]
    assert m.last("a")["drafted_tokens"] >= m.last("a")["accepted_tokens"] > 200
    assert m.last("a")["generated_tokens"] == 301
    assert m.spent(lambda: m.ask("a", "?", draft=False, **COPY), "drafted_tokens") == 0
    assert m.ask("a", "?", stop=PROMPT[880:900], **COPY) == PROMPT[700:880]
    assert m.last("a")["generated_tokens"] == 200

    def complete(question, **options):
        request = {"prompt": PROMPT + question, "max_tokens": 150, "temperature": 0} | options
        reply = httpx.post(f"{m.url}/v1/completions", json=request, verify=False)
        return reply.json()["choices"][0]["text"]

    before, questions = m.stat("drafted_tokens"), [f"Q{number}" for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for question, answer in zip(questions, pool.map(complete, questions), strict=True):
            assert m.cold.agrees(PROMPT + question, answer, 150)
    few = {"temperature": 100, "seed": 1, "grammar": 'root ::= ("amber" | "river"){30}'}
    assert complete("S", **few) == complete("S", **few) == complete("S", draft=False, **few)
    assert m.stat("drafted_tokens") > before
    assert costs(m.restart()) == stored
    m.stop()  # so that no other test gets these costs
