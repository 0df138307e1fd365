"""The options that report probabilities, against a cold context's."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openai import OpenAI

from cold import TOLERANCE
from harness import chatml, turn
from tests.support import TINY, text

SYSTEM = turn("system", text(900))
LABELS = ["yes", "no", "not", "né 世", "y", "Z"]


def logprobs(logits):
    return logits - np.logaddexp.reduce(logits)


def expected(cold, prompt):
    """A label that begins others does not go on as they do."""
    scores = []
    for label in LABELS:
        row, score = logprobs(cold.logits(cold.tokenize(prompt))), 0
        for token in label.encode():
            score, row = score + row[token], logprobs(cold.decode([token]))
        sequels = {other.encode()[len(label)] for other in LABELS if other[:-1].startswith(label)}
        scores.append(score + np.log(1 - sum(np.exp(row[token]) for token in sequels)))
    return logprobs(np.array(scores))


@pytest.mark.parametrize("model", TINY)
def test_each_choices_probability_is_a_cold_contexts(mount, model):
    m = mount(model, "-c", 1024)
    m.write("a", SYSTEM["content"], "system")
    m.write("a", json.dumps({"choices": LABELS, "format": "json"}), "options.json")
    items = [text(20 + number, number) for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda item: json.loads(m.ask("a", item, f"{item[0]}.")), items)
    for item, answer in [*zip(items, answers, strict=True)][::2]:
        wanted = expected(m.cold, chatml([SYSTEM, turn("user", item)]))
        assert (
            np.abs(np.log([answer["choices"][label] for label in LABELS]) - wanted).max()
            < 5 * TOLERANCE
        )
        assert answer["content"] == max(LABELS, key=answer["choices"].get)
    assert m.ask("a", item, choices=LABELS) == answer["content"]
    assert m.cold.agrees(chatml([SYSTEM, turn("user", item)]), m.ask("a", item, max_tokens=32))


def test_choices_that_cannot_be_used_are_refused_with_the_cause(mount):
    m = mount("tiny-dense", "-c", 256)
    m.write("a", text(230))
    for options, cause in [
        ({"choices": []}, "at least 1"),
        ({"choices": ["a", " "]}, "empty or repeated"),
        ({"choices": ["a", "a"]}, "empty or repeated"),
        ({"choices": ["a"], "grammar": 'root ::= "a"'}, "not both"),
        ({"choices": ["a" * 64]}, "63 tokens"),
        ({"choices": ["a" * 60]}, "too long"),
        ({"logprobs": True}, '"format": "json"'),
        ({"tool_choice": "required"}, "no tools"),
    ]:
        with pytest.raises(OSError):
            m.ask("a", "?", **options)
        assert cause in m.status("a")


@pytest.mark.filterwarnings("ignore:deprecated")
def test_logprobs_are_a_cold_contexts_through_files_and_http(mount):
    m, asked = mount("tiny-hybrid", http=True), [SYSTEM, turn("user", "Q")]

    def check(tokens, own, best):
        row = logprobs(m.cold.logits(m.cold.tokenize(chatml(asked))))
        assert len(tokens) == len(own) == len(best) == 12
        for token, logprob, top in zip(tokens, own, best, strict=True):
            assert np.allclose(
                [logprob, *top], [row[ord(token)], *np.sort(row)[:-3:-1]], atol=TOLERANCE
            )
            row = logprobs(m.cold.decode([ord(token)]))

    def check_list(odds):
        best = [[top["logprob"] for top in one["top_logprobs"]] for one in odds]
        check([one["token"] for one in odds], [one["logprob"] for one in odds], best)

    m.write("a", SYSTEM["content"], "system")
    common = {"max_tokens": 12, "temperature": 2, "seed": 1}
    answer = json.loads(m.ask("a", "Q", format="json", logprobs=True, top_logprobs=2, **common))
    check_list(answer["logprobs"])
    assert answer["content"] == "".join(one["token"] for one in answer["logprobs"])
    assert (answer["finish_reason"], answer["model"]) == ("length", "tiny-hybrid")
    assert answer["usage"]["completion_tokens"] == 12
    with OpenAI(base_url=f"{m.url}/v1", api_key="unused") as client:
        chat = {"model": "m", "messages": asked, "logprobs": True, "top_logprobs": 2, **common}
        whole = [client.chat.completions.create(**chat)]
        for chunks in whole, client.chat.completions.create(stream=True, **chat):
            check_list([o.to_dict() for c in chunks for o in c.choices[0].logprobs.content])
        plain = client.completions.create(model="m", prompt=chatml(asked), logprobs=2, **common)
        odds = plain.choices[0].logprobs
        check(odds.tokens, odds.token_logprobs, [[*top.values()] for top in odds.top_logprobs])
        response = client.responses.create(
            model="m", input=asked, top_logprobs=2, extra_body=common
        )
        check_list([one.to_dict() for one in response.output[0].content[0].logprobs])
