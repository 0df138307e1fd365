"""Mixed file and HTTP clients that remember what they were promised. For crash tests and soaks."""

import json
import random
import shutil
import string

import httpx

from harness import chatml, turn

ANSWER_TOKENS = 12
_ANSWERS = {
    "chat/completions": lambda reply: reply["choices"][0]["message"]["content"],
    "messages": lambda reply: reply["content"][0]["text"],
    "responses": lambda reply: reply["output"][0]["content"][0]["text"],
}


class Client:
    """Works in a directory of its own, one call at a time."""

    def __init__(self, name, seed, longest=900):
        self.name = name
        self.rng = random.Random(seed)
        self.longest = longest
        self.opening = "A shared opening. " * 20
        # Each prefix's possible sources: one, or more after a call that was not acknowledged.
        self.sources = {f"{name}-{number}": [None] for number in range(3)}
        self.history = []
        self.answers = []  # each a prompt and the answer that it got

    def step(self, root, url):
        prefix = self.rng.choice(sorted(self.sources))
        actions = [self.write, self.chat]
        if self.sources[prefix] != [None]:
            actions += [
                self.append,
                self.ask,
                self.ask,
                self.say,
                self.odds,
                self.fork,
                self.delete,
            ]
        self.rng.choice(actions)(root, url, prefix)

    def verify(self, root):
        """Every acknowledged source is whole. Clears away what was left half done."""
        for prefix, possible in self.sources.items():
            file = root / prefix / "prompt"
            found = file.read_text() if file.exists() else None
            assert found in possible, f"{prefix} holds {found!r:.60}"
            if found and (root / prefix / "answer").exists():
                assert len((root / prefix / "answer").read_text()) == ANSWER_TOKENS
            if not found:
                shutil.rmtree(root / prefix, ignore_errors=True)
            self.sources[prefix] = [found or None]

    def noise(self, most):
        return "".join(self.rng.choices(string.ascii_letters + " ", k=self.rng.randint(1, most)))

    def change(self, prefix, text, action):
        # A new file exists, empty, from its creation until its close.
        self.sources[prefix] += [text, ""] if None in self.sources[prefix] else [text]
        action()
        self.sources[prefix] = [text]

    def write(self, root, url, prefix):
        text = self.rng.choice(["", self.opening]) + self.noise(self.longest)
        (root / prefix).mkdir(exist_ok=True)
        self.change(prefix, text, lambda: (root / prefix / "prompt").write_text(text))

    def append(self, root, url, prefix):
        (old,), more = self.sources[prefix], self.noise(200)

        def extend():
            with open(root / prefix / "prompt", "a") as source:
                source.write(more)

        if len(old) < 2 * self.longest:
            self.change(prefix, old + more, extend)

    def delete(self, root, url, prefix):
        self.change(prefix, None, lambda: shutil.rmtree(root / prefix))

    def fork(self, root, url, prefix):
        if free := [name for name, possible in self.sources.items() if possible == [None]]:
            (root / free[0]).mkdir(exist_ok=True)
            source, target = root / prefix / "prompt", root / free[0] / "prompt"
            self.change(free[0], self.sources[prefix][0], lambda: target.hardlink_to(source))

    def ask(self, root, url, prefix):
        question = self.noise(30)
        (root / prefix / "options.json").write_text(json.dumps({"max_tokens": ANSWER_TOKENS}))
        (root / prefix / "ask").write_text(question)
        answer = (root / prefix / "answer").read_text()
        self.answers.append((self.sources[prefix][0] + question, answer))

    def say(self, root, url, prefix):
        """Its answer is known beforehand, so that a crash leaves one of two sources."""
        (old,), words, reply = self.sources[prefix], self.noise(30), self.noise(1).strip() + "yes"

        def turn():
            (root / prefix / "x.options.json").write_text(json.dumps({"choices": [reply]}))
            (root / prefix / "x.say").write_text(words)
            assert (root / prefix / "x.answer").read_text() == reply

        if len(old) < 2 * self.longest:
            self.change(prefix, old + words + reply, turn)
            assert (root / prefix / "prompt").read_text() == old + words + reply

    def odds(self, root, url, prefix):
        options = {"format": "json", "logprobs": 2, "max_tokens": ANSWER_TOKENS}
        question = self.noise(30)
        (root / prefix / "y.options.json").write_text(json.dumps(options))
        (root / prefix / "y.ask").write_text(question)
        answer = json.loads((root / prefix / "y.answer").read_text())
        self.answers.append((self.sources[prefix][0] + question, answer["content"]))
        assert (root / ".kvfs/log").read_bytes().endswith(b"\n")

    def chat(self, root, url, prefix):
        if not 0 < len(self.history) < 10:
            self.history = [turn("system", self.opening)]
        messages = [*self.history, turn("user", self.noise(200))]
        request = {"max_tokens": ANSWER_TOKENS, "temperature": 0}
        path = self.rng.choice(sorted(_ANSWERS))
        request["input" if path == "responses" else "messages"] = messages
        reply = httpx.post(f"{url}/v1/{path}", json=request, timeout=120, verify=False)
        answer = _ANSWERS[path](reply.raise_for_status().json())
        self.answers.append((chatml(messages), answer))
        self.history = [*messages, turn("assistant", answer)]

    def check_answers(self, cold):
        """Compare the answers so far with a cold context. Returns how many there were."""
        answers, self.answers = self.answers, []
        for prompt, answer in answers:
            assert cold.agrees(prompt, answer, ANSWER_TOKENS), (prompt, answer)
        return len(answers)
