"""An answer as OpenAI's JSON: whole, or as the chunks of a stream."""

import secrets
import time
from typing import Any

from kvfs.chat.reply import Arguments, Part, Text
from kvfs.runner.answer import Answer

Json = dict[str, Any]


class Completion:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, answer: Answer, model: str) -> None:
        self.answer = answer
        name = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._common = {"id": name, "created": int(time.time()), "model": model}

    def whole(self) -> Json:
        choices = [_choice(self._message(), self._finish_reason())]
        return self._common | {"object": self.whole_object, "choices": choices} | self._usage()

    def chunks(self, parts: list[Part]) -> list[Json]:
        return [self._chunk([_choice(self._delta(part))]) for part in _merged(parts)]

    def last_chunks(self, *, usage_apart: bool) -> list[Json]:
        """Usage is always sent, since it is how a client learns what was reused."""
        end = self._chunk([_choice(self._delta(Text("content", "")), self._finish_reason())])
        return [end, self._chunk([]) | self._usage()] if usage_apart else [end | self._usage()]

    def _message(self) -> Json:
        return {"text": self.answer.reply.message().content}

    def _delta(self, part: Part) -> Json:
        assert isinstance(part, Text)
        return {"text": part.text}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._common | {"object": self.chunk_object, "choices": choices}

    def _finish_reason(self) -> str | None:
        reason = self.answer.usage.finish_reason
        return "tool_calls" if self.answer.reply.calls and reason == "stop" else reason

    def _usage(self) -> Json:
        usage, prompt = self.answer.usage, self.answer.prompt_tokens
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": prompt + usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": min(usage.reused_tokens, prompt)},
        }
        return {"usage": counts}


class ChatCompletion(Completion):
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


def _merged(parts: list[Part]) -> list[Part]:
    merged: list[Part] = []
    for part in parts:
        last = merged[-1] if merged else None
        if isinstance(part, Text) and isinstance(last, Text) and part.kind == last.kind:
            merged[-1] = Text(part.kind, last.text + part.text)
        elif isinstance(part, Arguments) and isinstance(last, Arguments) and part.name is None:
            merged[-1] = last._replace(text=last.text + part.text)
        else:
            merged.append(part)
    return merged
