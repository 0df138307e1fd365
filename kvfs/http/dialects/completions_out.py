"""Replies of OpenAI's chat completions, and of its plain ones."""

import secrets
import time
from itertools import accumulate

from kvfs.chat.reply import Part, Text
from kvfs.http.failures import Failure
from kvfs.http.writing import Events, Json, Writer
from kvfs.inputs import without_nulls
from kvfs.runner.answer import Answer

_NOTHING = Text("content", "")


class TextWriter(Writer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    farewell = b"data: [DONE]\n\n"

    def __init__(self, answer: Answer, model: str, *, usage_apart: bool) -> None:
        super().__init__(answer, model)
        name = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._common = {"id": name, "created": int(time.time()), "model": model}
        self._usage_apart, self._offset = usage_apart, 0

    def whole(self) -> Json:
        choices = [self._choice(self._message(), self.answer.finish_reason)]
        return self._common | {"object": self.whole_object, "choices": choices} | self._usage()

    def wait(self) -> Events:
        return self.write(_NOTHING)

    def write(self, part: Part) -> Events:
        yield self._chunk([self._choice(self._delta(part))])

    def end(self) -> Events:
        """Usage is always sent, since it is how a client learns what was reused."""
        end = self._chunk([self._choice(self._delta(_NOTHING), self.answer.finish_reason)])
        if self._usage_apart:
            yield end
        yield (self._chunk([]) if self._usage_apart else end) | self._usage()

    def fail(self, failure: Failure) -> Events:
        yield failure.for_openai()

    def _message(self) -> Json:
        return {"text": self.answer.reply.message().content}

    def _delta(self, part: Part) -> Json:
        return {"text": part.text}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._common | {"object": self.chunk_object, "choices": choices}

    def _usage(self) -> Json:
        chosen = {"probabilities": self.answer.generation.probabilities}
        return {"usage": self.answer.counts()} | without_nulls(chosen)

    def _choice(self, body: Json, finish_reason: str | None = None) -> Json:
        logprobs = None if (odds := self.new_odds()) is None else self._logprobs(odds)
        return {"index": 0, **body, "logprobs": logprobs, "finish_reason": finish_reason}

    def _logprobs(self, odds: list[Json]) -> Json:
        *offsets, self._offset = accumulate((len(o["token"]) for o in odds), initial=self._offset)
        return {
            "tokens": [one["token"] for one in odds],
            "token_logprobs": [one["logprob"] for one in odds],
            "top_logprobs": [{t["token"]: t["logprob"] for t in o["top_logprobs"]} for o in odds],
            "text_offset": offsets,
        }


class ChatWriter(TextWriter):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    _begun = False

    def _message(self) -> Json:
        message = self.answer.reply.message().model_dump(exclude_none=True)
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return {"message": message}

    def _delta(self, part: Part) -> Json:
        delta: Json = {} if self._begun else {"role": "assistant"}
        self._begun = True
        if not isinstance(part, Text):
            call: Json = {"index": part.number, "function": {"arguments": part.text}}
            if part.name is not None:
                call |= {"id": part.id, "type": "function"}
                call["function"]["name"] = part.name
            delta["tool_calls"] = [call]
        elif part.text:
            delta[part.kind] = part.text
        return {"delta": delta}

    def _logprobs(self, odds: list[Json]) -> Json:
        return {"content": odds, "refusal": None}
