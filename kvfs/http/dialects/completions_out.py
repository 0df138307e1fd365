"""Replies of OpenAI's chat completions, and of its plain ones."""

import secrets
import time

from kvfs.chat.reply import Part, Text
from kvfs.http.failures import Failure
from kvfs.http.writing import Events, Json, Writer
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
        self._usage_apart = usage_apart

    def whole(self) -> Json:
        choices = [_choice(self._message(), self.finish_reason)]
        return self._common | {"object": self.whole_object, "choices": choices} | self._usage()

    def wait(self) -> Events:
        return self.write(_NOTHING)

    def write(self, part: Part) -> Events:
        yield self._chunk([_choice(self._delta(part))])

    def end(self) -> Events:
        """Usage is always sent, since it is how a client learns what was reused."""
        end = self._chunk([_choice(self._delta(_NOTHING), self.finish_reason)])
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
        generated, prompt = self.answer.usage.generated_tokens, self.answer.prompt_tokens
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
        return {"usage": counts}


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


def _choice(body: Json, finish_reason: str | None = None) -> Json:
    return {"index": 0, **body, "logprobs": None, "finish_reason": finish_reason}
